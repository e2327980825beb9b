"""A private Prefect server: on loopback, behind a password, and gone when its parent goes.

Prefect reads its settings when it is imported, so nothing here imports it.
"""

import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import platformdirs

from agem.errors import AgemError
from agem.privacy import NO_STATISTICS, redact

DEFAULT_PORT = 4200
_URL, _PASSWORD = "PREFECT_API_URL", "PREFECT_API_AUTH_STRING"
_STARTUP_SECONDS = 180
_QUIET = {
    "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "CRITICAL",
    "PREFECT_LOGGING_HANDLERS_WORKER_API_LEVEL": "CRITICAL",
    "PREFECT_LOGGING_INTERNAL_LEVEL": "CRITICAL",
    "PREFECT_CLIENT_SERVER_VERSION_CHECK_ENABLED": "false",
}


def state_folder() -> Path:
    return platformdirs.user_state_path("agem") / "prefect"


def served_settings() -> dict[str, str]:
    """What points a client at the server of `agem serve`. They stay the same over restarts."""
    with suppress(FileNotFoundError):
        return json.loads((state_folder() / "client.json").read_text())
    return {}


def is_up(url: str | None, seconds: float = 5) -> bool:
    with suppress(httpx.HTTPError):
        return bool(url) and httpx.get(f"{url}/health", timeout=seconds, trust_env=False).is_success
    return False


@contextmanager
def for_one_run() -> Iterator[None]:
    """The server that the environment names, or a temporary one that starts while the caller imports."""
    _configure(_QUIET)
    if _named_server():
        yield
        return
    with tempfile.TemporaryDirectory(prefix="agem-prefect-", ignore_cleanup_errors=True) as home:
        os.environ["PREFECT_LOGGING_TO_API_ENABLED"] = "false"
        with _started(Path(home), socket.create_server(("127.0.0.1", 0)), _new_password(), lasting=False):
            yield


@contextmanager
def for_serving(port: int | None) -> Iterator[str | None]:
    """Yields the URL of the private server, which another `agem serve` may already be running."""
    _configure(_QUIET)
    if _named_server():
        yield None
        return
    home, saved = state_folder(), served_settings()
    if is_up(saved.get(_URL)):
        _point_at(home, saved)
        yield saved[_URL]
        return
    home.mkdir(parents=True, exist_ok=True, mode=0o700)
    listener = _listen(port, httpx.URL(saved[_URL]).port if saved else DEFAULT_PORT)
    with _started(home, listener, saved.get(_PASSWORD) or _new_password(), lasting=True) as client:
        if not is_up(client[_URL], _STARTUP_SECONDS):
            raise AgemError(f"the Prefect server did not start: see {home / 'server.log'}")
        with tempfile.NamedTemporaryFile("w", dir=home, delete=False) as file:  # readable by its owner alone
            json.dump(client, file)
        Path(file.name).replace(home / "client.json")
        yield client[_URL]


def _named_server() -> bool:
    """A shell may still hold the exports of an `agem serve` that has stopped."""
    url = os.environ.get(_URL)
    if url and url == served_settings().get(_URL):
        return is_up(url)
    if url:
        try:
            httpx.get(f"{url.rstrip('/')}/health", timeout=30)
        except httpx.ConnectError:
            raise AgemError(redact(f"{_URL} names {url}, where no Prefect server answers")) from None
        except httpx.HTTPError:
            pass  # Prefect's client has its own TLS settings and retries
    return bool(url)


def _configure(defaults: dict[str, str]) -> None:
    os.environ.update(defaults | dict(os.environ))


def _point_at(home: Path, client: dict[str, str]) -> None:
    """The user's own Prefect profile and database are left alone."""
    for name in ("PREFECT_API_KEY", "PREFECT_PROFILE", "PREFECT_API_DATABASE_CONNECTION_URL"):
        os.environ.pop(name, None)
    os.environ.update(client, PREFECT_HOME=str(home), PREFECT_PROFILES_PATH=str(home / "profiles.toml"))
    for name in ("NO_PROXY", "no_proxy"):  # the password must not travel through a proxy
        os.environ[name] = ",".join(filter(None, [os.environ.get(name), "127.0.0.1"]))


def _new_password() -> str:
    return f"agem:{secrets.token_urlsafe(24)}"


def _listen(port: int | None, usual: int | None) -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", port or usual or 0))
    except OSError as error:
        if port:
            raise AgemError(f"cannot listen on port {port}: {error.strerror}") from None
        return socket.create_server(("127.0.0.1", 0))


@contextmanager
def _started(home: Path, listener: socket.socket, password: str, *, lasting: bool) -> Iterator[dict[str, str]]:
    """The socket listens already, so a client's first request simply waits for the server."""
    origin = f"http://127.0.0.1:{listener.getsockname()[1]}"
    client = {_URL: f"{origin}/api", _PASSWORD: password, "PREFECT_API_REQUEST_TIMEOUT": str(_STARTUP_SECONDS)}
    _point_at(home, client)
    settings = NO_STATISTICS | {
        # CORS alone lets a foreign page create runs, and CSRF alone leaves the events socket open.
        "PREFECT_SERVER_API_AUTH_STRING": password,
        "PREFECT_SERVER_CORS_ALLOWED_ORIGINS": origin,
        "PREFECT_SERVER_CSRF_PROTECTION_ENABLED": "true",
        "PREFECT_SERVER_DATABASE_CONNECTION_URL": f"sqlite+aiosqlite:///{home / 'prefect.db'}",
        "PREFECT_SERVER_UI_ENABLED": str(lasting),
        "PREFECT_SERVER_UI_API_URL": "/api",
        "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(home / "ui"),
        "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
        "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": str(lasting),
        "PREFECT_SERVER_DATABASE_MIGRATE_ON_START": str(lasting),
        # Nobody reads a temporary server's history, and writing it competes with the run.
        "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_ENABLED": str(lasting),
        "PREFECT_SERVER_SERVICES_EVENT_PERSISTER_ENABLED": str(lasting),
        "PREFECT_SERVER_SERVICES_TRIGGERS_ENABLED": str(lasting),
        "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "WARNING",
    }
    command = [
        sys.executable,
        "-P",
        "-m",
        "agem.flows.server_process",
        str(listener.fileno()),
        *([] if lasting else [str(home)]),
    ]
    with listener, (home / "server.log").open("w") as log:
        # In a session of its own, so that Ctrl-C lets running flows report before the server goes.
        server = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=os.environ | settings,
            pass_fds=[listener.fileno()], start_new_session=True,
        )  # fmt: skip
    try:
        yield {name: client[name] for name in (_URL, _PASSWORD)}
    finally:
        if "prefect" in sys.modules:
            _drain_clients()
        if not lasting:
            server.kill()
        with suppress(subprocess.TimeoutExpired):
            server.communicate(timeout=15)
        server.kill()


def _drain_clients() -> None:
    """At exit Prefect would go on trying to send its backlog to a server that has gone."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    for worker in (EventsWorker, APILogWorker):
        worker.drain_all(timeout=10)
