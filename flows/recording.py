"""What surrounds every run: its lease, and its record however it ends."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from prefect.runtime import deployment

from agem.errors import AgemError, GateRefused, describe
from agem.privacy import redact, scrubbed
from agem.report import summary
from agem.report.record import RunRecord
from agem.store import leases, snapshots
from agem.store.files import Store
from agem.tasks.report import report


@contextmanager
def recorded(store: Store, source: str) -> Iterator[RunRecord]:
    record, name = RunRecord.begin(source), deployment.name or "manual"
    with scrubbed():  # these two refusals must leave the store untouched, so they get no record
        store.refuse_as_source(source)
        next(snapshots.readable(store), None)
    try:
        with scrubbed(), leases.hold(store, "job"):
            yield record
    except Exception as error:
        record.verdict = "refused" if isinstance(error, GateRefused) else "failed"
        record.error = redact(describe(error))
        with suppress(Exception):  # the first failure is the one to tell of
            report(store, record, name)
        if isinstance(error, AgemError):
            error.record = record
        raise
    else:
        report(store, record, name)
    finally:
        if deployment.name:
            print(f"{name}: {summary.line(record)}", flush=True)
