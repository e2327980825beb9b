"""Made-up photos, and a tiny seeded model that tells them apart."""

import io
import random

import safetensors.torch
import torch
from PIL import Image

from agem.images import views
from agem.model.build import create
from agem.model.spec import Architecture

TINY = Architecture("test_efficientnet", "gem")


def photo(seed, size=(96, 72)):
    """A patchwork of four colours of its own."""
    rng = random.Random(seed)
    palette = [rng.randbytes(3) for _ in range(4)]
    cells = Image.frombytes("RGB", (8, 6), b"".join(rng.choice(palette) for _ in range(48)))
    return cells.resize(size, Image.Resampling.BILINEAR)


def encoded(image, kind="JPEG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **({"quality": 92} if kind == "JPEG" else {}) | options)
    return buffer.getvalue()


def jpeg(seed, size=(96, 72)):
    return encoded(photo(seed, size))


def labelled_folder(folder, labels=6, each=5, first_seed=9000):
    for label in range(labels):
        (folder / f"label{label}").mkdir(parents=True)
        for number in range(each):
            rng = random.Random(f"{label} {number}")
            view = views.crop(photo(first_seed + label, (160, 120)), rng, (0.3, 0.6))
            views.light(view, rng, 0.15).save(folder / f"label{label}" / f"{number}.jpg")
    return folder


def write_tiny_weights(path, seed=0, change=None):
    backbone = create(TINY, seed=seed).backbone
    if change:
        with torch.no_grad():
            change(backbone)
    safetensors.torch.save_file(backbone.state_dict(), path)
    return path


def tiny_settings(weights):
    return [
        f"model.backbone={TINY.backbone}",
        "model.pooling=gem",
        f"model.weights={weights}",
        "extract.size=96",
        "extract.scales=1",
        "extract.precision=fp32",
        "evaluate.probes=2",
    ]
