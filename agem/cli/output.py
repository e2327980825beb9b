"""Printing. Results go to stdout as plain text, progress and errors to stderr."""

import json
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from agem import progress
from agem.text import duration, printable

_LOG_EVERY_SECONDS = 30


def say(text: str, *, aside: bool = False) -> None:
    stream = sys.stderr if aside else sys.stdout
    print(printable(text).encode(stream.encoding, "backslashreplace").decode(stream.encoding), file=stream, flush=True)


def fail(text: str) -> None:
    say(f"error: {text}", aside=True)


def print_json(document: object) -> None:
    print(json.dumps(document, indent=2, default=str))


def print_rows(rows: Sequence[Sequence[object]], *, aside: bool = False) -> None:
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        say("  " + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip(), aside=aside)


def show_progress() -> None:
    progress.install(_bar if sys.stderr.isatty() else _log)


@contextmanager
def _bar(title: str, total: int, unit: str) -> Iterator[progress.Advance]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TextColumn("{task.fields[pace]}"))
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bars:
        task, pace = bars.add_task(printable(title), total=total, pace=""), _Pace(total, unit)
        yield lambda amount: bars.update(task, advance=amount, pace=pace.after(amount))


@contextmanager
def _log(title: str, total: int, unit: str) -> Iterator[progress.Advance]:
    """In a log file, a line now and then."""
    pace, last = _Pace(total, unit), time.monotonic()

    def advance(amount: int) -> None:
        nonlocal last
        text = pace.after(amount)
        if time.monotonic() - last > _LOG_EVERY_SECONDS:
            last = time.monotonic()
            say(f"{title}: {text}", aside=True)

    yield advance


class _Pace:
    def __init__(self, total: int, unit: str) -> None:
        self._scale, self._unit = (1e6, "MB") if unit == "B" else (1.0, unit)
        self._total, self._done, self._started = total / self._scale, 0.0, time.monotonic()

    def after(self, amount: int) -> str:
        self._done += amount / self._scale
        rate = self._done / max(time.monotonic() - self._started, 1e-3)
        left = duration(max(self._total - self._done, 0) / max(rate, 1e-9))
        return f"{self._done:,.0f}/{self._total:,.0f} {self._unit}, {rate:,.1f}/s, {left} left"
