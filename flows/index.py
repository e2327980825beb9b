"""The flow `agem-index`."""

from prefect import flow

from agem.config.loading import Choices
from agem.errors import CommitConflict, DamagedArtifact
from agem.flows.arrivals import announced_keys
from agem.flows.dispatch import extract_shards, index_shards
from agem.flows.recording import recorded
from agem.report.record import RunRecord
from agem.sources.source import Source
from agem.store.files import Store
from agem.tasks.collect import collect
from agem.tasks.evaluate import evaluate
from agem.tasks.extract import plan_extraction
from agem.tasks.index import plan_index, tune_index
from agem.tasks.ingest import ingest
from agem.tasks.publish import publish
from agem.tasks.run import Options, RefitDidHarm, Run
from agem.tasks.train import train
from agem.tasks.whiten import whiten


@flow(name="agem-index", persist_result=False)
def agem_index(
    source: str,
    store: str,
    preset: str | None = None,
    config: str | None = None,
    overrides: list[str] | None = None,
    force: bool = False,
    allow_removals: bool = False,
    refit: bool = False,
    retrain: bool = False,
    arrivals: bool = False,
) -> RunRecord:
    """Bring the index of `source` up to date in `store`, audit it, and publish it if it is good."""
    photos, opened, options = Source(source), Store(store), Options(force, allow_removals, refit, retrain)
    with recorded(opened, photos.url) as record:
        run = Run(photos, opened, Choices.typed(preset, config, overrides), options, record)
        keys = announced_keys(opened) if arrivals else None
        while True:
            try:
                refresh(run, keys)
                return record
            except (CommitConflict, DamagedArtifact, RefitDidHarm) as cause:
                run.start_over(cause)


def refresh(run: Run, keys: list[str] | None) -> None:
    changes = ingest(run, keys)
    chosen = train(run, changes)
    extraction = plan_extraction(run, changes, chosen.encoder)
    extract_shards(run, chosen.encoder, extraction)
    collection = collect(run, changes, chosen.encoder, extraction)
    whitening = whiten(run, chosen.encoder, collection)
    indexing = plan_index(run, collection, whitening)
    index = tune_index(run, indexing, index_shards(run, collection, whitening, indexing))
    candidate = evaluate(run, chosen, collection, whitening, index)
    publish(run, candidate, collection)
