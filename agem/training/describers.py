"""Differentiable descriptors of training photos: through the whole network, or from cached features."""

import copy
import random
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch
from PIL import Image, ImageOps
from torch import Tensor

from agem import progress
from agem.concurrency import ahead, cpu_count
from agem.errors import UsageError
from agem.extraction.extractor import to_pixels
from agem.images import views
from agem.images.loader import load
from agem.images.shapes import Preprocessing
from agem.model.network import Network
from agem.training.data import Photos
from agem.training.recipe import Recipe

PLAIN, ALTERED = 0, -1


class View(NamedTuple):
    photo: int
    variant: int
    """PLAIN, ALTERED (cropped and occluded, for validation), or the number of an augmentation."""


def render(photos: Photos, view: View, fit: Preprocessing, recipe: Recipe) -> Image.Image:
    """The same view always gives the same picture, whichever thread or run asks for it."""
    if view.variant == PLAIN:
        return photos.picture(view.photo, fit)
    rng = random.Random(f"{recipe.seed} {photos.names[view.photo]} {view.variant}")
    picture = photos.picture(view.photo, replace(fit, step=1))
    size = fit.fit(picture.size, picture.size)
    if view.variant == ALTERED:
        return load(views.occlusion(views.crop(picture, rng, (0.5, 0.7)), rng), fit)
    if photos.labels is None:  # the two views are all that a pair has to teach, so they differ more
        picture = views.perspective(views.crop(picture, rng, (0.4, 1)), rng)
    picture = views.crop(picture, rng, (recipe.crop, 1)).resize(size, Image.Resampling.BILINEAR)
    if recipe.flip and rng.random() < 0.5:
        picture = ImageOps.mirror(picture)
    if rng.random() < recipe.occlusion:
        picture = views.occlusion(picture, rng)
    return views.light(picture, rng, recipe.jitter)


class FullDescriber:
    """Runs the whole network. Views of one shape share a forward pass."""

    batch_size = 8

    def __init__(
        self, network: Network, photos: Photos, fit: Preprocessing, recipe: Recipe, dtype: torch.dtype
    ) -> None:
        self.network, self.photos, self.fit, self.recipe, self.dtype = network, photos, fit, recipe, dtype
        self.device = network.p.device

    def augmentation(self, epoch: int) -> int:
        return epoch

    def describe(self, wanted: Sequence[View]) -> Tensor:
        inputs = list(self.inputs(wanted))
        groups = defaultdict(list)
        for position, tensors in enumerate(inputs):
            groups[tensors[0].shape].append(position)
        size = self.batch_size
        batches = [group[at : at + size] for group in groups.values() for at in range(0, len(group), size)]
        # One autocast block, so that each weight is cast once; pooling leaves it for fp32.
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            outputs = [
                self.run(*(_joined(parts, self.device) for parts in zip(*(inputs[at] for at in batch), strict=True)))
                for batch in batches
            ]
        described = torch.cat([self.network.pool(*output) for output in outputs])
        return described[torch.tensor([at for batch in batches for at in batch]).argsort()]

    @torch.no_grad()
    def describe_many(self, wanted: Sequence[View]) -> Tensor:
        return torch.cat([self.describe(wanted[at : at + 64]) for at in range(0, len(wanted), 64)]).cpu()

    def inputs(self, wanted: Iterable[View]) -> Iterator[tuple[Tensor, ...]]:
        return ahead(lambda view: (to_pixels(render(self.photos, view, self.fit, self.recipe)),), wanted, cpu_count())

    def run(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return self.network.body(self.network.stem(inputs[0]))


class HeadDescriber(FullDescriber):
    """Runs the backbone once for each view, keeps its features on disk, and then runs only the head."""

    batch_size = 16

    def augmentation(self, epoch: int) -> int:
        return 1 + epoch % self.recipe.cached_views

    @torch.no_grad()
    def fill(self, folder: Path, wanted: Sequence[View]) -> None:
        self._folder = folder
        backbone = copy.deepcopy(self.network)
        backbone.freeze(self.dtype, keep_attention=True)
        with progress.track("Caching features", len(wanted), "views") as advance:
            for view, (pixels,) in zip(wanted, super().inputs(wanted), strict=True):
                features = backbone.features(backbone.stem(pixels.to(self.device)).to(self.dtype))
                if (
                    view == wanted[0]
                    and (needed := len(wanted) * sum(part.nbytes for part in features)) > shutil.disk_usage(folder).free
                ):
                    raise UsageError(
                        f"head-only training needs about {needed / 1e9:.0f} GB in {folder.parent} for its features: "
                        "point TMPDIR at a larger disk, or set train.mode=full"
                    )
                stored = {str(at): _as_stored(part).cpu().clone() for at, part in enumerate(features)}
                safetensors.torch.save_file(stored, self._file(view))
                advance(1)

    def inputs(self, wanted: Iterable[View]) -> Iterator[tuple[Tensor, ...]]:
        for view in wanted:
            parts = (part for _, part in sorted(safetensors.torch.load_file(self._file(view)).items()))
            yield tuple(part.permute(0, 3, 1, 2) if part.ndim == 4 else part for part in parts)

    def run(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return self.network.attend(*inputs)

    def _file(self, view: View) -> Path:
        return self._folder / f"{view.photo}.{view.variant}.safetensors"


def _as_stored(features: Tensor) -> Tensor:
    return (features.permute(0, 2, 3, 1) if features.ndim == 4 else features).contiguous()


def _joined(parts: Sequence[Tensor], device: torch.device) -> Tensor:
    batch = torch.cat(list(parts)).to(device)
    return batch.contiguous(memory_format=torch.channels_last) if batch.ndim == 4 else batch
