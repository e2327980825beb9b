"""The record of one run, published or not. Stages fill it in as they go."""

import platform
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from importlib import metadata
from typing import Any, Literal, Self

from pydantic import BaseModel

from agem.encoders.training import TrainingResult
from agem.evaluation.results import Audit, Check, Comparison
from agem.store.catalogue import Unusable
from agem.store.manifest import FORMAT, Artifact, Record, Snapshot
from agem.store.reconcile import Difference

Verdict = Literal["published", "unchanged", "refused", "failed", "trained"]
_LIBRARIES = (
    "agem",
    "torch",
    "torchvision",
    "timm",
    "openvino",
    "faiss-gpu",
    "faiss-cpu",
    "pillow",
    "polars",
    "prefect",
)


class Stage(BaseModel):
    seconds: float = 0.0
    items: int = 0


class Adoption(Record):
    """Validation mAP of the model in place, and of the newly trained one."""

    before: float
    after: float
    adopted: bool


class RunRecord(BaseModel):
    format: int = FORMAT
    run: str
    started: datetime
    finished: datetime | None = None
    source: str
    verdict: Verdict = "failed"
    forced: bool = False
    error: str | None = None
    notes: list[str] = []
    snapshot: int | None = None
    """The live snapshot when the run ended."""
    images: int = 0
    difference: Difference = Difference()
    embedded: int = 0
    skipped: int = 0
    quarantined: int = 0
    unusable: list[Unusable] = []
    training: TrainingResult | None = None
    adoption: Adoption | None = None
    audit: Audit | None = None
    comparison: Comparison = Comparison()
    checks: list[Check] = []
    stages: dict[str, Stage] = {}
    config: dict[str, Any] = {}
    provenance: dict[str, str] = {}
    versions: dict[str, str] = {}
    device: str | None = None
    report: str | None = None
    files: list[Artifact] = []
    """The page and the tables, for `verify`."""

    @classmethod
    def begin(cls, source: str) -> Self:
        now = datetime.now(UTC)
        versions = {"python": platform.python_version()} | {
            name: version for name in _LIBRARIES if (version := _version(name))
        }
        return cls(
            run=f"{now:%Y%m%d-%H%M%S}-{now.microsecond // 1000:03d}{secrets.token_hex(2)}",
            started=now,
            source=source,
            versions=versions,
        )

    @property
    def failures(self) -> list[str]:
        return [check.finding for check in self.checks if not check.passed]

    @property
    def seconds(self) -> float:
        return ((self.finished or datetime.now(UTC)) - self.started).total_seconds()

    @contextmanager
    def timing(self, name: str, items: int = 0) -> Iterator[None]:
        started, stage = time.perf_counter(), self.stages.setdefault(name, Stage())
        try:
            yield
        finally:
            stage.seconds += time.perf_counter() - started
            stage.items += items

    def describe(self, snapshot: Snapshot) -> None:
        self.provenance = provenance(snapshot)

    def metrics(self) -> dict[str, dict[str, object]]:
        return {name: result.metrics() for name, result in self.audit.benchmarks.items()} if self.audit else {}

    def outcome(self) -> dict[str, object]:
        """As `agem index --json` prints it."""
        difference = self.difference
        return self.model_dump(
            include={
                "run",
                "verdict",
                "forced",
                "error",
                "notes",
                "snapshot",
                "images",
                "embedded",
                "quarantined",
                "skipped",
                "report",
            }
        ) | {
            "published": self.verdict == "published",
            "added": difference.added.count,
            "changed": difference.changed.count,
            "removed": difference.removed.count,
            "renamed": difference.renamed,
            "metrics": self.metrics(),
        }


def provenance(snapshot: Snapshot) -> dict[str, str]:
    encoder, index = snapshot.encoder, snapshot.index
    model, fit = encoder.model, encoder.preprocessing
    pooling = f"{model.architecture.pooling} pooling"
    if model.architecture.pooling == "attention":
        pooling += ", attention trained" if model.attention_trained else ", attention untrained"
    scales = ", ".join(f"{scale:.2g}" for scale in fit.scales)
    quantised = ", int8" if encoder.quantised else ""
    return {
        "model": f"{model.origin}; {pooling} [{model.fingerprint[:12]}]",
        "descriptors": f"{fit.size} px, scales {scales}{quantised} [{encoder.identity[:12]}]",
        "whitening": f"{snapshot.whitening.description} [{snapshot.whitening.fingerprint[:12]}]",
        "index": f"{index.template.factory}, {snapshot.whitening.dimensions} dimensions, nprobe {index.nprobe}, "
        f"shards: {len(index.shards)} [{index.template.fingerprint[:12]}]",
    }


def _version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None
