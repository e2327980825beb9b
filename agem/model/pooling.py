"""Pooling over positions, always in fp32: x cubed overflows fp16 above 40."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

EPS = 1e-6


def gem(cells: Tensor, p: Tensor | float, weights: Tensor | None = None) -> Tensor:
    """The generalised mean of (batch, positions, channels), with optional weights that sum to 1."""
    powered = cells.float().clamp(min=EPS).pow(p)
    mean = powered.mean(1) if weights is None else (weights.unsqueeze(-1) * powered).sum(1)
    return mean.clamp(min=torch.finfo(torch.float32).tiny).pow(1 / p)


def mac(cells: Tensor) -> Tensor:
    return cells.float().amax(1)


def spoc(cells: Tensor) -> Tensor:
    return cells.float().mean(1)


def combine_scales(descriptors: Tensor, p: float) -> Tensor:
    """The power mean of (scales, batch, channels) unit descriptors. Signed ones take p = 1."""
    return normalize(descriptors.mean(0) if p == 1 else descriptors.pow(p).mean(0).pow(1 / p), dim=-1)
