"""FAISS indexes from arrays. Vectors are unit length, so L2 distance ranks as cosine does."""

from collections.abc import Iterable

import faiss
import numpy as np

from agem.errors import UsageError, describe
from agem.index import gpu

_KMEANS_ROUNDS = 10


def train(factory: str, dimensions: int, sample: np.ndarray) -> np.ndarray:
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
    return faiss.serialize_index(index)


def _create(factory: str, dimensions: int) -> faiss.Index:
    """FAISS's own parser would leave a Refine stage outside a leading rotation."""
    inner = faiss.index_factory(dimensions, factory.removeprefix(f"RR{dimensions},"))
    if not factory.startswith(f"RR{dimensions},"):
        return inner
    return faiss.IndexPreTransform(faiss.RandomRotationMatrix(dimensions, dimensions), inner)


def fill(template: bytes, blocks: Iterable[tuple[np.ndarray, np.ndarray]]) -> faiss.IndexIDMap:
    """A copy of the template that holds blocks of (ids, vectors). Nothing is ever removed from it."""
    inner = faiss.deserialize_index(np.frombuffer(template, np.uint8))
    index = faiss.IndexIDMap(inner)
    with gpu.assisting(inner):
        for ids, vectors in blocks:
            index.add_with_ids(vectors, ids)
    return index


class ExactNeighbours:
    """The running exact top results of fixed queries, over blocks of vectors."""

    def __init__(self, queries: np.ndarray, depth: int) -> None:
        self._queries, self._heap = queries, faiss.ResultHeap(len(queries), depth)
        self._depth = depth

    def add(self, ids: np.ndarray, vectors: np.ndarray) -> None:
        distances, positions = faiss.knn(self._queries, vectors, min(self._depth, len(ids)))
        self._heap.add_result(distances, ids[positions])

    def result(self) -> tuple[np.ndarray, np.ndarray]:
        """Cosines and ids; -1 pads the ids."""
        self._heap.finalize()
        return to_cosine(self._heap.D), self._heap.I


def to_cosine(squared_distances: np.ndarray) -> np.ndarray:
    return np.clip(1 - squared_distances / 2, -1, 1)
