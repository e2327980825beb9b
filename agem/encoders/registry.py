"""Registering models in a store, and finding the one that a config asks for."""

from __future__ import annotations

import re
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING

from agem.config.schema import ExtractConfig, ModelConfig
from agem.errors import AgemError, UsageError
from agem.folder import read_file
from agem.hashing import fingerprint
from agem.images.shapes import LOADER_VERSION, Preprocessing
from agem.model.spec import Architecture
from agem.store.files import LASTING, Store, work_key
from agem.store.manifest import Encoder, Model, Quantised, Record

if TYPE_CHECKING:
    from agem.model.network import Network

_REGISTRATION = re.compile(r"models/([0-9a-f]{32})\.json")
SHORT_ID = 12


def register(store: Store, network: Network, origin: str, *, trained_here: bool = False) -> Model:
    from agem.model.build import serialise

    weights, identity = serialise(network)
    known = store.load(f"models/{identity}.json", Model)
    if known and not store.lost([known.weights]):
        return known
    model = Model(
        fingerprint=identity,
        architecture=network.architecture,
        weights=store.put("models", "weights.safetensors", weights),
        origin=origin,
        attention_trained=network.attention_trained,
        trained_here=trained_here,
    )
    store.save(f"models/{identity}.json", model)
    return model


def registered(store: Store) -> list[Model]:
    names = filter(_REGISTRATION.fullmatch, store.folder.sizes("models"))
    return [model for name in names if (model := store.load(name, Model))]


def find(store: Store, prefix: str) -> Model:
    matches = [model for model in registered(store) if model.fingerprint.startswith(prefix)]
    if len(matches) != 1:
        raise UsageError(f"{'more than one' if matches else 'no'} model {prefix} is registered in {store.url}")
    if store.lost([matches[0].weights]):
        raise lost_model(matches[0])
    return matches[0]


def lost_model(model: Model) -> AgemError:
    return AgemError(
        f"the weights of model {model.fingerprint[:SHORT_ID]} ({model.origin}) are lost and cannot be derived: "
        f"restore {model.weights.path} from a backup, or run with --retrain or another --preset"
    )


class _FileState(Record):
    files: list[tuple[str, int, int]]


def request(store: Store, settings: ModelConfig) -> str:
    """What a config asks for. Replacing a weights file is noticed; removing it is not, as the store has a copy."""
    path = Path(settings.weights or "")
    if not path.is_absolute():
        return fingerprint(settings.model_dump())
    files = [file for file in (path, *sorted(path.glob("*"))) if file.is_file()]
    state = _FileState(files=[(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files])
    key = work_key(LASTING, "weights", settings.weights)
    known = store.recall(key, _FileState)
    if files and state != known:
        store.save(f"work/{key}.json", state)
    return fingerprint(settings.model_dump(), (state if files or not known else known).files)


def resolve(store: Store, settings: ModelConfig) -> Model:
    if settings.registered:
        return find(store, settings.registered)

    def fetch() -> Model:
        from agem.model.pretrained import load_pretrained

        weights = settings.weights
        network = load_pretrained(
            Architecture(settings.backbone, settings.pooling, settings.attention),
            read_file(weights) if weights and "://" in weights else weights,
            settings.p,
            settings.checkpoint_whitening,
        )
        return register(store, network, weights or settings.backbone)

    return store.remember(work_key("model", request(store, settings)), Model, fetch)


def preprocessing(model: Model, settings: ExtractConfig) -> Preprocessing:
    default = model.architecture.default_preprocessing()
    size, scales = settings.size or default.size, settings.scales or default.scales
    return replace(default, size=size, scales=tuple(scales), step=1 if default.patch else settings.step)


def make_encoder(model: Model, fit: Preprocessing, quantised: Quantised | None = None) -> Encoder:
    calibration = quantised and (quantised.graph.sha256, quantised.weights.sha256)
    identity = fingerprint(model.fingerprint, LOADER_VERSION, asdict(fit), calibration)
    return Encoder(identity=identity, model=model, preprocessing=fit, quantised=quantised)
