"""Collect: fold the finished extraction shards into the catalogue and the descriptor set."""

import polars as pl

from agem.errors import AgemError
from agem.index.updating import read_entries
from agem.sources.source import FILES
from agem.store import catalogue, pending, reconcile
from agem.store.descriptors import DescriptorSet
from agem.store.manifest import Catalogue, Descriptors, Encoder, Probe, Record, Table
from agem.tasks.extract import ExtractionPlan
from agem.tasks.ingest import Changes, guard_removals
from agem.tasks.run import Run, stage

_IS_UNREAD = pl.col("status") == catalogue.UNREAD
_LISTED = 100


class Collection(Record):
    catalogue: Catalogue
    descriptors: Descriptors
    probes: tuple[Probe, ...]
    revised: Table | None = None
    """The delta's rows for files that the live snapshot knows: all that a refused run still applies."""
    settled: bool = False


@stage("collect", timed_as="extract")
def collect(run: Run, changes: Changes, encoder: Encoder, plan: ExtractionPlan) -> Collection:
    store, base = run.store, run.base
    if plan.settled:
        _record_unusable(run, base.catalogue)
        return Collection(catalogue=base.catalogue, descriptors=base.descriptors, probes=base.probes, settled=True)

    receipts = pending.read(store, pending.names(store, encoder.identity))
    descriptors = DescriptorSet(store, plan.descriptors).with_shards(
        [each.descriptors for each in receipts.values() if each.descriptors]
    )
    before = catalogue.read(store, base.catalogue)
    gone = before.join(store.table(changes.gone), on="id", how="semi") if changes.gone else before.clear()
    seen = _sightings(
        store.table(plan.wanted) if plan.wanted else FILES.to_frame(),
        pending.observations(store, receipts),
        descriptors,
    )
    # A photo that could not be read this time stays as it was, and is tried again by the next run.
    standing = before.filter(catalogue.IS_OK).join(seen.filter(_IS_UNREAD), on="path", how="semi")
    standing = descriptors.locate(standing).drop_nulls("shard") if len(standing) else standing
    if len(standing):
        run.note(f"{len(standing):,} photos, such as {standing['path'][0]}, could not be read and stay as they were.")
    delta = reconcile.delta(
        before, seen.join(standing, on="path", how="anti"), gone, base.catalogue.next_id, _heirs(run, gone)
    )
    rows = catalogue.apply(before, delta)
    photos = rows.filter(catalogue.IS_OK)

    run.record.difference = difference = reconcile.difference(before, delta)
    guard_removals(
        run,
        difference.removed.count - difference.renamed
        if base.catalogue.parts or not run.live
        else run.live.catalogue.images - len(photos),
    )
    if photos.is_empty() and not (run.live and (run.options.allow_removals or not run.live.catalogue.images)):
        path, reason = rows.select("path", "reason").row(0)
        raise AgemError(f"none of the {len(rows):,} files in {run.source.url} is a usable photo ({path}: {reason})")

    revised = delta.filter(pl.col("id") < base.catalogue.next_id, ~_IS_UNREAD)
    previews = [*base.probes, *(probe for receipt in receipts.values() for probe in receipt.probes)]
    run.scratch += [*receipts, *(receipt.observations.path for receipt in receipts.values())]
    extended = catalogue.extend(store, base.catalogue, delta, rows)
    _record_unusable(run, extended)
    return Collection(
        catalogue=extended,
        descriptors=descriptors.compacted(photos["hash"], run.config.extract.shard_size).stored,
        probes=_probes(previews, photos, changes.probe_paths, run.config.evaluate.probes),
        revised=run.put_plan("revised", revised) if len(revised) and base.catalogue.parts else None,
    )


def _sightings(wanted: pl.DataFrame, observed: pl.DataFrame, descriptors: DescriptorSet) -> pl.DataFrame:
    """One row for each wanted file. An unread one has no change key, so the next run tries it again."""
    orphaned = observed.filter(catalogue.IS_OK).join(descriptors.locator, on="hash", how="anti")
    usable = (
        observed.join(orphaned.select("hash"), on="hash", how="anti")
        .sort(_IS_UNREAD)
        .unique(FILES.names(), keep="first")
    )
    return (
        wanted.join(usable, on=FILES.names(), how="left")
        .with_columns(pl.col("status").fill_null(catalogue.UNREAD))
        .with_columns(
            key=pl.when(~_IS_UNREAD).then("key"),
            reason=pl.when(_IS_UNREAD).then(pl.col("reason").fill_null("not read yet")).otherwise("reason"),
        )
    )


def _heirs(run: Run, gone: pl.DataFrame) -> pl.DataFrame:
    """After the catalogue is lost, the index still knows which content had which id."""
    if run.base.index and not run.base.catalogue.parts:
        return read_entries(run.store, run.base.index).unique("id", keep="last").select("id", "hash")
    return gone.filter(catalogue.IS_OK).select("id", "hash")


def _probes(previews: list[Probe], photos: pl.DataFrame, paths: list[str] | None, most: int) -> tuple[Probe, ...]:
    by_hash = {probe.hash: probe for probe in reversed(previews)}
    held = photos.filter(pl.col("hash").is_in(list(by_hash))).sort(~pl.col("path").is_in(paths or []), "hash")
    return tuple(by_hash[content] for content in sorted(held["hash"].unique(maintain_order=True)[:most]))


def _record_unusable(run: Run, stored: Catalogue) -> None:
    run.record.quarantined = stored.quarantined
    run.record.unusable = catalogue.unusable(run.store, stored)[:_LISTED]
    run.record.skipped += stored.skipped
