"""Recall against exact search, on the template's held-out queries."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from agem.index.sharded import ShardedIndex
from agem.store.files import Store
from agem.store.manifest import Index

K = 10
DEPTH = 32
"""Exact neighbours kept for each shard: enough to leave K after deletions."""

_TIE = 1e-5
# Among near-copies, which ten come first is noise.
_COPY, _COPY_TIE = 0.98, 0.01
_SAFETY = 0.1  # of the misses that the target allows


@dataclass(frozen=True)
class Truth:
    ids: np.ndarray
    queries: np.ndarray
    neighbours: list[tuple[np.ndarray, np.ndarray]]
    """For each query, the ids and cosines of the nearest live entries other than itself."""


def read_truth(store: Store, index: Index) -> Truth:
    queries = store.table(index.template.queries).with_row_index("query")
    found: dict[int, tuple[np.ndarray, np.ndarray]] = {}
    if index.shards:
        rows = pl.concat(
            store.table(shard.neighbours).with_columns(shard=pl.lit(shard.index.path)) for shard in index.shards
        )
        if index.tombstones:
            rows = rows.join(store.table(index.tombstones), on=["shard", "id"], how="anti")
        rows = rows.join(queries.select("query", "id"), on=["query", "id"], how="anti").sort("score", descending=True)
        grouped = rows.group_by("query").agg(pl.col("id", "score").head(DEPTH))
        found = {query: (np.array(ids), np.array(scores)) for query, ids, scores in grouped.iter_rows()}
    nothing = (np.empty(0, int), np.empty(0))
    return Truth(
        queries["id"].to_numpy(), queries["vector"].to_numpy(), [found.get(at, nothing) for at in range(len(queries))]
    )


def measure(index: ShardedIndex, truth: Truth) -> float:
    if not len(truth.ids):
        return 1.0
    hits = index.search(truth.queries, K + 1)
    right = wanted = 0
    for own, ids, scores, (true_ids, true_scores) in zip(
        truth.ids, hits.ids, hits.scores, truth.neighbours, strict=True
    ):
        if k := min(K, len(true_ids)):
            bar, others = true_scores[k - 1], (ids != own) & (ids >= 0)
            good = np.isin(ids[others][:K], true_ids[true_scores >= bar - _TIE])
            if bar > _COPY:
                good |= scores[others][:K] >= bar - _COPY_TIE
            right, wanted = right + min(k, int(good.sum())), wanted + k
    return right / wanted if wanted else 1.0


def tune(index: ShardedIndex, truth: Truth, target: float, start: int = 1) -> int:
    """The least nprobe from `start` that reaches the target or, failing that, nearly the best there is."""
    most = max((shard.most_effort for shard in index.shards), default=1)
    reached: dict[int, float] = {}
    margin = _SAFETY * (1 - target)
    index.nprobe = min(start, most)
    while True:
        reached[index.nprobe] = measure(index, truth) if most > 1 else 1.0
        if reached[index.nprobe] >= target + margin:
            return index.nprobe
        if index.nprobe == most:
            return min(nprobe for nprobe, recall in reached.items() if recall >= max(reached.values()) - margin)
        index.nprobe = min(most, max(index.nprobe + 1, round(index.nprobe * 1.25)))
