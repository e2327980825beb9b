"""Tables of paths, as scripts and spreadsheets save them. Every cell stays text."""

import csv
import io
from collections.abc import Mapping, Sequence

import polars as pl

from agem.errors import UsageError, describe
from agem.folder import locate, read_file, read_text
from agem.privacy import without_credentials

PATH_NAMES = ("path", "url", "key", "file", "filename", "file_name", "filepath", "file_path", "image", "image_path")
_DELIMITERS = ",;\t|"
_TITLE_ROWS = 20

Columns = Mapping[str, Sequence[str]]
"""Each wanted column, with the header names that may stand for it."""


def read_table(url: str, required: Columns, optional: Columns | None = None) -> pl.DataFrame:
    """A CSV or Parquet table with a `path` column. A table of paths alone may be a bare list."""
    name = locate(url)
    try:
        frame = (
            pl.read_parquet(read_file(url)).cast(pl.String, strict=False)
            if name.lower().endswith((".parquet", ".pq"))
            else _read_delimited(read_text(url), required)
        )
    except (pl.exceptions.PolarsError, csv.Error) as error:
        raise UsageError(f"cannot read the table {name}: {describe(error)}") from None
    chosen = []
    for column, aliases in {**required, **(optional or {})}.items():
        if (header := _find(frame.columns, aliases)) is not None:
            chosen.append(pl.col(header).str.strip_chars().replace("", None).alias(column))
        elif column in required:
            raise UsageError(f"{name} has no column named {column}; its first row has: {', '.join(frame.columns)}")
    frame = frame.select(chosen).filter(pl.any_horizontal(pl.all().is_not_null()))
    for column in required:
        if len(gaps := frame.filter(pl.col(column).is_null())):
            raise UsageError(f"{name} has no {column} in the row of {next(filter(None, gaps.row(0)))}")
    for path in frame.filter(pl.col("path").str.contains("://.*[@?]"))["path"]:
        if (public := without_credentials(path)) != path:
            raise UsageError(f"{name} lists a URL with a credential, which would be stored: {public}")
    return frame.with_columns(pl.col("path").str.replace_all("\\", "/", literal=True).str.strip_prefix("./"))


def _read_delimited(text: str, required: Columns) -> pl.DataFrame:
    """The header is the first line that names the required columns, and it shows the delimiter."""
    lines = io.StringIO(text, newline=None).readlines()
    for number, line in enumerate(lines[:_TITLE_ROWS]):
        for delimiter in sorted(_DELIMITERS, key=line.count, reverse=True):
            header = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if all(_find(header, aliases) is not None for aliases in required.values()):
                rows = csv.reader(lines[number + 1 :], delimiter=delimiter, skipinitialspace=True, strict=True)
                return _to_frame(header, [row for row in rows if row != header])
    filled = [line.strip() for line in lines if line.strip()]
    if len(required) == 1:
        return pl.DataFrame({"path": [line.strip('"') for line in filled]}, {"path": pl.String})
    return _to_frame(next(csv.reader(filled), []), [])


def _to_frame(header: list[str], rows: list[list[str]]) -> pl.DataFrame:
    if overlong := next((row for row in rows if any(map(str.strip, row[len(header) :]))), None):
        raise csv.Error(f"the row of {overlong[0]} has more cells than the header; quote cells that hold the delimiter")
    columns = {name: [row[at] if at < len(row) else None for row in rows] for at, name in enumerate(header) if name}
    return pl.DataFrame(columns, dict.fromkeys(columns, pl.String))


def _find(header: Sequence[str], aliases: Sequence[str]) -> str | None:
    spelled = {name.strip().lower().replace(" ", "_"): name for name in header}
    return next((spelled[alias] for alias in aliases if alias in spelled), None)
