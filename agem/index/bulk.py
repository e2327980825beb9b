"""Filling a large shard of the default type, with torch's matrix products and a look-up table for the PQ.

The products are bf16 where the CPU has it. FAISS only stores the codes, and the result is an ordinary index.
"""

from collections.abc import Iterable

import faiss
import numpy as np
import torch
from torch import Tensor

from agem.concurrency import cpu_count
from agem.extraction.hardware import choose_dtype, one_core_each
from agem.index.vectors import Block, ExactNeighbours


def fill(template: bytes, blocks: Iterable[Block], exact: ExactNeighbours) -> faiss.IndexIDMap:
    """As `vectors.fill`."""
    dtype = choose_dtype("auto", torch.device("cpu"))
    encoder, queries = _Encoder(template, dtype), torch.tensor(exact.queries)
    shared, rounded, step = queries @ encoder.centre, queries.to(dtype).T, torch.finfo(dtype).eps
    # Each operand and the result are off by half a step at most, so no product of unit vectors is further off.
    rounding = 3 * step / 2 + 1e-4

    def contenders(offsets: Tensor) -> np.ndarray:
        """For each vector and query, whether their cosine may reach the query's bar."""
        lead = shared - torch.from_numpy(exact.bars) + rounding * offsets.norm(dim=1).max()
        biases = (lead + lead.abs() * step).to(dtype)  # never rounded down
        return _bits(torch.addmm(biases, offsets, rounded)) >= 0

    def encode(block: Block) -> tuple[np.ndarray, ...]:
        faiss.omp_set_num_threads(1)
        ids, vectors = block
        offsets = torch.from_numpy(vectors).sub(encoder.centre).to(dtype)
        exact.add(ids, vectors, contenders(offsets))
        return ids, *encoder.encode(offsets)

    return encoder.assemble(one_core_each(encode, blocks, cpu_count()))


class _Encoder:
    def __init__(self, template: bytes, dtype: torch.dtype) -> None:
        self._index = faiss.deserialize_index(np.frombuffer(template, np.uint8))
        self._refined = faiss.downcast_index(self._index.index)
        self._lists = faiss.downcast_index(self._refined.base_index)
        self._bytes = faiss.downcast_index(self._refined.refine_index)
        transform = faiss.downcast_VectorTransform(self._index.chain.at(0))
        rotation = torch.from_numpy(faiss.vector_to_array(transform.A)).reshape(transform.d_out, -1)
        centroids = torch.from_numpy(self._lists.quantizer.reconstruct_n()) @ rotation
        # Rounding is relative, and descriptors can lie much closer to each other than to the origin.
        self.centre = centroids.mean(0)
        centroids -= self.centre
        self._rotation, self._rotated_centre = rotation.to(dtype).T, rotation @ self.centre
        lengths = centroids.square().sum(1)
        self._centroids, self._biases = centroids.to(dtype).T, ((lengths.mean() - lengths) / 2).to(dtype)
        self._table = self._pq_of_byte_pairs()

    def encode(self, offsets: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """FAISS's standalone codes of `centre + offsets`: for the lists, and for the refinement."""
        # A vector's scores average zero, so its best is positive, and positive floats sort as their bits do.
        nearest = _bits(torch.addmm(self._biases, offsets, self._centroids)).argmax(1)
        list_numbers = nearest[:, None].view(np.uint8)[:, : self._lists.coarse_code_size()]
        fine = self._bytes.sa_encode((offsets @ self._rotation).float().add_(self._rotated_centre).numpy())
        cells = (fine >> 2).view("<u2") + (np.arange(self._lists.M, dtype=np.int32) << 14)
        nibbles = self._table.index_select(0, torch.from_numpy(cells.ravel())).numpy().reshape(cells.shape).view("<u2")
        return np.hstack([list_numbers, (nibbles | nibbles >> 4).astype(np.uint8)]), fine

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

    def _pq_of_byte_pairs(self) -> Tensor:
        """A sub-quantiser covers two dimensions, so the top 6 bits of their refinement bytes can pick its code."""
        pairs, middles = self._lists.M, np.arange(2, 256, 4, dtype=np.uint8)
        levels = self._bytes.sa_decode(np.tile(middles[:, None], 2 * pairs)).reshape(64, pairs, 1, 2)
        centroids = faiss.vector_to_array(self._lists.pq.centroids).reshape(pairs, -1, 2)
        table = np.zeros((pairs, 64, 256), np.uint8)
        for pair, (first, second) in enumerate(np.square(levels - centroids).transpose(1, 3, 0, 2).copy()):
            table[pair, :, :64] = (second[:, None] + first).argmin(2)
        return torch.from_numpy(table.ravel())


def _bits(scores: Tensor) -> np.ndarray:
    """Floats as integers of the same sign, which NumPy scans several times faster than torch scans the floats."""
    return scores.view(torch.int16 if scores.itemsize == 2 else torch.int32).numpy()
