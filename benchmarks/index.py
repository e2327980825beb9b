"""Index build and search beside autofaiss, which runs from an environment of its own.

python -m venv autofaiss && autofaiss/bin/pip install autofaiss 'pyarrow<16'
python -m benchmarks.index vectors.npy autofaiss/bin/python
"""

import argparse
import bisect
import json
import math
import os
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import faiss
import numpy as np
import polars as pl
import torch  # noqa: F401  (neither side's imports are timed)

from agem.config.schema import IndexConfig
from agem.hashing import fingerprint
from agem.index import building, updating
from agem.index.sharded import ShardedIndex
from agem.store.descriptors import DescriptorSet, write_shard
from agem.store.files import Store
from agem.store.manifest import Descriptors, Index
from agem.whitening.projection import Projection
from benchmarks.common import machine, table, timed

_QUERIES = 2000
_EFFORTS = sorted({round(1.15**step) for step in range(50)})
_AUTOFAISS = """
import json, sys, time
from autofaiss import build_index
folder, options = sys.argv[1], json.loads(sys.argv[2])
started = time.perf_counter()
build_index(folder + "/npy", folder + "/autofaiss.index", folder + "/autofaiss.json", verbose=40, **options)
print(time.perf_counter() - started)
"""


Search = Callable[[np.ndarray, int | None], np.ndarray]
"""The ids of each query's ten results, at an effort or as the index was built."""


class Built(NamedTuple):
    name: str
    seconds: float
    size: int
    search: Search


def build(descriptors: DescriptorSet, wanted: pl.DataFrame, dimensions: int, settings: IndexConfig) -> Index:
    """What the index stage does, from Parquet shards to tuned FAISS shards."""
    projection = Projection(np.zeros(dimensions, np.float32), np.zeros(dimensions, np.float32))
    template = building.build_template(descriptors, projection, wanted, settings, fingerprint(settings.model_dump()))
    index = updating.update(descriptors, projection, Index(template=template), wanted, settings.shard_size)
    return updating.tuned(descriptors.store, index, settings, afresh=True)


class Queries:
    def __init__(self, queries: np.ndarray, vectors: np.ndarray) -> None:
        self.vectors, self._truth = queries, faiss.knn(queries, vectors, 10)[1]

    def measure(self, search: Search, effort: int | None = None) -> tuple[float, float]:
        """Recall@10, and queries per second."""
        seconds, found = min((timed(lambda: search(self.vectors, effort)) for _ in range(2)), key=lambda pair: pair[0])
        recall = np.mean([np.isin(row, right).mean() for row, right in zip(found, self._truth, strict=True)])
        return float(recall), len(found) / seconds

    def tuned_to(self, target: float, search: Search) -> tuple[float, float]:
        """At the least effort that reaches the recall."""
        at = bisect.bisect_left(_EFFORTS[:-1], target, key=lambda effort: self.measure(search, effort)[0])
        return self.measure(search, _EFFORTS[at])


def build_theirs(python: str, folder: str, vectors: np.ndarray, megabytes: int | None) -> Built:
    Path(folder, "npy").mkdir()
    np.save(f"{folder}/npy/0.npy", vectors)
    os.sync()  # the input's write-back is no part of the build
    command = [
        python,
        "-c",
        _AUTOFAISS,
        folder,
        json.dumps({"max_index_memory_usage": f"{megabytes}M"} if megabytes else {}),
    ]
    seconds = float(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()[-1])
    file, facts = Path(folder, "autofaiss.index"), json.loads(Path(folder, "autofaiss.json").read_text())
    index, kind = faiss.read_index(str(file)), facts["index_key"]

    def search(queries: np.ndarray, effort: int | None) -> np.ndarray:
        knobs = facts["index_param"]
        if effort:
            knobs = f"nprobe={effort}" if "IVF" in kind else f"efSearch={effort}"
            knobs += f",quantizer_efSearch={2 * effort}" if "_HNSW" in kind else ""
        faiss.ParameterSpace().set_index_parameters(index, knobs)
        return index.search(queries, 10)[1]

    return Built(f"autofaiss: {kind}", seconds, file.stat().st_size, search)


def store_vectors(store: Store, vectors: np.ndarray) -> tuple[DescriptorSet, pl.DataFrame]:
    wanted = pl.DataFrame({"id": range(len(vectors)), "hash": [fingerprint(row) for row in range(len(vectors))]})
    shards = [
        write_shard(store, wanted["hash"][at : at + 1024], np.array(vectors[at : at + 1024]))
        for at in range(0, len(vectors), 1024)
    ]
    return DescriptorSet(store, Descriptors()).with_shards(shards), wanted


def build_ours(descriptors: DescriptorSet, wanted: pl.DataFrame, dimensions: int, settings: IndexConfig) -> Built:
    seconds, index = timed(lambda: build(descriptors, wanted, dimensions, settings))
    opened = ShardedIndex.open(descriptors.store, index)

    def search(queries: np.ndarray, effort: int | None) -> np.ndarray:
        opened.nprobe = effort or index.nprobe
        return opened.search(queries, 10).ids

    name = f"agem, for recall {settings.recall}: {index.template.factory.partition(',')[2]}"
    return Built(name, seconds, sum(shard.index.size for shard in index.shards), search)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("vectors", type=Path, help="from benchmarks.vectors")
    parser.add_argument("python", help="an interpreter that has autofaiss")
    parser.add_argument("--count", type=int, default=1_000_000)
    parser.add_argument("--megabytes", type=int, help="autofaiss's size limit, in place of its default")
    options = parser.parse_args()
    everything = np.load(options.vectors, mmap_mode="r")
    vectors = everything[: options.count]
    queries = Queries(np.array(everything[-_QUERIES:]), vectors)
    with tempfile.TemporaryDirectory() as folder:
        theirs = build_theirs(options.python, folder, vectors, options.megabytes)
        their_recall = math.floor(1000 * queries.measure(theirs.search)[0]) / 1000
        targets = sorted({min(IndexConfig().recall, their_recall), their_recall})
        stored, budget = store_vectors(Store(f"{folder}/store"), vectors), 1.25 * theirs.size / 1e9
        ours = [build_ours(*stored, vectors.shape[1], IndexConfig(memory_gb=budget, recall=each)) for each in targets]
        rows = []
        for built in (theirs, *ours):
            speeds = [queries.measure(built.search), *(queries.tuned_to(target, built.search) for target in targets)]
            cells = (f"{rate:,.0f}/s at {recall:.3f}" for recall, rate in speeds)
            rows.append((built.name, f"{built.seconds:.1f} s", f"{built.size / 1e6:,.0f} MB", *cells))
    print(f"{len(vectors):,} x {vectors.shape[1]}, {machine()}")
    print(table(("Index", "Build", "Size", "As built", *(f"Tuned to {target}" for target in targets)), rows))


if __name__ == "__main__":
    main()
