"""Whether catalogue, descriptors and index agree on which photo is which."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from agem.index import vectors
from agem.index.sharded import Shard, ShardedIndex
from agem.store.descriptors import DescriptorSet
from agem.store.manifest import IndexShard, Template
from agem.whitening.projection import Projection

_SAMPLE = 32
_ROUNDING = 0.02


def missing_ids(photos: pl.DataFrame, descriptors: DescriptorSet, index: ShardedIndex) -> list[str]:
    wanted, held = photos["id"].to_numpy(), index.live_positions()["id"].to_numpy()
    counts = {
        "photos of the catalogue have no descriptor: a descriptor shard is missing": len(
            photos.select("hash").join(descriptors.locator, on="hash", how="anti")
        ),
        "photos of the catalogue are not in the index: an index shard is missing": (~np.isin(wanted, held)).sum(),
        "ids in the index are not in the catalogue": (~np.isin(held, wanted)).sum(),
        "ids are in the index twice": (np.diff(np.sort(held)) == 0).sum(),
    }
    return [f"{count:,} {problem}" for problem, count in counts.items() if count]


def shuffled_ids(
    photos: pl.DataFrame,
    descriptors: DescriptorSet,
    projection: Projection,
    index: ShardedIndex,
    template: Template,
    new: Sequence[IndexShard],
) -> list[str]:
    """Encode a sample afresh and compare. Each new shard is sampled, and so is the whole index."""
    store = descriptors.store
    groups = [photos["id"], *(store.table(shard.entries, ["id"])["id"] for shard in new)]
    ids = pl.concat(group.sample(min(_SAMPLE, len(group)), seed=len(photos)) for group in groups).implode()
    sample = photos.filter(pl.col("id").is_in(ids)).join(
        index.live_positions().filter(pl.col("id").is_in(ids)), on="id"
    )
    if sample.is_empty():
        return []
    rows = np.arange(len(sample))
    whitened = np.nan_to_num(projection.apply(descriptors.gather(sample["hash"])))
    expected = Shard(vectors.fill(store.get(template.index), [(rows, whitened)])).vectors(rows)
    errors = np.linalg.norm(index.vectors(sample["position"].to_numpy()) - expected, axis=1)
    # A vector on the edge of two codes may round the other way: allow for the encoding's own error.
    count = int((errors > _ROUNDING + 2 * np.linalg.norm(expected - whitened, axis=1).clip(max=0.25)).sum())
    return [f"ids are shuffled: {count} of {len(sample)} sampled ids hold another photo's vector"] if count else []
