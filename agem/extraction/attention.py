"""Where a network looks."""

import torch
from PIL import Image

from agem.extraction.extractor import at_scales, to_pixels
from agem.images.overlay import overlay
from agem.images.shapes import Preprocessing
from agem.model.network import Network


@torch.no_grad()
def draw_attention(network: Network, fit: Preprocessing, picture: Image.Image, onto: Image.Image) -> Image.Image:
    """`picture` is loaded for the network; `onto` is the same photo at the size to draw."""
    pixels = next(at_scales(to_pixels(picture), fit)).to(network.p.device)
    return overlay(onto, network.attention_map(pixels).cpu().numpy())
