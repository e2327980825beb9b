"""What every network shares, and the three steps that each family fills in."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from agem.model import pooling
from agem.model.spec import Architecture


class Network(nn.Module):
    """`pool(body(stem(pixels)))`.

    The body holds nearly all the arithmetic and has no shape-dependent control flow, so it is the
    part that is cast to low precision, compiled or converted. Stem and pool stay in fp32.
    """

    backbone: nn.Module
    attention: nn.Module | None
    channels: int
    mean: Tensor
    std: Tensor
    fixed_p: float | None = None

    def __init__(self, architecture: Architecture, p: float) -> None:
        super().__init__()
        self.architecture = architecture
        self.p = nn.Parameter(torch.tensor(float(p)))
        for name in ("mean", "std"):
            values = torch.tensor(getattr(architecture, name), device="cpu").view(3, 1, 1)
            self.register_buffer(name, values * 255, persistent=False)

    def add_projections(self) -> None:
        def linear(wanted: bool) -> nn.Linear | None:
            return nn.Linear(self.channels, self.channels) if wanted else None

        self.local_projection = linear(self.architecture.local_projection)
        self.projection = linear(self.architecture.projection)
        self.learned_whitening = linear(self.architecture.learned_whitening)

    def drop_learned_whitening(self) -> None:
        self.architecture, self.learned_whitening = replace(self.architecture, learned_whitening=False), None

    def stem(self, pixels: Tensor) -> Tensor:
        """From (batch, 3, height, width) in 0..255 to the body's input."""
        return (pixels - self.mean) / self.std

    def features(self, stemmed: Tensor) -> tuple[Tensor, ...]:
        """All that the backbone gives the head. Head-only training caches this."""
        raise NotImplementedError

    def attend(self, *features: Tensor) -> tuple[Tensor, ...]:
        """The heavy part of the head."""
        return features

    def body(self, stemmed: Tensor) -> tuple[Tensor, ...]:
        return self.attend(*self.features(stemmed))

    def pool(self, *outputs: Tensor) -> Tensor:
        """Unit descriptors from the body's outputs."""
        raise NotImplementedError

    def attention_map(self, pixels: Tensor) -> Tensor:
        """For one photo, the weight of each (row, column) in its descriptor."""
        raise NotImplementedError

    def attention_spread(self, pixels: Tensor) -> float | None:
        """How much the attention varies over one photo, relative to its mean."""
        return None

    def forward(self, pixels: Tensor) -> Tensor:
        return self.pool(*self.body(self.stem(pixels)))

    @property
    def attention_trained(self) -> bool:
        return False

    @property
    def exponent(self) -> Tensor | float:
        return self.p if self.fixed_p is None else self.fixed_p

    @property
    def scale_exponent(self) -> float:
        signed = self.architecture.patch or self.architecture.projection
        return float(self.exponent) if self.architecture.pooling in ("gem", "attention") and not signed else 1.0

    def pool_cells(self, cells: Tensor) -> Tensor:
        """Unweighted pooling of (batch, positions, channels)."""
        if self.local_projection:
            cells = self.local_projection(cells.float())
        match self.architecture.pooling:
            case "mac":
                pooled = pooling.mac(cells)
            case "spoc":
                pooled = pooling.spoc(cells)
            case _:
                pooled = pooling.gem(cells, self.exponent)
        pooled = normalize(pooled, dim=-1)
        return normalize(self.projection(pooled), dim=-1) if self.projection else pooled

    def combine(self, per_scale: list[Tensor]) -> Tensor:
        combined = pooling.combine_scales(torch.stack(per_scale), self.scale_exponent)
        return normalize(self.learned_whitening(combined), dim=-1) if self.learned_whitening else combined

    def freeze(self, dtype: torch.dtype, keep_attention: bool = False) -> None:
        """Rewrite in place for inference alone. A neutral attention branch may be dropped."""
        self.eval().requires_grad_(False)
        self.fixed_p = float(self.p)  # a plain 3.0 is two multiplications, a tensor a full power
        for module in self.heavy_modules():
            module.to(dtype)

    def heavy_modules(self) -> Iterator[nn.Module]:
        """The modules that `body` runs."""
        yield self.backbone


class Body(nn.Module):
    """A network's body as a module of its own, for compilers and converters."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, stemmed: Tensor) -> tuple[Tensor, ...]:
        return self.network.body(stemmed)
