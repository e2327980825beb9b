"""Training photos, and their split into training and validation."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from agem import progress
from agem.concurrency import ahead
from agem.errors import BadImage, UsageError
from agem.hashing import fingerprint
from agem.images.loader import load
from agem.images.shapes import Preprocessing

FEW_LABELS = 20
_MOST_VALIDATION_PHOTOS = 2000
_SAME_PICTURE = 0.98
_READERS = 8


@dataclass(frozen=True)
class Photos:
    names: Sequence[str]
    read: Callable[[str], bytes]
    labels: Sequence[str] | None = None
    """Without labels, a photo matches only altered views of itself."""
    pairs: Sequence[tuple[int, int]] | None = None
    """Matching pairs, where not every two photos of a label match."""
    held_out: Sequence[bool] | None = None
    """A data set's own split."""

    def picture(self, index: int, fit: Preprocessing) -> Image.Image:
        return load(self.read(self.names[index]), fit)


@dataclass(frozen=True)
class Split:
    photos: Photos
    labels: np.ndarray
    training: np.ndarray
    validation: np.ndarray
    unreadable: tuple[str, ...]

    @property
    def few_labels(self) -> bool:
        return len(np.unique(self.labels[self.training])) < FEW_LABELS


def split(photos: Photos, share: float, seed: int) -> Split:
    """Hold out whole labels, or a part of each when there are few. One copy of each picture is kept."""
    signatures = _signatures(photos)
    usable = [index for index, signature in enumerate(signatures) if signature is not None]
    names = photos.labels or photos.names
    labels = np.unique(names, return_inverse=True)[1]
    distinct = _without_copies(usable, signatures)

    def draw(name: str) -> str:  # by name, so that new photos do not move old ones across the split
        return fingerprint(seed, name)

    members = defaultdict(list)
    for index in sorted(distinct, key=lambda index: draw(photos.names[index])):
        members[names[index]].append(index)
    least = 2 if photos.labels else 1
    groups = [members[name] for name in sorted(members, key=draw) if len(members[name]) >= least]
    if photos.held_out:
        held = [index for group in groups for index in group if photos.held_out[index]]
    elif photos.labels and len(groups) < FEW_LABELS:
        held = [index for group in groups if len(group) >= 4 for index in group[: max(2, round(share * len(group)))]]
    else:
        held = [index for group in groups[: max(2, round(share * len(groups)))] for index in group]
    training, validation = np.setdiff1d(distinct, held), np.array(held[:_MOST_VALIDATION_PHOTOS], dtype=int)
    sizes = Counter(labels[training.astype(int)])
    if len(sizes) < 2 or max(sizes.values()) < least or len(set(labels[validation])) < 2:
        needed = "2 labels with 4 distinct photos each" if photos.labels else "4 distinct photos"
        raise UsageError(f"too little to train on: {len(distinct)} distinct photos, and it takes {needed}")
    unreadable = tuple(name for name, signature in zip(photos.names, signatures, strict=True) if signature is None)
    return Split(photos, labels, training, np.sort(validation), unreadable)


def _signatures(photos: Photos) -> list[np.ndarray | None]:
    """A tiny normalised thumbnail of each photo, which survives resizing and re-encoding."""

    def signature(index: int) -> np.ndarray | None:
        try:
            thumbnail = photos.picture(index, Preprocessing(128)).resize((12, 12), Image.Resampling.BOX)
        except BadImage:
            return None
        values = np.asarray(thumbnail, dtype=np.float32)
        # Differences between neighbours: whole thumbnails of unrelated photos share sky and ground.
        edges = np.concatenate([np.diff(values, axis=0).ravel(), np.diff(values, axis=1).ravel(), values.mean((0, 1))])
        edges = np.append(edges, np.float32(1))
        return edges / np.linalg.norm(edges)

    found = []
    with progress.track("Checking", len(photos.names)) as advance:
        for result in ahead(signature, range(len(photos.names)), _READERS):
            found.append(result)
            advance(1)
    return found


def _without_copies(usable: list[int], signatures: list[np.ndarray | None]) -> list[int]:
    if not usable:
        return []
    matrix = np.array([signatures[index] for index in usable])
    kept: list[int] = []
    for start in range(0, len(usable), 1024):
        alike = matrix[start : start + 1024] @ matrix[: start + 1024].T > _SAME_PICTURE
        kept += [usable[start + row] for row, first in enumerate(alike.argmax(1)) if first == start + row]
    return kept
