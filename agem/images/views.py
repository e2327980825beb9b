"""Altered views of a photo: queries and training pairs that need no labels."""

import io
import math
import random
from collections.abc import Callable

import numpy as np
from PIL import Image, ImageEnhance

from agem.images.loader import to_jpeg
from agem.images.shapes import Preprocessing

PREVIEW = Preprocessing(size=1024)
"""The copy of a photo that audit views are made from."""

Alteration = Callable[[Image.Image, random.Random], Image.Image]


def crop(image: Image.Image, rng: random.Random, area: tuple[float, float] = (0.3, 0.5)) -> Image.Image:
    side = math.sqrt(rng.uniform(*area))
    width, height = (max(1, round(length * side)) for length in image.size)
    left, top = rng.randint(0, image.width - width), rng.randint(0, image.height - height)
    return image.crop((left, top, left + width, top + height))


def perspective(image: Image.Image, rng: random.Random) -> Image.Image:
    corners = np.array([(0, 0), (0, 1), (1, 1), (1, 0)], dtype=float)
    inward = np.array([[rng.uniform(0, 0.25) for _ in range(2)] for _ in corners])
    quad = np.abs(corners - inward) * image.size
    return image.transform(image.size, Image.Transform.QUAD, quad.ravel().tolist(), Image.Resampling.BILINEAR)


def light(image: Image.Image, rng: random.Random, amount: float = 0.5) -> Image.Image:
    for enhancer in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
        image = enhancer(image).enhance(rng.uniform(1 - amount, 1 + amount))
    return image


def compression(image: Image.Image, rng: random.Random) -> Image.Image:
    return Image.open(io.BytesIO(to_jpeg(image, rng.randint(8, 20)))).convert("RGB")


def occlusion(image: Image.Image, rng: random.Random, area: float = 0.3) -> Image.Image:
    """Cover a part of the photo with coarse noise."""
    width, height = (max(1, round(length * math.sqrt(area))) for length in image.size)
    cover = Image.frombytes("RGB", (8, 8), rng.randbytes(192)).resize((width, height), Image.Resampling.BICUBIC)
    covered = image.copy()
    covered.paste(cover, (rng.randint(0, image.width - width), rng.randint(0, image.height - height)))
    return covered


AUDIT_VIEWS: dict[str, Alteration] = {
    "crop": crop,
    "perspective": perspective,
    "light": light,
    "compression": compression,
}


def unrelated_patterns(side: int = 224) -> list[Image.Image]:
    """Pictures that any working model tells apart."""
    rng = random.Random(0)
    return [
        Image.frombytes("RGB", (cells, cells), rng.randbytes(3 * cells * cells)).resize((side, side), resampling)
        for cells, resampling in (
            (2, Image.Resampling.BICUBIC),
            (8, Image.Resampling.NEAREST),
            (side, Image.Resampling.NEAREST),
        )
    ]
