"""Runs in the store: writing each one's files, and reading them back in order."""

import re
from collections.abc import Iterator
from datetime import UTC, datetime
from functools import partial

import polars as pl

from agem.concurrency import ahead
from agem.errors import AgemError
from agem.report import page
from agem.report.record import RunRecord
from agem.report.trend import RunSummary
from agem.store.files import LASTING, Store, parquet_bytes, work_key
from agem.store.manifest import Record

_RUN = re.compile(r"\d{8}-\d{6}-[0-9a-f]{7}")
_CHUNK = 64
_METRICS = pl.Schema({
    "run": pl.String, "benchmark": pl.String, "partial": pl.Boolean, "ranking": pl.String, "setup": pl.String,
    "metric": pl.String, "value": pl.Float64,
})  # fmt: skip
_QUERIES = pl.Schema(
    {name: kind for name, kind in _METRICS.items() if name not in ("metric", "value")}
    | {"query": pl.String, "ap": pl.Float64}
)


class _Chunk(Record):
    runs: list[RunSummary]


def run_ids(store: Store) -> list[str]:
    return sorted(filter(_RUN.fullmatch, store.folder.entries("runs")))


def read(store: Store, run: str) -> RunRecord | None:
    """Nothing for a run that was killed before its record was written."""
    return store.load(f"runs/{run}/record.json", RunRecord)


def newest_first(store: Store) -> Iterator[RunRecord]:
    return filter(None, (read(store, run) for run in reversed(run_ids(store))))


def last_success(store: Store) -> RunRecord | None:
    return next((record for record in newest_first(store) if record.verdict in ("published", "unchanged")), None)


def find(store: Store, prefix: str | None) -> RunRecord:
    record = next(
        filter(None, (read(store, run) for run in reversed(run_ids(store)) if run.startswith(prefix or ""))), None
    )
    if record is None:
        raise AgemError(f"{store.url} has no run {prefix}" if prefix else f"{store.url} has no runs")
    return record


def summaries(store: Store) -> list[RunSummary]:
    """Every run, oldest first. Full chunks are cached, so that years of runs cost few reads."""

    def summarise(runs: list[str]) -> _Chunk:
        return _Chunk(runs=[RunSummary.of(record) for record in ahead(partial(read, store), runs, 8) if record])

    ids, found = run_ids(store), []
    for start in range(0, len(ids), _CHUNK):
        runs = ids[start : start + _CHUNK]
        cached = store.recall(work_key(LASTING, "history", runs), _Chunk) if len(runs) == _CHUNK else None
        found += (cached or summarise(runs)).runs
    return found


def report_url(store: Store, run: str) -> str:
    return store.folder.url_of(f"runs/{run}/report.html")


def write(store: Store, record: RunRecord) -> None:
    record.finished = datetime.now(UTC)
    earlier, folder = summaries(store), f"runs/{record.run}"
    files = {"report.html": memoryview(page.render_report(record, [*earlier, RunSummary.of(record)]).encode())}
    if record.audit:
        files |= zip(("metrics.parquet", "queries.parquet"), map(parquet_bytes, _tables(record)), strict=True)
    record.files = [store.write(f"{folder}/{name}", data) for name, data in files.items()]
    record.report = report_url(store, record.run)
    store.save(f"{folder}/record.json", record)
    ids = run_ids(store)
    if runs := ids[: len(ids) // _CHUNK * _CHUNK][-_CHUNK:]:
        known = {summary.run: summary for summary in [*earlier, RunSummary.of(record)]}
        store.remember(
            work_key(LASTING, "history", runs),
            _Chunk,
            lambda: _Chunk(runs=[known[run] for run in runs if run in known]),
        )


def _tables(record: RunRecord) -> tuple[pl.DataFrame, pl.DataFrame]:
    assert record.audit
    index = record.audit.index
    own = {"recall@10": index.recall, "view_map": index.view_map, "drift": index.drift} | {
        f"view_map:{view}": value for view, value in index.views.items()
    }
    metrics: list[tuple[object, ...]] = [
        (record.run, None, False, "served", None, name, value) for name, value in own.items()
    ]
    queries: list[tuple[object, ...]] = []
    for name, result in record.audit.benchmarks.items():
        for ranking, scores in result.rankings().items():
            for setup, values in scores.summary.items():
                common = (record.run, name, bool(result.missing), ranking, setup)
                metrics += [(*common, *pair) for pair in values.items()]
                queries += [(*common, *pair) for pair in zip(result.queries, scores.precisions[setup], strict=True)]
    return pl.DataFrame(metrics, _METRICS, orient="row"), pl.DataFrame(queries, _QUERIES, orient="row")
