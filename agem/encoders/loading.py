"""From a stored encoder to a running extractor."""

from __future__ import annotations

import itertools
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from typing import TYPE_CHECKING

from PIL.Image import Image

from agem.config.schema import ExtractConfig
from agem.encoders import registry
from agem.errors import AgemError, BadImage, ReadError
from agem.images.loader import load
from agem.store.files import Store, work_key
from agem.store.manifest import Encoder, Model, Quantised

if TYPE_CHECKING:
    from agem.extraction.extractor import Extractor
    from agem.model.network import Network

# Below this many photos, converting to OpenVINO takes longer than it saves.
BULK_PHOTOS = 64
_CALIBRATION_PHOTOS = 48

_loaded: dict[str, tuple[object, bool, Extractor]] = {}
_tasks_on = Counter[str]()
_loading = threading.Lock()


def open_network(store: Store, model: Model) -> Network:
    from agem.model.build import restore

    return restore(model.architecture, store.local_file(model.weights))


def open_extractor(store: Store, encoder: Encoder, settings: ExtractConfig, *, bulk: bool = False) -> Extractor:
    from agem.extraction.extractor import Extractor, Runtime

    runtime = Runtime(settings.device, settings.precision, settings.batch_size, settings.compile and bulk, bulk)
    stored = encoder.quantised
    graph = (store.get(stored.graph), store.get(stored.weights)) if stored else None
    return Extractor(open_network(store, encoder.model), encoder.preprocessing, runtime, graph)


def shared_extractor(store: Store, encoder: Encoder, settings: ExtractConfig, photos: int) -> Extractor:
    """A process keeps one extractor for each device, so that a worker loads the model once."""
    from agem.extraction.hardware import all_devices

    wanted, bulk, device = (
        (encoder.identity, settings.precision),
        photos >= BULK_PHOTOS,
        all_devices(settings.device)[0],
    )
    with _loading:
        held = _loaded.get(device)
        if held is None or held[0] != wanted or bulk > held[1]:
            _loaded.pop(device, None)
            held = _loaded[device] = (wanted, bulk, open_extractor(store, encoder, settings, bulk=bulk))
        return held[2]


@contextmanager
def on_idle_device(settings: ExtractConfig) -> Iterator[ExtractConfig]:
    """The settings for the device with the fewest tasks on it, so that threads spread over every GPU."""
    from agem.extraction.hardware import all_devices

    with _loading:
        device = min(all_devices(settings.device), key=_tasks_on.__getitem__)
        _tasks_on[device] += 1
    try:
        yield settings.model_copy(update={"device": device})
    finally:
        with _loading:
            _tasks_on[device] -= 1


def encoder_for(store: Store, model: Model, settings: ExtractConfig, photos: Iterable[Callable[[], bytes]]) -> Encoder:
    """`photos` is read only to calibrate int8, once for each model."""
    fit = registry.preprocessing(model, settings)
    if settings.precision != "int8":
        return registry.make_encoder(model, fit)

    def readable() -> Iterator[Image]:
        for read in photos:
            with suppress(BadImage, ReadError):
                yield load(read(), fit)

    def quantise() -> Quantised:
        from agem.extraction.extractor import calibrate

        pictures = list(itertools.islice(readable(), _CALIBRATION_PHOTOS))
        if not pictures:
            raise AgemError("int8 is calibrated on your photos, and none could be read")
        graph, weights = calibrate(open_network(store, model), fit, pictures)
        return Quantised(
            graph=store.put("models", "graph.xml", graph), weights=store.put("models", "quantised.bin", weights)
        )

    quantised = store.remember(work_key("int8", model.fingerprint, asdict(fit)), Quantised, quantise)
    return registry.make_encoder(model, fit, quantised)
