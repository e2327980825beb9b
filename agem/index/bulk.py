"""Filling a large shard of the default type, with bf16 matrix products and a look-up table for the PQ.

FAISS's own `add` is fp32 throughout. Here it keeps only the storage, and the result is an ordinary index.
"""

from collections.abc import Iterable

import faiss
import numpy as np
import torch
from torch import Tensor

from agem.concurrency import cpu_count
from agem.extraction.hardware import one_core_each
from agem.index.vectors import ExactNeighbours

_ROWS = 1024  # a product of this many rows stays in the cache
_BYTE_PAIRS = 1 << 16
# Each operand and the result are rounded to 8 bits, so no product of unit vectors is further off.
_ROUNDING = 3 / 256 + 1e-4


def fill(template: bytes, blocks: Iterable[tuple[np.ndarray, np.ndarray]], exact: ExactNeighbours) -> faiss.IndexIDMap:
    """As `vectors.fill`, and `exact` sees every vector that could be among its results."""
    encoder = _Encoder(template)
    queries = torch.tensor(exact.queries)

    def encode(block: tuple[np.ndarray, np.ndarray]) -> tuple[np.ndarray, ...]:
        faiss.omp_set_num_threads(1)
        ids, vectors = block
        # Rounding is relative, and descriptors can lie much closer to each other than to the origin.
        centre = torch.from_numpy(vectors).mean(0)
        offsets = torch.from_numpy(vectors).sub(centre).bfloat16()
        exact.add(ids, vectors, _contenders(offsets, centre, queries, torch.from_numpy(exact.bars)))
        return ids, *encoder.encode(offsets, centre)

    return encoder.assemble(one_core_each(encode, blocks, cpu_count()))


def _contenders(offsets: Tensor, centre: Tensor, queries: Tensor, bars: Tensor) -> np.ndarray:
    """For each vector and query, whether their cosine may reach the query's bar."""
    slack = _ROUNDING * offsets.norm(dim=1).max().float()
    lowered = bars - queries @ centre - slack
    lowered = (lowered - lowered.abs() / 128).bfloat16()  # so that it rounds down
    rounded = queries.bfloat16().T
    return torch.cat([part @ rounded >= lowered for part in offsets.split(_ROWS)]).numpy()


class _Encoder:
    def __init__(self, template: bytes) -> None:
        self._index = faiss.deserialize_index(np.frombuffer(template, np.uint8))
        self._refined = faiss.downcast_index(self._index.index)
        self._lists = faiss.downcast_index(self._refined.base_index)
        self._bytes = faiss.downcast_index(self._refined.refine_index)
        rotation = faiss.downcast_VectorTransform(self._index.chain.at(0))
        self._rotation = torch.from_numpy(faiss.vector_to_array(rotation.A)).reshape(rotation.d_out, -1)
        self._centroids = torch.from_numpy(self._lists.quantizer.reconstruct_n()) @ self._rotation
        self._table = self._pq_of_byte_pairs()
        self._table_starts = np.arange(self._lists.M) * _BYTE_PAIRS

    def encode(self, offsets: Tensor, centre: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """FAISS's standalone codes of `centre + offsets`: for the lists, and for the refinement."""
        rotation, rotated_centre = self._rotation.bfloat16().T, self._rotation @ centre
        centroids = self._centroids - centre
        penalty, centroids = (-centroids.square().sum(1) / 2).bfloat16(), centroids.bfloat16().T
        coarse, fine = [], []
        for part in offsets.split(_ROWS):
            nearest = torch.addmm(penalty, part, centroids).max(1).indices.numpy()
            fine.append(self._bytes.sa_encode((part @ rotation).float().add_(rotated_centre).numpy()))
            nibbles = self._table.take(fine[-1].view("<u2") + self._table_starts).view("<u2")
            list_numbers = nearest[:, None].view(np.uint8)[:, : self._lists.coarse_code_size()]
            coarse.append(np.hstack([list_numbers, (nibbles | nibbles >> 4).astype(np.uint8)]))
        return np.concatenate(coarse), np.concatenate(fine)

    def assemble(self, encoded: Iterable[tuple[np.ndarray, ...]]) -> faiss.IndexIDMap:
        """Fast-scan lists take no ready codes, so plain ones are filled and then converted."""
        lists, index = self._lists, faiss.IndexIDMap(self._index)
        plain = faiss.IndexIVFPQ(lists.quantizer, lists.d, lists.nlist, lists.M, lists.nbits)
        plain.pq, plain.by_residual, plain.is_trained = lists.pq, False, True
        all_ids = []
        for ids, coarse, fine in encoded:
            plain.add_sa_codes(coarse)
            self._bytes.add_sa_codes(fine)
            all_ids.append(ids)
        packed = faiss.IndexIVFPQFastScan(plain)
        packed.own_invlists = False
        lists.replace_invlists(packed.invlists, True)
        faiss.copy_array_to_vector(np.concatenate(all_ids), index.id_map)
        lists.ntotal = self._refined.ntotal = self._index.ntotal = index.ntotal = plain.ntotal
        return index

    def _pq_of_byte_pairs(self) -> np.ndarray:
        """A sub-quantiser covers two dimensions, so their two refinement bytes decide its code."""
        pairs = self._lists.M
        levels = self._bytes.sa_decode(np.tile(np.arange(256, dtype=np.uint8)[:, None], 2 * pairs))
        centroids = faiss.vector_to_array(self._lists.pq.centroids).reshape(pairs, -1, 2)
        gaps = np.square(levels.reshape(256, pairs, 1, 2) - centroids).transpose(1, 3, 0, 2)
        return np.concatenate([(second[:, None] + first).argmin(2).astype(np.uint8).ravel() for first, second in gaps])
