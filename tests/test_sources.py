import os

import fsspec
import polars as pl
import pytest

from agem.config.schema import ExtractConfig
from agem.errors import AgemError, BadImage, UsageError
from agem.sources.inventory import read_inventory
from agem.sources.labels import read_labelled
from agem.sources.source import Source
from tests.support.photos import jpeg

ROWS = [("a/1.jpg", "007"), ("a/2, b.jpg", "NA"), ("é 3.jpg", "7")]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "a").mkdir()
    for path, _ in ROWS:
        (tmp_path / path).write_bytes(jpeg(0))
    return tmp_path


def listed(folder):
    return sorted(Source(str(folder)).list().files["path"])


def test_links_are_followed_once(folder, tmp_path_factory):
    outside = tmp_path_factory.mktemp("outside")
    (outside / "x.jpg").write_bytes(jpeg(1))
    for name, target in {
        "0alias": folder / "a",
        "a/loop": folder,
        "up": folder.parent,
        "more": outside,
        "self": folder / "self",
        "dead.jpg": folder / "no",
    }.items():
        (folder / name).symlink_to(target)
    os.mkfifo(folder / "pipe.jpg")
    assert listed(folder) == ["a/1.jpg", "a/2, b.jpg", "more/x.jpg", "é 3.jpg"]


def test_a_name_that_is_not_utf8_can_be_read(tmp_path):
    (tmp_path / os.fsdecode(b"caf\xe9.jpg")).write_bytes(jpeg(1))
    (path,) = listed(tmp_path)
    assert Source(str(tmp_path)).read(path) == jpeg(1)


def test_a_listing_that_fails_partway_is_no_listing(folder, monkeypatch):
    scan = os.scandir

    def forbidden(path):
        if str(path).endswith("/a"):
            raise PermissionError(13, "Permission denied", path)
        return scan(path)

    monkeypatch.setattr(os, "scandir", forbidden)
    with pytest.raises(AgemError, match=r"cannot list .*/a\): Permission denied"):
        listed(folder)


def test_an_oversized_file_is_refused_unread(tmp_path):
    with pytest.raises(BadImage, match="over the limit"):
        Source(str(tmp_path)).read("absent.jpg", size=2 << 30)


@pytest.mark.parametrize(
    "text",
    [
        'path,label\na/1.jpg,007\n"a/2, b.jpg",NA\né 3.jpg,7\n',
        "\ufeffPATH;Label\r\na\\1.jpg;007\r\n;\r\n\r\n.\\a\\2, b.jpg;NA\r\né 3.jpg;7\r\n;\r\n",
        "My photos\t\t\n\n Label \tnote\tFile name\n007\t\ta/1.jpg\nNA\tx\ta/2, b.jpg \n7\t\té 3.jpg",
        'sep=,\rpath, label,\r"a/1.jpg", "007",\r"a/2, b.jpg",NA,\ré 3.jpg,7,\r',
    ],
)
def test_label_tables_as_people_save_them(folder, text):
    (folder / "t.csv").write_bytes(text.encode())
    assert read_labelled(str(folder / "t.csv")).files.select("path", "label").rows() == ROWS


def test_parquet_labels(folder):
    pl.DataFrame({"Path": [path for path, _ in ROWS], "label": [1, 1, 2]}).write_parquet(folder / "t.parquet")
    assert read_labelled(str(folder / "t.parquet")).files["label"].to_list() == ["1", "1", "2"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,name\na/1.jpg,x", "no column named label"),
        ("path,label\na/1.jpg,", "no label in the row of a/1.jpg"),
        ("path,label\nb.jpg,x", "do not exist; the first is b.jpg"),
        ("path,label\na/1.jpg,x\na/1.jpg,y", "more than one label"),
        ("path,label\na/2, b.jpg,x", "more cells than the header"),
        ("path,label\ns3://key:secret@bucket/a.jpg,x", "credential, which would be stored: s3://bucket/a.jpg"),
    ],
)
def test_bad_tables_name_the_cause(folder, text, message):
    (folder / "t.csv").write_text(text)
    with pytest.raises(UsageError, match=message):
        read_labelled(str(folder / "t.csv"))


def test_inventories(folder):
    source = Source(str(folder))
    (folder / "list.txt").write_text(
        f"{folder}/a/1.jpg\r\n\r\na\\2, b.jpg\nfile://{folder}/é 3.jpg\ngone.jpg\n.DS_Store\n"
    )
    assert read_inventory(str(folder / "list.txt"), source).files.sort("path").equals(source.list().files.sort("path"))
    (folder / "full.csv").write_text('Key;Size;ETag\nnot/looked/up.jpg;12;"""abc"""\n')
    assert read_inventory(str(folder / "full.csv"), source).files.rows() == [("not/looked/up.jpg", 12, "abc")]


def test_a_photo_in_a_bucket_costs_one_request(bucket, monkeypatch):
    source, requests = Source(bucket), []
    source.folder.write("0.jpg", jpeg(0))
    call = source.folder.fs._call_s3
    monkeypatch.setattr(source.folder.fs, "_call_s3", lambda name, **what: requests.append(name) or call(name, **what))
    assert source.read("0.jpg", len(jpeg(0))) == jpeg(0)
    assert requests == ["get_object"]


def test_a_bucket_has_a_connection_for_each_reader_and_keeps_the_users_settings(bucket, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "s3", {"config_kwargs": {"s3": {"addressing_style": "path"}}})
    config = Source(bucket).folder.fs.s3.meta.config
    assert config.max_pool_connections >= ExtractConfig().readers
    assert config.s3["addressing_style"] == "path"
