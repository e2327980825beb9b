"""Index: one task for each new FAISS shard, all from one trained template."""

from agem.evaluation.audit import read_audit
from agem.index import building, updating
from agem.index.updating import IndexPlan
from agem.store import catalogue
from agem.store.descriptors import DescriptorSet
from agem.store.manifest import Index, IndexShard, Table, Whitening
from agem.tasks.collect import Collection
from agem.tasks.run import Run, shard_task, stage
from agem.whitening.projection import Projection

_SLIGHT_CHANGE = 0.01


class IndexJob:
    """A plain class, so that Prefect does not walk through it for every shard."""

    def __init__(self, run: Run, collection: Collection, whitening: Whitening, plan: IndexPlan, entries: Table) -> None:
        self.store, self.descriptors, self.whitening = run.store, collection.descriptors, whitening
        self.template, self.entries = plan.kept.template, entries


@stage("plan-index", timed_as="index")
def plan_index(run: Run, collection: Collection, whitening: Whitening) -> IndexPlan:
    store, settings, count, index = run.store, run.config.index, collection.catalogue.images, run.base.index
    request = building.template_request(whitening.fingerprint, settings)
    if index and count:
        refit = run.options.refit and not run.pinned
        if (
            refit
            or index.template.request != request
            or updating.outgrown(index.template, count, whitening.dimensions, settings)
        ):
            index = None
    if index and collection.settled:
        return IndexPlan(kept=index)
    descriptors, wanted = (
        DescriptorSet(store, collection.descriptors),
        catalogue.photos(store, collection.catalogue, ["id", "hash"]),
    )
    index = index or Index(
        template=building.build_template(descriptors, Projection.read(store, whitening), wanted, settings, request)
    )
    return updating.plan(descriptors, index, wanted, settings.shard_size)


@shard_task("index")
def index_shard(job: IndexJob) -> IndexShard:
    projection = Projection.read(job.store, job.whitening)
    return building.build_shard(DescriptorSet(job.store, job.descriptors), projection, job.template, job.entries)


@stage("tune-index", timed_as="index")
def tune_index(run: Run, plan: IndexPlan, shards: list[IndexShard]) -> Index:
    index, live, settings = plan.completed(shards), run.live, run.config.index
    if not live or live.config["index"] != settings.model_dump(mode="json") or index.template != live.index.template:
        return updating.tuned(run.store, index, settings, afresh=True)
    changed = index.size + live.index.size - 2 * plan.kept.size  # added and removed
    audit = read_audit(run.store, live)
    holds = changed < _SLIGHT_CHANGE * index.size and audit and audit.index.recall >= settings.recall
    return index if holds or index == live.index else updating.tuned(run.store, index, settings, afresh=False)
