"""`agem.open`: one whole snapshot, ready for queries."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np
import polars as pl
from PIL import Image

from agem.concurrency import ahead, cpu_count
from agem.config.loading import validate
from agem.encoders.loading import open_extractor
from agem.errors import BadImage, ReadError, UsageError
from agem.folder import locate, read_file
from agem.images.loader import MAX_BYTES, load
from agem.images.shapes import Box, Preprocessing
from agem.index.sharded import Hits, ShardedIndex
from agem.search import blas, geometry
from agem.search import rerank as reranking
from agem.sources.source import Source
from agem.store import catalogue, snapshots
from agem.store.files import Store
from agem.whitening.projection import Projection

if TYPE_CHECKING:
    from agem.extraction.extractor import Extractor

Query = str | os.PathLike[str] | bytes | Image.Image


@dataclass(frozen=True)
class Result:
    path: str
    """Relative to the source."""
    score: float
    id: int


class Searcher:
    """It keeps answering from the snapshot that it opened. Open the store again to see a newer one."""

    def __init__(self, url: str, number: int | None = None) -> None:
        self.store = Store(url)
        self.snapshot = snapshots.live(self.store) if number is None else snapshots.read(self.store, number)
        self._config = validate({key: self.snapshot.config[key] for key in ("extract", "search")})
        with ThreadPoolExecutor(1) as pool:  # the index is checked and mapped while torch is imported
            opening = pool.submit(self._open_index)
            # A query runs wherever it is asked, not on the GPU or in the format that built the index.
            precision = "fp32" if self._config.extract.precision == "fp32" else "auto"
            settings = self._config.extract.model_copy(update={"device": "auto", "precision": precision})
            self._extractor: Extractor = open_extractor(self.store, self.snapshot.encoder, settings)
            opening.result()

    def __len__(self) -> int:
        return self.snapshot.index.size

    def search(self, image: Query, k: int = 10, box: Box | None = None, rerank: str | None = None) -> list[Result]:
        """The k most similar photos. `box` is (x1, y1, x2, y2) in the upright photo's pixels."""
        return self.search_many([image], k, box, rerank)[0]

    def search_many(
        self, images: Sequence[Query], k: int = 10, box: Box | None = None, rerank: str | None = None
    ) -> list[list[Result]]:
        if k < 1:
            raise UsageError(f"k must be at least 1, not {k}")
        method = reranking.check_name(rerank or self._config.search.rerank)
        if not images:
            return []
        fit = self.snapshot.encoder.preprocessing
        pictures = ahead(lambda image: load_query(image, fit, box), images, min(len(images), cpu_count()))
        raw = self._extractor.embed_all(pictures)
        with blas.single_threaded():
            queries = self._projection.apply(raw)
            hits = self._index.search(queries, k if method == "none" else max(k, reranking.SHORTLIST))
            return [
                self._results(hits, row, k, method, queries[row], partial(load_query, image, geometry.FIT, box))
                for row, image in enumerate(images)
            ]

    def picture(self, path: str, fit: Preprocessing) -> Image.Image | None:
        """An indexed photo, if the source can be reached from here."""
        try:
            return load(self._source.read(path), fit)
        except (BadImage, ReadError, UsageError):
            return None

    def _results(
        self, hits: Hits, row: int, k: int, method: str, query: np.ndarray, query_picture: Callable[[], Image.Image]
    ) -> list[Result]:
        found = hits.ids[row] >= 0
        ids, scores, positions = hits.ids[row][found], hits.scores[row][found], hits.positions[row][found]

        def verify(candidates: np.ndarray) -> np.ndarray:
            features = list(ahead(self._local_features, self._paths(ids[candidates]), cpu_count()))
            if not any(features):
                raise ReadError(
                    f"geometric verification reads photos from {self.snapshot.source}, and none could be read"
                )
            return geometry.count_inliers(geometry.local_features(query_picture()), features)

        if method != "none" and len(ids):
            head = slice(reranking.SHORTLIST)
            order, scores[head] = reranking.rerank(method, query, self._index.vectors(positions[head]), verify)
            ids[head], scores = ids[order], np.minimum.accumulate(scores)
        return [
            Result(*fields) for fields in zip(self._paths(ids[:k]), scores[:k].tolist(), ids[:k].tolist(), strict=True)
        ]

    def _local_features(self, path: str) -> geometry.LocalFeatures | None:
        picture = self.picture(path, geometry.FIT)
        return geometry.local_features(picture) if picture else None

    def _paths(self, ids: np.ndarray) -> list[str]:
        return self._names["path"].gather(self._names["id"].search_sorted(pl.Series(ids))).to_list()

    def _open_index(self) -> None:
        self._index = ShardedIndex.open(self.store, self.snapshot.index)
        self._projection = Projection.read(self.store, self.snapshot.whitening)
        self._names = catalogue.photos(self.store, self.snapshot.catalogue, ["id", "path"]).sort("id").rechunk()
        self.store.trim_cache(self.snapshot.artifacts())

    @cached_property
    def _source(self) -> Source:
        return Source(self.snapshot.source)


def load_query(image: Query, fit: Preprocessing, box: Box | None = None) -> Image.Image:
    if isinstance(image, bytes | Image.Image):
        return load(image, fit, box)
    if not isinstance(image, str | os.PathLike):
        raise UsageError(f"a query is a path, a URL, bytes or a PIL image, not {type(image).__name__}")
    try:
        return load(read_file(os.fspath(image), MAX_BYTES), fit, box)
    except BadImage as error:
        raise BadImage(f"{locate(os.fspath(image))}: {error}") from None
