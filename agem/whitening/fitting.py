"""PCA-whitening and learned whitening, from arrays. Both are safe on a sample of any rank."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from agem.whitening.projection import Projection

# Directions weaker than this share of the strongest are noise, and whitening would blow them up.
_NOISE_FLOOR = 1e-4
_NO_VARIANCE = 1e-8


@dataclass(frozen=True)
class Setting:
    centring: float = 0.0
    strength: float = 0.0
    """Each axis is scaled by eigenvalue ** (-strength / 2): 1 is textbook whitening."""
    shrinkage: float = 0.0
    """Added to every eigenvalue, in units of their mean."""
    dimensions: int | None = None

    def __str__(self) -> str:
        parts = [f"centring {self.centring:g}"] if self.centring else []
        parts += [f"strength {self.strength:g}, shrinkage {self.shrinkage:g}"] if self.strength else []
        parts += [f"{self.dimensions} dimensions"] if self.dimensions else []
        return ", ".join(parts) or "none"


class Spectrum:
    """One decomposition of a sample, from which any setting's projection follows."""

    def __init__(self, sample: np.ndarray) -> None:
        self.sample, self.mean = sample, sample.mean(0)

    def projection(self, setting: Setting) -> Projection:
        count, channels = self.sample.shape
        # Short of the full mean, so that a lone photo, which is the mean, keeps a direction.
        centre = (self.mean * setting.centring * count / (count + 1)).astype(np.float32)
        dimensions = min(setting.dimensions or channels, channels)
        if not setting.strength and dimensions == channels:
            return Projection(self.mean, centre)
        variances, axes = self._principal
        if not setting.strength:  # a plain reduction keeps cosines best if it spans the mean too
            axes = _orthonormal(np.vstack([self.mean, axes[:-1]]))
        scaled = axes * _weights(variances, setting)[:, None]
        return Projection(self.mean, centre, scaled[:dimensions].astype(np.float32))

    @cached_property
    def _principal(self) -> tuple[np.ndarray, np.ndarray]:
        """Variances and a complete basis: a query may lie along axes that the sample does not span."""
        from sklearn.decomposition import PCA  # on use: a second that most nights do not need

        count, channels = self.sample.shape
        variances, axes = np.zeros(channels), np.random.default_rng(0).standard_normal((channels, channels))
        if self.sample.var(0).sum() > _NO_VARIANCE:
            solver = "covariance_eigh" if count > channels else "full"
            pca = PCA(min(count - 1, channels), svd_solver=solver).fit(self.sample.astype(np.float64))
            variances[: pca.n_components_], axes[: pca.n_components_] = (pca.explained_variance_, pca.components_)
        return variances, _orthonormal(axes)


def learned(sample: np.ndarray, pairs: np.ndarray, setting: Setting) -> Projection:
    """Whiten the differences of matching pairs, then rotate by the PCA of the result."""
    differences = (sample[pairs[:, 0]] - sample[pairs[:, 1]]).astype(np.float64)
    variances, axes = np.linalg.eigh(differences.T @ differences / len(pairs))
    whitener = (axes * _weights(variances.clip(0), setting)).T
    mean = sample.mean(0)
    whitened = (sample - mean) @ whitener.T
    rotation = np.linalg.eigh(whitened.T @ whitened)[1].T[::-1]
    return Projection(mean, mean, (rotation @ whitener)[: setting.dimensions].astype(np.float32))


def _weights(variances: np.ndarray, setting: Setting) -> np.ndarray:
    measured = variances[variances > max(_NOISE_FLOOR * variances.max(), _NO_VARIANCE)]
    if not len(measured):
        return np.ones_like(variances)
    floored = np.maximum(variances, measured.min()) + setting.shrinkage * variances.mean()
    return (floored / floored.max()) ** (-setting.strength / 2)


def _orthonormal(rows: np.ndarray) -> np.ndarray:
    return np.linalg.qr(rows.T)[0].T
