"""Resumable, checked downloads, unpacked safely."""

import hashlib
import shutil
import tarfile
import time
import zlib
from gzip import BadGzipFile
from pathlib import Path, PurePosixPath

import httpx

from agem import progress
from agem.datasets import sfm
from agem.datasets.known import DATASETS, Download
from agem.datasets.pickles import load_plain
from agem.errors import AgemError, UsageError, describe
from agem.folder import RETRY_PAUSES, Folder
from agem.privacy import redact


def fetch(name: str, parent: Path, mirror: str | None = None) -> Path:
    """Download into `parent / name`. A mirror holds the same files, as MIRROR/NAME/FILE."""
    if name not in DATASETS:
        raise UsageError(f"there is no data set {name}; choose from {', '.join(DATASETS)}")
    folder = parent / name
    work = folder / ".downloads"
    work.mkdir(parents=True, exist_ok=True)
    for download in DATASETS[name]:
        done = work / f"{download.name}.done" if download.unpack_to else folder / download.name
        if done.exists():
            continue
        file = work / download.name
        _download(f"{mirror.rstrip('/')}/{name}/{download.name}" if mirror else download.url, file)
        _check(file, download)
        if download.unpack_to:
            _unpack(file, folder / download.unpack_to, download.flatten)
            done.touch()
            file.unlink()
        else:
            file.replace(done)
    if missing := [path for path in _listed_photos(name, folder) if not (folder / path).is_file()]:
        for marker in work.glob("*.done"):
            marker.unlink()
        raise AgemError(f"{name} lacks {len(missing)} of its photos, such as {missing[0]}: fetch it again")
    return folder


def _download(url: str, file: Path) -> None:
    pauses = iter(RETRY_PAUSES)
    while True:
        before = _size(file)
        try:
            return _continue(url, file)
        except httpx.HTTPStatusError as error:
            failure, passing = f"HTTP {error.response.status_code}", error.response.is_server_error
        except httpx.HTTPError as error:
            failure, passing = describe(error), True
        pause = 0.0 if _size(file) > before else next(pauses, None)
        if pause is None or not passing:
            raise AgemError(redact(f"cannot download {url}: {failure}; run the command again to resume"))
        time.sleep(pause)


def _continue(url: str, file: Path) -> None:
    have = _size(file)
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={have}-"} if have else {})
    with httpx.stream("GET", url, headers=headers, follow_redirects=True, timeout=60) as response:
        if response.status_code == httpx.codes.REQUESTED_RANGE_NOT_SATISFIABLE:
            return  # all of it is here already
        response.raise_for_status()
        resumed = response.status_code == httpx.codes.PARTIAL_CONTENT
        total = int(response.headers.get("Content-Length", 0))
        with file.open("ab" if resumed else "wb") as out, progress.track(file.name, total, "B") as advance:
            for chunk in response.iter_raw():
                advance(out.write(chunk))


def _check(file: Path, download: Download) -> None:
    if download.sha256:
        with file.open("rb") as stream:
            digest = hashlib.file_digest(stream, "sha256").hexdigest()
        if digest != download.sha256:
            file.unlink()
            raise AgemError(f"{download.name} does not have its published checksum, and was discarded")


def _unpack(archive: Path, target: Path, flatten: bool) -> None:
    """Only regular files are written, and only under `target`: no links, devices or permissions."""
    try:
        with tarfile.open(archive, "r:gz") as tar:
            for member in tar:
                path = PurePosixPath(member.name.replace("\\", "/"))
                if (
                    path.is_absolute()
                    or ".." in path.parts
                    or ":" in member.name
                    or not (member.isfile() or member.isdir())
                ):
                    raise tarfile.TarError(f"{member.name} is a link or leads outside the folder")
                if content := tar.extractfile(member):
                    parts = path.parts[-1:] if flatten else path.parts[path.parts[0] == target.name :]
                    destination = target.joinpath(*parts)
                    destination.parent.mkdir(parents=True, exist_ok=True)
                    with destination.open("wb") as out:
                        shutil.copyfileobj(content, out)
            while tar.fileobj.read(1 << 20):  # gzip checks its CRC only at the very end
                pass
    except (tarfile.TarError, EOFError, zlib.error, BadGzipFile) as error:
        archive.unlink()
        raise AgemError(f"{archive.name} is damaged or unsafe, and was discarded: {describe(error)}") from None


def _listed_photos(name: str, folder: Path) -> list[str]:
    if photos := sfm.read(Folder(str(folder)), sfm.TRAINING):
        return photos.paths
    if (listing := folder / f"{name}.txt").exists():
        return [f"jpg/{line}" for line in listing.read_text().split()]
    truth = load_plain((folder / f"gnd_{name}.pkl").read_bytes(), name)
    return [f"jpg/{photo}.jpg" for photo in [*truth["imlist"], *truth["qimlist"]]]


def _size(file: Path) -> int:
    return file.stat().st_size if file.exists() else 0
