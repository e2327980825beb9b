"""Geometric verification: RootSIFT matches that agree on one homography."""

from dataclasses import dataclass

import numpy as np
from PIL.Image import Image

from agem.images.shapes import Preprocessing

FIT = Preprocessing(size=800)
_MOST_POINTS = 2000
_RATIO = 0.85
_TOLERANCE_PIXELS = 8.0


@dataclass(frozen=True)
class LocalFeatures:
    points: np.ndarray
    descriptors: np.ndarray


def local_features(picture: Image) -> LocalFeatures:
    import cv2

    keypoints, found = cv2.SIFT.create(_MOST_POINTS).detectAndCompute(np.asarray(picture.convert("L")), None)
    if found is None:
        return LocalFeatures(np.empty((0, 2), np.float32), np.empty((0, 128), np.float32))
    points = np.array([keypoint.pt for keypoint in keypoints], np.float32)
    return LocalFeatures(points, np.sqrt(found / found.sum(1, keepdims=True).clip(1e-9)))


def consistent_matches(first: LocalFeatures, second: LocalFeatures) -> tuple[np.ndarray, np.ndarray]:
    """The points of each photo that match, in pairs."""
    import cv2

    nothing = (first.points[:0], second.points[:0])
    if min(len(first.points), len(second.points)) < 4:
        return nothing
    similarity = first.descriptors @ second.descriptors.T
    rows, nearest = np.arange(len(similarity)), similarity.argmax(1)
    mutual, best = similarity.argmax(0)[nearest] == rows, similarity[rows, nearest]
    similarity[rows, nearest] = -1
    kept = mutual & (1 - best < _RATIO**2 * (1 - similarity.max(1)))
    here, there = first.points[kept], second.points[nearest[kept]]
    if len(here) < 4:
        return nothing
    _, inliers = cv2.findHomography(here, there, cv2.USAC_MAGSAC, _TOLERANCE_PIXELS)
    return nothing if inliers is None else (here[inliers.ravel() > 0], there[inliers.ravel() > 0])


def count_inliers(query: LocalFeatures, candidates: list[LocalFeatures | None]) -> np.ndarray:
    """A photo that could not be read verifies nothing."""
    return np.array([len(consistent_matches(query, other)[0]) if other else 0 for other in candidates])
