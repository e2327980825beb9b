import hashlib
import io
import pickle
import random
import tarfile
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from agem.datasets.known import DATASETS

PHOTO = random.Random(0).randbytes(50_000)
TRUTH = pickle.dumps({"imlist": ["a", "b"], "qimlist": ["q"], "gnd": []})


def archive(files, extra=None):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as tar:
        for name in files:
            member = tarfile.TarInfo(name)
            member.size = len(PHOTO)
            tar.addfile(member, io.BytesIO(PHOTO))
        if extra:
            tar.addfile(extra)
    return buffer.getvalue()


class Mirror(BaseHTTPRequestHandler):
    def do_GET(self):
        name, start = self.path.rpartition("/")[2], int(self.headers.get("Range", "bytes=0-")[6:-1])
        self.server.requests.append((name, start))
        if name not in self.server.files:
            return self.send_error(404)
        body = self.server.files[name][start:]
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        return self.wfile.write(body[: self.server.most])

    def log_message(self, *arguments):
        pass


@pytest.fixture
def mirror(cli, tmp_path, monkeypatch):
    for name in ("roxford5k", "rparis6k"):
        truth, *rest = DATASETS[name]
        monkeypatch.setitem(DATASETS, name, (replace(truth, sha256=hashlib.sha256(TRUTH).hexdigest()), *rest))
    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        server.requests, server.most = [], None
        server.files = {
            "gnd_roxford5k.pkl": TRUTH,
            "gnd_rparis6k.pkl": TRUTH,
            "oxbuild_images-v1.tgz": archive(["a.jpg", "b.jpg", "q.jpg"]),
        }
        server.fetch = lambda name: cli(
            "datasets", "fetch", name, "--to", tmp_path, "--mirror", f"http://127.0.0.1:{server.server_port}"
        )
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_broken_connections_resume_and_a_second_fetch_does_nothing(mirror, tmp_path):
    mirror.most = 20_000
    assert mirror.fetch("roxford5k").code == 0
    assert (tmp_path / "roxford5k/jpg/b.jpg").read_bytes() == PHOTO
    assert [start for name, start in mirror.requests if name.endswith("tgz")][:3] == [0, 20_000, 40_000]
    mirror.requests.clear()
    assert (mirror.fetch("roxford5k").code, mirror.requests) == (0, [])


def test_paris_is_flattened_and_a_failed_fetch_continues(mirror, tmp_path):
    mirror.files["paris_1-v1.tgz"] = archive(["paris/louvre/a.jpg", "paris/louvre/q.jpg"])
    assert "HTTP 404" in mirror.fetch("rparis6k").err
    mirror.files = {"paris_2-v1.tgz": archive(["paris/eiffel/b.jpg"])}
    assert mirror.fetch("rparis6k").code == 0
    assert sorted(file.name for file in (tmp_path / "rparis6k/jpg").iterdir()) == ["a.jpg", "b.jpg", "q.jpg"]


def test_distractors_and_sfm(mirror, tmp_path):
    mirror.files |= {f"revisitop1m.{part}.tar.gz": archive([f"{part}/x.jpg"]) for part in range(1, 101)}
    part = {"cids": ["00aabbcc"], "cluster": [0], "qidxs": [0], "pidxs": [0]}
    mirror.files |= {
        "revisitop1m.txt": b"1/x.jpg\n100/x.jpg\n",
        "retrieval-SfM-120k.pkl": pickle.dumps({"train": part, "val": part}),
        "retrieval-SfM-120k-whiten.pkl": pickle.dumps(part),
        "ims.tar.gz": archive(["cc/bb/aa/00aabbcc"]),
    }
    assert (mirror.fetch("revisitop1m").code, mirror.fetch("sfm120k").code) == (0, 0)
    assert (tmp_path / "revisitop1m/jpg/57/x.jpg").exists() and (tmp_path / "sfm120k/ims/cc/bb/aa/00aabbcc").exists()


def link():
    member = tarfile.TarInfo("a.jpg")
    member.type, member.linkname = tarfile.SYMTYPE, "../../outside"
    return member


def with_a_flipped_bit(data):
    return data[:9000] + bytes([data[9000] ^ 1]) + data[9001:]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("gnd_roxford5k.pkl", b"other", "published checksum"),
        ("oxbuild_images-v1.tgz", archive(["../../outside"]), "leads outside"),
        ("oxbuild_images-v1.tgz", archive([], link()), "is a link"),
        ("oxbuild_images-v1.tgz", with_a_flipped_bit(archive(["a.jpg", "b.jpg", "q.jpg"])), "damaged"),
        ("oxbuild_images-v1.tgz", archive(["a.jpg"]), "lacks 2 of its photos"),
    ],
    ids=["checksum", "traversal", "link", "corrupt", "incomplete"],
)
def test_bad_downloads_are_refused_and_a_good_one_mends_them(mirror, tmp_path, name, content, message):
    good, mirror.files[name] = mirror.files[name], content
    result = mirror.fetch("roxford5k")
    assert result.code == 1 and message in result.err
    assert not (tmp_path / "outside").exists()
    mirror.files[name] = good
    assert mirror.fetch("roxford5k").code == 0
    assert (tmp_path / "roxford5k/jpg/a.jpg").read_bytes() == PHOTO
