"""Losses over tuples of unit descriptors: (tuples, 2 + negatives, channels), query then positive."""

import torch
from torch import Tensor


def contrastive(tuples: Tensor, margin: float) -> Tensor:
    squared = _squared_distances(tuples)
    shortfall = (margin - squared[:, 1:].clamp(min=1e-12).sqrt()).clamp(min=0)
    return (squared[:, 0] + shortfall.square().sum(1)) / 2


def triplet(tuples: Tensor, margin: float) -> Tensor:
    squared = _squared_distances(tuples)
    return (squared[:, :1] - squared[:, 1:] + margin).clamp(min=0).sum(1)


def tuple_loss(name: str, tuples: Tensor, margin: float) -> Tensor:
    """The sum over the tuples."""
    parts = {"contrastive": [contrastive], "triplet": [triplet], "both": [contrastive, triplet]}[name]
    return torch.stack([loss(tuples, margin) for loss in parts]).sum()


def _squared_distances(tuples: Tensor) -> Tensor:
    return (tuples[:, :1] - tuples[:, 1:]).square().sum(-1)
