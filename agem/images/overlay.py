"""A heat map drawn over a photo."""

import numpy as np
from PIL import Image, ImageOps

_COLD, _WARM, _HOT = "#10123a", "#e8432e", "#fff08a"


def overlay(picture: Image.Image, weights: np.ndarray) -> Image.Image:
    # A few cells take most of the weight, and would leave the rest black.
    levels = np.sqrt(np.nan_to_num(weights) / max(float(np.nanpercentile(weights, 99)), 1e-12)).clip(0, 1)
    heat = Image.fromarray((levels * 255).astype(np.uint8)).resize(picture.size, Image.Resampling.BICUBIC)
    return Image.blend(picture, ImageOps.colorize(heat, _COLD, _HOT, _WARM), 0.55)
