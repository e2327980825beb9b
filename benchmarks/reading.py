"""Reading photos: 24-megapixel JPEGs, and a source that takes 50 ms to answer."""

import argparse
import io
import tempfile
import time
from pathlib import Path

from PIL import Image

from agem.config.schema import Config
from agem.encoders import registry
from agem.encoders.collection import KnownContents, Reader
from agem.encoders.loading import encoder_for
from agem.images.loader import load, to_jpeg
from agem.images.shapes import Preprocessing
from agem.sources.source import Source
from agem.store.files import Store
from agem.store.manifest import Descriptors
from benchmarks.common import machine, spread, table, timed


class SlowSource(Source):
    def read(self, path: str, size: int = 0) -> bytes:
        time.sleep(0.05)
        return super().read(path, size)


def large_jpegs(folder: Path) -> str:
    """Mosaics of real photos, which have as much detail in each pixel as a camera's file."""
    tiles, files = [Image.open(file).convert("RGB").resize((1000, 800)) for file in spread(folder, 120)], []
    for start in range(0, 120, 30):
        mosaic = Image.new("RGB", (6000, 4000))
        for at in range(30):
            mosaic.paste(tiles[(start + at) % len(tiles)], (at % 6 * 1000, at // 6 * 800))
        files.append(to_jpeg(mosaic, 90))
    rows = []
    for fit in (Preprocessing(1024), Preprocessing(322, patch=14)):
        size = load(files[0], fit).size
        plain, _ = timed(
            lambda size=size: [
                Image.open(io.BytesIO(data)).convert("RGB").resize(size, Image.Resampling.LANCZOS) for data in files * 2
            ]
        )
        ours, _ = timed(lambda fit=fit: [load(data, fit) for data in files * 2])
        rows.append((f"24 MP to {fit.size} px", f"{plain * 125:.0f}", f"{ours * 125:.0f}", f"{plain / ours:.1f}x"))
    return table((f"JPEGs of {len(files[0]) / 1e6:.0f} MB", "Decode, then resize, ms", "agem, ms", "Speed-up"), rows)


def latency(folder: Path, count: int) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        store, config = Store(scratch), Config()
        encoder = encoder_for(store, registry.resolve(store, config.model), config.extract, ())
        files = Source(str(folder)).list().files.sample(count, seed=0).with_columns(probe=False)

        def rate(source: Source, photos: int) -> float:
            reader = Reader(
                store, source, encoder, config.extract, KnownContents(store, encoder.identity, Descriptors())
            )
            return photos / timed(lambda: reader.process(files.head(photos), count))[0]

        rate(Source(str(folder)), count // 4)
        local, slow = rate(Source(str(folder)), count), rate(SlowSource(str(folder)), count)
    return table(
        ("Source", "photos/s", "Share"),
        [("local", f"{local:.1f}", ""), ("50 ms a read", f"{slow:.1f}", f"{slow / local:.0%}")],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--count", type=int, default=120)
    options = parser.parse_args()
    print(machine(), large_jpegs(options.photos), latency(options.photos, options.count), sep="\n\n")


if __name__ == "__main__":
    main()
