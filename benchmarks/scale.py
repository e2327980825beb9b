"""Whole nights at scale, through the command line, and then every other command.

Extraction is left out: the source is empty files, and finished shards of real vectors (from
benchmarks.vectors) are put in the store for them. Only the audit's probes are real photos.
"""

import argparse
import os
import tempfile
from pathlib import Path

import numpy as np
import polars as pl

from agem.config.loading import Choices
from agem.encoders import registry
from agem.encoders.loading import encoder_for
from agem.hashing import fingerprint
from agem.report import history
from agem.sources.source import Source, lowest_paths
from agem.store import catalogue, pending
from agem.store.descriptors import write_shard
from agem.store.files import Store
from benchmarks.commands import python, time_commands
from benchmarks.common import machine, spread, table, timed

SETTINGS = ["model.backbone=resnet18", "model.pooling=gem", "extract.size=512", "extract.scales=1"]
_IDLE_FLOW = """
from agem.flows import server
with server.for_one_run():
    from prefect import flow
    flow(lambda: None)()
"""
_LOAD_MODEL = """
import sys, torch, torchvision, safetensors.torch
with torch.device("meta"):
    model = torchvision.models.resnet18()
weights = safetensors.torch.load_file(sys.argv[1])
model.load_state_dict({name.removeprefix("backbone."): value for name, value in weights.items()}, False, assign=True)
"""


class Collection:
    def __init__(self, folder: Path, vectors: Path, photos: list[Path]) -> None:
        self.folder, self.vectors, self.photos = folder / "photos", vectors, photos
        self.store, self.count = Store(str(folder / "store")), 0
        config = Choices(overrides=SETTINGS).resolve()
        self.encoder = encoder_for(self.store, registry.resolve(self.store, config.model), config.extract, ())

    def grow(self, count: int) -> None:
        names = [f"{number // 1000}/{number}.jpg" for number in range(self.count + count)]
        paths, probes = (
            names[self.count :],
            dict(zip(lowest_paths(pl.Series(names), len(self.photos)), self.photos, strict=True)),
        )
        for path in paths:
            if path.endswith("000.jpg") or path == paths[0]:
                (self.folder / path).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / path).write_bytes(probes[path].read_bytes() if path in probes else b"")
        files = (
            Source(str(self.folder))
            .list()
            .files.filter(pl.col("path").is_in(paths), ~pl.col("path").is_in(list(probes)))
        )
        with self.vectors.open("rb") as stream:  # read in pieces: a child's peak memory starts from its parent's
            stream.seek(128 + self.count * 512 * 4)
            for chunk in files.sort("path").iter_slices(1024):
                hashes = pl.Series([fingerprint(path) for path in chunk["path"]])
                seen = chunk.with_columns(hash=hashes, width=1, height=1, status=pl.lit(catalogue.OK), reason=None)
                block = np.fromfile(stream, np.float32, len(chunk) * 512).reshape(-1, 512)
                observations = self.store.put_table("plans", "observed", seen.cast(catalogue.OBSERVED))
                receipt = pending.Receipt(observations=observations, descriptors=write_shard(self.store, hashes, block))
                pending.add(self.store, self.encoder.identity, receipt)
        self.count += count

    def night(self) -> tuple[float, float, dict[str, float]]:
        settings = [part for setting in SETTINGS for part in ("--set", setting)]
        seconds, memory = python("-m", "agem", "index", str(self.folder), "--store", self.store.url, *settings)
        record = history.find(self.store, None)
        return seconds, memory, {name: stage.seconds for name, stage in record.stages.items()}

    def size(self) -> int:
        return sum(file.stat().st_size for file in Path(self.store.url).rglob("*"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("vectors", type=Path)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--count", type=int, default=1_000_000)
    options = parser.parse_args()
    photos, count, nights, collections = spread(options.photos, 16), options.count, {}, {}
    with tempfile.TemporaryDirectory() as scratch:
        for size in (count // 1000, count // 10, count):
            collections[size] = collection = Collection(Path(scratch, str(size)), options.vectors, photos)
            collection.grow(size)
            os.sync()
            nights[f"build, {size:,}"] = collection.night()
        listing, _ = timed(Source(str(collection.folder)).list)
        prefect, _ = python("-c", _IDLE_FLOW)
        nights["nothing new"] = collection.night()
        before = collection.size()
        collection.grow(count // 1000)
        nights["0.1% new"] = collection.night()
        written = collection.size() / before - 1
        loading = min(
            python("-c", _LOAD_MODEL, collection.store.folder.path(collection.encoder.model.weights.path))[0]
            for _ in range(2)
        )
        search = min(
            python("-m", "agem", "search", str(photos[0]), "--store", collection.store.url)[0] for _ in range(2)
        )
        for size in (count // 1000, count // 10):  # so that each has a snapshot to roll back to
            collections[size].grow(size // 1000)
            collections[size].night()
        commands = {size: time_commands(each.store.url, photos) for size, each in collections.items()}

    stages = list(nights["nothing new"][2])
    rows = [
        (name, f"{seconds:.1f}", f"{memory:.1f}", *(f"{times[stage]:.2f}" for stage in stages))
        for name, (seconds, memory, times) in nights.items()
    ]
    _, small, full, idle, grown = nights.values()
    rest, full_rest = (
        sum(seconds for stage, seconds in night[2].items() if stage not in ("ingest", "extract"))
        for night in (grown, full)
    )
    growth, fastest_growing = max((full[2][stage] / small[2][stage], stage) for stage in stages if full[2][stage] > 0.5)
    print(machine(), table(("Night", "s", "Peak GB", *stages), rows), sep="\n\n")
    print(f"nothing new: {idle[0] / (listing + prefect):.2f}x listing ({listing:.1f} s) and Prefect ({prefect:.1f} s)")
    print(f"0.1% new: wrote {written:.2%} of the store")
    print(
        f"0.1% new, apart from listing and extraction: {rest:.2f} s, {rest / full[2]['index']:.1%} of the first "
        f"night's index stage, {rest / full_rest:.1%} of the same stages, {rest / full[0]:.1%} of the whole"
    )
    print(f"tenfold photos: {fastest_growing} grew most, {growth:.1f}x")
    print(f"search: {search:.1f} s, {search / loading:.2f}x importing torch and loading the model ({loading:.1f} s)")
    timings = [(f"`{name}`", *(f"{each[name]:.2g}" for each in commands.values())) for name in commands[count]]
    print(table(("Seconds", *(f"{size:,} photos" for size in commands)), timings))


if __name__ == "__main__":
    main()
