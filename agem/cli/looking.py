"""Commands that query a snapshot or score a model."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from agem.cli import output
from agem.cli.options import AsJson, ConfigFile, Overrides, Preset, Rerank, StoreUrl
from agem.errors import UsageError
from agem.privacy import without_credentials
from agem.text import points

if TYPE_CHECKING:
    from agem.images.shapes import Box

app = typer.Typer()
datasets = typer.Typer(help="Download public benchmarks and training data.", no_args_is_help=True)
app.add_typer(datasets, name="datasets")


@app.command()
def search(
    images: Annotated[list[str], typer.Argument(metavar="IMAGE...", help="Paths or URLs.")],
    store: StoreUrl,
    k: Annotated[int, typer.Option("-k", min=1, help="Results for each query.")] = 10,
    box: Annotated[str | None, typer.Option(metavar="X1,Y1,X2,Y2", help="Search for this part, in pixels.")] = None,
    rerank: Rerank = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a contact sheet too.")] = None,
    as_json: AsJson = False,
) -> None:
    """Find the indexed photos most like each IMAGE."""
    from agem.search.snapshot import Searcher

    region, searcher = _parse_box(box) if box else None, Searcher(store)
    found, names = searcher.search_many(images, k, region, rerank), list(map(without_credentials, images))
    if as_json:
        output.print_json(
            [{"query": name, "results": list(map(asdict, results))} for name, results in zip(names, found, strict=True)]
        )
    else:
        for name, results in zip(names, found, strict=True):
            output.say(name)
            output.print_rows([(f"{result.score:.3f}", result.path) for result in results])
    if html:
        from agem.report.contact_sheet import contact_sheet

        html.write_text(contact_sheet(searcher, images, region, found), encoding="utf-8")
        output.say(f"Contact sheet: {html}", aside=as_json)


@app.command()
def explain(
    image: Annotated[str, typer.Argument(help="A path or URL.")],
    store: StoreUrl,
    out: Annotated[Path, typer.Option(metavar="FILE.png", help="Where the picture goes.")],
    other: Annotated[str | None, typer.Argument(help="A second photo, to show what matches.")] = None,
    as_json: AsJson = False,
) -> None:
    """Draw the attention over a photo."""
    from agem.report import explain as explaining
    from agem.store.files import Store

    if out.suffix.lower() not in (".png", ".jpg", ".jpeg", ".webp"):
        raise UsageError("--out must end in .png, .jpg or .webp")
    picture, matches = explaining.explain(Store(store), [image, other] if other else [image])
    picture.save(out)
    if as_json:
        output.print_json({"out": str(out), "matches": matches})
    else:
        output.say(f"Wrote {out}" + ("" if matches is None else f", with {matches} geometrically consistent matches"))


@app.command()
def evaluate(
    dataset: Annotated[
        str, typer.Argument(help="A folder with gnd_*.pkl and jpg/, or with one subfolder for each label.")
    ],
    store: Annotated[
        str | None, typer.Option(metavar="URL", help="Score this store's live snapshot, or one of its models.")
    ] = None,
    model: Annotated[str | None, typer.Option(help="A preset, a registered model's id, or weights.")] = None,
    ranks: Annotated[
        str | None, typer.Option(metavar="FILE.npy", help="Score rankings (queries x database) from any tool.")
    ] = None,
    rerank: Rerank = None,
    distractors: Annotated[
        str | None, typer.Option(metavar="FOLDER", help="Unrelated photos, or `collection` for the store's own.")
    ] = None,
    partial_score: Annotated[bool, typer.Option("--partial", help="Score even if photos are missing.")] = False,
    config: ConfigFile = None,
    preset: Preset = None,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Score a model, a snapshot or rankings on a benchmark."""
    from agem.config.loading import Choices
    from agem.evaluation import standalone

    output.show_progress()
    flags = {"search.rerank": rerank, "evaluate.distractors": distractors, "evaluate.partial": partial_score}
    choices = Choices.typed(
        preset, config, [*(overrides or []), *(f"{key}={value}" for key, value in flags.items() if value)]
    )
    if ranks and (store or model or choices != Choices()):
        raise UsageError("--ranks scores the file as it is, and takes no other option")
    result = (
        standalone.score_rankings(dataset, ranks) if ranks else standalone.score_encoder(dataset, store, model, choices)
    )
    if as_json:
        output.print_json({"benchmark": result.name, **result.metrics(), "notes": result.notes})
        return
    output.say(f"{result.label}: {len(result.queries):,} queries, {result.photos:,} photos")
    titles = {"exact": "", "served": ", as served", "with_distractors": f", with {result.distractors:,} distractors"}
    rows = [
        (setup.title() + titles[ranking], *map(points, values.values()))
        for ranking, scores in result.rankings().items()
        for setup, values in scores.summary.items()
        if values["map"] is not None
    ]
    output.print_rows([("", "mAP", "mP@1", "mP@5", "mP@10"), *rows])
    for note in result.notes:
        output.say(note)


@datasets.command()
def fetch(
    name: Annotated[str, typer.Argument(help="roxford5k, rparis6k, revisitop1m or sfm120k.")],
    to: Annotated[Path, typer.Option(metavar="FOLDER", help="The data set goes into FOLDER/NAME.")] = Path("data"),
    mirror: Annotated[
        str | None, typer.Option(metavar="URL", help="Take the same files from URL/NAME/ instead.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Download, check and unpack a data set. Run it again to resume."""
    from agem.datasets import fetching

    output.show_progress()
    folder = fetching.fetch(name, to, mirror)
    output.print_json({"name": name, "folder": str(folder)}) if as_json else output.say(f"{name} is ready in {folder}")


def _parse_box(text: str) -> "Box":
    try:
        left, top, right, bottom = map(float, text.split(","))
    except ValueError:
        raise UsageError(f"--box takes four numbers, x1,y1,x2,y2, not {text}") from None
    return left, top, right, bottom
