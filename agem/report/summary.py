"""A run in a few lines: for the terminal, and for its Prefect artifact."""

import re

from agem.evaluation.results import Change
from agem.report.record import RunRecord
from agem.text import duration, points, printable, signed

_LISTED = 5


def headline(record: RunRecord) -> str:
    live = f"snapshot {record.snapshot} stays live" if record.snapshot else "nothing is live"
    return {
        "published": f"Published snapshot {record.snapshot}" + (", overriding the gate" if record.forced else ""),
        "unchanged": f"Nothing has changed: {live}",
        "refused": f"Refused by the gate: {live}",
        "failed": f"Failed: {live}",
        "trained": "Training finished",
    }[record.verdict]


def line(record: RunRecord) -> str:
    cause, photos = f" ({record.error})" if record.error else "", f"; {record.images:,} photos" if record.images else ""
    return printable(f"{headline(record)}{cause}{photos}; {duration(record.seconds)}. Report: {record.report}")


def facts(record: RunRecord) -> list[tuple[str, str]]:
    rows, moved = [], record.difference
    if record.audit:
        counts = {
            "added": moved.added.count,
            "changed": moved.changed.count,
            "removed": moved.removed.count,
            "embedded": record.embedded,
            "quarantined": record.quarantined,
            "skipped": record.skipped,
        }
        rows.append(
            (
                "Photos",
                ", ".join(
                    [f"{record.images:,} live", *(f"{count:,} {name}" for name, count in counts.items() if count)]
                ),
            )
        )
    if training := record.training:
        gain = f"validation mAP {points(training.before.val_map)} to {points(training.after.val_map)}"
        altered = f"{points(training.before.altered_map)} to {points(training.after.altered_map)} on altered queries"
        rows.append(
            (
                "Training",
                f"{gain} ({altered}) in {len(training.epochs) - 1} epochs; model {training.model.fingerprint[:12]}",
            )
        )
        if losses := [epoch.loss for epoch in training.epochs if epoch.loss is not None]:
            rows.append(("Loss", f"{losses[0]:.3f} in the first epoch, {losses[-1]:.3f} in the last"))
        if not training.best_epoch:
            rows.append(("Warning", "no epoch beat the starting model on the validation photos, so that one is kept"))
        rows += [("Warning", finding) for finding in training.findings]
    if adoption := record.adoption:
        outcome = "adopted" if adoption.adopted else "turned down"
        rows.append(
            (
                "New model",
                f"{outcome}: {points(adoption.after)} against {points(adoption.before)} on the validation photos",
            )
        )
    if audit := record.audit:
        rows.append(("Index", f"recall@10 {audit.index.recall:.3f}, altered-view mAP {points(audit.index.view_map)}"))
        for name, result in audit.benchmarks.items():
            changes = record.comparison.benchmarks[name].setups if name in record.comparison.benchmarks else {}
            scores = [
                f"{setup.title()} {points(result.exact.map(setup))}{_moved(changes.get(setup))}"
                for setup in ("medium", "hard")
                if result.exact.map(setup) is not None
            ]
            rows.append((result.label, "mAP " + ", ".join(scores)))
    rows += [("Failed check", finding) for finding in record.failures if record.forced]
    rows += [(each.status.title(), f"{each.path}: {each.reason}") for each in record.unusable[:_LISTED]]
    rows += [("Note", note) for note in record.notes]
    return [*rows, ("Time", duration(record.seconds)), *([("Report", record.report)] if record.report else [])]


def markdown(record: RunRecord) -> str:
    rows = [("Cause", record.error), *facts(record)] if record.error else facts(record)
    return "\n".join(
        [
            f"## {headline(record)}",
            "",
            "| | |",
            "|---|---|",
            *(f"| {_literal(name)} | {_literal(text)} |" for name, text in rows),
        ]
    )


def _moved(change: Change | None) -> str:
    return f" ({signed(change.difference)})" if change else ""


def _literal(text: str) -> str:
    """Character references are text in Markdown and in HTML alike. The last cases would become links."""
    return re.sub(r"[\\`*_\[\]<>|&~$!@]|:(?=//)|(?<=www)\.", lambda match: f"&#{ord(match[0])};", printable(text))
