"""A fitted whitening, and its Parquet form."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from agem.hashing import content_hash
from agem.store.files import Store
from agem.store.manifest import Whitening


@dataclass(frozen=True)
class Projection:
    """L2((x - centre) @ axes.T). Without axes, only the centring."""

    sample_mean: np.ndarray
    centre: np.ndarray
    axes: np.ndarray | None = None

    @property
    def dimensions(self) -> int:
        return len(self.centre if self.axes is None else self.axes)

    @property
    def digest(self) -> str:
        return content_hash(self.centre.tobytes() + (b"" if self.axes is None else self.axes.tobytes()))

    def apply(self, descriptors: np.ndarray) -> np.ndarray:
        vectors = descriptors - self.centre
        if self.axes is not None:
            vectors = vectors @ self.axes.T
        vectors /= np.sqrt(np.einsum("ij,ij->i", vectors, vectors)).clip(1e-12)[:, None]
        return vectors

    def drift(self, mean: np.ndarray) -> float:
        """How far a collection's mean has moved from the sample's, as a share of the two spreads."""
        spread = 2 - self.sample_mean @ self.sample_mean - mean @ mean  # unit vectors: variance is 1 - |mean|^2
        return float(np.square(mean - self.sample_mean).sum() / max(spread, 1e-3))

    def to_frame(self) -> pl.DataFrame:
        rows = np.vstack([self.sample_mean, self.centre, *([] if self.axes is None else [self.axes])])
        return pl.DataFrame({"kind": ["sample_mean", "centre", *["axis"] * (len(rows) - 2)], "values": rows})

    @classmethod
    def read(cls, store: Store, whitening: Whitening) -> "Projection":
        rows = store.table(whitening.table)["values"].to_numpy()
        return cls(rows[0], rows[1], rows[2:] if len(rows) > 2 else None)
