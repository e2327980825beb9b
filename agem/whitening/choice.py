"""Which whitening to use. docs/accuracy.md has the measurements behind the rule."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from agem.config.schema import WhitenConfig
from agem.metrics import bootstrap_interval
from agem.whitening.fitting import Setting, Spectrum
from agem.whitening.projection import Projection

ENOUGH_PHOTOS = 500
Validator = Callable[[Projection], np.ndarray]
"""The AP of each query of a labelled validation set."""

_CANDIDATES = [
    Setting(),
    Setting(0.5),
    Setting(1.0),
    *(
        Setting(centring, strength, shrinkage)
        for centring in (0.5, 1.0)
        for strength in (0.25, 0.5, 1.0)
        for shrinkage in (1.0, 10.0)
    ),
]
_SMALLER = (512, 256)


def choose(spectrum: Spectrum, settings: WhitenConfig, validate: Validator | None) -> tuple[Setting, str]:
    """The setting, and why it was chosen."""
    if settings.method == "none":
        return Setting(), "as configured"
    if settings.method != "auto":
        return Setting(1.0, settings.strength, settings.shrinkage, settings.dimensions), "as configured"
    by_rule = replace(_rule(len(spectrum.sample), separate=bool(settings.data)), dimensions=settings.dimensions)
    if validate is None:
        return by_rule, "by rule"
    scores = {by_rule: validate(spectrum.projection(by_rule))}

    def best_with(more: list[Setting]) -> Setting:
        scores.update({setting: validate(spectrum.projection(setting)) for setting in more})
        return max(scores, key=lambda setting: scores[setting].mean())

    best = best_with([replace(setting, dimensions=settings.dimensions) for setting in _CANDIDATES])
    if not settings.dimensions:
        best = best_with([replace(best, dimensions=size) for size in _SMALLER if size < spectrum.sample.shape[1]])
    if bootstrap_interval(scores[best] - scores[by_rule])[0] > 0:
        return best, "the best on the validation set"
    return by_rule, "by rule, as nothing was clearly better on the validation set"


def _rule(count: int, separate: bool) -> Setting:
    """A collection's strongest axes are its own objects, so whitening on it erases what is searched for."""
    if separate and count >= 100:
        return Setting(0.5, 0.5, 10.0)
    return Setting(0.5) if count >= ENOUGH_PHOTOS else Setting()
