"""A network's architecture as plain data, readable without importing torch."""

from dataclasses import dataclass
from typing import Literal

from agem.images.shapes import Preprocessing

Pooling = Literal["attention", "gem", "mac", "spoc", "class"]
Attention = Literal["full", "light"]

RESNETS = ("resnet18", "resnet50", "resnet101")
DEFAULT_BACKBONE = "vit_base_patch14_reg4_dinov2"
_DEFAULT_TAGS = {"resnet18": "a1_in1k", "resnet50": "tv_in1k", "resnet101": "tv_in1k"}


@dataclass(frozen=True)
class Architecture:
    backbone: str
    pooling: Pooling = "attention"
    attention: Attention = "full"
    patch: int = 0
    """A transformer's patch size; 0 for a convolutional network."""
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    local_projection: bool = False
    projection: bool = False
    learned_whitening: bool = False
    """These three are the extra layers that a cirtorch checkpoint may have."""

    def default_preprocessing(self) -> Preprocessing:
        if self.patch:
            return Preprocessing(size=322, patch=self.patch)
        return Preprocessing(size=1024, scales=(1.0, 0.5**0.5, 0.5))


def default_weights(backbone: str) -> str | None:
    """The hub name for a ResNet. timm knows the others'."""
    return f"timm/{backbone}.{_DEFAULT_TAGS[backbone]}" if backbone in RESNETS else None
