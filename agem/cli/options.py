"""Options that several commands share."""

from typing import Annotated

import typer

StoreUrl = Annotated[
    str, typer.Option("--store", metavar="URL", help="The store: a folder, or a URL such as s3://bucket/index.")
]
SourceUrl = Annotated[
    str, typer.Argument(metavar="SOURCE", help="The photos: a folder, or a URL such as s3://bucket/photos.")
]
ConfigFile = Annotated[
    str | None, typer.Option("--config", metavar="FILE", help="A YAML config, in place of the store's last.")
]
Preset = Annotated[
    str | None,
    typer.Option(
        "--preset",
        metavar="NAME",
        help="agem-dinov2-b (a new store's default), agem-dinov2-s, agem-r101, agem-r50 or gem-r50.",
    ),
]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="SECTION.KEY=VALUE", help="Change one setting; may be repeated.")
]
Rerank = Annotated[
    str | None, typer.Option("--rerank", metavar="NAME", help="none, best, paths, qe, dba, diffusion or geometry.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON document, and all else to stderr.")]
