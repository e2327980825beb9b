"""The one image loader, shared by indexing, training, evaluation and search."""

import io
import math
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import cache
from typing import IO

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from agem.concurrency import Budget
from agem.errors import AgemError, BadImage, NotAnImage, UsageError, describe
from agem.images.colour import flatten, to_srgb, white_level
from agem.images.shapes import Box, Preprocessing, Size

MAX_PIXELS = 250_000_000
# These decoders take 8 to 19 bytes for each pixel, and so reach 2 GB sooner.
_LOWER_LIMITS = {"AVIF": 225_000_000, "WEBP": 225_000_000, "JPEG2000": 105_000_000}
MAX_BYTES = 1 << 30
# Pillow knows more, but some run other programs (EPS) or take any bytes for a picture (TGA).
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF", "GIF", "BMP", "JPEG2000", "PPM", "ICO")

_STRIP_PIXELS = 4_000_000
_LARGE_WEBP_PIXELS = 25_000_000
_decoded_pixels = Budget(100_000_000)
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def check_bytes(size: int) -> None:
    if size == 0:
        raise NotAnImage("empty file")
    if size > MAX_BYTES:
        raise BadImage(f"{size:,} bytes is over the limit of {MAX_BYTES:,}")


def open_image(source: bytes | IO[bytes]) -> Image.Image:
    """Parse the header alone, and refuse what is past the limits."""
    if isinstance(source, bytes):
        check_bytes(len(source))
        source = io.BytesIO(source)
    with _decoding():
        image = Image.open(source, formats=_formats())
    limit = _LOWER_LIMITS.get(image.format or "", MAX_PIXELS)
    if image.width * image.height > limit:
        raise BadImage(f"{image.width} x {image.height} pixels is over the limit of {limit:,}")
    return image


def load(
    source: bytes | Image.Image, fit: Preprocessing, box: Box | None = None, *, as_stored: bool = False
) -> Image.Image:
    """An upright sRGB picture at the model's size. `as_stored` ignores orientation, as benchmarks do."""
    return load_measured(source, fit, box, as_stored=as_stored)[0]


def load_measured(
    source: bytes | Image.Image, fit: Preprocessing, box: Box | None = None, *, as_stored: bool = False
) -> tuple[Image.Image, Size]:
    """As `load`, with the upright size of the whole photo."""
    image = open_image(source) if isinstance(source, bytes) else source
    if not image.width or not image.height:
        raise BadImage("the picture has no pixels")
    profile, stored = image.info.get("icc_profile"), image.size
    zoom = min(1.0, fit.zoom(stored))
    with _decoding():
        # A JPEG decodes straight to a half, a quarter or an eighth. A caller's image is left alone.
        drafted = isinstance(source, bytes) and image.draft(None, _at_least(stored, zoom))
        shrink = round(stored[0] / drafted[1][2]) if drafted else 1
        with _decoded_pixels.hold(_decoding_cost(image, stored)):
            if isinstance(source, bytes) and image.format == "WEBP" and math.prod(stored) > _LARGE_WEBP_PIXELS:
                image = _decoded_webp(source, image)
            image.load()
            stored = stored if drafted else image.size  # TIFF turns itself upright as it loads
            turn = None if as_stored else _TURNS.get(_orientation(image))
            factor = max(1, int(1 / (zoom * shrink) / 2))
            image = _reduced(image, factor)
    whole = stored
    if turn is not None:
        image = image.transpose(turn)
        whole = _turned(stored, turn)
    return to_srgb(_resized(image, whole, fit, box), profile), whole


def upright_size(data: bytes) -> Size:
    size, turn = _size_and_turn(data)
    return size if turn is None else _turned(size, turn)


def is_stored_upright(data: bytes) -> bool:
    """Whether `as_stored` makes no difference to this file."""
    return _size_and_turn(data)[1] is None


def to_jpeg(image: Image.Image, quality: int) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=quality)
    return buffer.getvalue()


def _size_and_turn(data: bytes) -> tuple[Size, Image.Transpose | None]:
    """From the header alone, except that a PNG's orientation may follow its pixels."""
    image = open_image(data)
    with _decoded_pixels.hold(math.prod(image.size) if image.format == "PNG" else 0), closing(image):
        return image.size, None if image.format == "TIFF" else _TURNS.get(_orientation(image))


def _resized(image: Image.Image, whole: Size, fit: Preprocessing, box: Box | None) -> Image.Image:
    """`image` may be a reduced copy of a photo of size `whole`, which `box` refers to."""
    left, top, right, bottom = _inside(box, whole) if box else (0, 0, *whole)
    target = fit.fit((right - left, bottom - top), whole)
    across, down = image.width / whole[0], image.height / whole[1]
    if image.size == whole:
        image, region = image.crop((left, top, right, bottom)) if box else image, None
    else:
        region = (left * across, top * down, min(right * across, image.width), min(bottom * down, image.height))
    if image.size == target and not box:
        return image
    return image.resize(target, Image.Resampling.BICUBIC if fit.patch else Image.Resampling.LANCZOS, region)


def _inside(box: Box, whole: Size) -> tuple[int, int, int, int]:
    if all(map(math.isfinite, box)):
        left, top, right, bottom = (min(max(round(edge), 0), side) for edge, side in zip(box, whole * 2, strict=True))
        if right > left and bottom > top:
            return left, top, right, bottom
    raise UsageError(f"the box {box} holds no part of this {whole[0]} x {whole[1]} photo")


def _reduced(image: Image.Image, factor: int) -> Image.Image:
    """Flatten and shrink strip by strip, so that a panorama is never held twice."""
    white = white_level(image)
    if factor == 1:
        return flatten(image, white)
    rows = max(1, _STRIP_PIXELS // image.width // factor) * factor
    result = None
    for top in range(0, image.height, rows):
        strip = flatten(image.crop((0, top, image.width, min(top + rows, image.height))), white).reduce(factor)
        result = result or Image.new(strip.mode, (strip.width, math.ceil(image.height / factor)))
        result.paste(strip, (0, top // factor))
    assert result
    return result


def _decoded_webp(data: bytes, header: Image.Image) -> Image.Image:
    """The same pixels in half the memory: Pillow decodes every WebP as an animation, on four canvases."""
    import cv2

    pixels = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None:
        raise BadImage("cannot be decoded: broken WebP data")
    cv2.cvtColor(pixels, cv2.COLOR_BGRA2RGBA if pixels.shape[2] == 4 else cv2.COLOR_BGR2RGB, dst=pixels)
    image = Image.fromarray(pixels)
    image.info = header.info
    return image


def _decoding_cost(image: Image.Image, stored: Size) -> int:
    # A progressive JPEG keeps every coefficient, whatever size it decodes to.
    return math.prod(stored if image.info.get("progressive") else image.size)


def _orientation(image: Image.Image) -> int:
    with suppress(Exception):  # viewers show a photo whose metadata is broken
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    return 1


def _turned(size: Size, turn: Image.Transpose) -> Size:
    sideways = turn in (_TURNS[5], _TURNS[6], _TURNS[7], _TURNS[8])
    return (size[1], size[0]) if sideways else size


def _at_least(size: Size, zoom: float) -> Size:
    return max(1, int(size[0] * zoom)), max(1, int(size[1] * zoom))


@contextmanager
def _decoding() -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        raise NotAnImage("not an image in a supported format") from None
    except (AgemError, MemoryError):
        raise
    except Exception as error:  # decoders raise nearly every built-in type
        raise BadImage(f"cannot be decoded: {describe(error)}") from None


@cache
def _formats() -> list[str]:
    from PIL import PngImagePlugin

    with suppress(ImportError):  # absent on a bare GPU host
        import pillow_heif

        pillow_heif.register_heif_opener()
    Image.init()
    Image.MAX_IMAGE_PIXELS = None  # `open_image` applies our own limit
    Image.core.set_block_size(64 << 20)  # glibc keeps smaller blocks when they are freed, for each thread
    PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # editors write megabytes of XMP
    warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.")  # remarks on metadata
    return [name for name in FORMATS if name in Image.OPEN]
