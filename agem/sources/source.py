"""A folder or bucket of photos: listing it, and reading its files."""

import errno
import heapq
import os
import stat
import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote_to_bytes

import polars as pl

from agem.concurrency import ahead
from agem.errors import AgemError, ReadError, describe
from agem.folder import STORE_MARKER, Folder, fetch, retrying
from agem.images.loader import check_bytes, open_image
from agem.privacy import redact
from agem.sources import names

FILES = pl.Schema({"path": pl.String, "size": pl.Int64, "key": pl.String})
Entry = tuple[str, int, str]

_CHANGE_KEYS = ("ETag", "etag", "generation", "mtime", "LastModified", "last_modified", "modify", "created")
_OBJECT_STORES = ("s3://", "s3a://", "gs://", "gcs://", "az://", "abfs://")
_HEADER_FIRST_BYTES = 64 << 20
# Parquet holds only UTF-8, so other names are percent-encoded behind a prefix that no real path has.
_ENCODED = "./"


@dataclass(frozen=True)
class Listing:
    files: pl.DataFrame
    skipped: int = 0


class Source:
    def __init__(self, url: str) -> None:
        self.folder = Folder(url)
        self.url = self.folder.url

    def list(self) -> Listing:
        """Every candidate photo. Any failure stops the listing: a part of one would read as deletions."""
        try:
            return retrying(self._list_local if self.folder.is_local else self._list_remote)
        except FileNotFoundError:
            raise AgemError(f"{self.url} does not exist") from None
        except Exception as error:
            where = f" ({error.filename})" if isinstance(error, OSError) and error.filename else ""
            raise AgemError(redact(f"cannot list {self.url}{where}: {describe(error)}")) from error

    def look_up(self, paths: Iterable[str]) -> pl.DataFrame:
        """The listing of those of `paths` that exist."""
        return _frame(entry for entry in ahead(self._entry, paths, 32) if entry)

    def relative(self, location: str) -> str:
        """A path, URL or object key as the catalogue spells it."""
        key_prefix = "" if self.folder.is_local else self.folder.root.partition("/")[2]
        for prefix in filter(None, (self.url, f"file://{self.url}", key_prefix)):
            if location.startswith(f"{prefix}/"):
                return location.removeprefix(f"{prefix}/")
        return location

    def named_by(self, key: str) -> str | None:
        """The path that a notification's key stands for, unless it leads outside the source."""
        path = self.relative(key)
        return None if "://" in path or {"", ".."} & set(path.split("/")) else path

    def read(self, path: str, size: int = 0) -> bytes:
        """A file's bytes. A large one is judged by its header first."""
        fs, location = self._resolve(path)
        if size:
            check_bytes(size)
        try:
            if size > _HEADER_FIRST_BYTES:
                with fs.open(location, "rb") as stream:
                    open_image(stream)
            return fetch(fs, location, size)
        except AgemError:
            raise
        except Exception as error:
            raise ReadError(redact(f"cannot be read: {describe(error)}")) from error

    def _resolve(self, path: str) -> tuple[Any, str]:
        if path.startswith(_ENCODED):
            path = os.fsdecode(unquote_to_bytes(path.removeprefix(_ENCODED)))
        if "://" in path or path.startswith("/"):  # an inventory may name files outside the source
            elsewhere = Folder(path)
            return elsewhere.fs, elsewhere.root
        return self.folder.fs, self.folder.path(path)

    def _entry(self, path: str) -> Entry | None:
        fs, location = self._resolve(path)
        try:
            if "file" in fs.protocol:
                status = Path(location).stat()
                return _local_entry(path, status) if stat.S_ISREG(status.st_mode) else None
            info = retrying(lambda: fs.info(location))
        except (FileNotFoundError, NotADirectoryError):
            return None
        except Exception as error:
            raise AgemError(redact(f"cannot look up {path}: {describe(error)}")) from error
        return _remote_entry(path, info) if info["type"] == "file" else None

    def _list_local(self) -> Listing:
        chunks, entries, skipped = [], [], 0
        for prefix, files in _walk(self.folder.path("")):
            for file in files:
                try:
                    if names.is_skipped(file.name) or not file.is_file():
                        skipped += 1
                    else:
                        entries.append(_local_entry(prefix + file.name, file.stat()))
                except OSError as error:
                    if error.errno not in (errno.ENOENT, errno.ELOOP):  # just deleted, or a link to itself
                        raise
                if len(entries) >= 100_000:
                    chunks.append(_frame(entries))
                    entries = []
        return Listing(pl.concat([*chunks, _frame(entries)]), skipped)

    def _list_remote(self) -> Listing:
        root = self.folder.root
        # Object stores list in one sweep, and raise. fsspec walks the others, and would pass over errors.
        options = {} if self.url.startswith(_OBJECT_STORES) else {"on_error": "raise"}
        found = {
            name.removeprefix(root).lstrip("/"): info
            for name, info in self.folder.fs.find(root, detail=True, **options).items()
            if info["type"] == "file" and not name.endswith("/")
        }
        stores = tuple(path.removesuffix(STORE_MARKER) for path in found if path.endswith(f"/{STORE_MARKER}"))
        paths = [path for path in found if not path.startswith(stores)]
        files = _frame(_remote_entry(path, found[path]) for path in paths if not names.is_skipped_path(path))
        return Listing(files, len(paths) - len(files))


def lowest_paths(paths: pl.Series, count: int) -> list[str]:
    """A fair sample that stays nearly the same while a collection grows."""
    return heapq.nsmallest(count, paths.to_list(), key=lambda path: zlib.crc32(path.encode()) * 0x9E3779B1 & 0xFFFFFFFF)


def _walk(root: str) -> Iterator[tuple[str, list[os.DirEntry[str]]]]:
    """Each folder's files once. Links come last, so that a folder keeps its real name and loops end."""
    folders, links, seen = deque([(root, "")]), deque[tuple[str, str]](), set()
    while folders or links:
        location, prefix = (folders or links).popleft()
        try:
            status = Path(location).stat()
            if (status.st_dev, status.st_ino) in seen:
                continue
            with os.scandir(location) as scan:
                entries = list(scan)
        except FileNotFoundError:
            if prefix:
                continue
            raise
        seen.add((status.st_dev, status.st_ino))
        if prefix and any(entry.name == STORE_MARKER for entry in entries):
            continue
        files, subfolders = list[os.DirEntry[str]](), list[os.DirEntry[str]]()
        for entry in entries:
            is_folder = os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()  # noqa: PTH112
            (subfolders if is_folder and not names.is_hidden(entry.name) else files).append(entry)
        for entry in sorted(subfolders, key=lambda entry: entry.name):
            if not entry.is_symlink():
                folders.append((entry.path, f"{prefix}{entry.name}/"))
            elif not Path(root).resolve().is_relative_to(Path(entry.path).resolve()):
                links.append((entry.path, f"{prefix}{entry.name}/"))
        yield prefix, files


def _local_entry(path: str, status: os.stat_result) -> Entry:
    if not path.isascii():
        try:
            path.encode()
        except UnicodeEncodeError:
            path = _ENCODED + quote(os.fsencode(path))
    # ctime as well: tools that copy a file over another can carry its mtime along.
    return path, status.st_size, f"{status.st_mtime_ns}:{status.st_ctime_ns}"


def _remote_entry(path: str, info: Mapping[str, Any]) -> Entry:
    key = next((str(info[name]).strip('"') for name in _CHANGE_KEYS if info.get(name)), "")
    return path, info["size"] or 0, key


def _frame(entries: Iterable[Entry]) -> pl.DataFrame:
    return pl.DataFrame(list(entries), schema=FILES, orient="row")
