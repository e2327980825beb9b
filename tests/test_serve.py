"""`agem serve` and the `prefect` command, as a user runs them."""

import base64
import os
import shlex
import shutil
import subprocess
import threading
import time
import uuid
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

import httpx
import psutil
import pytest

from agem.flows import watcher
from agem.report import history
from agem.sources.source import Source
from agem.store import snapshots
from tests.support.photos import jpeg
from tests.support.servers import answers, free_port, running, user_environment, wait_for

STAGES = {"ingest", "train", "extract", "whiten", "index", "evaluate", "publish"}


class Api:
    def __init__(self, shell):
        self.shell, self.url = shell, shell["PREFECT_API_URL"]
        self._headers = {
            "Authorization": "Basic " + base64.b64encode(shell["PREFECT_API_AUTH_STRING"].encode()).decode()
        }
        token = httpx.get(f"{self.url}/csrf-token?client=test", headers=self._headers).json()["token"]
        self._headers |= {"Prefect-Csrf-Token": token, "Prefect-Csrf-Client": "test"}

    def post(self, path, body=None):
        response = httpx.post(
            f"{self.url}/{path}", json=body or {}, headers=self._headers, timeout=60
        ).raise_for_status()
        return response.content and response.json()

    def busy(self):
        runs = self.post("flow_runs/filter")
        return [
            run
            for run in runs
            if run["state_type"] in ("PENDING", "RUNNING")
            or (run["state_type"] == "SCHEDULED" and not run["auto_scheduled"])
        ]

    def announce(self, *notifications):
        event = {"event": "agem.arrival", "resource": {"prefect.resource.id": "agem.collection.nightly"}}
        stamped = [event | {"id": str(uuid.uuid4()), "occurred": datetime.now(UTC).isoformat()} for _ in notifications]
        self.post(
            "events", [each | {"payload": {"keys": keys}} for each, keys in zip(stamped, notifications, strict=True)]
        )

    def prefect(self, command, **options):
        return subprocess.run(
            ["prefect", *command.split()], env=self.shell, capture_output=True, text=True, timeout=240, **options
        )


@contextmanager
def serving(world, folder, *settings):
    shell, log = user_environment(folder), folder / "serve.log"
    command = ["agem", "serve", world.source.url, "--store", world.store.url, "--port", str(free_port())]
    command += [
        part for setting in (*world.settings, "serve.debounce_seconds=2", *settings) for part in ("--set", setting)
    ]
    with log.open("w") as output, running(command, env=shell, cwd=folder, stdout=output, stderr=output) as process:
        wait_for(lambda: "deployment run" in log.read_text() or process.poll() is not None, "agem serve")
        assert process.poll() is None, log.read_text()
        exports = subprocess.run(["agem", "env"], env=shell, capture_output=True, text=True, check=True).stdout
        api = Api(shell | dict(word.split("=", 1) for word in shlex.split(exports) if word != "export"))
        children = psutil.Process(process.pid).children(recursive=True)
        api.listening = {
            each.laddr.ip for child in children for each in child.net_connections() if each.status == "LISTEN"
        }
        yield api
    wait_for(lambda: not answers(f"{api.url}/health"), "the server to stop")
    assert "Traceback" not in log.read_text()


def test_the_deployment_and_the_servers_guards(world, labelled, tmp_path):
    world.add(range(4))
    with serving(world, tmp_path, "serve.watch=false", f"evaluate.datasets={labelled}") as api:
        watched = api.prefect("deployment run agem-index/nightly --watch --watch-interval 1")
        assert watched.returncode == 0 and "Completed" in watched.stdout, watched.stdout
        wait_for(
            lambda: (
                {
                    task["name"].rpartition("-")[0]
                    for task in api.post("task_runs/filter")
                    if task["state_type"] == "COMPLETED"
                }
                >= STAGES
            ),
            "tasks",
        )
        (artifact,) = api.post("artifacts/filter")
        medium = history.last_success(world.store).audit.benchmarks["patches"].exact.map()
        assert artifact["key"] == "agem-audit-nightly" and f"mAP Medium {100 * medium:.1f}" in artifact["data"]

        assert api.listening == {"127.0.0.1"}
        foreign = {"Origin": "http://elsewhere.test"}
        deployment = next(each for each in api.post("deployments/filter") if each["schedules"])
        create = f"{api.url}/deployments/{deployment['id']}/create_flow_run"
        assert httpx.post(create, content="{}", headers=foreign).status_code in (401, 403)
        assert httpx.get(f"{api.url}/csrf-token?client=x", headers=foreign).status_code == 401
        assert (
            "access-control-allow-origin"
            not in httpx.options(create, headers=foreign | {"Access-Control-Request-Method": "POST"}).headers
        )

        # A burst of notifications makes one run, which looks only at their keys.
        world.add([4, 5, 6]).source.delete("0.jpg")
        api.announce(["4.jpg"], *[["../store/x.jpg"]] * 60, ["5.jpg", world.source.url_of("0.jpg")])
        wait_for(lambda: snapshots.newest_number(world.store) == 2 and not api.busy(), "the announced run")
        assert sorted(world.ids()) == [f"{seed}.jpg" for seed in range(1, 6)]
        assert len(history.run_ids(world.store)) == 2

        shutil.rmtree(world.source.root)
        assert api.prefect("deployment run agem-index/nightly --watch --watch-interval 1").returncode == 1
        failures = {"filter": {"event": {"name": ["agem.run.failed"]}}}
        assert (
            "does not exist"
            in wait_for(lambda: api.post("events/filter", failures)["events"], "the alert")[0]["payload"]["cause"]
        )

    # After a restart the schedule stands, and a photo that arrives becomes searchable unasked.
    world.add(range(1, 6))
    with serving(world, tmp_path, "serve.watch=true") as api:
        again = next(each for each in api.post("deployments/filter") if each["id"] == deployment["id"])
        assert [(each["active"], each["schedule"]["cron"]) for each in again["schedules"]] == [(True, "0 2 * * *")]
        wait_for(lambda: snapshots.newest_number(world.store) == 3, "the catch-up run")
        world.source.write("new/7.jpg", jpeg(7))
        wait_for(lambda: "new/7.jpg" in world.ids() and not api.busy(), "the arrival")
        assert world.search(7)[0] == "new/7.jpg"


def test_prefect_yaml_with_a_process_worker(world, tmp_path):
    world.add(range(2)).run()
    world.add([2])
    shutil.copy(Path(__file__).parent.parent / "prefect.yaml", tmp_path)
    shell = user_environment(tmp_path) | {"AGEM_SOURCE": world.source.url, "AGEM_STORE": world.store.url}
    api = Api(shell | {name: os.environ[name] for name in ("PREFECT_API_URL", "PREFECT_API_AUTH_STRING")})
    for command in (
        "work-pool create agem --type process",
        "--no-prompt deploy --all",
        "deployment run agem-index/nightly",
        "worker start --pool agem --run-once",
    ):
        result = api.prefect(command, cwd=tmp_path)
        assert result.returncode == 0, result.stdout + result.stderr
    runs = api.post("flow_runs/filter", {"work_pools": {"name": {"any_": ["agem"]}}})
    assert [run["state_type"] for run in runs if not run["auto_scheduled"]] == ["COMPLETED"]
    assert "2.jpg" in world.ids()


def test_the_watcher_announces_changes_and_nothing_else(anywhere):
    world, announced, stop = anywhere.add([0]), [], threading.Event()
    thread = threading.Thread(
        target=watcher.watch, args=(Source(world.source.url), None, 0.1, lambda: announced.append(1), stop)
    )
    thread.start()
    try:
        wait_for(lambda: announced, "the first look")
        world.source.write(".hidden.jpg", b"x")
        time.sleep(1.5)
        assert len(announced) == 1
        world.source.write("0.jpg", jpeg(1))
        wait_for(lambda: len(announced) == 2, "the change")
    finally:
        stop.set()
        thread.join()


def test_polling_backs_off_as_listing_gets_dear():
    assert [watcher.poll_pause(20, cost) for cost in (0.1, 60)] == pytest.approx([20, 1200])
