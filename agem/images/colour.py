"""Any pixel format to 8-bit sRGB, as a viewer would show it."""

import io
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

_WHITE = (255, 255, 255)
_WIDE_GREY = ("I;16", "I;16L", "I;16B", "I;16N", "I", "F")


def white_level(image: Image.Image) -> float:
    """The sample value that stands for white. 32-bit files do not say, so their range tells."""
    if image.mode not in ("I", "F"):
        return 65535.0
    peak = float(image.getextrema()[1])  # type: ignore[arg-type]
    return next((level for level in (1.0, 255.0, 65535.0) if peak <= level), peak)


def flatten(image: Image.Image, white: float) -> Image.Image:
    """To L, RGB or CMYK, which can be resampled: 8 bits a channel, transparency on white."""
    if image.mode in _WIDE_GREY:
        samples = np.asarray(image)
        grey = np.nan_to_num(samples.astype(np.float32) * (255 / white)).clip(0, 255).round()
        if "transparency" in image.info:
            grey[samples == image.info["transparency"]] = 255
        return Image.fromarray(grey.astype(np.uint8))
    if image.has_transparency_data:
        layer = image.convert("RGBA")
        canvas = Image.new("RGB", image.size, _WHITE)
        canvas.paste(layer, mask=layer)
        return canvas
    if image.mode == "LAB":
        return ImageCms.applyTransform(image, _lab_transform())  # type: ignore[return-value]
    if image.mode in ("L", "RGB", "CMYK"):
        return image
    return image.convert("L" if image.mode == "1" else "RGB")


def to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    transform = _profile_transform(profile, image.mode) if profile and image.mode != "L" else None
    if transform:
        return ImageCms.applyTransform(image, transform)  # type: ignore[return-value]
    return image if image.mode == "RGB" else image.convert("RGB")


@lru_cache(maxsize=16)
def _profile_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if "sRGB" in ImageCms.getProfileDescription(source):
            return None
        return _transform_to_srgb(source, mode)
    except (OSError, ImageCms.PyCMSError):
        return None  # viewers ignore a broken or mismatched profile too


@lru_cache(maxsize=1)
def _lab_transform() -> ImageCms.ImageCmsTransform:
    return _transform_to_srgb(ImageCms.ImageCmsProfile(ImageCms.createProfile("LAB")), "LAB")


def _transform_to_srgb(source: ImageCms.ImageCmsProfile, mode: str) -> ImageCms.ImageCmsTransform:
    # The one-pixel cache is not safe to share between threads.
    return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB", flags=ImageCms.Flags.NOCACHE)
