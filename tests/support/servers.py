"""Real servers on loopback."""

import os
import socket
import subprocess
import sys
import time
import uuid
from contextlib import contextmanager

import httpx


def wait_for(condition, what, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.2)
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def answers(url):
    try:
        return httpx.get(url).is_success
    except httpx.TransportError:
        return False


@contextmanager
def running(command, **options):
    process = subprocess.Popen(command, **options)
    try:
        yield process
    finally:
        process.terminate()
        try:
            process.wait(30)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


@contextmanager
def s3_server():
    """Yields a function that makes an empty bucket. The environment points every S3 client here, and nowhere else."""
    port = free_port()
    endpoint = f"http://127.0.0.1:{port}"
    os.environ.update(
        AWS_ENDPOINT_URL=endpoint,
        AWS_ACCESS_KEY_ID="test",
        AWS_SECRET_ACCESS_KEY="test",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
    )
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]

    def new_bucket():
        """The server slows down as a bucket fills, so none is used for long."""
        name = uuid.uuid4().hex
        httpx.put(f"{endpoint}/{name}").raise_for_status()
        return f"s3://{name}"

    with running(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL):
        wait_for(lambda: answers(f"{endpoint}/moto-api/"), "the S3 server")
        yield new_bucket


def user_environment(folder):
    """A new user's shell: no Prefect settings, and state of its own."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("PREFECT_", "AGEM_CONCEALED"))}
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])  # noqa: PTH120
    return kept | {"PATH": path, "XDG_STATE_HOME": str(folder / "state"), "PREFECT_HOME": str(folder / "prefect")}
