"""What a snapshot holds. These classes are the store's format: see docs/store.md before changing one."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from agem.images.shapes import Preprocessing
from agem.model.spec import Architecture

FORMAT = 1


class Record(BaseModel):
    model_config = ConfigDict(frozen=True)

    def artifacts(self) -> list["Artifact"]:
        return list(artifacts_in(self.model_dump()))


class Artifact(Record):
    path: str
    size: int
    sha256: str


class Table(Artifact):
    rows: int


class Catalogue(Record):
    parts: tuple[Table, ...] = ()
    """A base and its deltas, oldest first."""
    next_id: int = 0
    images: int = 0
    quarantined: int = 0
    skipped: int = 0
    """Files that were opened, and are no pictures nor named as such."""


class Model(Record):
    fingerprint: str
    architecture: Architecture
    weights: Artifact
    origin: str
    attention_trained: bool = False
    trained_here: bool = False
    """No copy exists outside the store."""


class Quantised(Record):
    graph: Artifact
    weights: Artifact


class Encoder(Record):
    """All that turns a photo into a raw descriptor."""

    identity: str
    model: Model
    preprocessing: Preprocessing
    quantised: Quantised | None = None


class Descriptors(Record):
    shards: tuple[Table, ...] = ()
    locators: tuple[Table, ...] = ()
    """Tables of (hash, shard). Rows that name a shard not listed above are void."""


class Whitening(Record):
    fingerprint: str
    request: str
    """The fingerprint of the settings it was fitted for."""
    table: Artifact
    dimensions: int
    description: str
    photos: int
    """The size of the collection when it was fitted or last reconsidered."""


class Template(Record):
    """A trained, empty index, and the held-out vectors that measure its recall."""

    fingerprint: str
    request: str
    factory: str
    index: Artifact
    queries: Table
    photos: int


class IndexShard(Record):
    index: Artifact
    entries: Table
    """(id, hash) of each vector, in the index's order."""
    neighbours: Table
    """The exact nearest entries to the template's queries."""
    mean: Table
    """The mean raw descriptor, from which drift is measured."""
    non_finite: int = 0


class Index(Record):
    template: Template
    shards: tuple[IndexShard, ...] = ()
    tombstones: Table | None = None
    """(shard, id) of the entries that the catalogue no longer holds."""
    nprobe: int = 1
    size: int = 0


class Probe(Record):
    """One of the collection's own photos, kept so that the audit can alter it and look for it."""

    hash: str
    preview: Artifact


class Snapshot(Record):
    format: int = FORMAT
    number: int = 0
    created: datetime | None = None
    run: str
    reason: Literal["audited", "forced", "removals", "rollback", "unpin"] = "audited"
    source: str
    config: dict[str, Any]
    pinned_to: int | None = None
    """The snapshot that a rollback restored, until the pin is lifted."""
    model_request: str
    """The fingerprint of the settings and training data that chose the encoder."""
    catalogue: Catalogue
    encoder: Encoder
    descriptors: Descriptors
    whitening: Whitening
    index: Index
    probes: tuple[Probe, ...] = ()
    audit: Artifact | None = None


def artifacts_in(value: object) -> Iterator[Artifact]:
    """Every artifact that a JSON-like value refers to."""
    if isinstance(value, dict):
        if {"path", "size", "sha256"} <= value.keys():
            yield Artifact(path=value["path"], size=value["size"], sha256=value["sha256"])
            return
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from artifacts_in(item)
