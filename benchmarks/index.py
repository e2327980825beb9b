"""Index build and search beside autofaiss, which runs from an environment of its own.

python -m venv autofaiss && autofaiss/bin/pip install autofaiss 'pyarrow<16' faiss-cpu==1.11.0
python -m benchmarks.index vectors.npy autofaiss/bin/python
"""

import argparse
import json
import os
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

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


def build(descriptors: DescriptorSet, wanted: pl.DataFrame, dimensions: int, settings: IndexConfig) -> Index:
    """What the index stage does, from Parquet shards to tuned FAISS shards."""
    projection = Projection(np.zeros(dimensions, np.float32), np.zeros(dimensions, np.float32))
    template = building.build_template(descriptors, projection, wanted, settings, fingerprint(settings.model_dump()))
    index = updating.update(descriptors, projection, Index(template=template), wanted, settings.shard_size)
    return updating.tuned(descriptors.store, index, settings, afresh=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("vectors", type=Path, help="from benchmarks.vectors")
    parser.add_argument("python", help="an interpreter that has autofaiss")
    parser.add_argument("--count", type=int, default=1_000_000)
    parser.add_argument("--megabytes", type=int, help="autofaiss's size limit, in place of its default")
    options = parser.parse_args()
    everything = np.load(options.vectors, mmap_mode="r")
    vectors, queries = everything[: options.count], np.array(everything[-_QUERIES:])
    truth = faiss.knn(queries, vectors, 10)[1]

    def measure(search: Callable[[], np.ndarray]) -> tuple[float, float]:
        seconds, found = min((timed(search) for _ in range(2)), key=lambda pair: pair[0])
        return float(np.mean([np.isin(row, right).mean() for row, right in zip(found, truth, strict=True)])), len(
            queries
        ) / seconds

    def tuned_to(target: float, search_with: Callable[[int], np.ndarray]) -> tuple[float, float]:
        """The least effort that reaches the recall, found by bisection."""
        low, high = 0, len(_EFFORTS) - 1
        while low < high:
            middle = (low + high) // 2
            low, high = (
                (low, middle)
                if measure(lambda at=middle: search_with(_EFFORTS[at]))[0] >= target
                else (middle + 1, high)
            )
        return measure(lambda: search_with(_EFFORTS[low]))

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "npy").mkdir()
        np.save(f"{folder}/npy/0.npy", vectors)
        os.sync()
        limit = {"max_index_memory_usage": f"{options.megabytes}M"} if options.megabytes else {}
        command = [options.python, "-c", _AUTOFAISS, folder, json.dumps(limit)]
        their_seconds = float(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()[-1])
        theirs, their_size = (
            faiss.read_index(f"{folder}/autofaiss.index"),
            Path(folder, "autofaiss.index").stat().st_size,
        )
        their_key = json.loads(Path(folder, "autofaiss.json").read_text())["index_key"]
        as_built = measure(lambda: theirs.search(queries, 10)[1])

        def search_theirs(effort: int) -> np.ndarray:
            knobs = f"nprobe={effort},quantizer_efSearch={2 * effort}" if "IVF" in their_key else f"efSearch={effort}"
            faiss.ParameterSpace().set_index_parameters(theirs, knobs)
            return theirs.search(queries, 10)[1]

        store = Store(f"{folder}/store")
        wanted = pl.DataFrame({"id": range(len(vectors)), "hash": [fingerprint(row) for row in range(len(vectors))]})
        shards = [
            write_shard(store, wanted["hash"][at : at + 1024], np.array(vectors[at : at + 1024]))
            for at in range(0, len(vectors), 1024)
        ]
        descriptors = DescriptorSet(store, Descriptors()).with_shards(shards)
        settings = IndexConfig(memory_gb=1.25 * their_size / 1e9)
        os.sync()  # the inputs' write-back is no part of either build
        our_seconds, index = timed(lambda: build(descriptors, wanted, vectors.shape[1], settings))
        ours = ShardedIndex.open(store, index)

        def search_ours(effort: int) -> np.ndarray:
            ours.nprobe = effort
            return ours.search(queries, 10).ids

        builds = [
            (f"autofaiss, {their_key}", their_seconds, their_size, as_built, search_theirs),
            (
                f"agem, {index.template.factory}",
                our_seconds,
                sum(shard.index.size for shard in index.shards),
                measure(lambda: search_ours(index.nprobe)),
                search_ours,
            ),
        ]
        targets = sorted({round(as_built[0] - 0.005, 3), *([0.95] if as_built[0] > 0.96 else [])})
        rows = [
            (
                name,
                f"{seconds:.0f}",
                f"{size / 1e6:.0f}",
                *(
                    f"{rate:,.0f} at {recall:.3f}"
                    for recall, rate in [built, *(tuned_to(target, search) for target in targets)]
                ),
            )
            for name, seconds, size, built, search in builds
        ]
    print(f"{len(vectors):,} x {vectors.shape[1]}, {machine()}")
    print(
        table(
            (
                "Index",
                "Build, s",
                "MB",
                "Queries/s at recall@10, as built",
                *(f"Tuned to {target}" for target in targets),
            ),
            rows,
        )
    )


if __name__ == "__main__":
    main()
