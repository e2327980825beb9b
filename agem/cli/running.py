"""Commands that run or serve the flows."""

import re
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from agem.cli import output
from agem.cli.options import AsJson, ConfigFile, Overrides, Preset, SourceUrl, StoreUrl
from agem.errors import AgemError, UsageError

if TYPE_CHECKING:
    from agem.config.loading import Choices
    from agem.config.schema import Config
    from agem.report.record import RunRecord

app = typer.Typer()


@app.command()
def index(
    source: SourceUrl,
    store: StoreUrl,
    config: ConfigFile = None,
    preset: Preset = None,
    overrides: Overrides = None,
    force: Annotated[bool, typer.Option("--force", help="Publish even if the gate refuses; this is recorded.")] = False,
    allow_removals: Annotated[
        bool, typer.Option("--allow-removals", help="Accept that many or all photos are gone.")
    ] = False,
    refit: Annotated[bool, typer.Option("--refit", help="Fit the whitening and train the index afresh.")] = False,
    retrain: Annotated[bool, typer.Option("--retrain", help="Train again on unchanged data.")] = False,
    as_json: AsJson = False,
) -> None:
    """Bring the index up to date, audit it, and publish it."""
    from agem.flows import server
    from agem.folder import locate

    with server.for_one_run():
        choices, _ = _checked(store, preset, config, overrides)
        from agem.flows.index import agem_index

        arguments = (locate(source), locate(store), choices.preset, choices.file, choices.overrides)
        _run(
            lambda: agem_index(*arguments, force, allow_removals, refit, retrain),
            as_json,
            lambda record: record.outcome(),
        )


@app.command()
def train(
    dataset: Annotated[
        str, typer.Argument(help="A folder for each label, a table of path and label, SfM-120k, or unlabelled photos.")
    ],
    store: StoreUrl,
    config: ConfigFile = None,
    preset: Preset = None,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Train a model, and register it in the store."""
    from agem.flows import server
    from agem.folder import locate

    def document(record: "RunRecord") -> object:
        result, common = record.training, {"run": record.run, "report": record.report, "error": record.error}
        if result is None:
            return common
        figures = {
            f"{name}_{when}": getattr(getattr(result, when), name)
            for name in ("val_map", "altered_map")
            for when in ("before", "after")
        }
        return {
            "model": result.model.fingerprint,
            **figures,
            "epochs": len(result.epochs) - 1,
            "findings": result.findings,
            **common,
        }

    with server.for_one_run():
        choices, _ = _checked(store, preset, config, overrides)
        from agem.flows.train import agem_train

        record = _run(
            lambda: agem_train(locate(dataset), locate(store), choices.preset, choices.file, choices.overrides),
            as_json,
            document,
        )
    if record.training and record.training.best_epoch and not as_json:
        output.say(f"To index with it, add: --set model.registered={record.training.model.fingerprint[:12]}")


@app.command()
def serve(
    source: SourceUrl,
    store: StoreUrl,
    name: Annotated[str, typer.Option(help="The deployment's name; give each collection its own.")] = "nightly",
    port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="For the private Prefect server: 4200, if it is free.")
    ] = None,
    config: ConfigFile = None,
    preset: Preset = None,
    overrides: Overrides = None,
) -> None:
    """Serve agem-index/nightly, and reindex when photos arrive."""
    from agem.flows import server
    from agem.folder import Folder
    from agem.store.files import Store

    if not re.fullmatch(r"[A-Za-z0-9][\w-]*", name, re.ASCII):
        raise UsageError("--name takes letters, digits, - and _")
    choices, settings = _checked(store, preset, config, overrides)
    photos, opened = Folder(source), Store(store)
    if photos.is_local and not Path(photos.url).is_dir():
        raise AgemError(f"{photos.url} does not exist, or is no folder")
    opened.refuse_as_source(photos.url)
    opened.prepare()
    with server.for_serving(port) as private:
        from agem.flows import deployments

        def ready() -> None:
            watching = ", and when photos arrive" if settings.serve.watch else ""
            output.say(f"Serving agem-index/{name}: at {settings.serve.cron} ({settings.serve.timezone}){watching}.")
            if private:
                output.say(f"Prefect's UI is at {private.removesuffix('/api')}; `agem env` shows its password.")
            output.say("To start a run, in another shell:")
            if private:
                output.say('  eval "$(agem env)"')
            output.say(f"  prefect deployment run agem-index/{name} --watch")

        deployments.serve(photos.url, opened.url, name, choices, settings, ready)


@app.command()
def env() -> None:
    """Print the exports that point `prefect` at `agem serve`."""
    from agem.flows import server

    settings = server.served_settings()
    if not server.is_up(settings.get("PREFECT_API_URL")):
        raise AgemError("no `agem serve` is running a Prefect server of its own on this machine")
    for name, value in (settings | {"DO_NOT_TRACK": "1"}).items():
        output.say(f"export {name}={shlex.quote(value)}")


@app.command()
def demo(folder: Annotated[Path, typer.Option(help="Where the photos and the store go.")] = Path("agem-demo")) -> None:
    """Train, index, audit and search a few sample photos."""
    from agem.cli.looking import search
    from agem.demo import make_photos

    make_photos(folder)
    photos, store, sheet = str(folder / "photos"), str(folder / "store"), folder / "search.html"
    output.say(f"Training on {folder / 'training'}, then indexing {photos}. The first run downloads DINOv2-S (88 MB).")
    settings = [
        f"train.data={folder / 'training'}",
        "train.epochs=3",
        "extract.size=224",
        f"evaluate.datasets={photos}",
    ]
    index(photos, store, preset="agem-dinov2-s", overrides=settings)
    output.say("Searching for a new view of the pagoda:")
    search([str(folder / "query.jpg")], store, k=5, html=sheet)


def _checked(
    store: str, preset: str | None, config: str | None, overrides: list[str] | None
) -> tuple["Choices", "Config"]:
    """A bad config is refused before anything is started or written."""
    from agem.config.loading import Choices
    from agem.store import snapshots
    from agem.store.files import Store

    choices, live = Choices.typed(preset, config, overrides), next(snapshots.readable(Store(store)), None)
    return choices, choices.resolve(live.config if live else None)


def _run(flow: Callable[[], "RunRecord"], as_json: bool, document: Callable[["RunRecord"], object]) -> "RunRecord":
    from agem.report import summary
    from agem.report.record import RunRecord

    def show(record: RunRecord) -> None:
        if record.verdict != "failed":
            output.say(summary.headline(record), aside=as_json)
            output.print_rows(summary.facts(record), aside=as_json)
        if as_json:
            output.print_json(document(record))

    output.show_progress()
    try:
        record = flow()
    except AgemError as error:
        if isinstance(error.record, RunRecord):
            show(error.record)
        raise
    show(record)
    return record
