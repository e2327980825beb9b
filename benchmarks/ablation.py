"""Writes the ablation tables of docs/accuracy.md, from a benchmark folder and a separate labelled collection."""

import argparse
import re
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path

import numpy as np

from agem.concurrency import ahead
from agem.config.loading import Choices
from agem.config.schema import Config
from agem.encoders import registry
from agem.encoders.cached import Describer
from agem.encoders.loading import BULK_PHOTOS, encoder_for, shared_extractor
from agem.evaluation import protocol, ranking, whitening
from agem.evaluation.benchmark import open_benchmark
from agem.evaluation.scoring import Trial
from agem.search.rerank import NAMES
from agem.store.files import Store, cache_folder, work_key
from agem.store.manifest import Record
from agem.whitening.projection import Projection
from benchmarks.common import machine, table, timed, with_interval

B, S, R50 = "agem-dinov2-b", "agem-dinov2-s", "agem-r50"
SMALL = ("extract.size=512", "extract.scales=1")
DESCRIPTORS = [
    ("`agem-dinov2-b`", B),
    ("class token alone", B, "model.pooling=class"),
    ("int8", B, "extract.precision=int8"),
    ("`agem-dinov2-s`", S),
    ("class token alone", S, "model.pooling=class"),
    *((f"{name} of the patches", S, f"model.pooling={name.lower()}") for name in ("SPoC", "MAC", "GeM")),
    ("scales 1, 0.71, 0.5", S, "extract.scales=[1, 0.71, 0.5]"),
    ("scales 0.5, 1, 1.5", S, "extract.scales=[0.5, 1, 1.5]"),
    ("`agem-r50` (untrained, so GeM)", R50),
    ("int8", R50, "extract.precision=int8"),
    ("512 px, one scale", R50, *SMALL),
    ("the same, SPoC", R50, *SMALL, "model.pooling=spoc"),
    ("the same, MAC", R50, *SMALL, "model.pooling=mac"),
    ("the same, p = 4.6", R50, *SMALL, "model.p=4.6"),
]
_TIMED_PHOTOS = 32
_DRAWS = 5


class _Pace(Record):
    seconds: float


class Ablation:
    def __init__(self, dataset: str, other: str) -> None:
        self.store, self.benchmark, self.other = (
            Store(str(cache_folder() / "evaluations")),
            open_benchmark(dataset),
            other,
        )
        self.trial = cache(self._trial)
        self.landmarks = _landmarks(self.benchmark.judgements)

    def descriptors(self) -> str:
        rows = []
        for name, *settings in DESCRIPTORS:
            trial = self.trial(*settings)
            scores = trial.scores(self._fitted(trial, "whiten.method=none"))
            rows.append((name if name.startswith("`") else f"… {name}", *_both(scores), f"{self._pace(trial):.3f}"))
        return table(("Descriptor, not whitened", "Medium", "Hard", "s/photo"), rows)

    def whitenings(self) -> str:
        pca, other = "whiten.method=pca", f"whiten.data={self.other}"
        choices = {
            "none": ["whiten.method=none"],
            "default": [],
            "default, 512 dimensions": ["whiten.dimensions=512"],
            "default, 256 dimensions": ["whiten.dimensions=256"],
            "PCA, half strength": [pca, "whiten.shrinkage=0"],
            "PCA, textbook": [pca, "whiten.shrinkage=0", "whiten.strength=1"],
            "default, fitted on a separate collection": [other],
            "learned from that collection's pairs": ["whiten.method=learned", other],
        }
        trials = [self.trial(preset) for preset in (B, S, R50)]
        rows = [
            (name, *(" / ".join(_both(trial.scores(self._fitted(trial, *settings)))) for trial in trials))
            for name, settings in choices.items()
        ]
        for size in (20, 100):
            rows.append(
                (
                    f"default against none, worst of {_DRAWS} sets of {size} photos",
                    *(f"{min(self._whitening_gains(trial, size)):+.1f}" for trial in trials),
                )
            )
        return table(("Whitening", f"`{B}`", f"`{S}`", f"`{R50}`"), rows)

    def rerankings(self) -> str:
        rows = []
        for preset, names in (
            (B, [name for name in NAMES if name != "paths"]),
            (S, ["none", "best"]),
            (R50, ["none", "best"]),
        ):
            trial = self.trial(preset)
            projection = self._fitted(trial)
            plain_seconds, plain = timed(partial(trial.scores, projection))
            for name in names:
                seconds, scores = timed(partial(trial.scores, projection, name))
                gains = scores.per_query() - plain.per_query()
                worst = min(100 * np.nanmean(gains[queries]) for queries in self.landmarks)
                few = (
                    ""
                    if name == "geometry"
                    else f"{np.mean(list(self._gains_with_two_photos(trial, projection, name))):+.1f}"
                )
                added = f"{max(0, seconds - plain_seconds) / len(gains) * 1000:.0f}"
                rows.append(
                    (f"`{preset}`, none", *_both(scores), "", "", "")
                    if name == "none"
                    else (f"… {name}", *_both(scores), f"{worst:+.1f}", few, added)
                )
        return table(("Re-ranking", "Medium", "Hard", "Worst landmark", "With 2 photos each", "Added ms/query"), rows)

    def _trial(self, preset: str, *settings: str) -> Trial:
        config, photos = _config(preset, *settings), self.benchmark.database
        readers = (partial(photos.read, row) for row in np.random.default_rng(0).permutation(len(photos)).tolist())
        encoder = encoder_for(self.store, registry.resolve(self.store, config.model), config.extract, readers)
        trial = Trial(Describer(self.store, encoder, config.extract), self.benchmark)
        self._pace(trial)  # while the model is loaded
        return trial

    def _pace(self, trial: Trial) -> float:
        describer, photos = trial.describer, self.benchmark.database

        def measure() -> _Pace:
            extractor = shared_extractor(self.store, describer.encoder, describer.settings, BULK_PHOTOS)
            rows = range(0, len(photos), max(1, len(photos) // _TIMED_PHOTOS))
            pictures = ahead(lambda row: photos.picture(row, extractor.fit), rows, 4)
            return _Pace(seconds=timed(lambda: extractor.embed_all(pictures))[0] / len(rows))

        return self.store.remember(work_key(describer.encoder.identity, "pace", machine()), _Pace, measure).seconds

    def _fitted(self, trial: Trial, *settings: str, rows: np.ndarray | slice = np.s_[:]) -> Projection:
        return whitening.fit(trial.describer, _config(B, *settings).whiten, trial.database[rows], "")[0]

    def _whitening_gains(self, trial: Trial, size: int) -> Iterator[float]:
        for seed in range(_DRAWS):
            rows = np.sort(np.random.default_rng(seed).permutation(len(trial.database))[:size])
            none, default = (
                self._map_among(trial, rows, self._fitted(trial, *settings, rows=rows))
                for settings in (["whiten.method=none"], [])
            )
            yield default - none

    def _gains_with_two_photos(self, trial: Trial, projection: Projection, name: str) -> Iterator[float]:
        judged = self.benchmark.judgements
        labelled = np.concatenate([each.among(("easy", "hard", "junk")) for each in judged])
        for seed in range(_DRAWS):
            positives = (
                np.unique(np.concatenate([judged[query].among(("easy", "hard")) for query in queries]))
                for queries in self.landmarks
            )
            kept = np.concatenate([np.random.default_rng(seed).permutation(rows)[:2] for rows in positives])
            rows = np.union1d(np.setdiff1d(np.arange(len(trial.database)), labelled), kept)
            yield self._map_among(trial, rows, projection, name) - self._map_among(trial, rows, projection)

    def _map_among(self, trial: Trial, rows: np.ndarray, projection: Projection, rerank: str = "none") -> float:
        kept = np.isin(np.arange(len(trial.database)), rows)
        judgements = self.benchmark.keeping(kept, np.ones(len(trial.queries), bool), partial=True).judgements
        positions = ranking.exact(projection.apply(trial.queries), projection.apply(trial.database[rows]), rerank, None)
        return 100 * (protocol.score(positions, judgements).map() or 0)


def _config(preset: str, *settings: str) -> Config:
    return Choices.typed(preset, None, list(settings)).resolve()


def _both(scores: protocol.Scores) -> list[str]:
    return [with_interval(scores.per_query(setup)) for setup in ("medium", "hard")]


def _landmarks(judgements: list[protocol.Judgement]) -> list[list[int]]:
    """Queries that label mostly the same photos show the same landmark."""
    labelled = [set(each.among(("easy", "hard", "junk"))) for each in judgements]
    groups: dict[int, list[int]] = {}
    for query, photos in enumerate(labelled):
        first = next(other for other in [*groups, query] if len(photos & labelled[other]) >= len(photos) / 2)
        groups.setdefault(first, []).append(query)
    return list(groups.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    parser.add_argument("other", help="a folder with one subfolder for each label")
    parser.add_argument("--doc", type=Path, default=Path("docs/accuracy.md"))
    options = parser.parse_args()
    ablation = Ablation(options.dataset, options.other)
    for name in ("descriptors", "whitenings", "rerankings"):
        text = getattr(ablation, name)()
        print(text, end="\n\n", flush=True)
        marked = rf"(?s)(<!-- {name} -->\n).*?(<!-- end -->)"
        options.doc.write_text(re.sub(marked, rf"\g<1>{text}\n\2", options.doc.read_text()))


if __name__ == "__main__":
    main()
