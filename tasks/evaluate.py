"""Evaluate: audit the candidate, compare it with the live snapshot, and apply the gate."""

from agem.evaluation import gate
from agem.evaluation.audit import Auditor
from agem.store.manifest import Index, Snapshot, Whitening
from agem.tasks.collect import Collection
from agem.tasks.run import Run, stage
from agem.tasks.train import Chosen


@stage("evaluate")
def evaluate(run: Run, chosen: Chosen, collection: Collection, whitening: Whitening, index: Index) -> Snapshot:
    """The candidate snapshot. The gate's checks go into the run's record."""
    live, record = run.live, run.record
    candidate = Snapshot(
        run=record.run,
        source=run.source.url,
        config=record.config,
        pinned_to=live.pinned_to if live else None,
        model_request=chosen.request,
        catalogue=collection.catalogue,
        encoder=chosen.encoder,
        descriptors=collection.descriptors,
        whitening=whitening,
        index=index,
        probes=collection.probes,
    )
    auditor = Auditor(run.store, run.config, candidate, live)
    record.audit, record.comparison = auditor.run()
    record.checks = gate.judge(record.audit, record.comparison, run.config.gate)
    record.describe(candidate)
    if live and record.audit is auditor.previous:
        return candidate.model_copy(update={"audit": live.audit})
    return candidate.model_copy(
        update={"audit": run.store.put("audits", "audit.json", record.audit.model_dump_json().encode())}
    )
