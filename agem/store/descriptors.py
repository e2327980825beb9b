"""Raw descriptors in Parquet shards, found by content hash."""

from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl

from agem.concurrency import ahead
from agem.errors import StoreError
from agem.store import compaction
from agem.store.files import Store
from agem.store.manifest import Descriptors, Table

_LOCATOR = pl.Schema({"hash": pl.String, "shard": pl.String})
_FULL_LOCATOR = 10_000_000
_READERS = 4


def write_shard(
    store: Store, hashes: Sequence[str] | pl.Series, vectors: np.ndarray, folder: str = "descriptors"
) -> Table:
    frame = pl.DataFrame([pl.Series("hash", hashes, pl.String), pl.Series("descriptor", vectors)])
    return store.put_table(folder, "shard", frame, compress=False)


def read_shard(store: Store, shard: Table) -> tuple[pl.Series, np.ndarray]:
    frame = store.table(shard)
    return frame["hash"], frame["descriptor"].to_numpy()


class Contents:
    """Hashes to look up one at a time, in a fraction of a Python set's memory."""

    def __init__(self, hashes: pl.Series) -> None:
        self._sorted = hashes.sort().rechunk()

    def __contains__(self, content: str) -> bool:
        at = self._sorted.search_sorted(content)
        return at < len(self._sorted) and self._sorted[at] == content


class DescriptorSet:
    """A snapshot's descriptors, open for look-ups."""

    def __init__(self, store: Store, stored: Descriptors) -> None:
        self.store, self.stored = store, stored
        self._shards = {shard.path: shard for shard in stored.shards}
        self._locator: pl.DataFrame | None = None

    @property
    def locator(self) -> pl.DataFrame:
        if self._locator is None:
            self._locator = self._read_locators(self.stored.locators)
        return self._locator

    def stream(self, rows: pl.DataFrame) -> Iterator[tuple[pl.DataFrame, np.ndarray]]:
        """Rows with a `hash` column, shard by shard, each with its descriptor."""
        if "shard" not in rows.columns:
            rows = self.locate(rows)
        if rows["shard"].null_count():
            raise StoreError(f"{rows['shard'].null_count()} photos have no descriptor in the store")

        def fetch(group: pl.DataFrame) -> tuple[pl.DataFrame, np.ndarray]:
            hashes, vectors = read_shard(self.store, self._shards[group["shard"][0]])
            positions = dict(zip(hashes.to_list(), range(len(hashes)), strict=True))
            return group, vectors[[positions[content] for content in group["hash"].to_list()]]

        return ahead(fetch, rows.partition_by("shard"), _READERS)

    def locate(self, rows: pl.DataFrame) -> pl.DataFrame:
        relevant = self.locator.join(rows.select("hash"), on="hash", how="semi").unique("hash")
        return rows.join(relevant, on="hash", how="left", maintain_order="left")

    def gather(self, hashes: pl.Series | Sequence[str]) -> np.ndarray:
        """The descriptors of a bounded, non-empty list of contents, in its order."""
        result = None
        for group, vectors in self.stream(pl.Series("hash", hashes, pl.String).to_frame().with_row_index("row")):
            result = np.empty((len(hashes), vectors.shape[1]), np.float32) if result is None else result
            result[group["row"].to_numpy()] = vectors
        assert result is not None
        return result

    def with_shards(self, shards: Sequence[Table]) -> "DescriptorSet":
        shards = [shard for shard in shards if shard.path not in self._shards]
        if not shards:
            return self

        def contents(shard: Table) -> pl.DataFrame:
            return self.store.table(shard, ["hash"]).with_columns(shard=pl.lit(shard.path))

        added = pl.concat(ahead(contents, shards, _READERS))
        crowded = compaction.due({part.path: part.rows for part in self.stored.locators}, _FULL_LOCATOR)
        merged = self._read_locators([part for part in self.stored.locators if part.path in crowded])
        locators = [part for part in self.stored.locators if part.path not in crowded]
        locators.append(self.store.put_table("descriptors", "locator", pl.concat([merged, added])))
        grown = DescriptorSet(self.store, Descriptors(shards=(*self.stored.shards, *shards), locators=tuple(locators)))
        if self._locator is not None:
            grown._locator = pl.concat([self._locator, added])
        return grown

    def compacted(self, hashes: pl.Series, full: int) -> "DescriptorSet":
        """Merge small shards, and drop the contents that are not among `hashes` from the rewritten ones."""
        alive = self.locator.join(hashes.to_frame("hash"), on="hash", how="semi")
        counts = dict(alive.group_by("shard").len().iter_rows())
        due = compaction.due({shard.path: shard.rows for shard in self.stored.shards}, full, counts)
        if not due:
            return self
        moved = alive.filter(pl.col("shard").is_in(due)).unique("hash", maintain_order=True)
        written = []
        for chunk in moved.iter_slices(full):
            groups, vectors = zip(*self.stream(chunk), strict=True)
            written.append(write_shard(self.store, pl.concat(groups)["hash"], np.concatenate(vectors)))
        kept = tuple(shard for shard in self.stored.shards if shard.path not in due)
        return DescriptorSet(self.store, self.stored.model_copy(update={"shards": kept})).with_shards(written)

    def _read_locators(self, parts: Sequence[Table]) -> pl.DataFrame:
        rows = pl.concat([_LOCATOR.to_frame(), *(self.store.table(part) for part in parts)])
        return rows.filter(pl.col("shard").is_in(list(self._shards)))
