"""The raw descriptor of every indexed photo, as one Parquet file."""

import tempfile
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from agem import progress
from agem.folder import Folder
from agem.index.updating import searchable
from agem.store import catalogue, snapshots
from agem.store.descriptors import DescriptorSet
from agem.store.files import Store
from agem.whitening.projection import Projection


def export(store: Store, out: str) -> int:
    """Streams shard by shard, and replaces `out` only once it is whole."""
    live, target = snapshots.live(store), Folder(out)
    photos = catalogue.photos(store, live.catalogue, ["id", "path", "hash"]).join(
        searchable(store, live.index), on="id", how="semi"
    )

    def table(rows: pl.DataFrame, vectors: np.ndarray) -> pa.Table:
        return rows.select("path", pl.Series("descriptor", vectors), "id").to_arrow(
            compat_level=pl.CompatLevel.oldest()
        )

    empty = table(photos.clear(), np.empty((0, len(Projection.read(store, live.whitening).centre)), np.float32))
    beside = Path(target.root).parent if target.is_local else None
    with tempfile.TemporaryDirectory(prefix=".agem-", dir=beside) as folder:
        partial = Path(folder) / "export.parquet"
        with (
            pq.ParquetWriter(partial, empty.schema, compression="none", use_dictionary=False) as writer,
            progress.track("Exporting", len(photos)) as advance,
        ):
            for rows, vectors in DescriptorSet(store, live.descriptors).stream(photos.sort("path")):
                writer.write_table(table(rows, vectors))
                advance(len(rows))
        if target.is_local:
            partial.replace(target.root)
        else:
            target.fs.put_file(str(partial), target.root)
    return len(photos)
