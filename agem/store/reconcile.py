"""From what was seen in the source to a catalogue delta with stable ids."""

import polars as pl

from agem.store.catalogue import IS_OK, OK, REMOVED, SCHEMA
from agem.store.manifest import Record

_LISTED = 50


class Paths(Record):
    count: int = 0
    first: list[str] = []

    @classmethod
    def of(cls, paths: pl.Series) -> "Paths":
        return cls(count=len(paths), first=paths.bottom_k(_LISTED).sort().to_list())


class Difference(Record):
    """In indexed paths. A rename is one added and one removed, and is counted as renamed too."""

    added: Paths = Paths()
    changed: Paths = Paths()
    removed: Paths = Paths()
    renamed: int = 0


def delta(
    rows: pl.DataFrame, seen: pl.DataFrame, gone: pl.DataFrame, next_id: int, heirs: pl.DataFrame
) -> pl.DataFrame:
    """A path keeps its id. A new path takes the id of a vanished one with the same content.

    `gone` are catalogue rows. `heirs` are the (id, hash) that a new path may inherit.
    """
    seen = seen.join(rows.select("path", "id"), on="path", how="left").sort("path")
    known = seen.drop_nulls("id").select(SCHEMA.names())
    known = known.join(rows.join(known, on="id", how="semi"), on=SCHEMA.names(), how="anti", nulls_equal=True)
    new = seen.filter(pl.col("id").is_null()).drop("id")
    if len(heirs):
        copy = pl.int_range(pl.len()).over("hash").alias("copy")
        new = new.with_columns(copy).join(
            heirs.sort("id").with_columns(copy), on=["hash", "copy"], how="left", maintain_order="left"
        )
    else:
        new = new.with_columns(id=pl.lit(None, pl.Int64))
    unnumbered = pl.col("id").is_null().cum_sum().cast(pl.Int64)
    new = new.with_columns(pl.col("id").fill_null(unnumbered + next_id - 1)).select(SCHEMA.names())
    removed = gone.join(new, on="id", how="anti").with_columns(status=pl.lit(REMOVED))
    return pl.concat([known, new, removed])


def difference(rows: pl.DataFrame, changes: pl.DataFrame) -> Difference:
    before, after = (rows.filter(IS_OK).join(changes, on="id", how="semi"), changes.filter(pl.col("status") == OK))
    kept = before.join(after, on="path", suffix="_now")
    return Difference(
        added=Paths.of(after.join(before, on="path", how="anti")["path"]),
        changed=Paths.of(kept.filter(pl.col("hash") != pl.col("hash_now"))["path"]),
        removed=Paths.of(before.join(after, on="path", how="anti")["path"]),
        renamed=len(before.join(after, on="id", suffix="_now").filter(pl.col("path") != pl.col("path_now"))),
    )
