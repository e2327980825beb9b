"""Expiring notices that keep `gc` and running jobs off each other. A lease is never a lock between runs."""

import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Literal

import psutil

from agem.errors import StoreError
from agem.store.files import Store
from agem.store.manifest import Record

Holder = Literal["job", "gc"]
_SECONDS: dict[Holder, int] = {"job": 900, "gc": 120}


class Lease(Record):
    holder: Holder
    host: str
    pid: int
    expires: float

    @property
    def in_force(self) -> bool:
        return time.time() < self.expires and (self.host != _host() or psutil.pid_exists(self.pid))


def read_all(store: Store) -> dict[str, Lease]:
    return {name: lease for name in store.folder.sizes("leases") if (lease := store.load(name, Lease))}


def held_by(store: Store, holder: Holder) -> list[Lease]:
    return [lease for lease in read_all(store).values() if lease.holder == holder and lease.in_force]


@contextmanager
def hold(store: Store, holder: Holder) -> Iterator[None]:
    """Each side announces itself before it looks for the other, so at least one of them sees it."""
    name, finished = f"leases/{uuid.uuid4().hex}.json", threading.Event()

    def renew() -> None:
        expires = time.time() + _SECONDS[holder]
        store.save(name, Lease(holder=holder, host=_host(), pid=os.getpid(), expires=expires))

    def keep_renewing() -> None:
        while not finished.wait(_SECONDS[holder] / 5):
            with suppress(StoreError):
                renew()

    store.prepare()
    renew()
    while holder == "job" and held_by(store, "gc"):
        store.folder.delete(name)  # or a `gc` that waits for jobs would wait for this one
        time.sleep(1)
        renew()
    heartbeat = threading.Thread(target=keep_renewing, daemon=True)
    heartbeat.start()
    try:
        yield
    finally:
        finished.set()
        heartbeat.join()
        with suppress(Exception):  # it expires anyway
            store.folder.delete(name)


def _host() -> str:
    """Containers can share a host name without sharing process ids."""
    with suppress(OSError):
        return f"{socket.gethostname()}/{os.stat('/proc/self/ns/pid').st_ino}"  # noqa: PTH116
    return socket.gethostname()
