"""Looking for the collection's own photos from altered views: an mAP that needs no labels."""

import random
from collections.abc import Sequence
from functools import cache, partial

import numpy as np
import polars as pl
from PIL.Image import Image

from agem import progress
from agem.encoders.cached import Describer
from agem.encoders.loading import shared_extractor
from agem.evaluation import examples
from agem.evaluation.results import Example
from agem.images.loader import load
from agem.images.views import AUDIT_VIEWS, PREVIEW, unrelated_patterns
from agem.index.sharded import ShardedIndex
from agem.metrics import average_precision
from agem.sources.source import Source
from agem.store import descriptors
from agem.store.files import work_key
from agem.store.manifest import Probe, Record, Table
from agem.whitening.projection import Projection

DEPTH = 100
_COLLAPSED_COSINE = 0.9999


class _Similarity(Record):
    least: float


def describe_views(describer: Describer, probes: Sequence[Probe]) -> np.ndarray:
    """Raw descriptors of each probe's views, in order. Each probe is embedded once for an encoder."""
    store, encoder = describer.store, describer.encoder
    keys = {probe: work_key(encoder.identity, "views", probe.preview.sha256) for probe in probes}
    tables = {probe: store.recall(key, Table) for probe, key in keys.items()}
    missing = [probe for probe, table in tables.items() if table is None]
    with progress.track("Auditing", len(missing)) as advance:
        for probe in missing:
            extractor = shared_extractor(store, encoder, describer.settings, len(missing) * len(AUDIT_VIEWS))
            pictures = (load(view, encoder.preprocessing) for view in _views(describer, probe).values())
            tables[probe] = table = descriptors.write_shard(
                store, list(AUDIT_VIEWS), extractor.embed_all(pictures), "cache"
            )
            store.save(f"work/{keys[probe]}.json", table)
            advance(1)
    return np.concatenate([descriptors.read_shard(store, table)[1] for table in tables.values() if table])


def is_collapsed(describer: Describer) -> bool:
    """Judged on made-up pictures, because a collection of near-duplicates looks collapsed too."""

    def measure() -> _Similarity:
        extractor = shared_extractor(describer.store, describer.encoder, describer.settings, 0)
        vectors = extractor.embed_all(
            load(pattern, describer.encoder.preprocessing) for pattern in unrelated_patterns()
        )
        return _Similarity(least=float(np.nan_to_num(vectors @ vectors.T, nan=1).min()))

    key = work_key(describer.encoder.identity, "collapse")
    return describer.store.remember(key, _Similarity, measure).least > _COLLAPSED_COSINE


def search_views(
    describer: Describer,
    probes: Sequence[Probe],
    projection: Projection,
    index: ShardedIndex,
    photos: pl.DataFrame,
    source: Source,
) -> tuple[np.ndarray, list[Example]]:
    """The AP of each (probe, view) through the real index, and the worst misses. `photos` is id, hash, path."""
    hits = index.search(projection.apply(describe_views(describer, probes)), DEPTH)
    found = {row[0]: row[1:] for row in photos.filter(pl.col("id").is_in(hits.ids.ravel())).iter_rows()}
    targets = [probe for probe in probes for _ in AUDIT_VIEWS]
    ranked = [[found[each] for each in ids.tolist() if each in found] for ids in hits.ids]
    precisions = np.array(
        [_precision([content for content, _ in row], probe.hash) for row, probe in zip(ranked, targets, strict=True)]
    )
    previews = {probe.hash: probe.preview for probe in probes}

    @cache  # the same few photos tend to be the wrong results of many views
    def shown(content: str, path: str) -> Image:
        return load(describer.store.get(previews[content]) if content in previews else source.read(path), examples.FIT)

    worst = []
    for at in np.argsort(precisions, kind="stable")[: examples.ROWS].tolist():
        if precisions[at] < 1:
            probe, view = targets[at], list(AUDIT_VIEWS)[at % len(AUDIT_VIEWS)]
            name = photos.filter(pl.col("hash") == probe.hash)["path"][0]
            results = []
            for content, path in ranked[at][: examples.RESULTS]:
                results.append(examples.thumbnail(path, partial(shown, content, path), content == probe.hash))
                if content == probe.hash:
                    break
            query = examples.thumbnail(f"{name} ({view})", partial(_views(describer, probe).get, view))
            worst.append(Example(query=query, precision=precisions[at], results=results))
    return precisions.reshape(len(probes), -1), worst


def rank_views_exactly(
    describer: Describer, probes: Sequence[Probe], projection: Projection, hashes: list[str], raw: np.ndarray
) -> np.ndarray:
    """The mean AP of each probe's views among the given contents."""
    scores = projection.apply(describe_views(describer, probes)) @ projection.apply(raw).T
    own = np.repeat([hashes.index(probe.hash) for probe in probes], len(AUDIT_VIEWS))
    ranks = (scores >= scores[np.arange(len(own)), own][:, None]).sum(1) - 1
    return np.array([average_precision(np.array([max(rank, 0)])) for rank in ranks]).reshape(len(probes), -1).mean(1)


def _precision(contents: list[str], wanted: str) -> float:
    """Copies of one file count once."""
    distinct = list(dict.fromkeys(contents))
    return average_precision(np.array([distinct.index(wanted) if wanted in distinct else np.inf]))


def _views(describer: Describer, probe: Probe) -> dict[str, Image]:
    picture, rng = load(describer.store.get(probe.preview), PREVIEW), random.Random(probe.hash)
    return {name: alter(picture, rng) for name, alter in AUDIT_VIEWS.items()}
