"""Training against a store: its data, its checkpoints, and the model that comes of it."""

from __future__ import annotations

import base64
import copy
import math
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from agem.concurrency import ahead
from agem.config.schema import Config
from agem.datasets import sfm
from agem.encoders import registry
from agem.encoders.loading import open_network, shared_extractor
from agem.errors import DamagedArtifact, UsageError
from agem.hashing import fingerprint
from agem.images.loader import to_jpeg
from agem.images.shapes import Preprocessing
from agem.sources.labels import TABLE_SUFFIXES, read_labelled
from agem.sources.source import Source, lowest_paths
from agem.store.files import LASTING, Store, work_key
from agem.store.manifest import Artifact, Encoder, Model, Record
from agem.training.data import Photos, Split, split
from agem.training.history import Epoch, diagnose
from agem.training.recipe import OWN_PHOTOS, Recipe
from agem.training.validation import query_precisions

if TYPE_CHECKING:
    from agem.model.network import Network

_OWN_PHOTOS_SAMPLE = 600
_SHOWN_PHOTOS = 4


class TrainingResult(Record):
    model: Model
    mode: str
    training_photos: int
    validation_photos: int
    unreadable: int
    epochs: list[Epoch]
    best_epoch: int
    findings: list[str]
    attention_maps: list[tuple[str, str]]
    """Base64 JPEGs of held-out photos, before and after."""

    @property
    def before(self) -> Epoch:
        return self.epochs[0]

    @property
    def after(self) -> Epoch:
        return self.epochs[self.best_epoch]


@dataclass
class TrainingData:
    photos: Photos
    state: str
    """Changes when the data does."""
    recipe: Recipe

    @cached_property
    def split(self) -> Split:
        return split(self.photos, self.recipe.validation, self.recipe.seed)


def open_data(recipe: Recipe, own: Source | None = None) -> TrainingData:
    if recipe.data == OWN_PHOTOS and own is None:
        raise UsageError(f"train.data={OWN_PHOTOS} has a meaning only in `agem index`")
    source = own if own and recipe.data == OWN_PHOTOS else Source(str(recipe.data))
    if source is own:
        return _unlabelled(source, source.list().files, recipe)
    if not source.url.lower().endswith(TABLE_SUFFIXES) and (published := sfm.read(source.folder, sfm.TRAINING)):
        photos = Photos(published.paths, source.read, published.clusters, published.pairs, published.held_out)
        return TrainingData(photos, fingerprint(asdict(published)), recipe)
    labelled = read_labelled(source.url)
    files = labelled.files.drop_nulls("label")
    if files.is_empty():
        return _unlabelled(labelled.source, labelled.files, recipe)
    photos = Photos(files["path"].to_list(), labelled.source.read, files["label"].to_list())
    return TrainingData(photos, fingerprint(files.write_csv()), recipe)


def train(store: Store, base: Model, data: TrainingData, config: Config, *, again: bool = False) -> TrainingResult:
    """Train once for each base model, recipe and data, resuming from the last epoch that was saved."""
    fit = registry.preprocessing(base, config.extract)
    inputs = (base.fingerprint, asdict(data.recipe), data.state, fit.size)
    key = work_key(LASTING, *inputs)
    if not again and (done := store.recall(key, TrainingResult)):
        return done
    from agem.training.trainer import Trainer

    checkpoints = _Checkpoints(store, work_key(LASTING, "checkpoint", *inputs))
    network = open_network(store, base)
    untrained = copy.deepcopy(network)
    if network.learned_whitening:  # it was fitted to the descriptors that training is about to move
        network.drop_learned_whitening()
    trainer = Trainer(network, data.split, fit, data.recipe, config.extract.device)
    trainer.run(checkpoints.read(), checkpoints.write)
    origin = f"{base.origin}, trained on {data.recipe.data}"
    result = TrainingResult(
        model=registry.register(store, network, origin, trained_here=True) if trainer.best.number else base,
        mode="head only" if trainer.head_only else "full",
        training_photos=len(data.split.training),
        validation_photos=len(data.split.validation),
        unreadable=len(data.split.unreadable),
        epochs=trainer.epochs,
        best_epoch=trainer.best.number,
        findings=diagnose(trainer.epochs),
        attention_maps=_attention_maps(untrained, network, data.split, trainer.fit),
    )
    store.save(f"work/{key}.json", result)
    checkpoints.discard()
    return result


def validation_map(store: Store, encoder: Encoder, data: TrainingData, config: Config) -> float:
    """As the encoder would serve: at its own size and scales, so that any two can be compared."""
    from agem.training.describers import ALTERED, PLAIN, View, render

    held = data.split
    extractor = shared_extractor(store, encoder, config.extract, len(held.validation))

    def described(variant: int) -> np.ndarray:
        wanted = [View(photo, variant) for photo in held.validation.tolist()]
        return extractor.embed_all(
            ahead(lambda view: render(held.photos, view, encoder.preprocessing, data.recipe), wanted, 4)
        )

    database = described(PLAIN)
    return float(query_precisions(held, database if held.photos.labels else described(ALTERED), database).mean())


def _unlabelled(source: Source, files: pl.DataFrame, recipe: Recipe) -> TrainingData:
    """Such data counts as changed only when it has doubled, or every arrival would start a training."""
    paths = sorted(lowest_paths(files["path"], _OWN_PHOTOS_SAMPLE))
    return TrainingData(Photos(paths, source.read), fingerprint(source.url, int(math.log2(len(files) or 1))), recipe)


def _attention_maps(before: Network, after: Network, held: Split, fit: Preprocessing) -> list[tuple[str, str]]:
    from agem.extraction.attention import draw_attention

    def drawn(network: Network, photo: int) -> str:
        picture = draw_attention(
            network, fit, held.photos.picture(photo, fit), held.photos.picture(photo, Preprocessing(240))
        )
        return base64.b64encode(to_jpeg(picture, 75)).decode()

    shown = held.validation[:: 1 + (len(held.validation) - 1) // _SHOWN_PHOTOS].tolist()
    return [(drawn(before, photo), drawn(after, photo)) for photo in shown]


class _Checkpoints:
    """Only the latest is kept: the next is in place before the last one goes."""

    def __init__(self, store: Store, key: str) -> None:
        self._store, self._receipt, self._latest = store, f"work/{key}.json", store.recall(key, Artifact)

    def read(self) -> bytes | None:
        try:
            return self._store.get(self._latest) if self._latest else None
        except DamagedArtifact:
            return None

    def write(self, checkpoint: bytes) -> None:
        previous, self._latest = self._latest, self._store.put("checkpoints", "epoch.safetensors", checkpoint)
        self._store.save(self._receipt, self._latest)
        if previous:
            self._store.folder.delete(previous.path)

    def discard(self) -> None:
        if self._latest:
            self._store.folder.delete(self._receipt)
            self._store.folder.delete(self._latest.path)
