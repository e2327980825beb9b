"""Searching a snapshot's shards as one index, past the entries that have been deleted."""

from dataclasses import dataclass
from functools import cached_property

import faiss
import numpy as np
import polars as pl

from agem.concurrency import ahead
from agem.index.vectors import to_cosine
from agem.store.files import Store
from agem.store.manifest import Index, IndexShard


@dataclass(frozen=True)
class Hits:
    """(queries, k) arrays, best first. Where fewer came back, `ids` and `positions` hold -1."""

    scores: np.ndarray
    ids: np.ndarray
    positions: np.ndarray


class Shard:
    def __init__(self, index: faiss.IndexIDMap, dead: np.ndarray | None = None) -> None:
        self._owner, self._index = index, faiss.downcast_index(index.index)
        self._transforms = []
        if isinstance(self._index, faiss.IndexPreTransform):
            self._transforms = [self._index.chain.at(at) for at in range(self._index.chain.size())]
            self._index = faiss.downcast_index(self._index.index)
        self._inverted = faiss.try_extract_index_ivf(self._index)
        self.ids = faiss.vector_to_array(index.id_map)
        self.alive = np.ones(len(self.ids), bool) if dead is None else ~np.isin(self.ids, dead)
        self.size = int(self.alive.sum())
        self.most_effort = 1024 if hasattr(self._index, "hnsw") else self._inverted.nlist if self._inverted else 1

    def search(self, queries: np.ndarray, k: int, nprobe: int, complete: bool) -> tuple[np.ndarray, np.ndarray]:
        """Distances and positions. With `complete`, dig deeper until every query has its k."""
        for transform in self._transforms:
            queries = transform.apply(queries)
        k, total = min(k, self.size), len(self.ids)
        if self.size == total:
            distances, positions = self._search(queries, k, nprobe)
        else:
            distances, positions = self._search_alive(queries, k, min(total, 2 * k + 8), nprobe)
        depth = 2 * k + 8
        while len(short := np.flatnonzero(positions[:, -1] < 0)):
            widens = complete and nprobe < self.most_effort
            if not widens and (depth >= total or self.size == total):
                break
            depth, nprobe = 4 * depth if self.size < total else k, 4 * nprobe if widens else nprobe
            distances[short], positions[short] = self._search_alive(queries[short], k, min(total, depth), nprobe)
        return distances, positions

    def vectors(self, positions: np.ndarray) -> np.ndarray:
        found = self._decoder.reconstruct_batch(positions)
        for transform in reversed(self._transforms):
            found = transform.reverse_transform(found)
        return found

    @cached_property
    def _decoder(self) -> faiss.Index:
        if self._inverted and not isinstance(self._index, faiss.IndexRefine):
            self._inverted.make_direct_map()
            if isinstance(self._index, faiss.IndexIVFPQFastScan):
                self._index.fine_quantizer = self._index.pq  # FAISS leaves it null on loading, and would crash
        return self._index

    def _search_alive(self, queries: np.ndarray, k: int, depth: int, nprobe: int) -> tuple[np.ndarray, np.ndarray]:
        distances, positions = self._search(queries, depth, nprobe)
        void = (positions < 0) | ~self.alive[positions]
        distances[void], positions[void] = np.inf, -1
        order = np.argsort(void, axis=1, kind="stable")[:, :k]
        return np.take_along_axis(distances, order, 1), np.take_along_axis(positions, order, 1)

    def _search(self, queries: np.ndarray, k: int, nprobe: int) -> tuple[np.ndarray, np.ndarray]:
        base = None
        if self._inverted:
            base = faiss.SearchParametersIVF(nprobe=min(nprobe, self.most_effort))
        elif self.most_effort > 1:
            base = faiss.SearchParametersHNSW(efSearch=max(nprobe, k))
        if isinstance(self._index, faiss.IndexRefine):
            refined = faiss.IndexRefineSearchParameters(k_factor=min(3 + nprobe / 12, 16), base_index_params=base)
            return self._index.search(queries, k, params=refined)
        return self._index.search(queries, k, params=base)


class ShardedIndex:
    def __init__(self, shards: list[Shard], nprobe: int) -> None:
        self.shards, self.nprobe = [shard for shard in shards if shard.size], nprobe
        self._starts = np.cumsum([0, *(len(shard.ids) for shard in self.shards)])
        self._ids = np.concatenate([*(shard.ids for shard in self.shards), [-1]])

    @classmethod
    def open(cls, store: Store, index: Index) -> "ShardedIndex":
        tombstones = store.table(index.tombstones) if index.tombstones else None

        def load(shard: IndexShard) -> Shard:
            dead = (
                None if tombstones is None else tombstones.filter(pl.col("shard") == shard.index.path)["id"].to_numpy()
            )
            return Shard(faiss.read_index(str(store.local_file(shard.index)), faiss.IO_FLAG_MMAP_IFC), dead)

        return cls(list(ahead(load, index.shards, 4)), index.nprobe)

    def search(self, queries: np.ndarray, k: int, *, complete: bool = True) -> Hits:
        queries = np.ascontiguousarray(queries, np.float32)
        distances, positions = np.empty((len(queries), 0), np.float32), np.empty((len(queries), 0), np.int64)
        for number, (start, shard) in enumerate(zip(self._starts, self.shards, strict=False)):
            more, where = shard.search(queries, k, self.nprobe, complete)
            distances, positions = (
                np.hstack([distances, more]),
                np.hstack([positions, np.where(where < 0, -1, where + start)]),
            )
            if number:
                best = np.argsort(distances, axis=1, kind="stable")[:, :k]
                distances, positions = (np.take_along_axis(distances, best, 1), np.take_along_axis(positions, best, 1))
        return Hits(to_cosine(distances), self._ids[positions], positions)

    def vectors(self, positions: np.ndarray) -> np.ndarray:
        """The stored, perhaps compressed, vectors at some of a search's positions."""
        owners = np.searchsorted(self._starts, positions, side="right") - 1
        order = np.argsort(owners, kind="stable")
        parts = [self.shards[at].vectors(positions[owners == at] - self._starts[at]) for at in np.unique(owners)]
        return np.concatenate(parts)[np.argsort(order)]

    def live_positions(self) -> pl.DataFrame:
        """(id, position) of every entry that a search can return."""
        alive = np.flatnonzero(np.concatenate([*(shard.alive for shard in self.shards), [False]]))
        return pl.DataFrame({"id": self._ids[alive], "position": alive})
