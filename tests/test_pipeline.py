"""One behaviour suite, for folders and for buckets."""

from collections import Counter

import numpy as np
import polars as pl
import pytest

import agem
from agem.errors import AgemError
from agem.folder import Folder
from agem.index import recall
from agem.operations.export import export
from agem.sources.source import Source
from agem.store import catalogue
from agem.store.files import Store
from tests.support.photos import encoded, jpeg, photo
from tests.support.world import World

ODD_NAMES = ["a b.JPG", "é/写真.jpeg", "100%#[1]*?.jpg", "wrong.png", "no-extension", "<b>&.jpg"]


def counts(record):
    outcome = record.outcome()
    return {name: outcome[name] for name in ("added", "changed", "removed", "embedded") if outcome[name]}


@pytest.fixture
def reads(monkeypatch):
    seen, read = Counter(), Source.read
    monkeypatch.setattr(Source, "read", lambda self, path, size=0: seen.update([path]) or read(self, path, size))
    return seen


def test_increments(anywhere):
    world = anywhere.add(range(8))
    assert counts(world.run()) == {"added": 8, "embedded": 8}
    ids = world.ids()

    world.add([8]).source.write("1.jpg", jpeg(101))
    world.source.write("copy.jpg", jpeg(2))
    world.source.delete("3.jpg")
    world.rename("4.jpg", "moved/4.jpg")
    assert counts(world.run()) == {"added": 3, "changed": 1, "removed": 2, "embedded": 2}

    after = world.ids()
    assert (after["1.jpg"], after["moved/4.jpg"], after["7.jpg"]) == (ids["1.jpg"], ids["4.jpg"], ids["7.jpg"])
    assert {after["8.jpg"], after["copy.jpg"]}.isdisjoint(ids.values())
    assert world.search(101)[0] == "1.jpg"
    assert set(world.search(2)[:2]) == {"2.jpg", "copy.jpg"}
    assert sorted(world.search(3, k=50)) == sorted(after)


def test_a_night_with_nothing_new_reads_and_commits_nothing(anywhere, labelled, reads, monkeypatch):
    world = anywhere.add(range(5))
    first = world.run(f"evaluate.datasets={labelled}")
    before = world.store_files()
    reads.clear()
    monkeypatch.setattr("agem.encoders.loading.open_extractor", None)
    record = world.run()
    assert (record.verdict, record.snapshot, record.metrics()) == ("unchanged", 1, first.metrics())
    assert not reads
    assert {name.split("/")[0] for name in world.store_files() ^ before} == {"runs"}


def test_each_new_file_is_read_once(world, reads):
    world.add(range(12)).source.write("copy.jpg", jpeg(0))
    record = world.run("extract.shard_size=3")
    shown_in_the_report = {result.name for example in record.audit.index.worst for result in example.results}
    assert len(reads) == 13 and {count for path, count in reads.items() if path not in shown_in_the_report} == {1}
    assert record.embedded == 12


def test_a_night_fetches_the_catalogue_and_the_locator_once(world, monkeypatch):
    world.add(range(8)).run()
    live, fetched, get = world.live, Counter(), Store.get
    monkeypatch.setattr(Store, "get", lambda self, artifact: fetched.update([artifact.path]) or get(self, artifact))
    world.add([8]).run()
    assert [fetched[table.path] for table in (*live.catalogue.parts, *live.descriptors.locators)] == [1, 1]


def test_a_slight_change_is_tuned_for_only_if_recall_fell_short(world, monkeypatch):
    monkeypatch.setattr("agem.tasks.index._SLIGHT_CHANGE", 0.1)
    with monkeypatch.context() as patch:
        patch.setattr(recall, "tune", lambda *_: 1)
        first = world.add(range(40)).run("index.factory=IVF8,Flat", "gate.min_recall=0")
    assert first.audit.index.recall < 0.95 <= world.add([40]).run().audit.index.recall

    tunings, tune = [], recall.tune
    monkeypatch.setattr(recall, "tune", lambda *arguments: tunings.append(1) or tune(*arguments))
    world.add([41]).run()
    assert not tunings
    world.add(range(42, 50)).run()
    assert tunings


def test_new_settings_re_extract_nothing_and_a_new_model_everything(world, other_weights, tiny):
    world.add(range(12)).run()
    assert world.run("whiten.method=pca", "whiten.dimensions=8", force=True).embedded == 0
    assert world.run("index.factory=HNSW8", "extract.precision=auto").embedded == 0
    assert len(next(iter(world.vectors().values()))) == 8
    assert world.run(other_weights, force=True).embedded == 12
    assert world.add([12]).run(tiny[2], force=True).embedded == 1


def test_odd_names_and_bad_files(anywhere, reads):
    world = anywhere
    for seed, name in enumerate(ODD_NAMES):
        world.source.write(name, jpeg(seed))
    bad = {"cut.jpg": jpeg(50)[:700], "empty.jpg": b"", "text.jpg": b"hello"}
    others = dict.fromkeys(
        [".DS_Store", "._a.jpg", "Thumbs.db", "a.xmp", "clip.MOV", "@eaDir/a.jpg", "LICENSE"], b"other"
    )
    for name, data in (bad | others).items():
        world.source.write(name, data)
    record = world.run()
    assert (sorted(world.ids()), record.skipped) == (sorted(ODD_NAMES), len(others))
    assert {file.path: file.reason[:10] for file in record.unusable} == {
        "cut.jpg": "cannot be ",
        "empty.jpg": "empty file",
        "text.jpg": "not an ima",
    }
    assert [world.search(seed)[0] for seed in (2, 3)] == ODD_NAMES[2:4]

    reads.clear()
    assert (world.run().quarantined, reads) == (3, {})
    world.source.write("cut.jpg", jpeg(50))
    record = world.run()
    assert (record.quarantined, counts(record)) == (2, {"added": 1, "embedded": 1})


def test_a_read_error_is_no_deletion_and_no_bad_photo(world, monkeypatch):
    world.add(range(4)).run()
    world.add([4, 5]).source.write("0.jpg", jpeg(100))
    failures, read = Counter({"4.jpg": 2, "5.jpg": 99, "0.jpg": 99}), type(world.source.fs).cat_file

    def flaky(fs, path, *arguments, **options):
        if failures[name := path.rpartition("/")[2]] > 0:
            failures[name] -= 1
            raise OSError(5, "Input/output error")
        return read(fs, path, *arguments, **options)

    monkeypatch.setattr(type(world.source.fs), "cat_file", flaky)
    record = world.run()
    assert counts(record) == {"added": 1, "embedded": 1}
    assert [(file.path, file.status) for file in record.unusable] == [("5.jpg", catalogue.UNREAD)]
    assert "0.jpg" in world.vectors()
    failures.clear()
    assert counts(world.run()) == {"added": 1, "changed": 1, "embedded": 2}


def test_guards(anywhere):
    world = anywhere.add(range(10))
    world.run()
    for seed in range(10):
        world.rename(f"{seed}.jpg", f"archive/{seed}.jpg")
    assert world.run().difference.renamed == 10
    for seed in range(6):
        world.source.delete(f"archive/{seed}.jpg")
    with pytest.raises(AgemError, match=r"remove 6 of 10 photos.*--allow-removals"):
        world.run()
    for seed in range(6, 10):
        world.source.delete(f"archive/{seed}.jpg")
    with pytest.raises(AgemError, match=r"holds no photos.*--allow-removals"):
        world.run()
    assert len(world.search(0, k=20)) == 10
    assert world.run(allow_removals=True).images == 0
    assert world.search(0, rerank="best") == []
    assert world.add([1]).run().images == 1


def test_mass_corruption_is_stopped_too(world):
    world.add(range(10)).run()
    for seed in range(8):
        world.source.write(f"{seed}.jpg", b"encrypted")
    with pytest.raises(AgemError, match="remove 8 of 10"):
        world.run()


def test_a_store_inside_the_source_is_not_ingested(anywhere):
    world = anywhere.add(range(3))
    world.store = type(world.store)(world.source.url_of("index"))
    world.run()
    assert (world.run().verdict, len(world.ids())) == ("unchanged", 3)


def test_an_inventory_stands_in_for_the_listing(anywhere, monkeypatch):
    world = anywhere.add(range(4))
    Folder(str(world.root)).write(
        "list.txt", "\n".join(world.source.url_of(f"{seed}.jpg") for seed in range(3)).encode()
    )
    monkeypatch.setattr(Source, "list", None)
    world.run(f"ingest.inventory={world.root}/list.txt")
    assert sorted(world.ids()) == ["0.jpg", "1.jpg", "2.jpg"]


def test_small_shards_are_compacted(world):
    world.add(range(10)).run("extract.shard_size=1", "index.shard_size=1")
    before = world.vectors()
    assert world.add([10]).run("extract.shard_size=100").embedded == 1
    assert len(world.live.descriptors.shards) == 1
    for seed in range(4):
        world.source.delete(f"{seed}.jpg")
    world.run()
    assert [shard.rows for shard in world.live.descriptors.shards] == [7]
    assert world.live.index.tombstones is None
    np.testing.assert_array_equal(world.vectors()["9.jpg"], before["9.jpg"])


def test_queries_of_every_kind_and_export(anywhere, tmp_path):
    world = anywhere.add(range(4))
    world.run("whiten.method=pca")
    (tmp_path / "q.png").write_bytes(encoded(photo(2), "PNG"))
    searcher = agem.open(world.store.url)
    for query in (tmp_path / "q.png", str(tmp_path / "q.png"), world.source.url_of("2.jpg"), jpeg(2), photo(2)):
        assert searcher.search(query, k=1)[0].path == "2.jpg"
    assert export(world.store, str(tmp_path / "out.parquet")) == 4
    table = pl.read_parquet(tmp_path / "out.parquet")
    assert sorted(table["path"]) == sorted(world.ids())
    assert table["descriptor"].to_numpy().min() >= 0  # raw GeM, which whitening would have centred


def test_a_remote_store_is_cached_and_the_cache_checked(bucket, tiny, monkeypatch):
    world = World(f"{bucket}/cached", tiny).add(range(3))
    world.run()
    shard = world.live.index.shards[0].index
    world.store.local_file(shard).write_bytes(b"x" * shard.size)
    assert world.search(1)[0] == "1.jpg"
    for artifact in (shard, world.live.encoder.model.weights):
        world.store.folder.delete(artifact.path)
    assert world.search(2)[0] == "2.jpg"


def test_int8_is_stored_with_the_snapshot(world):
    pytest.importorskip("nncf")
    world.add(range(6)).run()
    identity = world.live.encoder.identity
    assert world.run("extract.precision=int8", force=True).embedded == 6
    assert world.live.encoder.identity != identity
    best = agem.open(world.store.url).search(jpeg(4))[0]
    assert (best.path, best.score) == ("4.jpg", pytest.approx(1, abs=1e-5))
