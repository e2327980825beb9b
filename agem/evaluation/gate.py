"""The checks that a candidate must pass to go live."""

from collections.abc import Iterator

from agem.config.schema import GateConfig
from agem.evaluation.results import Audit, Change, Check, Comparison, IndexAudit


def judge(audit: Audit, comparison: Comparison, limits: GateConfig) -> list[Check]:
    return [*_index_checks(audit.index, comparison.views, limits), *_benchmark_checks(audit, comparison, limits)]


def _index_checks(index: IndexAudit, views: Change | None, limits: GateConfig) -> Iterator[Check]:
    agreed = "catalogue, descriptors and index hold the same ids"
    yield Check(name="ids", passed=not index.id_problems, finding="; ".join(index.id_problems) or agreed)

    faults = [f"{index.non_finite:,} descriptors are non-finite"] if index.non_finite else []
    faults += ["descriptors have collapsed: the model gives unrelated pictures the same one"] if index.collapsed else []
    yield Check(name="descriptors", passed=not faults, finding="; ".join(faults) or "finite, and not collapsed")

    passed = index.recall >= limits.min_recall
    finding = f"recall@10 against exact search is {index.recall:.3f}, with a floor of {limits.min_recall:g}"
    if not passed and not index.id_problems:
        finding = f"the index is too coarse: {finding}; see index.memory_gb, index.factory and index.nprobe"
    yield Check(name="recall", passed=passed, finding=finding)

    if index.view_map is not None and limits.min_view_map:
        yield _floor("altered views", index.view_map, limits.min_view_map)
    if views:
        # A few probes are noisy, so the fall must also be outside the paired interval.
        yield _margin("altered views", "mAP", views, limits.max_view_drop, excused=views.high >= 0)


def _benchmark_checks(audit: Audit, comparison: Comparison, limits: GateConfig) -> Iterator[Check]:
    for name, result in audit.benchmarks.items():
        if limits.min_map and (value := result.exact.map()) is not None:
            yield _floor(result.label, value, limits.min_map)
        if change := comparison.benchmarks.get(name):
            if "medium" in change.setups:
                yield _margin(result.label, "Medium mAP", change.setups["medium"], limits.max_map_drop)
            if change.served:
                yield _margin(result.label, "Medium mAP as served", change.served, limits.max_map_drop)


def _floor(name: str, value: float, floor: float) -> Check:
    side = "above" if value >= floor else "below"
    return Check(
        name=name,
        passed=value >= floor,
        finding=f"mAP on {name} is {100 * value:.1f}, {side} the floor of {100 * floor:g}",
    )


def _margin(name: str, measure: str, change: Change, margin: float, excused: bool = False) -> Check:
    passed = excused or change.difference >= -margin
    finding = f"{measure} on {name} went from {100 * change.before:.1f} to {100 * change.after:.1f}"
    if not passed:
        finding = f"worse than the live snapshot: {finding}, a fall of more than {100 * margin:g} points"
    return Check(name=name, passed=passed, finding=finding)
