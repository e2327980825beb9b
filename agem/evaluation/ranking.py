"""Where each database photo lands for each query: exactly, among distractors, or through an index."""

from collections.abc import Callable, Iterable

import numpy as np

from agem.index import vectors
from agem.index.sharded import Shard, ShardedIndex
from agem.search.rerank import SHORTLIST, rerank

Verifier = Callable[[int, np.ndarray], np.ndarray]
"""From a query and database indices to inlier counts. Indices past the database verify nothing."""

_SERVED_DEPTH = 2048


def exact(
    queries: np.ndarray, database: np.ndarray, method: str, verify: Verifier, distractors: Iterable[np.ndarray] = ()
) -> np.ndarray:
    """Distractors stream past: each is counted, and kept only while some shortlist holds it."""
    scores = queries @ database.T
    positions = np.argsort(np.argsort(-scores, axis=1, kind="stable"), axis=1).astype(float)
    rivals = database[:0]
    for block in distractors:
        for row, against in enumerate(np.sort(-(queries @ block.T), axis=1)):
            positions[row] += np.searchsorted(against, -scores[row])
        if method != "none":
            rivals = np.vstack([rivals, block])
            rivals = rivals[np.unique(np.argsort(-(queries @ rivals.T), axis=1)[:, :SHORTLIST])]
    if method != "none":
        pool = np.vstack([database, rivals])
        for row, against in enumerate(np.hstack([scores, queries @ rivals.T])):
            shortlist = np.argsort(-against, kind="stable")[:SHORTLIST]
            _place(positions[row], _reranked(row, queries[row], shortlist, pool[shortlist], method, verify))
    return positions


def served(
    queries: np.ndarray, database: np.ndarray, method: str, verify: Verifier, template: bytes, nprobe: int
) -> np.ndarray:
    """Through a copy of the production template. A photo in a list that is not probed is never found."""
    index = ShardedIndex([Shard(vectors.fill(template, [(np.arange(len(database)), database)]))], nprobe)
    exhaustive = index.shards[0].most_effort == 1
    hits = index.search(queries, len(database) if exhaustive else _SERVED_DEPTH, complete=False)
    positions = np.full((len(queries), len(database)), np.inf)
    for row, ids in enumerate(hits.ids):
        ids = ids[ids >= 0]
        _place(positions[row], ids)
        if method != "none" and len(ids):
            shortlist = ids[:SHORTLIST]
            _place(positions[row], _reranked(row, queries[row], shortlist, index.vectors(shortlist), method, verify))
    return positions


def _reranked(
    row: int, query: np.ndarray, shortlist: np.ndarray, members: np.ndarray, method: str, verify: Verifier
) -> np.ndarray:
    return shortlist[rerank(method, query, members, lambda chosen: verify(row, shortlist[chosen]))[0]]


def _place(positions: np.ndarray, ranking: np.ndarray) -> None:
    in_database = ranking < len(positions)
    positions[ranking[in_database]] = np.flatnonzero(in_database)
