"""The catalogue: one row for each file of the source, stored as a base and deltas."""

import polars as pl

from agem.store.files import Store
from agem.store.manifest import Catalogue, Record, Table

OK, QUARANTINED, UNREAD, SKIPPED, REMOVED = "ok", "quarantined", "unread", "skipped", "removed"
IS_OK = pl.col("status") == OK

OBSERVED = pl.Schema({
    "path": pl.String, "size": pl.Int64, "key": pl.String, "hash": pl.String,
    "width": pl.Int32, "height": pl.Int32, "status": pl.String, "reason": pl.String,
})  # fmt: skip
SCHEMA = pl.Schema([("id", pl.Int64()), *OBSERVED.items()])

_IS_UNUSABLE = pl.col("status").is_in([QUARANTINED, UNREAD])
_MOST_PARTS = 16


class Unusable(Record):
    path: str
    status: str
    reason: str


def read(store: Store, catalogue: Catalogue, columns: list[str] | None = None) -> pl.DataFrame:
    columns = columns or SCHEMA.names()
    needed = list(dict.fromkeys(["id", "status", *columns]))
    base, *deltas = [store.table(part, needed) for part in catalogue.parts] or [SCHEMA.to_frame()]
    return (apply(base, _merged(deltas)) if deltas else base).select(columns)


def photos(store: Store, catalogue: Catalogue, columns: list[str]) -> pl.DataFrame:
    """The rows that belong in the index."""
    return read(store, catalogue, [*columns, "status"]).filter(IS_OK).drop("status")


def unusable(store: Store, catalogue: Catalogue) -> list[Unusable]:
    if not catalogue.quarantined:
        return []
    rows = read(store, catalogue, ["path", "status", "reason"]).filter(_IS_UNUSABLE).sort("path")
    return [Unusable(**row) for row in rows.to_dicts()]


def apply(rows: pl.DataFrame, delta: pl.DataFrame) -> pl.DataFrame:
    kept = rows.filter(~pl.col("id").is_in(delta["id"].implode()))
    return pl.concat([kept, delta.filter(pl.col("status") != REMOVED)])


def extend(store: Store, catalogue: Catalogue, delta: pl.DataFrame, rows: pl.DataFrame) -> Catalogue:
    """Record a delta. `rows` is the whole catalogue after it."""
    if delta.is_empty():
        return catalogue
    base, deltas = catalogue.parts[:1], catalogue.parts[1:]
    parts: tuple[Table, ...]
    if not base or len(delta) + sum(part.rows for part in deltas) > base[0].rows / 4:
        parts = (store.put_table("catalogue", "base", rows.sort("id")),)
    else:
        if len(deltas) >= _MOST_PARTS:
            delta, deltas = _merged([*(store.table(part) for part in deltas), delta]), ()
        parts = (*base, *deltas, store.put_table("catalogue", "delta", delta))
    return Catalogue(
        parts=parts,
        next_id=max(catalogue.next_id, delta.select(pl.max("id")).item() + 1),
        images=rows.select(IS_OK.sum()).item(),
        quarantined=rows.select(_IS_UNUSABLE.sum()).item(),
        skipped=rows.select((pl.col("status") == SKIPPED).sum()).item(),
    )


def _merged(deltas: list[pl.DataFrame]) -> pl.DataFrame:
    return pl.concat(deltas).unique("id", keep="last", maintain_order=True)
