"""Reading manifests, and the store's only commit: creating the next one."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime

from agem.errors import AgemError, CommitConflict, CommitUnknown, DamagedArtifact, StoreError, describe
from agem.hashing import fingerprint
from agem.privacy import redact
from agem.store.files import Store
from agem.store.manifest import FORMAT, Snapshot

_MANIFEST = re.compile(r"(\d{8})\.json")


def manifest_path(number: int) -> str:
    return f"snapshots/{number:08d}.json"


def numbers(store: Store) -> list[int]:
    try:
        names = store.folder.entries("snapshots")
    except Exception as error:
        raise StoreError(redact(f"cannot read the store {store.url}: {describe(error)}")) from error
    return sorted(int(match[1]) for name in names if (match := _MANIFEST.fullmatch(name)))


def newest_number(store: Store) -> int:
    return max(numbers(store), default=0)


def read(store: Store, number: int) -> Snapshot:
    path = manifest_path(number)
    try:
        document = json.loads(store.folder.read(path))
        stored_format, stored_checksum = int(document["format"]), document.pop("checksum", None)
    except FileNotFoundError:
        raise AgemError(f"the store {store.url} has no snapshot {number}") from None
    except (ValueError, KeyError, TypeError):
        raise DamagedArtifact(path, "damaged") from None
    if stored_format > FORMAT:
        raise StoreError(
            f"the store {store.url} has format {stored_format}, newer than this agem's {FORMAT}: upgrade agem"
        )
    if stored_checksum != fingerprint(document):
        raise DamagedArtifact(path, "damaged")
    return Snapshot.model_validate(document)


def live(store: Store) -> Snapshot:
    if number := newest_number(store):
        return read(store, number)
    raise AgemError(f"nothing has been published in {store.url}: run `agem index` first")


def readable(store: Store, most: int | None = None) -> Iterator[Snapshot]:
    """Newest first, passing over damaged manifests."""
    for number in numbers(store)[::-1][:most]:
        with suppress(DamagedArtifact):
            yield read(store, number)


def commit(store: Store, draft: Snapshot, parent: int) -> Snapshot:
    require_newest(store, parent)
    snapshot = draft.model_copy(update={"number": parent + 1, "created": datetime.now(UTC), "format": FORMAT})
    document = snapshot.model_dump(mode="json")
    data = json.dumps(document | {"checksum": fingerprint(document)}).encode()
    path = manifest_path(snapshot.number)
    try:
        store.folder.write(path, data, exclusive=True)
    except Exception as error:
        # Back ends report a lost race and a lost reply in many ways, so look at what is there.
        cause = redact(describe(error))
        try:
            found = store.folder.read(path)
        except FileNotFoundError:
            raise StoreError(f"cannot commit to the store {store.url}: {cause}") from error
        except Exception:
            raise CommitUnknown(f"snapshot {snapshot.number} may or may not be committed: {cause}") from error
        if found != data:
            raise CommitConflict(f"another run committed snapshot {snapshot.number} first") from None
    return snapshot


def require_newest(store: Store, parent: int) -> None:
    if (newest := newest_number(store)) != parent:
        raise CommitConflict(f"another run committed snapshot {newest} first")
