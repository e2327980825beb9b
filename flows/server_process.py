"""The private server's process. Arguments: a listening socket and, if it is temporary, its home."""

import gc
import os
import shutil
import socket
import sqlite3
import sys
import threading
from contextlib import closing, suppress
from importlib import metadata
from pathlib import Path

import anyio.to_thread
import platformdirs
import uvicorn

from agem.folder import Folder


def main(descriptor: str, temporary_home: str | None = None) -> None:
    server: uvicorn.Server | None = None
    gc.set_threshold(100_000)  # start-up makes many objects and little garbage

    def stop_with_parent() -> None:
        while os.read(0, 1024):  # returns nothing once the parent has closed the pipe, or been killed
            pass
        if temporary_home:
            shutil.rmtree(temporary_home, ignore_errors=True)
        if temporary_home or server is None:
            os._exit(0)
        server.should_exit = True

    threading.Thread(target=stop_with_parent, daemon=True).start()
    from prefect.server.api.server import create_app

    if temporary_home:
        _prepare_database(Path(temporary_home) / "prefect.db")
    app = create_app(ephemeral=bool(temporary_home), final=True)
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=3))
    server.run([socket.socket(fileno=int(descriptor))])


def _prepare_database(database: Path) -> None:
    """Migrating an empty database takes seconds, so it is done once for each Prefect version."""
    migrated = platformdirs.user_cache_path("agem") / f"empty-prefect-{metadata.version('prefect')}.db"
    with suppress(OSError):
        shutil.copyfile(migrated, database)
        return
    from prefect.server.database.alembic_commands import alembic_upgrade

    anyio.run(lambda: anyio.to_thread.run_sync(alembic_upgrade))  # it expects a loop's worker thread
    with suppress(OSError), closing(sqlite3.connect(database)) as connection:  # the cache may be read-only
        Folder(str(migrated)).write("", connection.serialize())


if __name__ == "__main__":
    main(*sys.argv[1:])
