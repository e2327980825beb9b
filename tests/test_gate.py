import random

import numpy as np
import pytest

from agem.errors import AgemError
from agem.images import views
from agem.index import vectors
from agem.index.updating import IndexPlan
from agem.report import history
from agem.whitening.fitting import Spectrum
from agem.whitening.projection import Projection
from tests.support.photos import encoded, jpeg, photo, write_tiny_weights


def failed(record):
    return {check.name: check.finding for check in record.checks if not check.passed}


def colour_blind(backbone):
    kernels = next(backbone.parameters())
    kernels.copy_(kernels.mean(1, keepdim=True).expand_as(kernels))


@pytest.fixture
def worse(tmp_path):
    return f"model.weights={write_tiny_weights(tmp_path / 'blind.safetensors', change=colour_blind)}"


def test_a_worse_model_is_refused_kept_and_can_be_forced(world, labelled, worse):
    world.add(range(10)).run(f"evaluate.datasets={labelled}")
    record = world.refused(worse)
    assert "worse than the live snapshot" in failed(record)["patches"]
    assert (world.live.number, record.embedded) == (1, 10)
    assert "orse than the live snapshot" in world.store.folder.read(f"runs/{record.run}/report.html").decode()
    change = record.comparison.benchmarks["patches"].setups["medium"]
    assert change.low < change.difference < change.high < 0

    forced = world.run(worse, force=True)
    assert (forced.forced, forced.embedded, world.live.reason) == (True, 0, "forced")
    assert [run.verdict for run in history.summaries(world.store)] == ["published", "refused", "published"]


def test_worse_descriptors_are_refused_without_any_labels(world):
    world.add(range(40)).run("evaluate.probes=16")
    assert "worse than the live snapshot" in failed(world.refused("whiten.dimensions=2"))["altered views"]


def test_a_missing_shard_is_refused(world, monkeypatch):
    world.add(range(4)).run("index.shard_size=3")
    completed = IndexPlan.completed
    monkeypatch.setattr(IndexPlan, "completed", lambda plan, shards: completed(plan, shards[1:]))
    assert "an index shard is missing" in failed(world.add(range(4, 10)).refused())["ids"]
    assert len(world.vectors()) == 4


def test_shuffled_ids_are_refused(world, monkeypatch):
    world.add(range(4)).run()
    fill = vectors.fill
    monkeypatch.setattr(
        vectors,
        "fill",
        lambda template, blocks, *exact: fill(template, ((np.roll(ids, 1), block) for ids, block in blocks), *exact),
    )
    assert "ids are shuffled" in failed(world.add(range(4, 10)).refused())["ids"]


def test_a_coarse_index_is_refused(world):
    world.add(range(60)).run()
    assert list(failed(record := world.refused("index.factory=IVF4,PQ1x2"))) == ["recall"]
    assert "too coarse" in record.error


def test_floors(world, labelled):
    record = world.add(range(3)).refused(f"evaluate.datasets={labelled}", "gate.min_map=1")
    assert "below the floor" in failed(record)["patches"]
    assert record.snapshot is None


def test_a_collapsed_model_is_refused_even_as_the_first(world, tmp_path):
    dead = write_tiny_weights(
        tmp_path / "dead.safetensors", change=lambda backbone: next(backbone.parameters()).zero_()
    )
    assert "collapsed" in failed(world.add(range(3)).refused(f"model.weights={dead}"))["descriptors"]


def test_non_finite_descriptors_are_never_stored(world, tmp_path):
    broken = write_tiny_weights(
        tmp_path / "nan.safetensors", change=lambda backbone: next(backbone.parameters()).fill_(np.nan)
    )
    with pytest.raises(AgemError, match="non-finite descriptor"):
        world.add(range(3)).run(f"model.weights={broken}")
    assert not any(name.startswith("descriptors/") for name in world.store_files())


def test_a_refusal_still_removes_deleted_photos(anywhere, labelled, worse):
    world = anywhere.add(range(8))
    world.run(f"evaluate.datasets={labelled}")
    encoder = world.live.encoder
    world.add([8]).source.delete("0.jpg")
    world.source.write("1.jpg", jpeg(101))
    world.rename("2.jpg", "two.jpg")
    world.refused(worse)
    assert world.live.encoder == encoder
    assert sorted(world.search(0, k=20)) == [*(f"{seed}.jpg" for seed in range(3, 8)), "two.jpg"]
    assert world.run().images == 8
    assert world.search(101)[0] == "1.jpg"


def test_one_photo_ten_nights_and_tenfold_growth_all_publish(world, labelled):
    assert world.add([0]).run(f"evaluate.datasets={labelled}", "evaluate.probes=4").verdict == "published"
    for night in range(10):
        assert world.add(range(1 + 5 * night, 6 + 5 * night)).run().verdict == "published"
    record = world.add(range(51, 520)).run()
    assert (record.verdict, record.images) == ("published", 520)
    assert len(world.live.index.shards) == 1


def test_near_duplicates_publish(world):
    for night in range(2):
        for number in range(10 + 40 * night):
            world.source.write(
                f"{night}-{number}.png", encoded(views.light(photo(0), random.Random(f"{night} {number}"), 0.02), "PNG")
            )
        assert world.run("whiten.method=pca").verdict == "published"


def test_a_harmful_refit_does_not_stop_growth(world, labelled, monkeypatch):
    world.add(range(3)).run(f"evaluate.datasets={labelled}")
    fitted = world.live.whitening.fingerprint
    monkeypatch.setattr(
        Spectrum,
        "projection",
        lambda self, setting: Projection(self.mean, self.mean, np.eye(len(self.mean), dtype="f4")[:2]),
    )
    record = world.add(range(3, 15)).run()
    assert (record.verdict, record.images, world.live.whitening.fingerprint) == ("published", 15, fitted)
    assert "the earlier one stays" in record.notes[-1]


def test_drift_is_measured_and_leads_to_a_refit(world):
    assert world.add(range(20)).run().audit.index.drift < 1e-6
    for seed in range(30):
        world.source.write(f"night{seed}.png", encoded(photo(seed).point(lambda value: value // 8), "PNG"))
    assert world.run().audit.index.drift > 0.1
    record = world.add([20]).run()
    assert "drifted" in record.notes[0] and record.audit.index.drift < 1e-6
