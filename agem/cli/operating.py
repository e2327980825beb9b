"""Commands that operate a store."""

import re
from collections import Counter
from typing import Annotated

import typer

from agem.cli import output
from agem.cli.options import AsJson, StoreUrl
from agem.errors import AgemError, UsageError
from agem.text import duration, points

app = typer.Typer()

_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86_400}
_LISTED = 50


@app.command()
def status(
    store: StoreUrl,
    max_age: Annotated[
        str | None, typer.Option(metavar="AGE", help="Exit 1 if the last good run is older: 90m, 26h, 2d.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show what is live, how fresh it is, and what is quarantined."""
    from agem.operations.status import read_status
    from agem.store.files import Store

    limit, found = _parse_age(max_age) if max_age else None, read_status(Store(store))
    stale = limit is not None and found.age_seconds > limit
    if as_json:
        output.print_json(found.model_dump(mode="json") | {"stale": stale})
    else:
        output.say(f"Snapshot {found.snapshot}: {found.images:,} photos of {found.source}")
        facts = {
            "checked": f"{found.checked:%Y-%m-%d %H:%M} UTC, {duration(found.age_seconds)} ago",
            "last run": found.last_run
            and " ".join(filter(None, (found.last_run, found.last_verdict, found.last_error))),
            "pinned": found.pinned_to and f"to snapshot {found.pinned_to}",
            "waiting": found.waiting and f"{found.waiting:,} photos, for the next run",
            **found.provenance,
            "quarantined": f"{found.quarantined:,}"
            + (" (--json lists them all)" if found.quarantined > _LISTED else ""),
        }
        files = [("", f"{file.path}: {file.reason}") for file in found.quarantine[:_LISTED]]
        output.print_rows([*(fact for fact in facts.items() if fact[1]), *files])
    if stale:
        raise AgemError(f"the index is stale: its last good run began {duration(found.age_seconds)} ago")


@app.command()
def history(store: StoreUrl, as_json: AsJson = False) -> None:
    """List the runs, with their mAP."""
    from agem.report import history as runs
    from agem.store.files import Store

    opened = Store(store)
    if not (found := runs.summaries(opened)):
        raise AgemError(f"{opened.url} has no runs")
    if as_json:
        output.print_json(
            [
                run.model_dump(mode="json")
                | {"published": run.verdict == "published", "report": runs.report_url(opened, run.run)}
                for run in found
            ]
        )
        return
    names = list(dict.fromkeys(name for run in found for name in run.metrics))

    def scores(metrics: dict | None) -> str:
        if not metrics:
            return ""
        return f"{points(metrics['medium']['map'])} / {points(metrics['hard']['map'])}" + (
            " (partial)" if metrics["partial"] else ""
        )

    rows = [
        (
            run.run,
            "forced" if run.forced else run.verdict,
            run.snapshot or "",
            f"{run.images:,}" if run.images else "",
            points(run.view_map),
            *(scores(run.metrics.get(name)) for name in names),
        )
        for run in found
    ]
    output.print_rows(
        [("Run", "Verdict", "Snapshot", "Photos", "View mAP", *(f"{name} M / H" for name in names)), *rows]
    )


@app.command()
def report(
    store: StoreUrl,
    run: Annotated[str | None, typer.Argument(help="A run's id, or its start. The latest, if left out.")] = None,
    out: Annotated[str | None, typer.Option(metavar="FILE.html", help="Copy the page here.")] = None,
    as_json: AsJson = False,
) -> None:
    """Give the audit page of a run."""
    from agem.folder import Folder
    from agem.report import history as runs
    from agem.store.files import Store

    opened = Store(store)
    record = runs.find(opened, run)
    where = runs.report_url(opened, record.run)
    if out:
        copy = Folder(out)
        copy.write("", opened.folder.read(f"runs/{record.run}/report.html"))
        where = copy.url
    output.print_json({"run": record.run, "report": where}) if as_json else output.say(where)


@app.command()
def export(
    store: StoreUrl,
    out: Annotated[str, typer.Option(metavar="FILE.parquet", help="A path or URL.")],
    as_json: AsJson = False,
) -> None:
    """Write each indexed photo's path and raw descriptor."""
    from agem.folder import locate
    from agem.operations import export as exporting
    from agem.store.files import Store

    output.show_progress()
    count = exporting.export(Store(store), out)
    output.print_json({"out": locate(out), "images": count}) if as_json else output.say(
        f"Wrote {count:,} descriptors to {locate(out)}"
    )


@app.command()
def verify(store: StoreUrl, as_json: AsJson = False) -> None:
    """Check every file of every snapshot against its checksum."""
    from agem.operations import verify as verifying
    from agem.store.files import Store

    output.show_progress()
    result = verifying.verify(Store(store))
    if as_json:
        output.print_json(result.model_dump())
    else:
        output.say(f"Checked {result.files:,} files: {len(result.problems) or 'none'} damaged or missing")
        output.print_rows([(each.path, each.problem, each.consequence) for each in result.problems])
    if not result.ok:
        raise AgemError("the store is damaged")


@app.command()
def rollback(
    store: StoreUrl,
    to: Annotated[
        int | None, typer.Option(metavar="SNAPSHOT", help="The last one with other settings, if left out.")
    ] = None,
    unpin: Annotated[bool, typer.Option("--unpin", help="Let runs change the model and settings again.")] = False,
    as_json: AsJson = False,
) -> None:
    """Go back to an earlier model and index, and pin them."""
    from agem.operations import rollback as rolling
    from agem.store.files import Store

    if unpin and to is not None:
        raise UsageError("give either --to or --unpin")
    snapshot = rolling.unpin(Store(store)) if unpin else rolling.rollback(Store(store), to)
    waiting = snapshot.catalogue.images - snapshot.index.size
    if as_json:
        output.print_json(
            {
                "snapshot": snapshot.number,
                "pinned_to": snapshot.pinned_to,
                "images": snapshot.index.size,
                "waiting": waiting,
            }
        )
    elif unpin:
        output.say(f"Snapshot {snapshot.number} is live, and nothing is pinned.")
    else:
        output.say(
            f"Snapshot {snapshot.number} is live, pinned to the model and settings of snapshot {snapshot.pinned_to}."
        )
        if waiting:
            output.say(f"{waiting:,} newer photos wait for the next run to embed them.")


@app.command()
def gc(
    store: StoreUrl,
    keep: Annotated[int, typer.Option(min=1, help="The number of snapshots to keep.")] = 7,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list what would be deleted.")] = False,
    wait: Annotated[bool, typer.Option("--wait", help="If a job is running, wait for it.")] = False,
    as_json: AsJson = False,
) -> None:
    """Delete old snapshots, and the files that only they need."""
    from agem.operations.gc import collect_garbage
    from agem.store.files import Store

    result = collect_garbage(Store(store), keep, dry_run=dry_run, wait=wait)
    if as_json:
        output.print_json(result.model_dump())
    elif result.blocked:
        output.say("A job is running, so nothing was deleted. With --wait, gc waits for it.")
    else:
        output.say(
            f"{'Would delete' if dry_run else 'Deleted'} {len(result.snapshots)} snapshots: "
            f"{len(result.files):,} files, {result.bytes / 1e6:,.1f} MB"
        )
        folders = Counter(name.partition("/")[0] for name in result.files)
        output.print_rows(
            [(name,) for name in result.files] if dry_run else [(f"{name}/", count) for name, count in folders.items()]
        )


def _parse_age(text: str) -> float:
    if match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhd]?)", text.strip().lower()):
        return float(match[1]) * _SECONDS[match[2]]
    raise UsageError(f"--max-age takes a number with s, m, h or d, such as 26h, not {text}")
