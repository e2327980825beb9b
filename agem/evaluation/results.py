"""What an audit records."""

from agem.evaluation.protocol import Scores
from agem.store.manifest import Record


class Thumbnail(Record):
    name: str
    image: str | None
    """A JPEG in base64, if the photo could be read."""
    right: bool | None = None


class Example(Record):
    """A query and its first results."""

    query: Thumbnail
    precision: float
    before: float | None = None
    results: list[Thumbnail]


class BenchmarkResult(Record):
    name: str
    state: str
    queries: list[str]
    photos: int
    missing: int
    rerank: str
    exact: Scores
    served: Scores | None = None
    distracted: Scores | None = None
    distractors: int = 0
    notes: list[str] = []
    worst: list[Example] = []

    @property
    def label(self) -> str:
        return f"{self.name} (partial)" if self.missing else self.name

    def rankings(self) -> dict[str, Scores]:
        found = {"exact": self.exact, "served": self.served, "with_distractors": self.distracted}
        return {name: scores for name, scores in found.items() if scores}

    def metrics(self) -> dict[str, object]:
        """As `agem evaluate --json` prints them: the exact scores at the top, and the others by name."""
        summaries = {name: scores.summary for name, scores in self.rankings().items()}
        return {**summaries.pop("exact"), **summaries, "partial": bool(self.missing)}


class Change(Record):
    """A paired comparison with the live snapshot, over the same queries."""

    before: float
    after: float
    low: float
    high: float

    @property
    def difference(self) -> float:
        return self.after - self.before


class BenchmarkChange(Record):
    setups: dict[str, Change]
    served: Change | None = None
    """Only when the user changed the index settings."""
    most_changed: list[Example] = []


class IndexAudit(Record):
    id_problems: list[str]
    recall: float
    view_map: float | None = None
    views: dict[str, float] = {}
    probes: int = 0
    non_finite: int = 0
    collapsed: bool = False
    drift: float = 0.0
    worst: list[Example] = []


class Audit(Record):
    key: str
    """The fingerprint of all that was audited, and how."""
    index: IndexAudit
    benchmarks: dict[str, BenchmarkResult] = {}


class Comparison(Record):
    benchmarks: dict[str, BenchmarkChange] = {}
    views: Change | None = None
    """Only when the model or the whitening differs: otherwise both rank the shared photos alike."""


class Check(Record):
    name: str
    passed: bool
    finding: str
