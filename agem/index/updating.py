"""Bringing an index in line with a catalogue, at a cost that follows what changed."""

import polars as pl

from agem.config.schema import IndexConfig
from agem.index import building, design, recall
from agem.index.sharded import ShardedIndex
from agem.store import compaction
from agem.store.descriptors import DescriptorSet
from agem.store.files import Store
from agem.store.manifest import Index, IndexShard, Record, Table, Template
from agem.whitening.projection import Projection

RETRAIN_GROWTH = 4
_ENTRIES = pl.Schema({"id": pl.Int64, "hash": pl.String, "shard": pl.String})


class IndexPlan(Record):
    kept: Index
    """The shards that stay, with their tombstones."""
    new_entries: tuple[Table, ...] = ()
    """One table for each shard to build."""

    def completed(self, shards: list[IndexShard]) -> Index:
        size = self.kept.size + sum(shard.entries.rows for shard in shards)
        return self.kept.model_copy(update={"shards": (*self.kept.shards, *shards), "size": size})


def outgrown(template: Template, count: int, dimensions: int, settings: IndexConfig) -> bool:
    """Retrain at four times the size, or when the collection's size calls for another encoding."""
    if count >= RETRAIN_GROWTH * template.photos:
        return True
    chosen = design.choose(count, dimensions, settings).factory
    return count > template.photos and design.encoding_of(chosen) != design.encoding_of(template.factory)


def read_entries(store: Store, index: Index) -> pl.DataFrame:
    tables = (
        store.table(shard.entries, ["id", "hash"]).with_columns(shard=pl.lit(shard.index.path))
        for shard in index.shards
    )
    return pl.concat([_ENTRIES.to_frame(), *tables])


def searchable(store: Store, index: Index) -> pl.DataFrame:
    entries = read_entries(store, index)
    return entries.join(store.table(index.tombstones), on=["shard", "id"], how="anti") if index.tombstones else entries


def restrict(store: Store, index: Index, wanted: pl.DataFrame) -> Index:
    """The same shards, with every entry that is not among `wanted` (id, hash) made unsearchable."""
    return _with_tombstones(store, index, _judged(store, index, wanted))


def plan(descriptors: DescriptorSet, index: Index, wanted: pl.DataFrame, shard_size: int) -> IndexPlan:
    store = descriptors.store
    entries = _judged(store, index, wanted)
    alive = dict(entries.filter("alive").group_by("shard").len().iter_rows())
    due = compaction.due({shard.index.path: shard.entries.rows for shard in index.shards}, shard_size, alive)
    entries = entries.filter(~pl.col("shard").is_in(list(due)))
    kept = index.model_copy(update={"shards": tuple(shard for shard in index.shards if shard.index.path not in due)})
    missing = wanted.join(entries.filter("alive"), on="id", how="anti")
    # In the order of the descriptor shards, so that each is read once.
    ordered = descriptors.locate(missing).sort("shard", "id") if len(missing) else missing
    tables = (
        store.put_table("index", "entries", chunk.select("id", "hash")) for chunk in ordered.iter_slices(shard_size)
    )
    return IndexPlan(kept=_with_tombstones(store, kept, entries), new_entries=tuple(tables))


def update(
    descriptors: DescriptorSet, projection: Projection, index: Index, wanted: pl.DataFrame, shard_size: int
) -> Index:
    """Plan and build in one process. The flow makes a task of each shard instead."""
    planned = plan(descriptors, index, wanted, shard_size)
    return planned.completed(
        [building.build_shard(descriptors, projection, index.template, entries) for entries in planned.new_entries]
    )


def tuned(store: Store, index: Index, settings: IndexConfig, *, afresh: bool) -> Index:
    """Unless `afresh`, nprobe only rises, so results do not wander from night to night."""
    if settings.nprobe or index.template.factory == design.EXACT:
        return index.model_copy(update={"nprobe": settings.nprobe or 1})
    truth = recall.read_truth(store, index)
    nprobe = recall.tune(ShardedIndex.open(store, index), truth, settings.recall, 1 if afresh else index.nprobe)
    return index.model_copy(update={"nprobe": nprobe})


def _judged(store: Store, index: Index, wanted: pl.DataFrame) -> pl.DataFrame:
    """Each entry, and whether it is alive. A photo that changed back has two entries, and one lives."""
    current = wanted.select("id", current="hash")
    entries = read_entries(store, index).join(current, on="id", how="left", maintain_order="left")
    matches = pl.col("hash").eq_missing(pl.col("current"))
    return entries.select("id", "shard", alive=matches & pl.when(matches).then("id").is_first_distinct())


def _with_tombstones(store: Store, index: Index, entries: pl.DataFrame) -> Index:
    dead = entries.filter(~pl.col("alive")).select("shard", "id")
    unchanged = index.tombstones and store.table(index.tombstones).equals(dead)
    tombstones = index.tombstones if unchanged else store.put_table("index", "tombstones", dead) if len(dead) else None
    return index.model_copy(update={"tombstones": tombstones, "size": len(entries) - len(dead)})
