import subprocess
import sys

import pytest
from prefect import get_client

from agem.privacy import conceal, redact, reveal, scrubbed
from tests.support.world import World

SECRET = "hunter2/Secret+Key"


@pytest.mark.parametrize(
    ("url", "public"),
    [
        (f"s3://KEY:{SECRET}@bucket/photos", "s3://bucket/photos"),
        ("ftp://me:p@ssword@host/a", "ftp://host/a"),
        (
            "https://host/a.csv?id=5&X-Amz-Signature=abc123&sig=def456",
            "https://host/a.csv?id=5&X-Amz-Signature=hidden&sig=hidden",
        ),
        ("s3://bucket/icon@2x.png", "s3://bucket/icon@2x.png"),
        ("http://host:8000/icon@2x.png", "http://host:8000/icon@2x.png"),
    ],
)
def test_concealing(url, public):
    assert conceal(url) == public
    assert reveal(public) == url
    assert redact(f"cannot open {url}") == f"cannot open {public}"


def test_a_librarys_exception_is_scrubbed():
    conceal(f"s3://KEY:{SECRET}@bucket/other")
    with pytest.raises(Exception, match="denied for hidden") as caught, scrubbed():
        raise OSError(f"denied for {SECRET}")
    assert caught.value.__suppress_context__ and caught.value.__cause__ is None


def test_no_credential_is_written_anywhere(cli, bucket, tiny):
    world = World(f"{bucket}/private", tiny).add(range(3))
    world.source.write("list.txt", b"0.jpg\n1.jpg")
    root = world.root.replace("s3://", f"s3://KEY:{SECRET}@")
    said = ""
    for source, code in (("photos", 0), ("absent", 2)):
        result = cli(
            "index",
            f"{root}/{source}",
            "--store",
            f"{root}/store",
            "--json",
            sets=[*tiny, f"ingest.inventory={root}/photos/list.txt"],
        )
        assert result.code == code
        said += result.out + result.err
    with get_client(sync_client=True) as client:
        said += "".join(
            client.request("POST", f"/{kind}/filter", json={"sort": sort}).text
            for kind, sort in (("flow_runs", "START_TIME_DESC"), ("artifacts", "CREATED_DESC"))
        )
    assert f"{bucket}/private/photos/list.txt" in said and "hunter2" not in said
    assert not [name for name in world.store_files() if b"hunter2" in world.store.folder.read(name)]


def test_no_usage_statistics():
    pytest.importorskip("openvino")
    script = """
import os, sys
os.environ.clear()
import agem, huggingface_hub.constants, nncf, openvino, prefect.settings
assert not [name for name, module in sys.modules.items() if module and name.startswith("openvino_telemetry")]
assert huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY
assert not prefect.settings.get_current_settings().server.analytics_enabled
"""
    subprocess.run([sys.executable, "-c", script], check=True)
