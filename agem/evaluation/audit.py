"""The audit of a candidate snapshot, and its comparison with the live one."""

import numpy as np
import polars as pl

from agem.config.schema import Config
from agem.encoders.cached import Describer
from agem.errors import DamagedArtifact
from agem.evaluation import examples, integrity, views
from agem.evaluation.benchmark import Benchmark, open_benchmark
from agem.evaluation.protocol import Scores
from agem.evaluation.results import Audit, BenchmarkChange, BenchmarkResult, Change, Comparison, IndexAudit
from agem.evaluation.scoring import Trial
from agem.hashing import fingerprint
from agem.images.views import AUDIT_VIEWS
from agem.index import recall
from agem.index.sharded import ShardedIndex
from agem.metrics import bootstrap_interval
from agem.sources.source import Source
from agem.store import catalogue
from agem.store.descriptors import DescriptorSet
from agem.store.files import Store
from agem.store.manifest import Snapshot
from agem.whitening.projection import Projection

_SHARED_SAMPLE = 5000


class Auditor:
    def __init__(self, store: Store, config: Config, candidate: Snapshot, live: Snapshot | None) -> None:
        self.store, self.config, self.candidate, self.live = store, config, candidate, live
        self.previous = read_audit(store, live)

    def run(self) -> tuple[Audit, Comparison]:
        settings = self.config.evaluate
        benchmarks = [open_benchmark(url, settings.partial) for url in settings.datasets]
        audited = self.candidate.model_dump(
            mode="json", include={"catalogue", "descriptors", "whitening", "index", "probes"}
        )
        others = (
            settings.distractors not in (None, "collection")
            and Source(str(settings.distractors)).list().files.sort("path").write_csv()
        )
        key = fingerprint(
            audited, settings.model_dump(), self.config.search.rerank, [each.state for each in benchmarks], others
        )
        if self.previous and self.previous.key == key:
            return self.previous, Comparison()
        results, changes = {}, {}
        for url, benchmark in zip(settings.datasets, benchmarks, strict=True):
            name = url if benchmark.name in results else benchmark.name
            results[name], change = self._benchmark(name, benchmark)
            if change:
                changes[name] = change
        audit = Audit(key=key, index=self._index(), benchmarks=results)
        return audit, Comparison(benchmarks=changes, views=None if audit.index.id_problems else self._compare_views())

    def _index(self) -> IndexAudit:
        store, candidate = self.store, self.candidate
        describer, projection = self._describer(candidate), self._projection(candidate)
        photos = catalogue.photos(store, candidate.catalogue, ["id", "hash", "path"])
        index, shards = ShardedIndex.open(store, candidate.index), candidate.index.shards
        means = [store.table(shard.mean)["mean"].to_numpy() for shard in shards]
        audit = IndexAudit(
            id_problems=self._id_problems(photos, projection, index),
            recall=recall.measure(index, recall.read_truth(store, candidate.index)),
            non_finite=sum(shard.non_finite for shard in shards),
            collapsed=views.is_collapsed(describer),
            drift=projection.drift(np.average(means, 0, [shard.entries.rows for shard in shards])) if shards else 0.0,
        )
        if not candidate.probes:
            return audit
        precisions, worst = views.search_views(
            describer, candidate.probes, projection, index, photos, Source(candidate.source)
        )
        by_view = dict(zip(AUDIT_VIEWS, precisions.mean(0).tolist(), strict=True))
        return audit.model_copy(
            update={"view_map": float(precisions.mean()), "views": by_view, "probes": len(precisions), "worst": worst}
        )

    def _id_problems(self, photos: pl.DataFrame, projection: Projection, index: ShardedIndex) -> list[str]:
        descriptors, stored = DescriptorSet(self.store, self.candidate.descriptors), self.candidate.index
        new = [shard for shard in stored.shards if not self.live or shard not in self.live.index.shards]
        return integrity.missing_ids(photos, descriptors, index) or integrity.shuffled_ids(
            photos, descriptors, projection, index, stored.template, new
        )

    def _benchmark(self, name: str, benchmark: Benchmark) -> tuple[BenchmarkResult, BenchmarkChange | None]:
        candidate, settings = self.candidate, self.config.evaluate
        trial = Trial(self._describer(candidate), benchmark, settings.partial)
        distractors = trial.distractors(settings.distractors, candidate)
        result, positions = trial.result(
            self._projection(candidate), self.config.search.rerank, candidate.index, distractors
        )
        now = result.exact.per_query()
        worst = [trial.example(query, positions, now[query]) for query in _first(now) if now[query] < 1]
        result = result.model_copy(update={"worst": worst, "notes": overlap_notes(self.store, candidate, trial)})
        if not (self.live and (earlier := self._live_result(name, result.state, benchmark))):
            return result, None
        then = earlier.exact.per_query()
        moved = [
            trial.example(query, positions, now[query], then[query])
            for query in _first(-abs(now - then))
            if abs(now - then)[query] > 0.005
        ]
        reindexed = self.live.config["index"] != candidate.config["index"]
        return result, BenchmarkChange(
            setups={
                setup: change
                for setup in result.exact.summary
                if (change := _paired(earlier.exact, result.exact, setup))
            },
            served=_paired(earlier.served, result.served, "medium")
            if reindexed and earlier.served and result.served
            else None,
            most_changed=moved,
        )

    def _live_result(self, name: str, state: str, benchmark: Benchmark) -> BenchmarkResult | None:
        """The live snapshot on the very same photos: from its own audit, or scored now."""
        assert self.live
        recorded = self.previous and self.previous.benchmarks.get(name)
        if recorded and recorded.state == state:
            return recorded
        if not self._live_is_whole():
            return None
        trial = Trial(self._describer(self.live), benchmark, self.config.evaluate.partial)
        return trial.result(self._projection(self.live), self.live.config["search"]["rerank"], self.live.index, None)[0]

    def _compare_views(self) -> Change | None:
        live, candidate = self.live, self.candidate
        if not live or live.whitening.fingerprint == candidate.whitening.fingerprint or not self._live_is_whole():
            return None
        sets = [DescriptorSet(self.store, snapshot.descriptors) for snapshot in (live, candidate)]
        held = [catalogue.photos(self.store, snapshot.catalogue, ["hash"]) for snapshot in (live, candidate)]
        shared = (
            held[0].unique().join(held[1], on="hash", how="semi").join(sets[0].locator, on="hash", how="semi")["hash"]
        )
        # The live snapshot's probes are sure to be among its photos, however much the collection has grown.
        probes = [
            probe
            for probe in {each.hash: each for each in (*candidate.probes, *live.probes)}.values()
            if probe.hash in shared and not self.store.lost([probe.preview])
        ]
        if not probes:
            return None
        hashes = list(dict.fromkeys([*(probe.hash for probe in probes), *shared.bottom_k(_SHARED_SAMPLE)]))
        before, after = (
            views.rank_views_exactly(
                self._describer(snapshot), probes, self._projection(snapshot), hashes, stored.gather(hashes)
            )
            for snapshot, stored in zip((live, candidate), sets, strict=True)
        )
        return _change(before, after)

    def _live_is_whole(self) -> bool:
        assert self.live
        parts = (
            self.live.encoder,
            self.live.whitening,
            self.live.index.template,
            self.live.descriptors,
            self.live.catalogue,
        )
        return not self.store.lost(artifact for part in parts for artifact in part.artifacts())

    def _describer(self, snapshot: Snapshot) -> Describer:
        return Describer(self.store, snapshot.encoder, self.config.extract, snapshot.descriptors)

    def _projection(self, snapshot: Snapshot) -> Projection:
        return Projection.read(self.store, snapshot.whitening)


def read_audit(store: Store, snapshot: Snapshot | None) -> Audit | None:
    try:
        return Audit.model_validate_json(store.get(snapshot.audit)) if snapshot and snapshot.audit else None
    except DamagedArtifact:
        return None


def overlap_notes(store: Store, snapshot: Snapshot, trial: Trial) -> list[str]:
    if snapshot.whitening.description.startswith("none") or snapshot.config["whiten"]["data"]:
        return []
    shared = catalogue.photos(store, snapshot.catalogue, ["hash"]).filter(pl.col("hash").is_in(trial.hashes.implode()))
    if shared.is_empty():
        return []
    return [f"The whitening was fitted, without labels, on a collection that holds {len(shared):,} of these photos."]


def _first(values: np.ndarray) -> list[int]:
    return np.argsort(values, kind="stable")[: examples.ROWS].tolist()  # NaN sorts last


def _paired(before: Scores, after: Scores, setup: str) -> Change | None:
    then, now = before.per_query(setup), after.per_query(setup)
    scored = ~np.isnan(now)
    return _change(then[scored], now[scored]) if scored.any() else None


def _change(before: np.ndarray, after: np.ndarray) -> Change:
    low, high = bootstrap_interval(after - before)
    return Change(before=float(before.mean()), after=float(after.mean()), low=low, high=high)
