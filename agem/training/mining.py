"""An epoch's tuples: matching pairs, each with its hardest negatives."""

from collections import defaultdict

import numpy as np

from agem.training.data import Split
from agem.training.recipe import Recipe


def draw_pairs(split: Split, recipe: Recipe, rng: np.random.Generator) -> np.ndarray:
    """(pairs, 2) photo indices. Without labels, each photo is paired with itself."""
    if split.photos.pairs is not None:
        given = np.array(split.photos.pairs)
        return rng.permutation(given[np.isin(given, split.training).all(1)])[: recipe.pairs]
    if split.photos.labels is None:
        return np.repeat(rng.permutation(split.training)[: recipe.pairs, None], 2, axis=1)
    members = defaultdict(list)
    for index in rng.permutation(split.training):
        members[split.labels[index]].append(index)
    # Two photos serve as each other's positive in one batch, which halves the forward passes.
    couples = np.array(
        [(group[at - 1], group[at]) for group in members.values() if len(group) > 1 for at in range(0, len(group), 2)]
    )
    couples = rng.permutation(couples)
    return np.stack([couples, couples[:, ::-1]], axis=1).reshape(-1, 2)[: recipe.pairs]


def hardest_negatives(
    similarities: np.ndarray, query_labels: np.ndarray, pool_labels: np.ndarray, count: int, one_per_label: bool
) -> np.ndarray:
    """(queries, count) positions in the pool. If there are too few candidates, they repeat."""
    chosen = np.empty((len(similarities), count), dtype=int)
    for row, (scores, label) in enumerate(zip(similarities, query_labels, strict=True)):
        order = np.argsort(-scores, kind="stable")
        order = order[pool_labels[order] != label]
        if one_per_label:
            order = order[np.sort(np.unique(pool_labels[order], return_index=True)[1])]
        chosen[row] = np.resize(order[:count], count)
    return chosen


def draw_pool(split: Split, recipe: Recipe, rng: np.random.Generator) -> np.ndarray:
    """Candidate negatives, from at least two labels."""
    shuffled = rng.permutation(split.training)
    other = shuffled[split.labels[shuffled] != split.labels[shuffled[0]]][0]
    return np.union1d(shuffled[: recipe.pool], [other])
