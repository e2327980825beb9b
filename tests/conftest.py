import gc
import json
import os
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure(config):
    """Prefect reads its settings on import, so its server starts before any test module is loaded."""
    if getattr(config.option, "numprocesses", None):
        os.environ.setdefault("OMP_NUM_THREADS", "1")  # the workers share the cores
        return
    from agem.flows import server

    gc.set_threshold(100_000)  # as the command line does
    stack = ExitStack()
    config.add_cleanup(stack.close)
    scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="agem-tests-"))
    os.environ.setdefault(
        "HF_HOME", str(Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "huggingface")
    )
    os.environ.update(
        XDG_CACHE_HOME=f"{scratch}/cache", XDG_STATE_HOME=f"{scratch}/state", AWS_EC2_METADATA_DISABLED="true"
    )
    os.environ.pop("PREFECT_API_URL", None)
    stack.enter_context(server.for_one_run())


@pytest.fixture(autouse=True)
def short_retries(monkeypatch):
    monkeypatch.setattr("agem.folder.RETRY_PAUSES", (0, 0, 0))


@pytest.fixture(scope="session")
def real_data():
    if not (folder := os.environ.get("AGEM_TEST_DATA")) or not Path(folder).is_dir():
        pytest.skip("AGEM_TEST_DATA does not name the folder of real photos and reference results")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Settings for a tiny seeded model."""
    from tests.support.photos import tiny_settings, write_tiny_weights

    return tiny_settings(write_tiny_weights(tmp_path_factory.mktemp("weights") / "tiny.safetensors"))


@pytest.fixture(scope="session")
def other_weights(tmp_path_factory):
    """The setting for another model, about as good."""
    from tests.support.photos import write_tiny_weights

    return f"model.weights={write_tiny_weights(tmp_path_factory.mktemp('weights') / 'other.safetensors', seed=1)}"


@pytest.fixture(scope="session")
def labelled(tmp_path_factory):
    from tests.support.photos import labelled_folder

    return labelled_folder(tmp_path_factory.mktemp("sets") / "patches")


@pytest.fixture(scope="session")
def new_bucket():
    from tests.support.servers import s3_server

    with s3_server() as create:
        yield create


@pytest.fixture
def bucket(new_bucket):
    return new_bucket()


@pytest.fixture
def world(tmp_path, tiny):
    from tests.support.world import World

    return World(tmp_path, tiny)


@pytest.fixture(params=["local", "s3"])
def anywhere(request, tmp_path, tiny):
    """The same behaviour is asked of a folder and of a bucket."""
    from tests.support.world import World

    root = tmp_path if request.param == "local" else f"{request.getfixturevalue('bucket')}/world"
    return World(root, tiny)


@pytest.fixture
def cli(monkeypatch, capfd):
    from agem.cli import main

    def call(*arguments, sets=()):
        capfd.readouterr()
        monkeypatch.setattr(
            sys, "argv", ["agem", *map(str, arguments), *(part for each in sets for part in ("--set", each))]
        )
        with pytest.raises(SystemExit) as ending:
            main()
        out, err = capfd.readouterr()
        return SimpleNamespace(
            code=ending.value.code, out=out, err=err, json=json.loads(out) if out and "--json" in arguments else None
        )

    return call
