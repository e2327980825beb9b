"""The sizes at which a model sees a photo."""

from dataclasses import dataclass

Size = tuple[int, int]  # width, height
Box = tuple[float, float, float, float]  # x1, y1, x2, y2

# Part of every descriptor's identity: raise it when the same file would give other pixels.
LOADER_VERSION = 1


@dataclass(frozen=True)
class Preprocessing:
    size: int
    """The long side at scale 1."""
    scales: tuple[float, ...] = (1.0,)
    step: int = 1
    """Sides are resized to multiples of this."""
    patch: int = 0
    """A transformer's patch size. Such a model sees every photo at `size`, however small the file."""

    @property
    def loaded_scale(self) -> float:
        return max(self.scales) if self.patch else 1.0

    def fit(self, region: Size, whole: Size) -> Size:
        """The size to load a region at. A crop keeps the scale that its whole photo would have."""
        return _snap(region, self.zoom(whole), self.patch or self.step)

    def zoom(self, whole: Size) -> float:
        factor = self.size * self.loaded_scale / max(whole)
        return factor if self.patch else min(factor, 1.0)

    def scaled(self, loaded: Size, scale: float) -> Size:
        if self.patch:
            return _snap(loaded, scale / self.loaded_scale, self.patch)
        return max(1, int(loaded[0] * scale)), max(1, int(loaded[1] * scale))


def _snap(size: Size, factor: float, step: int) -> Size:
    width, height = (max(1, round(side * factor / step)) * step for side in size)
    return width, height
