"""Progress of long work. Silent until an interface installs a display."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

Advance = Callable[[int], None]
Display = Callable[[str, int, str], AbstractContextManager[Advance]]


@contextmanager
def _silent(title: str, total: int, unit: str) -> Iterator[Advance]:
    yield lambda amount: None


_display: Display = _silent
_bars: dict[str, Advance] = {}


def install(display: Display) -> None:
    global _display
    _display = display


@contextmanager
def track(title: str, total: int, unit: str = "photos") -> Iterator[Advance]:
    """Open a bar. Work nested under a bar of the same title advances that one."""
    if title in _bars:
        yield _bars[title]
        return
    with (_display if total else _silent)(title, total, unit) as advance:
        _bars[title] = advance
        try:
            yield advance
        finally:
            _bars.pop(title, None)
