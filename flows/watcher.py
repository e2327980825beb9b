"""Noticing that a source has changed."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

import watchfiles

from agem.errors import AgemError
from agem.sources.inventory import read_inventory
from agem.sources.source import Source

# At most a twentieth of the time goes on polling, and a third on listing after file events.
_POLL_BACKOFF, _EVENT_BACKOFF = 20, 2


def watch(
    source: Source, inventory: str | None, poll_seconds: float, announce: Callable[[], None], stop: threading.Event
) -> None:
    """Announce at the start, and whenever the listing differs. File events only bring the next look forward.

    Polling goes on beside them, because network file systems and linked folders send none.
    """
    stirred, last = threading.Event(), None
    if source.folder.is_local and not inventory:
        threading.Thread(target=_follow_events, args=(source, stirred, stop), daemon=True).start()
    while not stop.is_set():
        stirred.clear()
        started = time.monotonic()
        state = _state(source, inventory)
        cost = time.monotonic() - started
        if state != last:
            announce()
            last = state
        stop.wait(max(1.0, _EVENT_BACKOFF * cost))
        stirred.wait(poll_pause(poll_seconds, cost))


def poll_pause(poll_seconds: float, listing_seconds: float) -> float:
    return max(poll_seconds, _POLL_BACKOFF * listing_seconds)


def _state(source: Source, inventory: str | None) -> object:
    """A failure is a state too: the run that it starts is what raises the alert."""
    try:
        files = (read_inventory(inventory, source) if inventory else source.list()).files
    except AgemError:
        return "failing"
    return len(files), files.hash_rows().bitwise_xor()


def _follow_events(source: Source, stirred: threading.Event, stop: threading.Event) -> None:
    with suppress(OSError, RuntimeError):  # out of watches, or the folder is gone: polling remains
        for _ in watchfiles.watch(
            source.url, watch_filter=None, stop_event=stop, raise_interrupt=False, ignore_permission_denied=True
        ):
            stirred.set()
    stirred.set()
