"""FAISS indexes from arrays. Vectors are unit length, so L2 distance ranks as cosine does."""

import io
import threading
from collections.abc import Iterable

import faiss
import numpy as np

from agem.errors import UsageError, describe
from agem.index import gpu

Block = tuple[np.ndarray, np.ndarray]
"""Ids and their vectors."""

_KMEANS_ROUNDS = 6  # more did not raise recall
_MOST_CONTENDERS = 0.005


def train(factory: str, dimensions: int, sample: np.ndarray) -> memoryview:
    """A trained, empty index, serialised."""
    try:
        index = _create(factory, dimensions)
        if (inverted := faiss.try_extract_index_ivf(index)) is not None:
            inverted.cp.niter, inverted.cp.min_points_per_centroid, inverted.cp.spherical = _KMEANS_ROUNDS, 1, True
            if hasattr(inverted := faiss.downcast_index(inverted), "pq"):
                inverted.pq.cp.min_points_per_centroid = 1  # FAISS would print a warning for each sub-quantiser
        if not index.is_trained:
            with gpu.assisting(index):
                index.train(sample)
    except RuntimeError as error:
        cause = describe(error).rpartition(": ")[2]
        raise UsageError(f"index.factory: cannot train {factory} on {len(sample)} vectors: {cause}") from None
    return serialised(index)


def _create(factory: str, dimensions: int) -> faiss.Index:
    """FAISS's own parser would leave a Refine stage outside a leading rotation."""
    inner = faiss.index_factory(dimensions, factory.removeprefix(f"RR{dimensions},"))
    if not factory.startswith(f"RR{dimensions},"):
        return inner
    return faiss.IndexPreTransform(faiss.RandomRotationMatrix(dimensions, dimensions), inner)


def fill(template: bytes, blocks: Iterable[Block], exact: "ExactNeighbours | None" = None) -> faiss.IndexIDMap:
    """A copy of the template that holds the blocks, which `exact` sees too. Nothing is ever removed from it."""
    inner = faiss.deserialize_index(np.frombuffer(template, np.uint8))
    index = faiss.IndexIDMap(inner)
    with gpu.assisting(inner):
        for ids, vectors in blocks:
            index.add_with_ids(vectors, ids)
            if exact:
                exact.add(ids, vectors)
    return index


def serialised(index: faiss.Index) -> memoryview:
    """In one buffer: `faiss.serialize_index` holds a shard up to three times."""
    buffer = io.BytesIO()
    faiss.write_index(index, faiss.PyCallbackIOWriter(buffer.write))
    return buffer.getbuffer()


class ExactNeighbours:
    """The running exact top results of fixed queries, over blocks of vectors from any thread."""

    def __init__(self, queries: np.ndarray, depth: int) -> None:
        self.queries, self._depth, self._lock = np.ascontiguousarray(queries, np.float32), depth, threading.Lock()
        self._heap = faiss.ResultHeap(len(queries), depth)

    @property
    def bars(self) -> np.ndarray:
        """The cosine that a vector must beat, for each query."""
        with self._lock:
            return to_cosine(self._heap.D.max(1))

    def add(self, ids: np.ndarray, vectors: np.ndarray, contenders: np.ndarray | None = None) -> None:
        """`contenders` (vectors x queries) may rule out pairs that are known to miss the bar."""
        if contenders is None or np.count_nonzero(contenders) > _MOST_CONTENDERS * contenders.size:
            distances, positions = faiss.knn(self.queries, vectors, min(self._depth, len(ids)))
        else:
            distances, positions = self._distances_of(
                vectors, *np.divmod(np.flatnonzero(contenders), len(self.queries))
            )
        with self._lock:
            self._heap.add_result(distances, ids[positions])

    def result(self) -> tuple[np.ndarray, np.ndarray]:
        """Cosines and ids; -1 pads the ids."""
        self._heap.finalize()
        return to_cosine(self._heap.D), self._heap.I

    def _distances_of(self, vectors: np.ndarray, rows: np.ndarray, queries: np.ndarray) -> tuple[np.ndarray, ...]:
        """Some pairs, laid out as a search's results."""
        order = np.argsort(queries)
        rows, queries = rows[order], queries[order]
        columns = np.arange(len(queries)) - np.searchsorted(queries, queries)
        positions = np.full((len(self.queries), columns.max(initial=0) + 1), -1)
        positions[queries, columns] = rows
        distances = np.full(positions.shape, np.inf, np.float32)
        arrays = (distances, self.queries, np.ascontiguousarray(vectors, np.float32), positions)
        faiss.fvec_L2sqr_by_idx(*map(faiss.swig_ptr, arrays), vectors.shape[1], *positions.shape)
        return np.where(positions < 0, np.inf, distances), positions


def to_cosine(squared_distances: np.ndarray) -> np.ndarray:
    return np.clip(1 - squared_distances / 2, -1, 1)
