"""The training loop: mine, step, validate, checkpoint."""

import json
import math
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from agem import progress
from agem.errors import UsageError
from agem.extraction import hardware
from agem.extraction.extractor import to_pixels
from agem.images.shapes import Preprocessing
from agem.model.network import Network
from agem.training import mining
from agem.training.data import Split
from agem.training.describers import ALTERED, PLAIN, FullDescriber, HeadDescriber, View, render
from agem.training.history import Epoch
from agem.training.losses import tuple_loss
from agem.training.recipe import Recipe
from agem.training.validation import query_precisions

_DEFAULT_SIZE = 512
_SHAPE_STEP = 32
_TUPLES_AT_ONCE = {"head": 32, "cpu": 2, "cuda": 8}


class Trainer:
    """All randomness comes from the seed and the epoch, so a resumed run repeats an unbroken one."""

    def __init__(
        self, network: Network, split: Split, served: Preprocessing, recipe: Recipe, device: str = "auto"
    ) -> None:
        self.split, self.recipe = split, recipe
        self.device = hardware.choose_device(device)
        self.head_only = recipe.mode == "head" or (recipe.mode == "auto" and self.device.type == "cpu")
        # Always in eval mode: BatchNorm statistics stay frozen.
        self.network = network.eval().to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.fit = replace(served, size=recipe.size or min(_DEFAULT_SIZE, served.size), scales=(1.0,), step=_SHAPE_STEP)
        dtype = hardware.choose_dtype("auto" if recipe.mixed_precision else "fp32", self.device)
        self.describer = (HeadDescriber if self.head_only else FullDescriber)(
            network, split.photos, self.fit, recipe, dtype
        )
        self.optimiser = torch.optim.Adam(self._parameter_groups(), fused=True)
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=dtype == torch.float16)
        self.epochs: list[Epoch] = []
        self._best: dict[str, Tensor] = {}

    def run(self, resume: bytes | None = None, save: Callable[[bytes], None] | None = None) -> None:
        """Train until the recipe says to stop, and leave the best epoch's weights in the network."""
        with self.prepared():
            if resume:
                self._restore(resume)
            else:
                self._calibrate_attention()
                self._record(None, time.perf_counter())
            while not self._finished():
                started = time.perf_counter()
                self._record(self.train_epoch(len(self.epochs)), started)
                if save:
                    save(self._checkpoint())
        self.network.load_state_dict(self._best, strict=False)

    @property
    def best(self) -> Epoch:
        """Where plain queries tie, as they do for a strong model, altered ones decide."""
        return max(self.epochs, key=lambda epoch: (epoch.val_map, epoch.altered_map))

    @contextmanager
    def prepared(self) -> Iterator[None]:
        with tempfile.TemporaryDirectory(prefix="agem-features-") as folder:
            if isinstance(self.describer, HeadDescriber):
                count = self.recipe.cached_views
                wanted = [
                    View(photo, variant) for photo in self.split.training.tolist() for variant in range(count + 1)
                ]
                self.describer.fill(Path(folder), wanted + self._held_out(PLAIN) + self._held_out(ALTERED))
            yield

    def train_epoch(self, number: int) -> float | None:
        """The mean loss of a tuple, or None as soon as it is not finite."""
        tuples, total = self.mine(number), 0.0
        with progress.track(f"Epoch {number}", len(tuples), "tuples") as advance:
            for start in range(0, len(tuples), self.recipe.batch):
                batch = tuples[start : start + self.recipe.batch]
                total += self.step(batch)
                if not math.isfinite(total):
                    return None
                advance(len(batch))
        return total / len(tuples)

    def mine(self, number: int) -> list[list[View]]:
        rng, split = np.random.default_rng([self.recipe.seed, number]), self.split
        pairs, pool = mining.draw_pairs(split, self.recipe, rng), mining.draw_pool(split, self.recipe, rng)
        photos = np.union1d(pairs[:, 0], pool)
        described = self.describer.describe_many([View(photo, PLAIN) for photo in photos.tolist()]).numpy()
        similarities = described[np.searchsorted(photos, pairs[:, 0])] @ described[np.searchsorted(photos, pool)].T
        negatives = mining.hardest_negatives(
            similarities, split.labels[pairs[:, 0]], split.labels[pool], self.recipe.negatives, not split.few_labels
        )
        variant = self.describer.augmentation(number)
        return [
            [View(query, variant), *(View(photo, variant if split.photos.labels else PLAIN) for photo in others)]
            for query, *others in np.hstack([pairs, pool[negatives]]).tolist()
        ]

    def step(self, tuples: Sequence[Sequence[View]]) -> float:
        """One update, by accumulation. A view that several tuples share goes through the network once."""
        at_once, total = _TUPLES_AT_ONCE["head" if self.head_only else self.device.type], 0.0
        self.optimiser.zero_grad()
        for start in range(0, len(tuples), at_once):
            chunk = tuples[start : start + at_once]
            positions = {view: at for at, view in enumerate(dict.fromkeys(view for row in chunk for view in row))}
            described = self.describer.describe(list(positions))
            # A product with one-hot rows: the gradient of plain indexing sums in no fixed order.
            members = nn.functional.one_hot(torch.tensor([[positions[view] for view in row] for row in chunk]))
            loss = tuple_loss(self.recipe.loss, members.to(described) @ described, self.recipe.margin)
            self.scaler.scale(loss / len(tuples)).backward()
            total += loss.item()
        if math.isfinite(total):
            self.scaler.unscale_(self.optimiser)
            nn.utils.clip_grad_norm_(self.network.parameters(), self.recipe.clip)
            self.scaler.step(self.optimiser)
            self.scaler.update()
            self.network.p.data.clamp_(1, 10)
        return total

    def _parameter_groups(self) -> list[dict[str, object]]:
        network, recipe = self.network, self.recipe
        if self.head_only and network.architecture.pooling not in ("attention", "gem"):
            raise UsageError(f"{network.architecture.pooling} pooling has no head to train: set train.mode=full")
        attention = list(network.attention.parameters()) if network.attention else []
        head = {id(parameter) for parameter in [*attention, network.p]}
        rest = [parameter for parameter in network.parameters() if id(parameter) not in head]
        for parameter in rest:
            parameter.requires_grad_(not self.head_only)
        return [
            {"params": [] if self.head_only else rest, "lr": recipe.backbone_rate, "weight_decay": recipe.weight_decay},
            {"params": attention, "lr": recipe.attention_rate, "weight_decay": recipe.weight_decay},
            {"params": [network.p], "lr": recipe.p_rate},
        ]

    @torch.no_grad()
    def _calibrate_attention(self) -> None:
        """Give a fresh attention branch's BatchNorms the statistics of real features, once."""
        if self.network.attention is None or self.network.attention_trained:
            return
        norms = [module for module in self.network.attention.modules() if isinstance(module, nn.BatchNorm2d)]
        sample = [View(photo, PLAIN) for photo in self.split.training[:: 1 + len(self.split.training) // 32].tolist()]
        for norm in norms:
            seen: list[Tensor] = []
            hook = norm.register_forward_pre_hook(
                lambda _, inputs, seen=seen: seen.append(inputs[0].transpose(0, 1).flatten(1))
            )
            self.describer.describe_many(sample)
            hook.remove()
            norm.running_var, norm.running_mean = torch.var_mean(torch.cat(seen, 1).float(), 1)

    def _held_out(self, variant: int) -> list[View]:
        return [View(photo, variant) for photo in self.split.validation.tolist()]

    @torch.no_grad()
    def _record(self, loss: float | None, started: float) -> None:
        plain, altered = (self.describer.describe_many(self._held_out(kind)).numpy() for kind in (PLAIN, ALTERED))
        pixels = to_pixels(render(self.split.photos, self._held_out(PLAIN)[0], self.fit, self.recipe))
        spread = self.network.attention_spread(pixels.to(self.device))
        epoch = Epoch(
            number=len(self.epochs),
            loss=loss,
            val_map=float(query_precisions(self.split, plain if self.split.photos.labels else altered, plain).mean()),
            altered_map=float(query_precisions(self.split, altered, plain).mean()),
            p=float(self.network.p.nan_to_num()),
            similarity=float(np.nan_to_num(plain @ plain.T)[np.triu_indices(len(plain), 1)].mean()),
            attention_spread=spread if spread is None or math.isfinite(spread) else None,
            seconds=time.perf_counter() - started,
        )
        self.epochs.append(epoch)
        if self.best is epoch:
            self._best = {name: value.clone() for name, value in self._changing().items()}

    def _finished(self) -> bool:
        last, recipe = self.epochs[-1], self.recipe
        if last.number >= recipe.epochs or (last.number and last.loss is None):
            return True
        earlier = self.epochs[: -recipe.patience]
        return bool(earlier) and self.best.val_map <= max(epoch.val_map for epoch in earlier) + recipe.min_gain

    def _changing(self) -> dict[str, Tensor]:
        state = self.network.state_dict()
        return {name: value for name, value in state.items() if not (self.head_only and name.startswith("backbone."))}

    def _checkpoint(self) -> bytes:
        notes = {"epochs": [asdict(epoch) for epoch in self.epochs], "scaler": self.scaler.state_dict()}
        tensors = {"notes/json": torch.frombuffer(bytearray(json.dumps(notes).encode()), dtype=torch.uint8)}
        groups = {"now": self._changing(), "best": self._best, **self.optimiser.state_dict()["state"]}
        for group, values in groups.items():
            tensors |= {f"{group}/{name}": value.cpu().contiguous() for name, value in values.items()}
        return safetensors.torch.save(tensors)

    def _restore(self, checkpoint: bytes) -> None:
        groups: dict[str, dict[str, Tensor]] = {}
        for key, value in safetensors.torch.load(checkpoint).items():
            group, name = key.split("/")
            groups.setdefault(group, {})[name] = value.clone(
                memory_format=torch.channels_last if value.ndim == 4 else torch.contiguous_format
            )
        notes = json.loads(groups.pop("notes")["json"].numpy().tobytes())
        self.epochs, self._best = [Epoch(**epoch) for epoch in notes["epochs"]], groups.pop("best")
        self.network.load_state_dict(groups.pop("now"), strict=False)
        self.scaler.load_state_dict(notes["scaler"])
        self.optimiser.load_state_dict(
            self.optimiser.state_dict() | {"state": {int(at): state for at, state in groups.items()}}
        )
