"""Extraction, from JPEG files to Parquet, beside the reference toolbox's loop. It also checks parity.

It needs only torch, torchvision, timm, safetensors, Pillow and pyarrow. With no folder it makes up
photos and seeds the weights, so on a bare GPU host this is the whole command:

    python -m benchmarks.extraction --backbone resnet101 --step 32 --count 4000
"""

import argparse
import copy
import random
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image
from torch.utils.data import DataLoader

from agem.concurrency import ahead, cpu_count
from agem.extraction import hardware
from agem.extraction.extractor import Extractor, Runtime, at_scales, calibrate, to_pixels
from agem.images.loader import load
from agem.images.shapes import Preprocessing
from agem.model.build import create
from agem.model.network import Body, Network
from agem.model.pretrained import load_pretrained
from agem.model.spec import RESNETS, Architecture
from benchmarks.common import machine, spread, table, timed

Method = Callable[[list[Path]], np.ndarray]
_PARITY = 0.999
_SHAPES = [(1024, 768)] * 5 + [(768, 1024)] * 2 + [(1024, 683), (681, 1024), (1024, 576)]


class _Files(torch.utils.data.Dataset):
    def __init__(self, files: list[Path], fit: Preprocessing) -> None:
        self.files, self.fit = files, fit

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> torch.Tensor:
        return to_pixels(load(self.files[index].read_bytes(), self.fit))[0].contiguous()


def loop(network: Network, fit: Preprocessing, device: torch.device, body: Callable, dtype: torch.dtype) -> Method:
    """A DataLoader, and one photo at a time."""

    @torch.no_grad()
    def run(files: list[Path]) -> np.ndarray:
        found = []
        for pixels in DataLoader(_Files(files, fit), num_workers=min(8, cpu_count()), pin_memory=device.type == "cuda"):
            views = at_scales(pixels.to(device), fit)
            found.append(network.combine([network.pool(*body(network.stem(view).to(dtype))) for view in views]).cpu())
        return torch.cat(found).numpy()

    return run


def baseline(network: Network, fit: Preprocessing, device: torch.device) -> Method:
    plain = copy.deepcopy(network).to(device)
    if not plain.attention_trained and plain.architecture.backbone in RESNETS:
        plain.attention = None  # a neutral branch would only slow the baseline down
    return loop(plain, fit, device, plain.body, torch.float32)


def compiled_loop(network: Network, fit: Preprocessing, device: torch.device) -> Method:
    tuned, dtype = copy.deepcopy(network), hardware.choose_dtype("auto", device)
    tuned.freeze(dtype)
    body = torch.compile(Body(tuned.to(device)), dynamic=True, options={"freezing": True})
    return loop(
        tuned, fit, device, lambda x: body(x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x), dtype
    )


def ours(extractor: Extractor) -> Method:
    return lambda files: extractor.embed_all(
        ahead(lambda file: load(file.read_bytes(), extractor.fit), files, 2 * cpu_count())
    )


def made_up_photos(folder: Path, count: int) -> list[Path]:
    def write(number: int) -> Path:
        rng = random.Random(number)
        coarse = Image.frombytes("RGB", (160, 120), rng.randbytes(57_600))
        coarse.resize(rng.choice(_SHAPES), Image.Resampling.BICUBIC).save(folder / f"{number}.jpg", quality=85)
        return folder / f"{number}.jpg"

    return list(ahead(write, range(count), cpu_count()))


def network_for(options: argparse.Namespace) -> Network:
    architecture = Architecture(options.backbone)
    network = (
        load_pretrained(architecture, None)
        if options.photos
        else create(replace(architecture, patch=0 if options.backbone in RESNETS else 14))
    )
    if not options.photos:  # at their initial scale, activations would grow with every block
        for name, parameter in network.named_parameters():
            if name.endswith("bn3.weight"):
                parameter.data.fill_(0.2)
    if options.attention and network.attention:
        torch.manual_seed(0)
        for parameter in network.attention.parameters():
            if not parameter.any():
                parameter.data.normal_(std=0.01)
    return network


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("photos", type=Path, nargs="?")
    parser.add_argument("--backbone", default="resnet50")
    parser.add_argument("--count", type=int, default=96)
    parser.add_argument("--slow-count", type=int, default=24, help="photos for the one-at-a-time loops")
    parser.add_argument("--step", type=int, default=1)
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--attention", action="store_true", help="non-zero attention, as after training")
    parser.add_argument("--compile", action="store_true", help="add the torch.compile paths")
    parser.add_argument("--int8", action="store_true")
    options = parser.parse_args()
    network, device = network_for(options), hardware.choose_device()
    fit = replace(network.architecture.default_preprocessing(), step=options.step)
    runtime = Runtime(precision=options.precision, bulk=True)

    with tempfile.TemporaryDirectory() as scratch:
        files = (
            spread(options.photos, options.count) if options.photos else made_up_photos(Path(scratch), options.count)
        )
        stride = max(1, len(files) // options.slow_count)

        def quantised() -> Method:
            graph = calibrate(network, fit, [load(file.read_bytes(), fit) for file in files[1::2][:48]])
            return ours(Extractor(copy.deepcopy(network), fit, Runtime(bulk=True), graph))

        paths: dict[str, Callable[[], Method]] = {"baseline": lambda: baseline(network, fit, device)}
        if options.compile:
            paths["torch.compile loop"] = lambda: compiled_loop(network, fit, device)
        paths["agem"] = lambda: ours(Extractor(copy.deepcopy(network), fit, runtime))
        if options.compile and device.type == "cuda":
            paths["agem, compiled"] = lambda: ours(
                Extractor(copy.deepcopy(network), fit, replace(runtime, compile=True))
            )
        if options.int8:
            paths["agem, int8"] = quantised

        def to_parquet(run: Method, chosen: list[Path]) -> np.ndarray:
            vectors = run(chosen)
            pq.write_table(
                pa.table({"descriptor": pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])}),
                f"{scratch}/out.parquet",
            )
            return vectors

        def measure(name: str) -> tuple[float, float, np.ndarray]:
            chosen = files if name.startswith("agem") else files[::stride]
            building, run = timed(paths[name])
            warming, _ = timed(lambda: run(chosen if "compile" in name else chosen[:2]))
            seconds, vectors = timed(lambda: to_parquet(run, chosen))
            return building + warming, seconds / len(chosen), vectors[::stride] if chosen is files else vectors

        results = {name: measure(name) for name in paths}

    _, slowest, reference = results["baseline"]
    cosines = {name: float((vectors * reference).sum(1).min()) for name, (*_, vectors) in results.items()}
    where = torch.cuda.get_device_name() if device.type == "cuda" else machine()
    print(f"{options.backbone}{', with attention' * options.attention}, {fit}, on {where}")
    rows = [
        (name, f"{each:.3f}", f"{1 / each:.1f}", f"{slowest / each:.1f}x", f"{cosines[name]:.5f}", f"{setup:.0f}")
        for name, (setup, each, _) in results.items()
    ]
    print(table(("Path", "s/photo", "photos/s", "Speed-up", "Least cosine to fp32", "Set-up, s"), rows))
    if failed := [name for name, cosine in cosines.items() if not cosine >= _PARITY and "int8" not in name]:
        sys.exit(f"parity failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
