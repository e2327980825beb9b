"""The revisited protocol: Easy, Medium and Hard, from where each database photo was ranked."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from agem import metrics
from agem.errors import UsageError
from agem.store.manifest import Record

# For each setup: what is positive, and what is ignored.
SETUPS = {
    "easy": (("easy",), ("junk", "hard")),
    "medium": (("easy", "hard"), ("junk",)),
    "hard": (("hard",), ("junk", "easy")),
}
KAPPAS = (1, 5, 10)
RECALLS = np.linspace(0.05, 1, 20)


@dataclass(frozen=True)
class Judgement:
    """One query's labels, as indices into the database."""

    easy: np.ndarray
    hard: np.ndarray
    junk: np.ndarray

    def among(self, kinds: Sequence[str]) -> np.ndarray:
        return np.unique(np.concatenate([getattr(self, kind) for kind in kinds]))


class Scores(Record):
    summary: dict[str, dict[str, float | None]]
    """By setup: map, mp@1, mp@5 and mp@10. None where no query has a positive."""
    precisions: dict[str, list[float | None]]
    """By setup: the AP of each query."""
    curves: dict[str, list[float]]
    """By setup: the mean precision at each of RECALLS."""

    def map(self, setup: str = "medium") -> float | None:
        return self.summary[setup]["map"]

    def per_query(self, setup: str = "medium") -> np.ndarray:
        return np.array(self.precisions[setup], dtype=float)


def score(positions: np.ndarray, judgements: Sequence[Judgement]) -> Scores:
    """`positions` is (queries, database): each photo's rank from 0, or infinity if it never came back."""
    summary, precisions, curves = {}, {}, {}
    for setup, (positive, ignored) in SETUPS.items():
        ranks = [
            _ranks(row, judged.among(positive), judged.among(ignored))
            for row, judged in zip(positions, judgements, strict=True)
        ]
        scored = [found for found in ranks if len(found)]
        precisions[setup] = [metrics.average_precision(found) if len(found) else None for found in ranks]
        summary[setup] = {"map": _mean([value for value in precisions[setup] if value is not None])} | {
            f"mp@{k}": _mean([metrics.precision_at(found, k) for found in scored]) for k in KAPPAS
        }
        curves[setup] = (
            np.mean([metrics.precision_curve(found, RECALLS) for found in scored], 0).tolist() if scored else []
        )
    return Scores(summary=summary, precisions=precisions, curves=curves)


def positions_from_ranks(ranks: np.ndarray, queries: int, database: int) -> np.ndarray:
    """From rows of database indices, best first. Indices past the database are distractors; -1 pads."""
    if ranks.ndim != 2 or not np.issubdtype(ranks.dtype, np.integer):
        raise UsageError(f"rankings must be a 2-D array of database indices, not {ranks.dtype} of shape {ranks.shape}")
    if len(ranks) != queries:
        hint = ": transpose it" if ranks.shape[1] == queries else ""
        raise UsageError(f"rankings of shape {ranks.shape} need one row for each of the {queries} queries{hint}")
    if ranks.shape[1] == database and ranks.min() == 1 and ranks.max() == database:
        raise UsageError("the rankings count from 1; database indices count from 0")
    positions = np.full((queries, database), np.inf)
    for query, row in enumerate(ranks):
        row = row[row >= 0]
        if len(np.unique(row)) < len(row):
            raise UsageError(f"row {query} of the rankings names a photo twice")
        positions[query, row[row < database]] = np.flatnonzero(row < database)
    return positions


def _ranks(positions: np.ndarray, positive: np.ndarray, ignored: np.ndarray) -> np.ndarray:
    ranks = np.sort(positions[positive])
    return ranks - np.searchsorted(np.sort(positions[ignored]), ranks)


def _mean(values: list[float]) -> float | None:
    return float(np.mean(values)) if values else None
