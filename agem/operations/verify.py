"""Checking every byte that the store's snapshots, models, caches and reports need."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress

from agem import progress
from agem.concurrency import ahead
from agem.encoders import registry
from agem.errors import AgemError, DamagedArtifact, StoreError
from agem.report import history
from agem.store import snapshots
from agem.store.files import Store
from agem.store.manifest import Artifact, Record


class Problem(Record):
    path: str
    problem: str
    consequence: str
    serious: bool
    """Otherwise only the past is affected, which no run can mend."""


class Verification(Record):
    ok: bool
    files: int
    problems: list[Problem]


def verify(store: Store) -> Verification:
    """What is found is noted in the store, for the next run to rebuild."""
    numbers, records = snapshots.numbers(store), list(history.newest_first(store))
    newest = max([*numbers, *(record.snapshot or 0 for record in records[:1])], default=0)
    if not newest:
        raise AgemError(f"nothing has been published in {store.url}")
    needed_by: dict[Artifact, list[int]] = defaultdict(list)
    problems = []
    for number in range(min(numbers, default=newest), newest + 1):
        try:
            if number not in numbers:
                raise DamagedArtifact(snapshots.manifest_path(number), "missing")
            for artifact in snapshots.read(store, number).artifacts():
                needed_by[artifact].append(number)
        except DamagedArtifact as damage:
            problems.append(_in_snapshots(damage, [number], newest))
    trained = {model.weights for model in registry.registered(store) if model.trained_here}
    receipts, reports = store.receipts(), {file for record in records for file in record.files}
    artifacts = {*needed_by, *trained, *reports, *(artifact for named in receipts.values() for artifact in named)}

    damaged = dict(_check(store, artifacts))
    for artifact, found in damaged.items():
        if artifact in trained:
            problems.append(_problem(found, "a trained model: restore it from a backup, or train again", serious=True))
        elif artifact in needed_by:
            problems.append(_in_snapshots(found, needed_by[artifact], newest))
        elif artifact in reports:
            problems.append(_problem(found, "a past run's report", serious=False))
        else:
            problems.append(_problem(found, "cached work, which is done again when needed", serious=True))
    with suppress(StoreError):  # a read-only store can still be checked
        for artifact in damaged.keys() - reports:
            store.report_damage(artifact.path)
        store.withdraw_damage_reports({artifact.path for artifact in artifacts - damaged.keys()})
        for name, named in receipts.items():
            if not damaged.keys().isdisjoint(named):
                store.folder.delete(name)
    problems.sort(key=lambda problem: problem.path)
    return Verification(ok=not any(problem.serious for problem in problems), files=len(artifacts), problems=problems)


def _check(store: Store, artifacts: set[Artifact]) -> Iterator[tuple[Artifact, DamagedArtifact]]:
    def check(artifact: Artifact) -> tuple[Artifact, DamagedArtifact | None]:
        try:
            store.check(artifact)
        except DamagedArtifact as damage:
            return artifact, damage
        return artifact, None

    with progress.track("Verifying", sum(artifact.size for artifact in artifacts), "B") as advance:
        for artifact, damage in ahead(check, artifacts, 4):
            advance(artifact.size)
            if damage:
                yield artifact, damage


def _in_snapshots(damage: DamagedArtifact, numbers: Iterable[int], newest: int) -> Problem:
    if newest in numbers:
        return _problem(damage, "the next run rebuilds it", serious=True)
    return _problem(damage, f"no rollback to snapshot {', '.join(map(str, numbers))}", serious=False)


def _problem(damage: DamagedArtifact, consequence: str, *, serious: bool) -> Problem:
    return Problem(path=damage.path, problem=damage.problem, consequence=consequence, serious=serious)
