"""A table of files that stands in for listing a huge bucket."""

import polars as pl

from agem.errors import UsageError
from agem.sources import names
from agem.sources.source import FILES, Listing, Source
from agem.sources.tables import PATH_NAMES, read_table

_DETAILS = {"size": ("size", "bytes"), "version": ("etag", "e_tag", "generation", "mtime", "last_modified_date")}


def read_inventory(url: str, source: Source) -> Listing:
    """With a size and a version for each file nothing is looked up; without, each file is."""
    table = read_table(url, {"path": PATH_NAMES}, _DETAILS)
    table = table.with_columns(path=pl.Series([source.relative(path) for path in table["path"]], dtype=pl.String))
    table = table.unique("path", keep="last", maintain_order=True)
    wanted = table.filter(pl.Series([not names.is_skipped_path(path) for path in table["path"]], dtype=pl.Boolean))
    skipped = len(table) - len(wanted)
    if not _DETAILS.keys() <= set(table.columns):
        files = source.look_up(wanted["path"])
        if files.is_empty() and len(wanted):
            raise UsageError(f"no file of the inventory is in {source.url}; its first is {wanted['path'][0]}")
        return Listing(files, skipped)
    files = wanted.select(
        "path", pl.col("size").cast(pl.Int64, strict=False), key=pl.col("version").str.strip_chars('"')
    )
    vague = pl.col("size").is_null() | pl.col("key").is_null()
    return Listing(pl.concat([files.filter(~vague).cast(FILES), source.look_up(files.filter(vague)["path"])]), skipped)
