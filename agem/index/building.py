"""Templates and shards, built from the store's descriptors and written back to it."""

from collections.abc import Callable, Iterator

import faiss
import numpy as np
import polars as pl

from agem import progress
from agem.config.schema import IndexConfig
from agem.hashing import fingerprint
from agem.index import design, gpu, recall, vectors
from agem.store.descriptors import DescriptorSet
from agem.store.files import work_key
from agem.store.manifest import IndexShard, Table, Template
from agem.whitening.projection import Projection

BULK_ROWS = 200_000
_QUERIES = 600


def template_request(whitening: str, settings: IndexConfig) -> str:
    shaping = settings.model_dump(include={"memory_gb", "exact_below", "factory", "shard_size"})
    return fingerprint(whitening, shaping | ({"floats": True} if design.needs_floats(settings) else {}))


def build_template(
    descriptors: DescriptorSet, projection: Projection, hashes: pl.DataFrame, settings: IndexConfig, request: str
) -> Template:
    """`hashes` is (id, hash) of the whole collection. The lowest hashes are a fair, repeatable sample."""
    store, chosen = descriptors.store, design.choose(len(hashes), projection.dimensions, settings)
    sample = hashes.bottom_k(_QUERIES + chosen.training_vectors, by=["hash", "id"]).sort("hash", "id")

    def build() -> Template:
        whitened = np.nan_to_num(projection.apply(descriptors.gather(sample["hash"])))
        held_out = min(len(sample), _QUERIES) if chosen.factory == design.EXACT else min(_QUERIES, 1 + len(sample) // 4)
        training = whitened[held_out:] if held_out < len(sample) else whitened
        trained = store.put("index", "template.faiss", vectors.train(chosen.factory, projection.dimensions, training))
        queries = pl.DataFrame({"id": sample["id"][:held_out], "vector": whitened[:held_out]})
        return Template(
            fingerprint=fingerprint(request, trained.sha256, sample[:held_out].rows()),
            request=request,
            factory=chosen.factory,
            index=trained,
            queries=store.put_table("index", "queries", queries),
            photos=len(hashes),
        )

    return store.remember(work_key("index", request, chosen.factory, len(hashes), sample.write_csv()), Template, build)


def build_shard(descriptors: DescriptorSet, projection: Projection, template: Template, entries: Table) -> IndexShard:
    """While each vector is at hand, also note what later audits would have to read them all again for."""
    store = descriptors.store

    def build() -> IndexShard:
        exact = vectors.ExactNeighbours(store.table(template.queries)["vector"].to_numpy(), recall.DEPTH)
        fill, block_rows = _fastest_fill(template.factory, projection.dimensions, entries.rows)
        sums, non_finite = [], 0

        def blocks() -> Iterator[vectors.Block]:
            nonlocal non_finite
            for ids, raw in _in_blocks(descriptors.stream(store.table(entries)), block_rows):
                broken = ~np.isfinite(raw.sum(1))
                raw[broken], non_finite = 0, non_finite + int(broken.sum())
                sums.append(raw.sum(0))
                yield ids, projection.apply(raw)
                advance(len(ids))

        with progress.track("Indexing", entries.rows) as advance:
            index = fill(store.get(template.index), blocks(), exact)
        scores, ids = exact.result()
        queries = np.repeat(np.arange(len(ids), dtype=np.uint32), ids.shape[1])
        neighbours = pl.DataFrame({"query": queries, "id": ids.ravel(), "score": scores.ravel()}).filter(
            pl.col("id") >= 0
        )
        return IndexShard(
            index=store.put("index", "shard.faiss", vectors.serialised(index)),
            entries=entries,
            neighbours=store.put_table("index", "neighbours", neighbours),
            mean=store.put_table("index", "mean", pl.DataFrame({"mean": np.sum(sums, axis=0) / entries.rows})),
            non_finite=non_finite,
        )

    return store.remember(work_key("index", template.fingerprint, entries.sha256), IndexShard, build)


def _fastest_fill(factory: str, dimensions: int, rows: int) -> tuple[Callable[..., faiss.IndexIDMap], int]:
    """With the least rows that it should get at once."""
    if rows >= BULK_ROWS and design.is_usual(factory, dimensions) and not gpu.usable():
        from agem.index import bulk  # on use: torch takes seconds to import

        return bulk.fill, 512  # small products stay in the cache
    return vectors.fill, 16_384  # fast-scan lists are repacked at each addition


def _in_blocks(stream: Iterator[tuple[pl.DataFrame, np.ndarray]], rows: int) -> Iterator[vectors.Block]:
    ids, raw = [], []
    for group, block in stream:
        ids.append(group["id"].to_numpy())
        raw.append(block)
        if sum(map(len, ids)) >= rows:
            yield np.concatenate(ids), np.concatenate(raw)
            ids, raw = [], []
    if ids:
        yield np.concatenate(ids), np.concatenate(raw)
