"""Batches of pictures of one shape. Padding would make a descriptor depend on its batch-mates."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

import numpy as np

Key = TypeVar("Key")

_MOST_WAITING_BATCHES = 16


def by_shape(pictures: Iterable[tuple[Key, np.ndarray]], size: int) -> Iterator[list[tuple[Key, np.ndarray]]]:
    waiting: dict[tuple[int, ...], list[tuple[Key, np.ndarray]]] = {}
    count = 0
    for key, pixels in pictures:
        group = waiting.setdefault(pixels.shape, [])
        group.append((key, pixels))
        count += 1
        if len(group) >= size or count >= _MOST_WAITING_BATCHES * size:
            fullest = waiting.pop(max(waiting, key=lambda shape: len(waiting[shape])))
            count -= len(fullest)
            yield fullest
    yield from waiting.values()
