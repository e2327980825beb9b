"""Descriptors of photos outside the collection, cached in the store by fingerprint."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import polars as pl
from PIL.Image import Image

from agem import progress
from agem.concurrency import ahead
from agem.config.schema import ExtractConfig
from agem.encoders.loading import shared_extractor
from agem.errors import AgemError, BadImage, ReadError
from agem.hashing import content_hash
from agem.images.loader import is_stored_upright, load
from agem.images.shapes import Box, Preprocessing
from agem.sources.source import Source
from agem.store import descriptors
from agem.store.files import Store, work_key
from agem.store.manifest import Descriptors, Encoder, Table

_CHUNK = 1024
_READERS = 8


@dataclass(frozen=True)
class PhotoSet:
    source: Source
    files: pl.DataFrame
    """A listing: path, size, key."""
    boxes: Sequence[Box | None] | None = None
    as_stored: bool = False

    def __len__(self) -> int:
        return len(self.files)

    def read(self, position: int) -> bytes:
        path, size = self.files.select("path", "size").row(position)
        return self.source.read(path, size)

    def picture(self, position: int, fit: Preprocessing, data: bytes | None = None) -> Image:
        return load(
            data or self.read(position), fit, self.boxes[position] if self.boxes else None, as_stored=self.as_stored
        )

    def is_seen_as_indexed(self, position: int, data: bytes) -> bool:
        """Whole and upright, as the collection's photos are."""
        return not (self.boxes and self.boxes[position]) and (not self.as_stored or is_stored_upright(data))

    def state(self, start: int = 0, stop: int | None = None) -> list[object]:
        """Changes whenever a descriptor of these photos would."""
        rows = self.files.select("path", "size", "key")[start:stop].write_csv()
        return [
            self.source.url,
            content_hash(rows.encode()),
            self.boxes and list(self.boxes[start:stop]),
            self.as_stored,
        ]


@dataclass(frozen=True)
class Described:
    """Photos that cannot be decoded have a null hash and a zero vector."""

    hashes: pl.Series
    vectors: np.ndarray

    @property
    def readable(self) -> np.ndarray:
        return self.hashes.is_not_null().to_numpy()


@dataclass(frozen=True)
class Describer:
    store: Store
    encoder: Encoder
    settings: ExtractConfig
    collection: Descriptors = field(default_factory=Descriptors)
    """This encoder's descriptors of the collection, which spare embedding a photo that is in both."""

    def describe(self, photos: PhotoSet, title: str) -> Described:
        chunks = list(self.chunks(photos, title))
        return Described(
            pl.concat([chunk.hashes for chunk in chunks]), np.concatenate([chunk.vectors for chunk in chunks])
        )

    def chunks(self, photos: PhotoSet, title: str) -> Iterator[Described]:
        starts = range(0, len(photos), _CHUNK)
        keys = [work_key(self.encoder.identity, photos.state(start, start + _CHUNK)) for start in starts]
        cached = [self.store.recall(key, Table) for key in keys]
        missing = sum(
            min(_CHUNK, len(photos) - start) for start, table in zip(starts, cached, strict=True) if not table
        )
        with progress.track(title, missing) as advance:
            for start, key, table in zip(starts, keys, cached, strict=True):
                if table is None:
                    table = self._embed(photos, range(start, min(start + _CHUNK, len(photos))), missing, advance)
                    self.store.save(f"work/{key}.json", table)
                yield Described(*descriptors.read_shard(self.store, table))

    def _embed(self, photos: PhotoSet, positions: range, total: int, advance: progress.Advance) -> Table:
        extractor = shared_extractor(self.store, self.encoder, self.settings, total)
        hashes: list[str | None] = [None] * len(positions)
        vectors = np.zeros((len(positions), extractor.network.channels), np.float32)
        reused: dict[int, str] = {}
        collection, known = self._collection

        def decode(position: int) -> tuple[int, Image] | None:
            row, picture = position - positions.start, None
            try:
                data = photos.read(position)
                content = content_hash(data)
                if content in known and photos.is_seen_as_indexed(position, data):
                    reused[row] = content
                else:
                    picture = photos.picture(position, self.encoder.preprocessing, data)
            except BadImage:
                return None
            except ReadError as error:
                raise ReadError(f"{photos.source.url}/{photos.files['path'][position]} {error}") from error
            hashes[row] = content
            return (row, picture) if picture else None

        for row, vector in extractor.embed(filter(None, ahead(decode, positions, _READERS))):
            vectors[row] = require_finite(vector, photos.files["path"][positions[row]])
            advance(1)
        if reused:
            vectors[list(reused)] = collection.gather(list(reused.values()))
            advance(len(reused))
        return descriptors.write_shard(self.store, pl.Series(hashes, dtype=pl.String), vectors, "cache")

    @cached_property
    def _collection(self) -> tuple[descriptors.DescriptorSet, descriptors.Contents]:
        stored = descriptors.DescriptorSet(self.store, self.collection)
        return stored, descriptors.Contents(stored.locator["hash"])


def require_finite(vector: np.ndarray, path: str) -> np.ndarray:
    """The model's fault, not the photo's: storing the result would outlive the fix."""
    if not np.isfinite(vector).all():
        raise AgemError(
            f"the model gave a non-finite descriptor for {path}: check its weights, or set extract.precision=fp32"
        )
    return vector
