"""The `train` section of the config. A plain dataclass, so that training needs no pydantic."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

OWN_PHOTOS = "source"


def _bounded(default: object, **bounds: float) -> Any:
    return field(default=default, metadata=bounds)


@dataclass(frozen=True)
class Recipe:
    __pydantic_config__: ClassVar[dict[str, Any]] = {"extra": "forbid", "allow_inf_nan": False}

    data: str | None = None
    mode: Literal["auto", "head", "full"] = "auto"
    loss: Literal["contrastive", "triplet", "both"] = "contrastive"
    margin: float = _bounded(0.7, gt=0)
    negatives: int = _bounded(5, ge=1)
    pairs: int = _bounded(2000, ge=1)
    pool: int = _bounded(20_000, ge=2)
    batch: int = _bounded(32, ge=1)
    epochs: int = _bounded(100, ge=1)
    patience: int = _bounded(3, ge=1)
    min_gain: float = _bounded(0.01, ge=0)
    backbone_rate: float = _bounded(1e-5, ge=0)
    attention_rate: float = _bounded(1e-3, ge=0)
    p_rate: float = _bounded(1e-4, ge=0)
    weight_decay: float = _bounded(1e-4, ge=0)
    clip: float = _bounded(5.0, gt=0)
    size: int | None = _bounded(None, ge=32)
    crop: float = _bounded(0.8, gt=0, le=1)
    flip: bool = True
    jitter: float = _bounded(0.2, ge=0, lt=1)
    occlusion: float = _bounded(0.0, ge=0, le=1)
    cached_views: int = _bounded(2, ge=1)
    mixed_precision: bool = True
    validation: float = _bounded(0.25, gt=0, lt=1)
    seed: int = _bounded(0, ge=0)
