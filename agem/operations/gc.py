"""Deleting what no kept snapshot, trained model or unfinished work needs."""

import re
import time
from datetime import UTC, datetime

from agem.concurrency import ahead
from agem.encoders import registry
from agem.folder import PARTIAL_PREFIX
from agem.store import leases, snapshots
from agem.store.files import ARTIFACT_FOLDERS, LASTING, Store
from agem.store.manifest import Record, Snapshot

_HEX = "[0-9a-f]{32}"
_ARTIFACT = re.compile(rf"[a-z]+-{_HEX}\.(parquet|faiss|safetensors|json|jpg|xml|bin)")
_LEFTOVER = re.compile(rf"\w+/{re.escape(PARTIAL_PREFIX)}{_HEX}|damage/{_HEX}\.json")


class Collected(Record):
    deleted: bool
    blocked: bool = False
    """A job is running, and may need any file."""
    snapshots: list[int] = []
    files: list[str] = []
    bytes: int = 0


def collect_garbage(store: Store, keep: int, *, dry_run: bool = False, wait: bool = False) -> Collected:
    snapshots.live(store)  # with no readable live snapshot, there is no telling what is needed
    if dry_run:
        return _garbage(store, keep)
    with leases.hold(store, "gc"):
        while leases.held_by(store, "job"):
            if not wait:
                return Collected(deleted=False, blocked=True)
            time.sleep(1)
        garbage = _garbage(store, keep)
        # References go before what they refer to, so an interrupted gc leaves only orphans.
        references = [name for name in garbage.files if not _ARTIFACT.fullmatch(name.rpartition("/")[2])]
        for batch in (references, sorted(set(garbage.files) - set(references))):
            list(ahead(store.folder.delete, batch, 8))
        return garbage.model_copy(update={"deleted": True})


def _garbage(store: Store, keep: int) -> Collected:
    kept = list(snapshots.readable(store, keep))
    dropped = sorted(set(snapshots.numbers(store)) - {snapshot.number for snapshot in kept})
    sizes: dict[str, int] = {}
    for folder in (*ARTIFACT_FOLDERS, "snapshots", "work", "pending", "damage", "leases"):
        sizes |= store.folder.sizes(folder)

    models = registry.registered(store)
    needed = {
        artifact.path
        for part in (*kept, *(model for model in models if model.trained_here))
        for artifact in part.artifacts()
    }
    files = [snapshots.manifest_path(number) for number in dropped]
    for name, artifacts in store.receipts().items():
        if _still_useful(store, name, kept):
            needed |= {artifact.path for artifact in artifacts}
        else:
            files.append(name)
    files += [f"models/{model.fingerprint}.json" for model in models if model.weights.path not in needed]
    files += [name for name, lease in leases.read_all(store).items() if not lease.in_force]
    for name in sizes:
        folder, _, file = name.partition("/")
        if folder in ARTIFACT_FOLDERS and _ARTIFACT.fullmatch(file):
            files += [] if name in needed else [name]
        elif _LEFTOVER.fullmatch(name) and not (folder == "damage" and store.folder.read(name).decode() in needed):
            files.append(name)
    return Collected(deleted=False, snapshots=dropped, files=files, bytes=sum(sizes.get(name, 0) for name in files))


def _still_useful(store: Store, receipt: str, kept: list[Snapshot]) -> bool:
    """A cache of a kept encoder, or the work of a run that was killed or refused since the last publication."""
    scope = receipt.partition("/")[2].partition("-")[0]
    if receipt.startswith("work/") and scope in {LASTING, *(snapshot.encoder.identity for snapshot in kept)}:
        return True
    published = [snapshot.created for snapshot in kept if snapshot.created and snapshot.reason in ("audited", "forced")]
    return store.folder.fs.modified(store.folder.path(receipt)) > max(
        published, default=datetime.min.replace(tzinfo=UTC)
    )
