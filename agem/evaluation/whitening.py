"""Fitting the configured whitening, with whatever other photos and labels the config names."""

import numpy as np
import polars as pl

from agem.config.schema import WhitenConfig
from agem.datasets import sfm
from agem.encoders.cached import Describer, PhotoSet
from agem.errors import UsageError
from agem.evaluation.benchmark import open_benchmark
from agem.evaluation.scoring import Trial
from agem.sources.labels import read_labelled
from agem.sources.source import Source
from agem.whitening import choice, fitting
from agem.whitening.projection import Projection

_PARTNERS = 4


def fit(describer: Describer, settings: WhitenConfig, own_sample: np.ndarray, own_name: str) -> tuple[Projection, str]:
    """The projection, and a line that says what it is. Drift is always measured from `own_sample`."""
    own_sample = (
        own_sample[np.isfinite(own_sample).all(1)]
        if np.isfinite(own_sample).all(1).any()
        else np.zeros_like(own_sample)
    )
    if settings.method == "learned":
        sample, pairs = _matching_pairs(describer, settings)
        setting = fitting.Setting(1.0, 1.0, settings.shrinkage, settings.dimensions)
        projection, text = (
            fitting.learned(sample, pairs, setting),
            f"learned from {len(pairs):,} pairs of {settings.data}",
        )
    else:
        separate = settings.data if settings.method != "none" else None
        spectrum = fitting.Spectrum(_separate_sample(describer, separate, settings.sample) if separate else own_sample)
        validator = (
            _validator(describer, settings.validation) if settings.validation and settings.method == "auto" else None
        )
        setting, reason = choice.choose(spectrum, settings, validator)
        projection, text = spectrum.projection(setting), f"{setting} ({reason})"
        if setting != fitting.Setting():
            text += f", fitted on {len(spectrum.sample):,} photos of {separate or own_name}"
    return Projection(own_sample.mean(0), projection.centre, projection.axes), text


def _validator(describer: Describer, url: str) -> choice.Validator:
    trial = Trial(describer, open_benchmark(url), partial_score=True)

    def precisions(projection: Projection) -> np.ndarray:
        values = trial.scores(projection).per_query()
        return values[~np.isnan(values)]

    return precisions


def _separate_sample(describer: Describer, url: str, most: int) -> np.ndarray:
    source = Source(url)
    files = source.list().files.sort("path")
    if len(files):
        described = describer.describe(
            PhotoSet(source, files.gather_every(1 + (len(files) - 1) // most)), "Embedding for whitening"
        )
        if described.readable.any():
            return described.vectors[described.readable]
    raise UsageError(f"whiten.data: {source.url} holds no photos")


def _matching_pairs(describer: Describer, settings: WhitenConfig) -> tuple[np.ndarray, np.ndarray]:
    source = Source(str(settings.data))
    if published := sfm.read(source.folder, sfm.WHITENING):
        files = pl.DataFrame({"path": published.paths}).with_columns(size=0, key=pl.lit(""))  # named by content
        pairs = np.array(published.pairs)
    else:
        labelled = read_labelled(source.url)
        source, files = (
            labelled.source,
            labelled.files.drop_nulls("label").sort("label", "path").head(settings.sample),
        )
        labels = files["label"].to_list()
        pairs = np.array(
            [
                (a, b)
                for a in range(len(labels))
                for b in range(a + 1, min(a + 1 + _PARTNERS, len(labels)))
                if labels[a] == labels[b]
            ]
        )
    if len(pairs):
        described = describer.describe(PhotoSet(source, files), "Embedding for whitening")
        pairs = (np.cumsum(described.readable) - 1)[pairs[described.readable[pairs].all(1)]]
    if not len(pairs):
        raise UsageError(f"whiten.data: {settings.data} has no label with two photos")
    return described.vectors[described.readable], pairs
