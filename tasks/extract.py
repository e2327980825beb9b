"""Extract: one task for each shard of files. Each file is read once, and known content is not embedded."""

import polars as pl

from agem.config.schema import ExtractConfig
from agem.encoders.collection import Reader, known_contents
from agem.sources.source import FILES, Source
from agem.store import catalogue, pending, snapshots
from agem.store.descriptors import DescriptorSet
from agem.store.files import Store
from agem.store.manifest import Descriptors, Encoder, Record, Table
from agem.store.salvage import salvage
from agem.tasks.ingest import Changes
from agem.tasks.run import Run, shard_task, stage

_SNAPSHOTS_SEARCHED = 30


class ExtractionPlan(Record):
    descriptors: Descriptors
    """What the store already has from this encoder."""
    wanted: Table | None = None
    """The files whose catalogue rows this run will write."""
    shards: tuple[Table, ...] = ()
    """Those of them that no finished shard covers."""
    settled: bool = False

    @property
    def files(self) -> int:
        return sum(shard.rows for shard in self.shards)


class ExtractionJob:
    """A plain class, so that Prefect does not walk through it for every shard."""

    def __init__(self, run: Run, encoder: Encoder, plan: ExtractionPlan, files: Table) -> None:
        self.store, self.source, self.plan_name = run.store, run.source.url, plan.wanted and plan.wanted.path
        self.settings: ExtractConfig = run.config.extract
        self.encoder, self.known, self.files, self.total = encoder, plan.descriptors, files, plan.files


@stage("plan-extraction", timed_as="extract")
def plan_extraction(run: Run, changes: Changes, encoder: Encoder) -> ExtractionPlan:
    store, base, live = run.store, run.base, run.live
    same_encoder = bool(live and live.encoder.identity == encoder.identity)
    stored = base.descriptors if same_encoder else _from_earlier_snapshots(store, encoder)
    if live and same_encoder and changes == Changes() and not base.lost and live.index.size == live.catalogue.images:
        return ExtractionPlan(descriptors=stored, settled=True)

    receipts = pending.read(store, pending.names(store, encoder.identity))
    observed = pending.observations(store, receipts)
    finished = [store.table(receipt.descriptors, ["hash"]) for receipt in receipts.values() if receipt.descriptors]
    embedded = pl.concat([DescriptorSet(store, stored).locator.select("hash"), *finished])
    previewed = [
        probe.hash for probes in (base.probes, *(receipt.probes for receipt in receipts.values())) for probe in probes
    ]
    is_probe = pl.col("path").is_in(changes.probe_paths or [])

    def lacking(photos: pl.DataFrame) -> pl.DataFrame:
        without_preview = photos.filter(is_probe & ~pl.col("hash").is_in(previewed))
        return pl.concat([photos.join(embedded, on="hash", how="anti"), without_preview]).select(FILES.names())

    photos = catalogue.photos(store, base.catalogue, ["id", "hash", *FILES])
    if changes.gone:
        photos = photos.join(store.table(changes.gone), on="id", how="anti")
    fresh = store.table(changes.fresh) if changes.fresh else FILES.to_frame()
    wanted = pl.concat([fresh, lacking(photos)]).unique("path", keep="first").sort("path")
    covered = observed.filter(pl.col("status") != catalogue.UNREAD).join(
        lacking(observed.filter(catalogue.IS_OK)), on=FILES.names(), how="anti"
    )
    to_read = wanted.join(covered, on=FILES.names(), how="anti", maintain_order="left").with_columns(probe=is_probe)
    return ExtractionPlan(
        descriptors=stored,
        wanted=run.put_plan("wanted", wanted) if len(wanted) else None,
        shards=tuple(run.put_plan("files", chunk) for chunk in to_read.iter_slices(run.config.extract.shard_size)),
    )


@shard_task("extract")
def extract(job: ExtractionJob) -> tuple[int, str | None]:
    """How many contents were embedded, and on what."""
    known = known_contents(job.store, job.encoder.identity, job.known, str(job.plan_name))
    reader = Reader(job.store, Source(job.source), job.encoder, job.settings, known)
    receipt = reader.process(job.store.table(job.files), job.total)
    pending.add(job.store, job.encoder.identity, receipt)
    return receipt.descriptors.rows if receipt.descriptors else 0, reader.device


def _from_earlier_snapshots(store: Store, encoder: Encoder) -> Descriptors:
    """Going back to a model re-embeds only what has arrived since."""
    for snapshot in snapshots.readable(store, _SNAPSHOTS_SEARCHED):
        if snapshot.encoder.identity == encoder.identity:
            return salvage(store, snapshot).descriptors
    return Descriptors()
