"""Publish: commit the candidate if it passed the gate. Deletions take effect even if it did not."""

from contextlib import suppress

from agem.concurrency import ahead
from agem.errors import GateRefused
from agem.index import updating
from agem.store import catalogue, snapshots
from agem.store.manifest import Snapshot
from agem.tasks.collect import Collection
from agem.tasks.run import RefitDidHarm, Run, stage

_INCIDENTAL = {"format", "number", "created", "run", "reason"}


@stage("publish")
def publish(run: Run, candidate: Snapshot, collection: Collection) -> None:
    store, live, record = run.store, run.live, run.record
    snapshots.require_newest(store, run.parent)
    if (
        live
        and live.number == run.parent
        and live.model_dump(exclude=_INCIDENTAL) == candidate.model_dump(exclude=_INCIDENTAL)
    ):
        record.verdict = "unchanged"
    else:
        if record.failures and not run.options.force:
            if run.refitted_by_rule:
                raise RefitDidHarm
            _apply_removals(run, collection)
            raise GateRefused(
                f"refused by the gate: {'; '.join(record.failures)}. To publish it anyway, run with --force"
            )
        record.forced = bool(record.failures)
        published = snapshots.commit(
            store, candidate.model_copy(update={"reason": "forced" if record.forced else "audited"}), run.parent
        )
        record.verdict, record.snapshot, record.images = "published", published.number, published.index.size
    with suppress(Exception):  # what stays behind is harmless, and `gc` takes it
        list(ahead(store.folder.delete, run.scratch, 8))


def _apply_removals(run: Run, collection: Collection) -> None:
    """The live model and index stay, without the photos that are gone or no longer what they were."""
    store, live, difference = run.store, run.live, run.record.difference
    if not (live and collection.revised and run.base.index and (difference.removed.count or difference.changed.count)):
        return
    delta = store.table(collection.revised)
    rows = catalogue.apply(catalogue.read(store, live.catalogue), delta)
    photos = rows.filter(catalogue.IS_OK)
    update = {
        "run": run.record.run,
        "reason": "removals",
        "catalogue": catalogue.extend(store, live.catalogue, delta, rows),
        "index": updating.restrict(store, run.base.index, photos),
        "probes": tuple(probe for probe in live.probes if probe.hash in photos["hash"]),
    }
    kept = snapshots.commit(store, live.model_copy(update=update), run.parent)
    run.record.snapshot, run.record.images = kept.number, kept.index.size
    run.note(f"Deleted and replaced photos have left the live index all the same, as snapshot {kept.number}.")
