import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from agem.store import pending
from tests.support.servers import free_port, wait_for
from tests.support.world import World

CLUSTER = """
import sys
from ray.cluster_utils import Cluster
node = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "object_store_memory": 100 << 20}
head = node | {"include_dashboard": False, "gcs_server_port": int(sys.argv[1])}
cluster = Cluster(initialize_head=True, head_node_args=head)
cluster.add_node(**node)
print("ready", flush=True)
sys.stdin.read()
cluster.shutdown()
"""


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    pytest.importorskip("prefect_ray")
    # Without this file, Ray's head asks cloud metadata services where it runs, even with statistics off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # loopback only
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("RAY_AUTH_TOKEN", uuid.uuid4().hex)
    port = free_port()
    with subprocess.Popen(
        [sys.executable, "-c", CLUSTER, str(port)], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        assert any(line == "ready\n" for line in process.stdout)
        yield f"127.0.0.1:{port}", psutil.Process(process.pid)


def test_two_nodes_equal_one_process_even_when_a_worker_is_killed(cluster, tmp_path, tiny):
    address, head = cluster
    local = World(tmp_path, tiny).add(range(60))
    settings = ["extract.shard_size=4", "index.shard_size=25", "whiten.method=pca"]
    local.run(*settings)
    remote = World(tmp_path, tiny)
    remote.store = type(local.store)(f"{tmp_path}/on-ray")

    def kill_a_busy_worker():
        wait_for(lambda: pending.names(remote.store, local.live.encoder.identity), "the first shard", 60)
        for _ in range(5000):
            for child in head.children(recursive=True):
                if child.is_running() and "ray::extract" in " ".join(child.cmdline()):
                    child.kill()
                    return True
        return False

    with ThreadPoolExecutor(1) as pool:
        killing = pool.submit(kill_a_busy_worker)
        remote.run(*settings, "compute.runner=ray", f"compute.address={address}")
        assert killing.result()
    assert remote.ids() == local.ids() and len(remote.live.index.shards) == 3
    expected = local.vectors()
    for path, vector in remote.vectors().items():
        np.testing.assert_allclose(vector, expected[path], atol=1e-4)
