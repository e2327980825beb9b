import json
import os
import shutil
import subprocess
from html.parser import HTMLParser

import polars as pl
import pytest
from prefect import get_client

from agem.report import history
from agem.report.record import RunRecord

HOSTILE = "<script>document.title='owned'<!--[x](y) | `z` \x1b[31m.jpg"


class Elements(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def audited(world, labelled, other_weights):
    world.add(range(5)).run(f"evaluate.datasets={labelled}")
    world.source.write(HOSTILE, b"not a photo")
    return world.run(other_weights, "whiten.method=pca", force=True)


def test_the_page_in_a_browser(audited, tmp_path):
    browser = shutil.which("chromium") or shutil.which("google-chrome") or pytest.skip("Chromium is not installed")
    offline = "--disable-background-networking --disable-component-update --disable-sync --disable-quic --no-first-run"
    command = [
        browser,
        "--headless",
        "--disable-gpu",
        *offline.split(),
        "--host-resolver-rules=MAP * ~NOTFOUND",
        f"--user-data-dir={tmp_path}/browser",
    ]
    command += ["--no-sandbox"] if os.geteuid() == 0 else []
    page = Elements(
        subprocess.run(
            [*command, "--dump-dom", f"file://{audited.report}"],
            capture_output=True,
            text=True,
            check=True,
            timeout=120,
        ).stdout
    )
    assert "script" not in page.tags and HOSTILE in page.text
    assert len(page.links) > 10 and all(link.startswith("data:") for link in page.links)
    for part in (
        "Published snapshot 2",
        "95%:",
        "Most changed queries",
        "Worst queries",
        "The gate",
        "Quarantined",
        "Provenance",
    ):
        assert part in page.text


def test_a_hostile_name_stays_text_in_the_artifact_and_the_terminal(audited, world, cli):
    with get_client(sync_client=True) as client:
        artifacts = client.request(
            "POST",
            "/artifacts/filter",
            json={"artifacts": {"key": {"any_": ["agem-audit-manual"]}}, "sort": "CREATED_DESC", "limit": 1},
        ).json()
    markdown = artifacts[0]["data"]
    assert audited.run in markdown.replace("&#95;", "_") and "mAP Medium" in markdown
    assert "&#60;script&#62;" in markdown and not set("<[`\x1b") & set(markdown)
    for command in (["status"], ["index", world.source.url]):
        assert HOSTILE.replace("\x1b", "\\x1b") in cli(*command, "--store", world.store.url).out


def test_tables_history_and_report_commands(audited, world, cli, tmp_path):
    medium = audited.audit.benchmarks["patches"].exact.map()
    wanted = {"benchmark": "patches", "ranking": "exact", "setup": "medium"}
    assert world.table(f"runs/{audited.run}/metrics.parquet").filter(**wanted, metric="map")["value"].item() == medium
    assert world.table(f"runs/{audited.run}/queries.parquet").filter(**wanted).select(
        pl.mean("ap")
    ).item() == pytest.approx(medium)
    runs = cli("history", "--store", world.store.url, "--json").json
    assert [run["published"] for run in runs] == [True, True]
    assert (runs[1]["report"], runs[1]["metrics"]["patches"]["medium"]["map"]) == (audited.report, medium)
    assert f"{100 * medium:.1f}" in cli("history", "--store", world.store.url).out
    assert cli("report", "--store", world.store.url).out.strip() == audited.report
    cli("report", runs[0]["run"], "--store", world.store.url, "--out", tmp_path / "first.html")
    assert "Published snapshot 1" in (tmp_path / "first.html").read_text()


def test_long_histories_are_read_in_chunks(world, monkeypatch):
    monkeypatch.setattr(history, "_CHUNK", 3)
    records = [RunRecord.begin("source").model_copy(update={"run": f"20270101-00000{at}-0000000"}) for at in range(7)]
    for record in records:
        history.write(world.store, record)
    world.store.folder.write(f"runs/{records[0].run}/record.json", json.dumps("no longer read").encode())
    assert [summary.run for summary in history.summaries(world.store)] == [record.run for record in records]
