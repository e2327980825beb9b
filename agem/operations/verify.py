"""Checking every byte that the store's snapshots and trained models need."""

from contextlib import suppress

from agem import progress
from agem.concurrency import ahead
from agem.encoders import registry
from agem.errors import AgemError, DamagedArtifact, StoreError
from agem.store import snapshots
from agem.store.files import Store
from agem.store.manifest import Artifact, Record


class Problem(Record):
    path: str
    problem: str
    live: bool
    """The live snapshot needs it. Otherwise it only rules out a rollback to `snapshots`."""
    snapshots: list[int]
    derivable: bool = True

    @property
    def serious(self) -> bool:
        return self.live or not self.derivable

    @property
    def consequence(self) -> str:
        if not self.derivable:
            return "a trained model: restore it from a backup, or train again"
        return (
            "the next run rebuilds it"
            if self.live
            else f"no rollback to snapshot {', '.join(map(str, self.snapshots))}"
        )


class Verification(Record):
    ok: bool
    files: int
    problems: list[Problem]


def verify(store: Store) -> Verification:
    """What is found is noted in the store, for the next run to rebuild."""
    numbers = snapshots.numbers(store)
    if not numbers:
        raise AgemError(f"nothing has been published in {store.url}")
    trained = {model.weights for model in registry.registered(store) if model.trained_here}
    needed_by: dict[Artifact, list[int]] = {}
    problems = []
    for number in numbers:
        try:
            snapshot = snapshots.read(store, number)
        except DamagedArtifact as damage:
            problems.append(
                Problem(path=damage.path, problem=damage.problem, live=number == numbers[-1], snapshots=[number])
            )
            continue
        for artifact in snapshot.artifacts():
            needed_by.setdefault(artifact, []).append(number)
    artifacts = list(needed_by.keys() | trained)

    def check(artifact: Artifact) -> DamagedArtifact | None:
        try:
            store.check(artifact)
        except DamagedArtifact as damage:
            return damage
        return None

    with progress.track("Verifying", sum(artifact.size for artifact in artifacts), "B") as advance:
        for artifact, found in zip(artifacts, ahead(check, artifacts, 4), strict=True):
            advance(artifact.size)
            if found:
                with suppress(StoreError):  # a read-only store can still be checked
                    store.report_damage(artifact.path)
                users = needed_by.get(artifact, [])
                problems.append(
                    Problem(
                        path=found.path,
                        problem=found.problem,
                        live=numbers[-1] in users,
                        snapshots=users,
                        derivable=artifact not in trained,
                    )
                )
    store.withdraw_damage_reports({artifact.path for artifact in artifacts} - {problem.path for problem in problems})
    return Verification(
        ok=not any(problem.serious for problem in problems),
        files=len(artifacts),
        problems=sorted(problems, key=lambda each: each.path),
    )
