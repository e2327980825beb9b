"""One shard of the collection's files: read, hash, decode, embed, and record what each one is."""

import itertools
import threading
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl
from PIL.Image import Image

from agem import progress
from agem.concurrency import Budget, ahead, cpu_count
from agem.config.schema import ExtractConfig
from agem.encoders.cached import require_finite
from agem.encoders.loading import on_idle_device, shared_extractor
from agem.errors import BadImage, NotAnImage, ReadError
from agem.hashing import content_hash
from agem.images.loader import load, load_measured, to_jpeg, upright_size
from agem.images.views import PREVIEW
from agem.sources import names
from agem.sources.source import Source
from agem.store import catalogue, descriptors, pending
from agem.store.files import Store
from agem.store.manifest import Descriptors, Encoder, Probe

_file_bytes = Budget(512 << 20)


class KnownContents:
    """The hashes that have a descriptor: in the snapshot, or in a shard that any worker has finished."""

    def __init__(self, store: Store, identity: str, stored: Descriptors) -> None:
        self._store, self._identity, self._lock = store, identity, threading.Lock()
        self._stored = descriptors.Contents(descriptors.DescriptorSet(store, stored).locator["hash"])
        self._receipts: set[str] = set()
        self._finished: set[str] = set()

    def refresh(self) -> "KnownContents":
        with self._lock:
            unseen = [name for name in pending.names(self._store, self._identity) if name not in self._receipts]
            for receipt in pending.read(self._store, unseen).values():
                if receipt.descriptors:
                    self._finished.update(self._store.table(receipt.descriptors, ["hash"])["hash"])
            self._receipts.update(unseen)
        return self

    def __contains__(self, content: str) -> bool:
        return content in self._finished or content in self._stored


_known: dict[str, KnownContents] = {}


def known_contents(store: Store, identity: str, stored: Descriptors, plan: str) -> KnownContents:
    """Loaded once for a plan, not once for each of its shards."""
    if (known := _known.get(plan)) is None:
        _known.clear()
        known = _known[plan] = KnownContents(store, identity, stored)
    return known.refresh()


@dataclass
class _Seen:
    path: str
    size: int
    key: str | None
    hash: str | None = None
    width: int | None = None
    height: int | None = None
    status: str = catalogue.OK
    reason: str | None = None


class Reader:
    def __init__(
        self, store: Store, source: Source, encoder: Encoder, settings: ExtractConfig, known: KnownContents
    ) -> None:
        self.store, self.source, self.encoder, self.settings, self.known = (store, source, encoder, settings, known)
        self.device: str | None = None
        self._decoders = threading.Semaphore(cpu_count())
        self._seen: list[_Seen] = []
        self._probes: list[Probe] = []

    def process(self, files: pl.DataFrame, total: int) -> pending.Receipt:
        """`files` has path, size, key and probe. `total` is the size of the whole job."""
        vectors: dict[str, np.ndarray] = {}
        with progress.track("Extracting", len(files)) as advance:
            pictures = self._new_pictures(files, advance)
            if (first := next(pictures, None)) is not None:  # renames and copies never load the model
                with on_idle_device(self.settings) as settings:
                    extractor = shared_extractor(self.store, self.encoder, settings, total)
                    self.device = extractor.description
                    for seen, vector in extractor.embed(itertools.chain([first], pictures)):
                        vectors[str(seen.hash)] = require_finite(vector, seen.path)
                        advance(1)
        observed = pl.DataFrame([vars(seen) for seen in self._seen], catalogue.OBSERVED)
        return pending.Receipt(
            observations=self.store.put_table("plans", "observed", observed),
            descriptors=descriptors.write_shard(self.store, list(vectors), np.stack(list(vectors.values())))
            if vectors
            else None,
            probes=tuple(self._probes),
        )

    def _new_pictures(self, files: pl.DataFrame, advance: progress.Advance) -> Iterator[tuple[_Seen, Image]]:
        claimed = set()
        for seen, picture in ahead(self._inspect, files.iter_rows(), self.settings.readers):
            self._seen.append(seen)
            if picture is None or seen.hash in claimed:
                advance(1)
            else:
                claimed.add(seen.hash)
                yield seen, picture

    def _inspect(self, file: tuple[str, int, str, bool]) -> tuple[_Seen, Image | None]:
        path, size, key, is_probe = file
        seen, picture = _Seen(path, size, key), None
        try:
            with _file_bytes.hold(size):
                data = self.source.read(path, size)
                content = content_hash(data)
                with self._decoders:
                    if content in self.known:
                        seen.width, seen.height = upright_size(data)
                    else:
                        picture, (seen.width, seen.height) = load_measured(data, self.encoder.preprocessing)
                    preview = to_jpeg(load(data, PREVIEW), 92) if is_probe else None
            seen.hash = content
            if preview:
                self._probes.append(Probe(hash=content, preview=self.store.put("probes", "preview.jpg", preview)))
        except ReadError as error:
            seen.status, seen.reason = catalogue.UNREAD, str(error)
        except BadImage as error:
            is_other_file = isinstance(error, NotAnImage) and not names.claims_to_be_image(path)
            seen.status, seen.reason = (catalogue.SKIPPED if is_other_file else catalogue.QUARANTINED, str(error))
        return seen, picture
