"""AGeM on a vision transformer: the class token's self-attention weights GeM over the patches."""

from collections.abc import Iterator

import timm
import torch
from timm.models import VisionTransformer
from torch import Tensor, nn
from torch.nn.functional import normalize

from agem.model import pooling
from agem.model.network import Network
from agem.model.spec import Architecture

# Untrained, a larger share of pooled patches only dilutes the class token (docs/accuracy.md).
INITIAL_PATCH_SHARE = 0.25
_CACHED_GRIDS = 64


class PatchAttention(nn.Module):
    """Trainable corrections: to the weight of each patch, of each channel, and of the patches in all."""

    def __init__(self, channels: int, light: bool) -> None:
        super().__init__()
        hidden = channels // (16 if light else 2)
        self.hidden = nn.Sequential(nn.Linear(channels, hidden), nn.GELU())
        self.saliency = nn.Linear(hidden, 1, bias=False)
        self.gate = nn.Linear(hidden, channels)
        self.log_share = nn.Parameter(torch.zeros(()))
        for parameter in self._corrections():
            nn.init.zeros_(parameter)

    def weights(self, patches: Tensor, self_attention: Tensor) -> Tensor:
        return (self_attention.clamp(min=1e-12).log() + self.saliency(self.hidden(patches))[..., 0]).softmax(-1)

    def gated(self, token: Tensor) -> Tensor:
        return token * 2 * self.gate(self.hidden(token)).sigmoid()

    @property
    def share(self) -> Tensor:
        return INITIAL_PATCH_SHARE * self.log_share.exp()

    @property
    def trained(self) -> bool:
        return any(bool(parameter.any()) for parameter in self._corrections())

    def _corrections(self) -> list[nn.Parameter]:
        return [*self.saliency.parameters(), *self.gate.parameters(), self.log_share]


class TransformerAGeM(Network):
    backbone: VisionTransformer
    attention: PatchAttention | None

    def __init__(self, architecture: Architecture, p: float) -> None:
        super().__init__(architecture, p)
        self.backbone = timm.create_model(
            architecture.backbone, num_classes=0, global_pool="token", dynamic_img_size=True
        )
        self.channels = self.backbone.embed_dim
        attends, light = architecture.pooling == "attention", architecture.attention == "light"
        self.attention = PatchAttention(self.channels, light) if attends else None
        self.add_projections()
        self._positions: dict[tuple[int, int], Tensor] = {}

    def stem(self, pixels: Tensor) -> Tensor:
        patches = self.backbone.patch_embed(super().stem(pixels))
        if self.fixed_p is None:
            return self.backbone._pos_embed(patches)
        # Frozen, the resampled positions of a grid never change, and cost more than the embedding.
        grid = (patches.shape[1], patches.shape[2])
        if (positions := self._positions.get(grid)) is None:
            positions = self.backbone._pos_embed(torch.zeros_like(patches[:1]))
            if len(self._positions) < _CACHED_GRIDS:
                self._positions[grid] = positions
        tokens = positions.repeat(len(patches), 1, 1)
        tokens[:, self.backbone.num_prefix_tokens :] += patches.flatten(1, 2)
        return tokens

    def features(self, stemmed: Tensor) -> tuple[Tensor, ...]:
        """The final tokens, and each head's logits from the class token to every token."""
        *blocks, last = self.backbone.blocks
        tokens = self.backbone.norm_pre(stemmed)
        for block in blocks:
            tokens = block(tokens)
        unit = last.attn
        query, key, _ = unit.qkv(last.norm1(tokens)).unflatten(-1, (3, unit.num_heads, -1)).unbind(2)
        logits = (unit.q_norm(query[:, :1]) * unit.k_norm(key)).sum(-1) * unit.scale
        return self.backbone.norm(last(tokens)), logits

    def pool(self, *outputs: Tensor) -> Tensor:
        token, patches, weights = self._read(*outputs)
        if self.attention is None:
            return normalize(token, dim=-1) if self.architecture.pooling == "class" else self.pool_cells(patches)
        pooled = normalize(pooling.gem(patches, self.exponent, weights), dim=-1)
        return normalize(normalize(self.attention.gated(token), dim=-1) + self.attention.share * pooled, dim=-1)

    def attention_map(self, pixels: Tensor) -> Tensor:
        weights = self._read(*self.body(self.stem(pixels)))[2]
        return weights[0].view([side // self.architecture.patch for side in pixels.shape[-2:]])

    @property
    def attention_trained(self) -> bool:
        return self.attention is not None and self.attention.trained

    def attention_spread(self, pixels: Tensor) -> float | None:
        weights = self.attention_map(pixels)
        return None if self.attention is None else float(weights.std(correction=0) / weights.mean())

    def heavy_modules(self) -> Iterator[nn.Module]:
        yield from (self.backbone.norm_pre, self.backbone.blocks, self.backbone.norm)

    def _read(self, *outputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        tokens, logits = (output.float() for output in outputs)
        first = self.backbone.num_prefix_tokens
        patches, weights = tokens[:, first:], logits[:, first:].softmax(1).mean(2)
        if self.attention is not None:
            weights = self.attention.weights(patches, weights)
        return tokens[:, 0], patches, weights
