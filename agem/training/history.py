"""What each epoch measured, and the usual failures that show in it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

_UNIFORM_SPREAD = 1e-3
_COLLAPSED_SIMILARITY = 0.999
_OSCILLATION_WINDOW = 6


@dataclass(frozen=True)
class Epoch:
    number: int
    """0 is the model before training."""
    loss: float | None
    """None before training, and when it was not finite."""
    val_map: float
    altered_map: float
    """With cropped and occluded queries."""
    p: float
    similarity: float
    """The mean cosine between held-out photos."""
    attention_spread: float | None
    """How much the attention varies over a photo, relative to its mean."""
    seconds: float


def diagnose(epochs: Sequence[Epoch]) -> list[str]:
    last, findings = epochs[-1], []
    losses = [epoch.loss for epoch in epochs[1:] if epoch.loss is not None and math.isfinite(epoch.loss)]
    if len(losses) < len(epochs) - 1:
        findings.append(f"non-finite loss in epoch {last.number}: lower the rates, or turn off mixed precision")
    elif _oscillates(losses[-_OSCILLATION_WINDOW:]):
        findings.append("oscillating loss: lower the rates, or raise train.batch")
    if last.similarity > _COLLAPSED_SIMILARITY:
        findings.append("collapsed descriptors: every photo looks alike; lower the rates, or raise the margin")
    if last.number and last.attention_spread is not None and last.attention_spread < _UNIFORM_SPREAD:
        findings.append("uniform attention: it weights every position alike; check train.attention_rate")
    return findings


def _oscillates(losses: Sequence[float]) -> bool:
    """Swings of over a tenth, changing direction nearly every epoch."""
    steps = [after - before for before, after in pairwise(losses)]
    turns = sum(a * b < 0 and min(abs(a), abs(b)) > 0.1 * max(losses) for a, b in pairwise(steps))
    return turns >= 3
