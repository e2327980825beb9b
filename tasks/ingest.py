"""Ingest: list the source and compare it with the catalogue. No photo is opened here."""

import polars as pl

from agem.errors import AgemError
from agem.sources import names
from agem.sources.inventory import read_inventory
from agem.sources.source import Listing, lowest_paths
from agem.store import catalogue
from agem.store.manifest import Record, Table
from agem.tasks.run import Run, stage

_FILE = ["path", "size", "key"]
_FEW_REMOVALS = 4


class Changes(Record):
    fresh: Table | None = None
    """Files that are new, or whose size or change key differs."""
    gone: Table | None = None
    probe_paths: list[str] | None = None
    """The photos that the audit should hold, where that may have changed."""


@stage("ingest")
def ingest(run: Run, keys: list[str] | None) -> Changes:
    """With `keys`, only those files are looked up, and the rest are taken to be as they were."""
    known = catalogue.read(run.store, run.base.catalogue, ["id", *_FILE, "status"])
    listing = _list(run, known, keys if run.base.catalogue.parts else None)
    run.record.skipped = listing.skipped
    run.record.stages["ingest"].items = len(listing.files)
    fresh = listing.files.join(known, on=_FILE, how="anti").sort("path")
    gone = known.join(listing.files, on="path", how="anti")
    if listing.files.is_empty() and not (run.live and (run.options.allow_removals or not run.live.catalogue.images)):
        override = "; to empty the index, run with --allow-removals" if run.live else ""
        raise AgemError(f"{run.source.url} holds no photos{override}")
    # A file that only moved comes back with the same size. Collecting checks again, by content.
    guard_removals(run, len(gone.filter(catalogue.IS_OK).join(fresh, on="size", how="anti")))

    resampled = not run.live or run.base.lost or run.live.config["evaluate"]["probes"] != run.config.evaluate.probes
    if fresh.is_empty() and gone.is_empty() and not resampled:
        return Changes()
    candidates = listing.files.join(known.filter(~catalogue.IS_OK), on=_FILE, how="anti")["path"]
    sample = lowest_paths(candidates, 4 * run.config.evaluate.probes)
    return Changes(
        fresh=run.put_plan("fresh", fresh) if len(fresh) else None,
        gone=run.put_plan("gone", gone.select("id")) if len(gone) else None,
        probe_paths=sorted(sample, key=names.claims_to_be_image, reverse=True)[: run.config.evaluate.probes],
    )


def guard_removals(run: Run, removed: int) -> None:
    before, limit = run.live.catalogue.images if run.live else 0, run.config.ingest.max_removed
    if removed > max(_FEW_REMOVALS, limit * before) and not run.options.allow_removals:
        raise AgemError(
            f"this run would remove {removed:,} of {before:,} photos, more than {limit:.0%}; "
            "if they are really gone, run with --allow-removals"
        )


def _list(run: Run, known: pl.DataFrame, keys: list[str] | None) -> Listing:
    if keys is None:
        inventory = run.config.ingest.inventory
        return read_inventory(inventory, run.source) if inventory else run.source.list()
    inside_store = f"{run.source.relative(run.store.url)}/"
    paths = {
        path
        for key in keys
        if (path := run.source.named_by(key)) and not names.is_skipped_path(path) and not path.startswith(inside_store)
    }
    paths |= set(known.filter(pl.col("status") == catalogue.UNREAD)["path"])
    untouched = known.filter(~pl.col("path").is_in(list(paths))).select(_FILE)
    return Listing(pl.concat([untouched, run.source.look_up(sorted(paths))]))
