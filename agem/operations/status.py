"""What is live, and how fresh it is."""

from datetime import UTC, datetime

from agem.report import history
from agem.report.record import provenance
from agem.store import catalogue, snapshots
from agem.store.catalogue import Unusable
from agem.store.files import Store
from agem.store.manifest import Record


class Status(Record):
    snapshot: int
    source: str
    images: int
    waiting: int
    """Catalogued photos that the next run will index, after a rollback or a refusal."""
    quarantined: int
    quarantine: list[Unusable]
    checked: datetime
    """When the index was last known to match the source. A night with nothing new counts."""
    age_seconds: float
    pinned_to: int | None
    last_run: str | None
    last_verdict: str | None
    last_error: str | None
    provenance: dict[str, str]


def read_status(store: Store) -> Status:
    live, last, success = (snapshots.live(store), next(history.newest_first(store), None), history.last_success(store))
    # Without a record, the run was killed just after its commit.
    checked = success.started if success else live.created or datetime.now(UTC)
    return Status(
        snapshot=live.number,
        source=live.source,
        images=live.index.size,
        waiting=live.catalogue.images - live.index.size,
        quarantined=live.catalogue.quarantined,
        quarantine=catalogue.unusable(store, live.catalogue),
        checked=checked,
        age_seconds=(datetime.now(UTC) - checked).total_seconds(),
        pinned_to=live.pinned_to,
        last_run=last.run if last else None,
        last_verdict=last.verdict if last else None,
        last_error=last.error if last else None,
        provenance=provenance(live),
    )
