"""Thumbnails that show a reader what a number means."""

import base64
from collections.abc import Callable

from PIL.Image import Image

from agem.errors import BadImage, ReadError
from agem.evaluation.results import Thumbnail
from agem.images.loader import to_jpeg
from agem.images.shapes import Preprocessing

ROWS, RESULTS = 4, 7
SIDE = 160
FIT = Preprocessing(SIDE)


def thumbnail(name: str, picture: Callable[[], Image | None], right: bool | None = None) -> Thumbnail:
    try:
        image = picture()
    except (BadImage, ReadError):
        image = None
    if image:
        image = image.copy()
        image.thumbnail((SIDE, SIDE))
    return Thumbnail(name=name, image=base64.b64encode(to_jpeg(image, 70)).decode() if image else None, right=right)
