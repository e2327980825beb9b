"""One encoder on one benchmark."""

from collections.abc import Iterable, Iterator
from functools import lru_cache, partial

import numpy as np
import polars as pl

from agem import progress
from agem.concurrency import ahead, cpu_count
from agem.encoders.cached import Described, Describer, PhotoSet
from agem.evaluation import examples, protocol, ranking
from agem.evaluation.benchmark import Benchmark
from agem.evaluation.results import BenchmarkResult, Example
from agem.images.shapes import Preprocessing
from agem.search import geometry
from agem.sources.source import Source
from agem.store import catalogue
from agem.store.descriptors import DescriptorSet
from agem.store.manifest import Index, Snapshot
from agem.whitening.projection import Projection

_QUERY_FIT = Preprocessing(4 * examples.SIDE)  # a crop keeps its photo's scale, so start larger


class Trial:
    """A benchmark's raw descriptors, ready to be scored under any whitening and re-ranking."""

    def __init__(self, describer: Describer, benchmark: Benchmark, partial_score: bool = False) -> None:
        self.describer = describer
        database = describer.describe(benchmark.database, f"Embedding {benchmark.name}")
        rows = benchmark.query_rows
        if rows is None:
            queries = describer.describe(benchmark.queries, f"Embedding {benchmark.name}")
        else:
            queries = Described(database.hashes.gather(rows), database.vectors[rows])
        self.benchmark = benchmark.keeping(database.readable, queries.readable, partial_score)
        self.database, self.queries = database.vectors[database.readable], queries.vectors[queries.readable]
        self.hashes = pl.concat([database.hashes, queries.hashes]).drop_nulls()
        self._features = lru_cache(2000)(self._local_features)
        self._distractors = 0

    def positions(
        self, projection: Projection, rerank: str = "none", distractors: Iterable[np.ndarray] = ()
    ) -> np.ndarray:
        with progress.track("Verifying", len(self.queries) if rerank == "geometry" else 0, "queries"):
            return ranking.exact(*self._whitened(projection), rerank, self._verify, map(projection.apply, distractors))

    def scores(self, projection: Projection, rerank: str = "none") -> protocol.Scores:
        return protocol.score(self.positions(projection, rerank), self.benchmark.judgements)

    def result(
        self, projection: Projection, rerank: str, index: Index | None, distractors: Iterable[np.ndarray] | None
    ) -> tuple[BenchmarkResult, np.ndarray]:
        """All its scores, and the exact positions for drawing examples."""
        benchmark, positions = self.benchmark, self.positions(projection, rerank)
        score = partial(protocol.score, judgements=benchmark.judgements)
        served = distracted = None
        if index:
            template = self.describer.store.get(index.template.index)
            served = score(ranking.served(*self._whitened(projection), rerank, self._verify, template, index.nprobe))
        if distractors is not None:
            distracted = score(self.positions(projection, rerank, distractors))
        result = BenchmarkResult(
            name=benchmark.name,
            state=benchmark.state,
            queries=benchmark.queries.files["path"].to_list(),
            photos=len(benchmark.database),
            missing=benchmark.missing,
            rerank=rerank,
            exact=score(positions),
            served=served,
            distracted=distracted,
            distractors=self._distractors,
        )
        return result, positions

    def distractors(self, where: str | None, snapshot: Snapshot | None) -> Iterator[np.ndarray] | None:
        """Raw descriptors in blocks. The benchmark's own photos are never among them."""
        if where is None:
            return None
        store, own = self.describer.store, self.hashes.implode()
        if where == "collection":
            assert snapshot
            contents = catalogue.photos(store, snapshot.catalogue, ["hash"]).unique().filter(~pl.col("hash").is_in(own))
            stored = DescriptorSet(store, snapshot.descriptors)
            return self._counted(block for _, block in stored.stream(stored.locate(contents).drop_nulls()))
        source = Source(where)
        chunks = self.describer.chunks(
            PhotoSet(source, source.list().files.sort("path"), as_stored=True), "Embedding distractors"
        )
        return self._counted(chunk.vectors[(~chunk.hashes.is_in(own)).fill_null(False).to_numpy()] for chunk in chunks)

    def example(self, query: int, positions: np.ndarray, precision: float, before: float | None = None) -> Example:
        benchmark, judged = self.benchmark, self.benchmark.judgements[query]
        order = np.argsort(positions[query], kind="stable")
        shown, positive = (order[~np.isin(order, judged.junk)][: examples.RESULTS], judged.among(("easy", "hard")))
        return Example(
            query=examples.thumbnail(
                benchmark.queries.files["path"][query], partial(benchmark.queries.picture, query, _QUERY_FIT)
            ),
            precision=precision,
            before=before,
            results=[
                examples.thumbnail(
                    benchmark.database.files["path"][row],
                    partial(benchmark.database.picture, row, examples.FIT),
                    row in positive,
                )
                for row in shown.tolist()
            ],
        )

    def _counted(self, blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        self._distractors = 0
        for block in blocks:
            self._distractors += len(block)
            yield block

    def _whitened(self, projection: Projection) -> tuple[np.ndarray, np.ndarray]:
        return projection.apply(self.queries), projection.apply(self.database)

    def _verify(self, query: int, rows: np.ndarray) -> np.ndarray:
        features = geometry.local_features(self.benchmark.queries.picture(query, geometry.FIT))
        counts = geometry.count_inliers(features, list(ahead(self._features, rows.tolist(), cpu_count())))
        with progress.track("Verifying", 0) as advance:
            advance(1)
        return counts

    def _local_features(self, row: int) -> geometry.LocalFeatures | None:
        database = self.benchmark.database
        return geometry.local_features(database.picture(row, geometry.FIT)) if row < len(database) else None
