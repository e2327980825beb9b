"""The few figures of a run that its successors plot."""

from datetime import datetime
from typing import Any, Self

from agem.report.record import RunRecord, Verdict
from agem.store.manifest import Record


class RunSummary(Record):
    run: str
    started: datetime
    verdict: Verdict
    forced: bool
    snapshot: int | None
    images: int
    view_map: float | None
    recall: float | None
    metrics: dict[str, dict[str, Any]]

    @classmethod
    def of(cls, record: RunRecord) -> Self:
        index = record.audit.index if record.audit else None
        return cls(
            **record.model_dump(include={"run", "started", "verdict", "forced", "snapshot", "images"}),
            view_map=index.view_map if index else None,
            recall=index.recall if index else None,
            metrics=record.metrics(),
        )
