"""Writing artifacts once, and reading them back checked."""

import hashlib
import io
import json
import re
import time
import uuid
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import platformdirs
import polars as pl
from pydantic import BaseModel, ValidationError

from agem.concurrency import ahead
from agem.errors import DamagedArtifact, StoreError, UsageError, describe
from agem.folder import STORE_MARKER, Folder, retrying
from agem.hashing import checksum, fingerprint
from agem.privacy import redact
from agem.store.manifest import Artifact, Record, Table, artifacts_in

Saved = TypeVar("Saved", bound=BaseModel)
Work = TypeVar("Work", bound=Record)


LASTING = "lasting"
ARTIFACT_FOLDERS = (
    "audits",
    "cache",
    "catalogue",
    "checkpoints",
    "descriptors",
    "index",
    "models",
    "plans",
    "probes",
    "whitening",
)
_RECEIPT = re.compile(r"(work|pending)/\w+-[0-9a-f]{32}\.json")
_CACHE_GRACE_SECONDS = 86_400


def cache_folder() -> Path:
    return platformdirs.user_cache_path("agem")


class Store:
    def __init__(self, url: str) -> None:
        self.folder = Folder(url)
        self.url = self.folder.url
        self._checked: set[Artifact] = set()
        self._held: dict[Artifact, pl.DataFrame | None] = {}
        self._cache = Folder(str(cache_folder() / "stores" / fingerprint(self.url)))

    def __reduce__(self) -> tuple[type["Store"], tuple[str]]:
        return Store, (self.url,)  # a worker opens its own connection

    def refuse_as_source(self, source: str) -> None:
        if self.url == source:
            raise UsageError("the store cannot be the source folder itself; a folder inside it will do")

    def prepare(self) -> None:
        """Mark the folder, so that no listing takes it for photos."""
        with suppress(Exception):  # the write reports it
            if self.folder.exists(STORE_MARKER):
                return
        self.write(STORE_MARKER, b"This folder is an agem store.\n")

    def write(self, name: str, data: bytes | memoryview) -> Artifact:
        try:
            self.folder.write(name, data)
        except Exception as error:
            raise StoreError(redact(f"cannot write to the store {self.url}: {describe(error)}")) from error
        return Artifact(path=name, size=len(data), sha256=checksum(data))

    def put(self, folder: str, name: str, data: bytes | memoryview) -> Artifact:
        """Store bytes under a name that no other write will ever use."""
        stem, suffix = name.split(".")
        return self.write(f"{folder}/{stem}-{uuid.uuid4().hex}.{suffix}", data)

    def put_table(self, folder: str, stem: str, frame: pl.DataFrame, *, compress: bool = True) -> Table:
        artifact = self.put(folder, f"{stem}.parquet", parquet_bytes(frame, compress=compress))
        return Table(**artifact.model_dump(), rows=len(frame))

    def get(self, artifact: Artifact) -> bytes:
        try:
            data = self.folder.read(artifact.path, artifact.size)
        except FileNotFoundError:
            raise DamagedArtifact(artifact.path, "missing") from None
        if checksum(data) != artifact.sha256:
            raise DamagedArtifact(artifact.path, "damaged")
        return data

    def table(self, artifact: Artifact, columns: list[str] | None = None) -> pl.DataFrame:
        if artifact not in self._held:
            return pl.read_parquet(self.get(artifact), columns=columns)
        if (frame := self._held[artifact]) is None:
            frame = self._held[artifact] = pl.read_parquet(self.get(artifact))
        return frame.select(columns or frame.columns)

    def hold(self, tables: Iterable[Artifact]) -> None:
        """Keep these tables in memory once they have been read, and let go of any others."""
        self._held = dict.fromkeys(tables)

    def local_file(self, artifact: Artifact) -> Path:
        """A checked file on this machine, for memory mapping. Remote artifacts are cached."""
        if self.folder.is_local:
            if artifact not in self._checked:
                self.check(artifact)
                self._checked.add(artifact)
            return Path(self.folder.path(artifact.path))
        try:
            self.check(artifact, self._cache)
        except DamagedArtifact:
            self._cache.write(artifact.path, self.get(artifact))
        return Path(self._cache.path(artifact.path))

    def check(self, artifact: Artifact, within: Folder | None = None) -> None:
        """As `get`, without holding the bytes."""
        folder = within or self.folder

        def digest() -> str:
            with folder.fs.open(folder.path(artifact.path), "rb") as stream:
                return hashlib.file_digest(stream, "sha256").hexdigest()

        try:
            if retrying(digest) != artifact.sha256:
                raise DamagedArtifact(artifact.path, "damaged")
        except FileNotFoundError:
            raise DamagedArtifact(artifact.path, "missing") from None

    def trim_cache(self, needed: Iterable[Artifact]) -> None:
        keep = {Path(self._cache.path(artifact.path)) for artifact in needed}
        for file in set(Path(self._cache.root).glob("*/*")) - keep:
            with suppress(OSError):
                if time.time() - file.stat().st_mtime > _CACHE_GRACE_SECONDS:
                    file.unlink()

    def save(self, name: str, record: BaseModel) -> None:
        self.write(name, record.model_dump_json().encode())

    def load(self, name: str, kind: type[Saved]) -> Saved | None:
        """A side record, or nothing if it is gone or unreadable: each can be made again."""
        try:
            return kind.model_validate_json(self.folder.read(name))
        except (FileNotFoundError, NotADirectoryError, ValidationError):
            return None

    def report_damage(self, path: str) -> None:
        """Leave word for the next run, which cannot see damage that keeps a file's size."""
        self.write(f"damage/{_damage_name(path)}", path.encode())

    def withdraw_damage_reports(self, sound: set[str]) -> None:
        """For files that have been restored from a backup."""
        for name in self.folder.entries("damage").keys() & set(map(_damage_name, sound)):
            self.folder.delete(f"damage/{name}")

    def lost(self, artifacts: Iterable[Artifact]) -> set[str]:
        """The paths that are missing, of the wrong size, or reported as damaged."""
        artifacts = list(artifacts)
        if len(artifacts) > 8:
            sizes: dict[str, int | None] = {}
            for folder in {artifact.path.partition("/")[0] for artifact in artifacts}:
                sizes |= self.folder.sizes(folder)
        else:
            sizes = {artifact.path: self.folder.size(artifact.path) for artifact in artifacts}
        reported = self.folder.entries("damage") if artifacts else {}
        return {a.path for a in artifacts if sizes.get(a.path) != a.size or _damage_name(a.path) in reported}

    def recall(self, key: str, kind: type[Work]) -> Work | None:
        work = self.load(f"work/{key}.json", kind)
        return work if work and not self.lost(work.artifacts()) else None

    def receipts(self) -> dict[str, list[Artifact]]:
        """Every receipt of finished work, with the artifacts that it names."""

        def named(receipt: str) -> list[Artifact]:
            try:
                return list(artifacts_in(json.loads(self.folder.read(receipt))))
            except (FileNotFoundError, ValueError):
                return []

        names = list(filter(_RECEIPT.fullmatch, self.folder.sizes("work") | self.folder.sizes("pending")))
        return dict(zip(names, ahead(named, names, 8), strict=True))

    def remember(self, key: str, kind: type[Work], build: Callable[[], Work]) -> Work:
        """Do a piece of work once. Its receipt is written last, so a killed run leaves none."""
        if (work := self.recall(key, kind)) is None:
            work = build()
            self.save(f"work/{key}.json", work)
        return work


def work_key(scope: str, *inputs: object) -> str:
    """`gc` goes by the scope: LASTING, an encoder's identity, or a stage's name for scratch work."""
    return f"{scope}-{fingerprint(*inputs)}"


def parquet_bytes(frame: pl.DataFrame, *, compress: bool = True) -> memoryview:
    buffer = io.BytesIO()
    frame.write_parquet(buffer, compression="zstd" if compress else "uncompressed", statistics=compress)
    return buffer.getbuffer()


def _damage_name(path: str) -> str:
    return f"{fingerprint(path)}.json"
