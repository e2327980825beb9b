"""Serving the deployments `agem-index/NAME` and `agem-train/NAME`."""

import asyncio
import threading
from collections.abc import Callable

from prefect.deployments.runner import RunnerDeployment
from prefect.runner import Runner
from prefect.schedules import Cron
from prefect.types.entrypoint import EntrypointType

from agem.config.loading import Choices
from agem.config.schema import Config
from agem.errors import UsageError, describe
from agem.flows import arrivals, watcher
from agem.flows.index import agem_index
from agem.flows.train import agem_train
from agem.sources.source import Source
from agem.training.recipe import OWN_PHOTOS

# The server takes a moment to load a new trigger, and an earlier event would be lost.
_TRIGGER_LOADING_SECONDS = 3


def serve(source: str, store: str, name: str, choices: Choices, config: Config, ready: Callable[[], None]) -> None:
    """Blocks until interrupted."""
    settings, stop = config.serve, threading.Event()
    shared = {"store": store, "preset": choices.preset, "config": choices.file, "overrides": choices.overrides}
    try:
        schedule = Cron(settings.cron, timezone=settings.timezone)
        indexing = RunnerDeployment.from_flow(
            agem_index,
            name,
            schedule=schedule,
            parameters={"source": source, **shared},
            triggers=[arrivals.trigger(name, settings.debounce_seconds)],
            entrypoint_type=EntrypointType.MODULE_PATH,
        )
    except ValueError as error:
        raise UsageError(f"bad config: serve.cron or serve.timezone: {describe(error)}") from None
    dataset = {"dataset": config.train.data} if config.train.data not in (None, OWN_PHOTOS) else {}
    training = RunnerDeployment.from_flow(
        agem_train, name, parameters=shared | dataset, entrypoint_type=EntrypointType.MODULE_PATH
    )

    def watch() -> None:
        stop.wait(_TRIGGER_LOADING_SECONDS)
        watcher.watch(
            Source(source), config.ingest.inventory, settings.poll_seconds, lambda: arrivals.announce(name), stop
        )

    async def run() -> None:
        # Colliding runs queue here. A limit on the server would outlive a killed run, and block the next.
        runner = Runner(name=f"agem-{name}", limit=1, pause_on_shutdown=False, query_seconds=1, prefetch_seconds=0)
        for deployment in (indexing, training):
            await runner.aadd_deployment(deployment)
        if settings.watch:
            threading.Thread(target=watch, daemon=True).start()
        ready()
        await runner.start()

    try:
        asyncio.run(run())
    finally:
        stop.set()
