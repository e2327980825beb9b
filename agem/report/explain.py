"""`agem explain`: where the model looks and, for two photos, what matches."""

import numpy as np
from PIL import Image, ImageDraw

from agem.encoders.loading import open_network
from agem.extraction.attention import draw_attention
from agem.search import geometry
from agem.search.snapshot import load_query
from agem.store import snapshots
from agem.store.files import Store

_MOST_LINES = 80
_GAP = 12


def explain(store: Store, images: list[str]) -> tuple[Image.Image, int | None]:
    """The picture, and the number of consistent matches if there are two photos."""
    encoder = snapshots.live(store).encoder
    network, fit = open_network(store, encoder.model), encoder.preprocessing
    photos = [load_query(image, geometry.FIT) for image in images]
    drawn = [
        draw_attention(network, fit, load_query(image, fit), photo) for image, photo in zip(images, photos, strict=True)
    ]
    if len(drawn) == 1:
        return drawn[0], None
    left, right = drawn
    sheet = Image.new("RGB", (left.width + _GAP + right.width, max(left.height, right.height)), "white")
    sheet.paste(left)
    sheet.paste(right, (left.width + _GAP, 0))
    here, there = geometry.consistent_matches(*map(geometry.local_features, photos))
    pen, lines = ImageDraw.Draw(sheet), np.hstack([here, there + np.array([left.width + _GAP, 0])])
    for line in lines[:: 1 + len(lines) // _MOST_LINES].tolist():
        pen.line(line, fill="#35f0a0")
    return sheet, len(lines)
