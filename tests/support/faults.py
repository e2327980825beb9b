"""Faults at a store's writes."""

from contextlib import contextmanager
from unittest import mock

from agem.folder import Folder


class Crash(BaseException):
    """Nothing in a run catches this, so it ends the run as the process's death would."""


@contextmanager
def failing_write(store, number, error, *, lands=False):
    """The store's write of this number, from 0, fails, and so does every later one. Yields those that landed."""
    write, written = Folder.write, []
    broken = False

    def failing(folder, name, data, **options):
        nonlocal broken
        if folder.url != store.url:
            return write(folder, name, data, **options)
        if not broken and (len(written) < number or lands):
            write(folder, name, data, **options)
            written.append(name)
            if len(written) <= number:
                return None
        broken = True
        raise error

    with mock.patch.object(Folder, "write", failing):
        yield written
