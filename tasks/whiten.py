"""Whiten: keep the fitted whitening, or refit it when its rule or the user says so."""

from agem.encoders.cached import Describer
from agem.errors import AgemError
from agem.evaluation import whitening
from agem.evaluation.audit import read_audit
from agem.evaluation.benchmark import open_benchmark
from agem.hashing import content_hash, fingerprint
from agem.store import catalogue
from agem.store.descriptors import DescriptorSet
from agem.store.files import work_key
from agem.store.manifest import Encoder, Whitening
from agem.tasks.collect import Collection
from agem.tasks.run import Run, stage
from agem.whitening.choice import ENOUGH_PHOTOS

_REFIT_GROWTH = 4
_REFIT_DRIFT = 0.1


@stage("whiten")
def whiten(run: Run, encoder: Encoder, collection: Collection) -> Whitening:
    request, count = (fingerprint(encoder.identity, run.config.whiten.model_dump()), collection.catalogue.images)
    current = run.base.whitening if run.base.whitening and run.base.whitening.request == request else None
    if current and (run.pinned or not count):
        return current
    if current and run.options.keep_whitening:
        return current.model_copy(update={"photos": count})
    if current and not run.options.refit:
        if collection.settled or not (reason := _reason_to_refit(run, current, count)):
            return current
        run.refitted_by_rule = True
        run.note(f"The whitening was reconsidered, because {reason}.")
    if not count:
        raise AgemError("the collection is empty, so there is nothing to fit the new settings on")
    return _fit(run, encoder, collection, request)


def _reason_to_refit(run: Run, current: Whitening, count: int) -> str | None:
    grown = count >= _REFIT_GROWTH * current.photos or current.photos < ENOUGH_PHOTOS <= count
    if grown and current.photos < run.config.whiten.sample:
        return f"the collection has grown from {current.photos:,} to {count:,} photos"
    audit = read_audit(run.store, run.live)
    if audit and audit.index.drift > _REFIT_DRIFT:
        return f"the descriptors have drifted by {audit.index.drift:.2f}"
    return None


def _fit(run: Run, encoder: Encoder, collection: Collection, request: str) -> Whitening:
    store, settings = run.store, run.config.whiten
    hashes = catalogue.photos(store, collection.catalogue, ["hash"])["hash"].unique()
    allowed = hashes.filter(~hashes.is_in(_benchmark_queries(run))) if settings.method != "none" else hashes
    sample = (allowed if len(allowed) else hashes).bottom_k(settings.sample).sort()

    def build() -> Whitening:
        raw = DescriptorSet(store, collection.descriptors).gather(sample)
        projection, description = whitening.fit(
            Describer(store, encoder, run.config.extract), settings, raw, "the collection"
        )
        return Whitening(
            fingerprint=fingerprint(encoder.identity, projection.digest),
            request=request,
            table=store.put_table("whitening", "projection", projection.to_frame()),
            dimensions=projection.dimensions,
            description=description,
            photos=collection.catalogue.images,
        )

    run.record.stages["whiten"].items = len(sample)
    key = work_key(
        "whitening", request, sample.to_list(), collection.catalogue.images, run.options.refit and run.record.run
    )
    return store.remember(key, Whitening, build)


def _benchmark_queries(run: Run) -> list[str]:
    """A collection may hold a benchmark's query photos, and nothing is ever fitted on those."""
    benchmarks = [open_benchmark(url, run.config.evaluate.partial) for url in run.config.evaluate.datasets]
    queries = [benchmark.queries for benchmark in benchmarks if benchmark.query_rows is None]
    return [content_hash(photos.read(row)) for photos in queries for row in range(len(photos))]
