"""Report: the run's record, tables and page in the store, and its summary and event in Prefect."""

import re

from prefect.artifacts import create_markdown_artifact
from prefect.events import emit_event

from agem.report import history, summary
from agem.report.record import RunRecord
from agem.store.files import Store
from agem.tasks.run import uncached_task


def resource_id(name: str) -> str:
    return f"agem.collection.{name}"


@uncached_task("report")
def report(store: Store, record: RunRecord, name: str) -> None:
    """The alert goes out even when the store is what failed."""
    try:
        history.write(store, record)
    finally:
        emit_event(
            event=f"agem.run.{record.verdict}",
            resource={"prefect.resource.id": resource_id(name), "prefect.resource.name": name},
            payload={"run": record.run, "snapshot": record.snapshot, "report": record.report, "cause": record.error},
        )
        key = "agem-audit-" + re.sub(r"[^a-z0-9]+", "-", name.lower())
        create_markdown_artifact(summary.markdown(record), key=key, description=f"Run {record.run}: {record.verdict}")
