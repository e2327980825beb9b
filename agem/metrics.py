"""Retrieval measures as the revisited Oxford and Paris protocol defines them.

`ranks` are the sorted positions of a query's positives, from 0, after ignored photos have left the
ranking. A positive that was never returned has rank infinity.
"""

import numpy as np

_RESAMPLES = 2000


def average_precision(ranks: np.ndarray) -> float:
    found = np.arange(len(ranks))
    before = np.where(ranks == 0, 1.0, found / np.maximum(ranks, 1))
    return float(np.mean((before + (found + 1) / (ranks + 1)) / 2))


def precision_at(ranks: np.ndarray, k: int) -> float:
    """k shrinks to the rank of the last positive, so that a perfect ranking always scores 1."""
    depth = min(k, ranks[-1] + 1)
    return float(np.sum(ranks < depth) / depth)


def precision_curve(ranks: np.ndarray, recalls: np.ndarray) -> np.ndarray:
    """The best precision at or beyond each recall."""
    precisions = np.arange(1, len(ranks) + 1) / (ranks + 1)
    envelope = np.maximum.accumulate(precisions[::-1])[::-1]
    return envelope[np.maximum(np.ceil(recalls * len(ranks) - 1e-9).astype(int) - 1, 0)]


def bootstrap_interval(values: np.ndarray) -> tuple[float, float]:
    """95% for the mean over queries. Pass per-query differences for a paired interval."""
    draws = np.random.default_rng(0).integers(len(values), size=(_RESAMPLES, len(values)))
    low, high = np.percentile(values[draws].mean(1), [2.5, 97.5])
    return float(low), float(high)
