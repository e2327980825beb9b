"""What the stages of one run share, and the decorator that makes a stage a Prefect task."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ParamSpec, TypeVar, cast

import polars as pl
from prefect import Task, task
from prefect.cache_policies import NO_CACHE

from agem.config.loading import Choices, validate
from agem.config.schema import PINNED_SECTIONS
from agem.errors import AgemError, CommitConflict, DamagedArtifact, StoreError
from agem.privacy import scrubbed
from agem.report.record import RunRecord
from agem.sources.source import Source
from agem.store import snapshots
from agem.store.files import Store
from agem.store.manifest import Table
from agem.store.salvage import salvage

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_MOST_ATTEMPTS = 10


@dataclass(frozen=True)
class Options:
    force: bool = False
    allow_removals: bool = False
    refit: bool = False
    retrain: bool = False
    keep_whitening: bool = False


class RefitDidHarm(AgemError):
    """The gate refused a candidate whose whitening was refitted by rule, not at the user's request."""


class Run:
    """A plain class, so that Prefect passes it to tasks without walking through it."""

    def __init__(self, source: Source, store: Store, choices: Choices, options: Options, record: RunRecord) -> None:
        self.source, self.store, self.choices, self.options, self.record = (source, store, choices, options, record)
        self.scratch: list[str] = []
        self._attempts = 0
        self._begin()

    def start_over(self, cause: CommitConflict | DamagedArtifact | RefitDidHarm) -> None:
        """Finished work is in the store, so another attempt costs only what differs."""
        if self._attempts >= _MOST_ATTEMPTS:
            raise cause
        if isinstance(cause, DamagedArtifact):
            self.store.report_damage(cause.path)
        elif isinstance(cause, RefitDidHarm):
            self.options = replace(self.options, keep_whitening=True)
            self.note("A refitted whitening failed the gate, so the earlier one stays.")
        self._begin()

    @property
    def pinned(self) -> bool:
        return bool(self.live and self.live.pinned_to)

    def put_plan(self, stem: str, frame: pl.DataFrame) -> Table:
        """A table that passes from one task to the next, and goes when the run has published."""
        table = self.store.put_table("plans", stem, frame)
        self.scratch.append(table.path)
        return table

    def note(self, text: str) -> None:
        if text not in self.record.notes:
            self.record.notes.append(text)

    def _begin(self) -> None:
        self._attempts += 1
        self.refitted_by_rule = False
        self.parent = snapshots.newest_number(self.store)  # not the live one's, if that manifest is damaged
        self.live = next(snapshots.readable(self.store), None)
        self.config = self.choices.resolve(self.live.config if self.live else None)
        if self.live and self.pinned:
            asked, self.config = (
                self.config,
                validate(self.config.model_dump() | {name: self.live.config[name] for name in PINNED_SECTIONS}),
            )
            ignored = (
                ", so this run's own were ignored"
                if asked != self.config or self.options.refit or self.options.retrain
                else ""
            )
            self.note(
                f"Model, whitening and index settings are pinned to snapshot {self.live.pinned_to}{ignored}. "
                "`agem rollback --unpin` lifts the pin."
            )
        self.base = salvage(self.store, self.live)
        self.store.hold([*self.base.catalogue.parts, *self.base.descriptors.locators])  # most stages read them
        if self.base.lost:
            self.note(f"Rebuilding after the loss of {len(self.base.lost)} files, such as {min(self.base.lost)}.")
        self.record.config = self.config.model_dump(mode="json")
        self.record.snapshot = self.live.number if self.live else None
        self.record.images = self.live.index.size if self.live else 0


def uncached_task(name: str, **options: Any) -> Callable[[Callable[Arguments, Result]], Task[Arguments, Result]]:
    """What is done already is known from the store's fingerprints, not from Prefect's cache."""

    def decorate(function: Callable[Arguments, Result]) -> Task[Arguments, Result]:
        @functools.wraps(function)
        def discreet(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            with scrubbed():
                return function(*args, **kwargs)

        return task(name=name, cache_policy=NO_CACHE, persist_result=False, **options)(discreet)

    return decorate


def stage(name: str, timed_as: str | None = None) -> Callable[[Callable[Arguments, Result]], Task[Arguments, Result]]:
    """A task whose first argument is the run, in whose record it is timed."""

    def decorate(function: Callable[Arguments, Result]) -> Task[Arguments, Result]:
        @functools.wraps(function)
        def timed(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            with cast(Run, args[0]).record.timing(timed_as or name):
                return function(*args, **kwargs)

        return uncached_task(name)(timed)

    return decorate


def shard_task(name: str) -> Callable[[Callable[Arguments, Result]], Task[Arguments, Result]]:
    """A task that may run on another machine, so it is given a job and not the run."""
    return uncached_task(name, retries=1, retry_delay_seconds=1, retry_condition_fn=_may_pass)


def _may_pass(_task: Any, _task_run: Any, state: Any) -> bool:
    return type(state.data) is StoreError or not isinstance(state.data, AgemError)
