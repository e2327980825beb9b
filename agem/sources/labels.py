"""Labelled photos: one folder per label, or a table of path and label."""

from dataclasses import dataclass

import polars as pl

from agem.errors import UsageError
from agem.folder import locate
from agem.sources.source import Source
from agem.sources.tables import PATH_NAMES, read_table

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".parquet", ".pq")
_COLUMNS = {"path": PATH_NAMES, "label": ("label", "class", "landmark_id", "landmark", "category")}


@dataclass(frozen=True)
class LabelledFiles:
    source: Source
    files: pl.DataFrame
    """A listing in path order, with a `label` column that is null for photos in no label's folder."""


def read_labelled(url: str) -> LabelledFiles:
    url = locate(url)
    if url.lower().endswith(TABLE_SUFFIXES):
        return _from_table(url)
    source = Source(url)
    files = source.list().files.sort("path")
    return LabelledFiles(source, files.with_columns(label=pl.col("path").str.extract(r"^([^/]+)/")))


def _from_table(url: str) -> LabelledFiles:
    source = Source(url.rpartition("/")[0] or "/")
    table = read_table(url, _COLUMNS).unique(maintain_order=True)
    if len(twice := table.filter(pl.col("path").is_duplicated())):
        raise UsageError(f"{url} gives {twice['path'][0]} more than one label")
    files = source.look_up(table["path"])
    if len(missing := table.join(files, on="path", how="anti", maintain_order="left")):
        raise UsageError(f"{url} lists {len(missing)} files that do not exist; the first is {missing['path'][0]}")
    return LabelledFiles(source, files.join(table, on="path").sort("path"))
