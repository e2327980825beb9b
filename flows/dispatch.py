"""Where shard tasks run: in this process, on every GPU of this host, or on a Ray cluster."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from prefect import Task
from prefect.task_runners import TaskRunner, ThreadPoolTaskRunner

from agem import progress
from agem.config.schema import ComputeConfig
from agem.errors import AgemError, UsageError, describe
from agem.index.updating import IndexPlan
from agem.privacy import NO_STATISTICS, VAULT
from agem.store.manifest import Encoder, IndexShard, Whitening
from agem.tasks.collect import Collection
from agem.tasks.extract import ExtractionJob, ExtractionPlan, extract
from agem.tasks.index import IndexJob, index_shard
from agem.tasks.run import Run

Result = TypeVar("Result")

_WORKER_DEATHS = 5


def extract_shards(run: Run, encoder: Encoder, plan: ExtractionPlan) -> None:
    jobs = [ExtractionJob(run, encoder, plan, files) for files in plan.shards]
    on_gpu = run.config.extract.device != "cpu" and not encoder.quantised
    with run.record.timing("extract", plan.files), progress.track("Extracting", plan.files) as advance:
        for embedded, device in _map(run, extract, jobs, [shard.rows for shard in plan.shards], advance, on_gpu):
            run.record.embedded += embedded
            run.record.device = device or run.record.device


def index_shards(run: Run, collection: Collection, whitening: Whitening, plan: IndexPlan) -> list[IndexShard]:
    jobs = [IndexJob(run, collection, whitening, plan, entries) for entries in plan.new_entries]
    sizes = [entries.rows for entries in plan.new_entries]
    with run.record.timing("index", sum(sizes)), progress.track("Indexing", sum(sizes)) as advance:
        return list(_map(run, index_shard, jobs, sizes, advance, on_gpu=run.config.compute.runner == "ray"))


def _map(
    run: Run, task: Task[Any, Result], jobs: Sequence[object], sizes: list[int], advance: progress.Advance, on_gpu: bool
) -> Iterator[Result]:
    if jobs and run.config.compute.runner == "ray":
        with _ray(run.config.compute, on_gpu) as runner:
            for future, size in zip([runner.submit(task, {"job": job}) for job in jobs], sizes, strict=True):
                yield future.result()
                advance(size)
    elif len(jobs) > 1 and on_gpu and (gpus := _local_devices(run)) > 1:
        with ThreadPoolTaskRunner[Any](max_workers=gpus) as threads:
            yield from (future.result() for future in [threads.submit(task, {"job": job}) for job in jobs])
    else:
        yield from (task(job) for job in jobs)


def _local_devices(run: Run) -> int:
    from agem.extraction.hardware import all_devices  # on use: an idle night never imports torch

    return len(all_devices(run.config.extract.device))


@contextmanager
def _ray(settings: ComputeConfig, on_gpu: bool) -> Iterator[TaskRunner[Any]]:
    """Joins a running cluster. Starting one here would open ports beyond loopback."""
    try:
        import ray
        from prefect_ray import RayTaskRunner
        from prefect_ray.context import remote_options
    except ImportError:
        raise UsageError('compute.runner=ray needs the ray extra: pip install ".[ray]"') from None
    passed_on = {
        name: value
        for name, value in os.environ.items()
        if name == VAULT or name.startswith(("PREFECT_API_", "PREFECT_LOGGING_"))
    }
    options = {"runtime_env": {"env_vars": NO_STATISTICS | passed_on}, "log_to_driver": False, "logging_level": "error"}
    try:
        ray.init(settings.address, namespace="prefect", **options)
    except ConnectionError as error:
        raise AgemError(f"cannot join the Ray cluster at {settings.address}: {describe(error)}") from None
    try:
        gpus = int(on_gpu and ray.cluster_resources().get("GPU", 0) > 0)
        # max_calls=0: by default Ray ends a GPU worker after each task, and the model would load again.
        wanted = remote_options(num_cpus=settings.cpus_per_task, num_gpus=gpus, max_calls=0, max_retries=_WORKER_DEATHS)
        with RayTaskRunner() as runner, wanted:
            yield runner
    finally:
        ray.shutdown()
