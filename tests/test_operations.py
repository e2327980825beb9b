import json
import shutil
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import agem
from agem.errors import AgemError, CommitConflict, CommitUnknown, DamagedArtifact, StoreError
from agem.folder import Folder
from agem.operations.gc import collect_garbage
from agem.operations.rollback import rollback, unpin
from agem.operations.verify import verify
from agem.store import leases, snapshots
from tests.support.photos import jpeg


def flip_a_byte(world, path):
    data = bytearray(world.store.folder.read(path))
    data[len(data) // 2] ^= 1
    world.store.folder.write(path, bytes(data))


def one_of_each_kind(snapshot):
    return {artifact.path.rpartition("-")[0]: artifact.path for artifact in snapshot.artifacts()}


@pytest.mark.parametrize("damage", [flip_a_byte, lambda world, path: world.store.folder.delete(path)])
def test_verify_finds_any_damage_and_the_next_run_mends_it(world, damage):
    world.add(range(9)).run("extract.shard_size=4", "whiten.method=pca")
    world.source.delete("8.jpg")
    world.run()
    ids = world.ids()
    assert verify(world.store).ok
    kinds = one_of_each_kind(world.live)
    assert len(kinds) == 15
    for kind in kinds:
        if path := one_of_each_kind(world.live).get(kind):
            damage(world, path)
            found = verify(world.store)
            assert not found.ok and [problem.path for problem in found.problems if problem.serious] == [path]
            world.run()
            assert verify(world.store).ok, kind
            assert world.ids() == ids and world.vectors().keys() == ids.keys()


def test_a_search_never_uses_a_damaged_shard_and_a_run_finds_it_unaided(anywhere):
    world = anywhere.add(range(4))
    world.run()
    shutil.rmtree(world.store._cache.root, ignore_errors=True)
    flip_a_byte(world, world.live.index.shards[0].index.path)
    with pytest.raises(DamagedArtifact, match="agem verify"):
        world.search(0)
    assert world.add([4]).run().embedded == 1
    assert world.search(0)[0] == "0.jpg"


def test_a_damaged_manifest_is_found_and_replaced(world):
    world.add(range(4)).run()
    world.source.delete("0.jpg")
    world.run()
    path = snapshots.manifest_path(2)
    world.store.folder.write(path, world.store.folder.read(path).replace(b'"nprobe": 1', b'"nprobe": 2'))
    with pytest.raises(DamagedArtifact):  # the one before would bring a deleted photo back
        world.search(0)
    assert not verify(world.store).ok
    assert world.run().snapshot == 3
    assert "0.jpg" not in world.search(0)


def test_verify_covers_caches_reports_and_the_last_manifest(world):
    report = world.add(range(3)).run().files[0].path
    cached = next(name for name in world.store_files() if name.startswith("cache/"))
    for path in (report, cached):
        flip_a_byte(world, path)
    assert {problem.path: problem.serious for problem in verify(world.store).problems} == {cached: True, report: False}
    world.add([3]).run()
    assert verify(world.store).ok
    world.store.folder.delete(snapshots.manifest_path(2))
    assert not verify(world.store).ok
    assert world.run().images == 4


def test_a_newer_format_is_refused_untouched(world, cli):
    world.add([0]).run()
    world.store.folder.write(snapshots.manifest_path(2), json.dumps({"format": 2}).encode())
    before = world.store_files()
    for command in (["index", world.source.url], ["search", "q.jpg"], ["status"], ["gc"], ["verify"], ["rollback"]):
        result = cli(*command, "--store", world.store.url)
        assert result.code == 1 and "upgrade agem" in result.err
    assert world.store_files() == before


def test_a_format_1_store_opens_whole(tmp_path, cli, world):
    with tarfile.open(Path(__file__).parent / "fixtures/store-format-1.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    assert verify(world.store).ok
    best = agem.open(world.store.url).search(world.source.path("3.jpg"))[0]
    assert (best.path, best.score) == ("3.jpg", pytest.approx(1, abs=1e-4))
    assert len(cli("history", "--store", world.store.url, "--json").json) == 2
    ids = world.ids()
    assert world.add([50]).run().embedded == 1
    assert ids.items() < world.ids().items()


def test_of_racing_commits_exactly_one_wins(anywhere):
    world = anywhere.add([0])
    world.run()
    live = world.live

    def commit(name):
        try:
            return snapshots.commit(world.store, live.model_copy(update={"run": name}), 1).run
        except CommitConflict:
            return None

    with ThreadPoolExecutor(8) as pool:
        assert list(filter(None, pool.map(commit, "abcdefgh"))) == [world.live.run]


def test_a_lost_reply_is_told_from_a_failed_commit(world, monkeypatch):
    world.add([0]).run()
    live, write = world.live, Folder.write

    def failing(*arguments, **options):
        raise OSError("connection reset")

    monkeypatch.setattr(Folder, "write", lambda *arguments, **options: write(*arguments, **options) or failing())
    assert snapshots.commit(world.store, live, 1).number == 2
    monkeypatch.setattr(Folder, "write", failing)
    with pytest.raises(StoreError, match="cannot commit"):
        snapshots.commit(world.store, live, 2)
    monkeypatch.setattr(Folder, "read", failing)
    with pytest.raises(CommitUnknown):
        snapshots.commit(world.store, live, 2)


def test_a_run_that_is_overtaken_starts_over(anywhere, monkeypatch):
    world, commit = anywhere.add(range(4)), snapshots.commit
    world.run()

    def overtaken(*arguments):
        monkeypatch.setattr(snapshots, "commit", commit)
        world.add([5]).source.delete("0.jpg")
        with ThreadPoolExecutor(1) as pool:
            pool.submit(world.run).result()
        world.add([6])
        return commit(*arguments)

    monkeypatch.setattr(snapshots, "commit", overtaken)
    assert world.add([4]).run().snapshot == 3
    assert sorted(world.vectors()) == [f"{seed}.jpg" for seed in range(1, 7)]


def test_rollback_pins_and_follows_the_latest_catalogue(anywhere, other_weights):
    world = anywhere.add(range(6))
    world.run()
    original = world.live.encoder
    world.add([6]).source.delete("0.jpg")
    world.run(other_weights, force=True)
    world.add([7]).run()

    assert rollback(world.store).pinned_to == 1
    assert world.live.encoder == original
    assert sorted(world.search(0, k=20)) == [f"{seed}.jpg" for seed in range(1, 6)]
    record = world.run(other_weights, force=True)
    assert (world.live.encoder, record.embedded, record.images) == (original, 2, 7)
    assert "pinned to snapshot 1, so this run's own were ignored" in record.notes[0]

    unpin(world.store)
    assert world.run().verdict == "unchanged"
    assert world.run(other_weights, force=True).embedded == 0
    assert world.live.encoder != original


def test_rolling_back_a_whitening_keeps_new_photos_searchable(world):
    world.add(range(6)).run()
    with pytest.raises(AgemError, match="no earlier snapshot"):
        rollback(world.store)
    world.add([6]).run("whiten.method=pca", "whiten.dimensions=4", force=True)
    assert rollback(world.store).whitening.description.startswith("none")
    assert world.search(6)[0] == "6.jpg"


def test_gc(anywhere, other_weights):
    world = anywhere.add(range(4))
    world.run()
    old = world.live
    world.run(other_weights, force=True)
    world.add([4]).run()
    foreign = {
        "notes.txt",
        "index/mine.faiss",
        "descriptors/backup/shard.parquet",
        "snapshots/1.json.bak",
        "work/todo.json",
    }
    for name in foreign:
        world.store.folder.write(name, b"mine")
    before = world.store_files()

    with leases.hold(world.store, "job"):
        assert collect_garbage(world.store, 1).blocked
    planned = collect_garbage(world.store, 2, dry_run=True)
    assert world.store_files() == before
    assert collect_garbage(world.store, 2).files == planned.files
    after = world.store_files()
    assert after == before - set(planned.files) and foreign <= after
    assert snapshots.numbers(world.store) == [2, 3]
    assert old.encoder.model.weights.path not in after and old.descriptors.shards[0].path not in after
    assert verify(world.store).problems == []
    assert world.run().verdict == "unchanged"


def test_gc_keeps_the_work_of_a_refused_run(world):
    world.add(range(4)).run()
    world.add([4, 5]).refused("gate.min_view_map=1", "index.factory=IVF2,PQ1x1")
    collect_garbage(world.store, 1)
    assert world.run().embedded == 0


def test_a_dead_jobs_lease_blocks_nothing(world):
    world.add([0]).run()
    with leases.hold(world.store, "gc"):
        ((name, lease),) = leases.read_all(world.store).items()
    world.store.save(name, lease.model_copy(update={"host": "elsewhere", "expires": 0}))
    world.source.write("1.jpg", jpeg(1))
    assert world.run().images == 2
    assert name in collect_garbage(world.store, 1).files
