"""A rooted fsspec folder: the one door to sources, benchmarks and the store."""

import os
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote

import fsspec
from fsspec.implementations.local import LocalFileSystem

from agem.errors import ReadError, UsageError, describe
from agem.privacy import conceal, redact, reveal

Result = TypeVar("Result")

RETRY_PAUSES = (0.2, 1.0, 3.0)
PARTIAL_PREFIX = ".partial-"
STORE_MARKER = ".agem-store"
_IN_PARTS_BYTES = 50 << 20
_S3_CONNECTIONS = 256  # botocore's 10 would hold back `extract.readers`


def locate(url: str) -> str:
    """The form of a location that is safe to record and means the same in any working directory."""
    if "://" not in url or url.startswith("file://"):
        return os.path.abspath(Path(url.removeprefix("file://")).expanduser())  # noqa: PTH100 (keeps links)
    return conceal(url.rstrip("/"))


def retrying(action: Callable[[], Result]) -> Result:
    """Run a read again after a passing failure. Back ends raise their own exception types."""
    for pause in RETRY_PAUSES:
        try:
            return action()
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError):
            raise
        except Exception:
            time.sleep(pause)
    return action()


def fetch(fs: Any, path: str, size: int = 0) -> bytes:
    """Unless told not to, s3fs spends a request on asking whether the file is large enough to fetch in parts."""
    options = {"max_concurrency": 1} if "s3" in fs.protocol and size <= _IN_PARTS_BYTES else {}
    return retrying(lambda: fs.cat_file(path, **options))


def read_file(url: str, most_bytes: int | None = None) -> bytes:
    """One file, wherever it is."""
    file = Folder(url)
    try:
        if most_bytes and (size := file.size("") or 0) > most_bytes:
            raise ValueError(f"{size:,} bytes is over the limit of {most_bytes:,}")
        return file.read("")
    except Exception as error:
        cause = "no such file" if isinstance(error, FileNotFoundError) else redact(describe(error))
        raise ReadError(f"cannot read {file.url}: {cause}") from None


def read_text(url: str) -> str:
    try:
        return read_file(url).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise UsageError(f"{locate(url)} is not UTF-8 text: save it again as UTF-8") from None


class Folder:
    def __init__(self, url: str) -> None:
        self.url = locate(url)
        self.fs, root = _filesystem(reveal(self.url))
        self.root: str = root.rstrip("/")
        self.is_local = isinstance(self.fs, LocalFileSystem)

    def path(self, name: str) -> str:
        return f"{self.root}/{name}" if name else self.root or "/"

    def url_of(self, name: str) -> str:
        return f"{self.url}/{name}"

    def read(self, name: str, size: int = 0) -> bytes:
        return fetch(self.fs, self.path(name), size)

    def size(self, name: str) -> int | None:
        try:
            return retrying(lambda: self.fs.info(self.path(name)))["size"] or 0
        except (FileNotFoundError, NotADirectoryError):
            return None

    def exists(self, name: str) -> bool:
        return self.size(name) is not None

    def sizes(self, subfolder: str) -> dict[str, int]:
        """The size of each file directly in a subfolder, by its name under the root."""
        return {
            f"{subfolder}/{name}": info["size"]
            for name, info in self.entries(subfolder).items()
            if info["type"] == "file"
        }

    def entries(self, subfolder: str) -> dict[str, dict[str, Any]]:
        try:
            found = retrying(lambda: self.fs.ls(self.path(subfolder), detail=True))
        except (FileNotFoundError, NotADirectoryError):
            return {}
        return {info["name"].rstrip("/").rpartition("/")[2]: info for info in found}

    def write(self, name: str, data: bytes | memoryview, *, exclusive: bool = False) -> None:
        """All of the file appears, or none. With `exclusive`, an existing one raises FileExistsError."""
        if self.is_local:
            _write_local(Path(self.path(name)), data, exclusive)
        else:
            self.fs.pipe_file(self.path(name), bytes(data), mode="create" if exclusive else "overwrite")

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self.fs.rm_file(self.path(name))


def _filesystem(url: str) -> tuple[Any, str]:
    if "://" not in url:
        return LocalFileSystem(), Path(url).as_posix()
    options: dict[str, Any] = {"use_listings_cache": False}
    if url.startswith("s3://"):
        configured = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        options["config_kwargs"] = {"max_pool_connections": _S3_CONNECTIONS} | configured
        if (public := conceal(url)) != url:
            key, _, secret = url.removeprefix("s3://").removesuffix(public.removeprefix("s3://")).partition(":")
            options |= {"key": unquote(key), "secret": unquote(secret.removesuffix("@"))}
            url = public
    try:
        return fsspec.url_to_fs(url, **options)
    except (ImportError, ValueError) as error:
        raise UsageError(redact(f"cannot open {url}: {describe(error)}")) from None


def _write_local(target: Path, data: bytes | memoryview, exclusive: bool) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(PARTIAL_PREFIX + uuid.uuid4().hex)
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if exclusive:
            os.link(partial, target)  # unlike a rename, fails if the target exists
        else:
            partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
    if os.name == "posix":  # the new name must survive a power cut before a manifest points at it
        directory = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(directory)
        finally:
            os.close(directory)
