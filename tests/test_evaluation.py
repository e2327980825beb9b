import json
import os
import pickle
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from agem import metrics
from agem.config.schema import ExtractConfig
from agem.encoders.cached import Describer, PhotoSet
from agem.evaluation import protocol, ranking
from agem.evaluation.benchmark import open_benchmark
from agem.evaluation.scoring import Trial
from agem.store.files import Store
from tests.support.photos import jpeg, photo
from tests.test_whitening import unit


def judged(easy=(), hard=(), junk=()):
    return protocol.Judgement(*(np.array(rows, dtype=int) for rows in (easy, hard, junk)))


@pytest.fixture
def revisited(tmp_path):
    """Each query shows two things side by side. Only its box says which one is wanted."""
    folder = tmp_path / "revisited"
    (folder / "jpg").mkdir(parents=True)
    for number in range(6):
        (folder / f"jpg/d{number}.jpg").write_bytes(jpeg(number, (48, 72)))
    for number in range(3):
        both = Image.new("RGB", (96, 72))
        both.paste(photo(number, (48, 72)))
        both.paste(photo(number + 3, (48, 72)), (48, 0))
        both.save(folder / f"jpg/q{number}.jpg", quality=92)
    entries = [
        {"easy": [], "hard": np.array([number + 3]), "junk": [], "bbx": [48.2, 0.0, 96.0, 72.0]} for number in range(3)
    ]
    truth = {"imlist": [f"d{number}" for number in range(6)], "qimlist": ["q0", "q1", "q2"], "gnd": entries}
    (folder / "gnd_toy.pkl").write_bytes(pickle.dumps(truth))
    return folder


def test_the_protocol_by_hand():
    # The ranking is 0..5: a stranger, junk, easy, a stranger, hard, easy.
    scores = protocol.score(np.tile(np.arange(6.0), (2, 1)), [judged([2, 5], [4], [1]), judged(junk=[0])])
    assert scores.map("easy") == pytest.approx(((0 / 1 + 1 / 2) / 2 + (1 / 3 + 2 / 4) / 2) / 2)
    assert scores.map("medium") == pytest.approx(((0 + 1 / 2) / 2 + (1 / 3 + 2 / 4) / 2 + (2 / 4 + 3 / 5) / 2) / 3)
    assert scores.summary["hard"] == pytest.approx({"map": 1 / 6, "mp@1": 0, "mp@5": 1 / 3, "mp@10": 1 / 3})
    assert scores.precisions["medium"][1] is None


def test_a_positive_that_never_returns_counts_for_nothing():
    assert metrics.average_precision(np.array([0, np.inf])) == 0.5
    assert metrics.precision_at(np.array([0, np.inf]), 5) == 0.2


@given(st.integers(0, 100), st.sampled_from(["none", "best"]), st.integers(1, 7))
def test_streamed_distractors_rank_as_if_all_were_in_memory(seed, method, blocks):
    queries, database, distractors = (
        unit(np.random.default_rng([seed, count]).normal(size=(count, 8))) for count in (2, 30, 600)
    )
    streamed = ranking.exact(queries, database, method, None, np.array_split(distractors, blocks))
    whole = ranking.exact(queries, np.vstack([database, distractors]), method, None)
    np.testing.assert_allclose(streamed, whole[:, :30], atol=1)  # rounding may swap two neighbours


@pytest.mark.parametrize("name", ["roxford5k", "rparis6k"])
def test_scores_equal_the_reference_evaluators(cli, real_data, tmp_path, name):
    shutil.copy(real_data / f"ground-truth/gnd_{name}.pkl", tmp_path)
    found = cli("evaluate", tmp_path, "--ranks", real_data / f"expected/ranks-{name}.npy", "--json").json
    for setup, expected in json.loads((real_data / "expected/scores.json").read_text())[name].items():
        assert found[setup] == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(
    ("ranks", "message"),
    [
        (np.zeros((6, 3), int), "transpose it"),
        (np.zeros((3, 6), int), "twice"),
        (np.zeros((3, 6)), "database indices"),
        (np.tile(np.arange(1, 7), (3, 1)), "count from 1"),
    ],
)
def test_bad_rankings_are_refused(cli, revisited, tmp_path, ranks, message):
    np.save(tmp_path / "ranks.npy", ranks)
    result = cli("evaluate", revisited, "--ranks", tmp_path / "ranks.npy")
    assert result.code == 2 and message in result.err


def test_no_code_in_a_ground_truth_is_run(cli, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "gnd_x.pkl").write_bytes(pickle.dumps(Trap()))
    assert "asks to run" in cli("evaluate", tmp_path).err
    assert not (tmp_path / "ran").exists()


def test_queries_are_cropped_and_descriptors_cached(cli, revisited, tiny, monkeypatch):
    first = cli("evaluate", revisited, "--json", sets=tiny).json
    assert (first["hard"]["map"], first["easy"]["map"], first["partial"]) == (1, None, False)
    monkeypatch.setattr(Describer, "_embed", None)
    assert cli("evaluate", revisited, "--json", sets=tiny).json == first


def test_photos_of_the_collection_are_embedded_again_only_if_cropped_or_turned(world, revisited, monkeypatch):
    exif = Image.Exif()
    exif[0x0112] = 6
    photo(77).save(revisited / "jpg/d0.jpg", exif=exif)
    for file in (revisited / "jpg").iterdir():
        world.source.write(file.name, file.read_bytes())
    world.run()
    live, benchmark = world.live, open_benchmark(str(revisited))
    elsewhere = Store(shutil.copytree(world.store.url, f"{world.root}/copy"))
    expected = Trial(Describer(elsewhere, live.encoder, ExtractConfig()), benchmark)

    decoded, picture = [], PhotoSet.picture
    monkeypatch.setattr(
        PhotoSet, "picture", lambda self, at, *rest: decoded.append(self.files["path"][at]) or picture(self, at, *rest)
    )
    trial = Trial(Describer(world.store, live.encoder, ExtractConfig(), live.descriptors), benchmark)
    assert sorted(decoded) == sorted(["d0.jpg", *benchmark.queries.files["path"]])
    np.testing.assert_allclose(trial.database, expected.database, atol=2e-3)
    np.testing.assert_allclose(trial.queries, expected.queries, atol=2e-3)


@pytest.mark.parametrize("damage", [os.remove, lambda file: file.write_bytes(b"junk")])
def test_missing_photos_are_refused_unless_a_partial_score_is_asked_for(cli, revisited, tiny, damage):
    damage(revisited / "jpg/d1.jpg")
    refusal = cli("evaluate", revisited, sets=tiny)
    assert refusal.code == 1 and "toy lacks 1" in refusal.err and "d1.jpg" in refusal.err
    assert "toy (partial)" in cli("evaluate", revisited, "--partial", sets=tiny).out
    scores = cli("evaluate", revisited, "--partial", "--json", sets=tiny).json
    assert scores["partial"] and scores["hard"]["map"] == 1


def test_a_snapshot_is_scored_as_served_and_among_its_own_photos(cli, world, revisited):
    world.add(range(20, 30))
    world.source.write("copy-of-a-positive.jpg", (revisited / "jpg/d3.jpg").read_bytes())
    with Image.open(revisited / "jpg/q1.jpg") as query:
        query.crop((48, 0, 96, 72)).save(world.source.path("rival.png"))
    world.run()
    scores = cli("evaluate", revisited, "--store", world.store.url, "--distractors", "collection", "--json").json
    assert scores["hard"] == scores["served"]["hard"]
    assert scores["with_distractors"]["hard"]["map"] == pytest.approx((1 + 0.25 + 1) / 3)


@pytest.mark.parametrize("rerank", ["best", "geometry"])
def test_labelled_folders_are_benchmarks(cli, labelled, tiny, rerank):
    scores = cli("evaluate", labelled, "--rerank", rerank, "--json", sets=tiny).json
    assert 0.6 < scores["medium"]["map"] == scores["easy"]["map"]


def test_whitening_is_not_fitted_on_a_benchmarks_queries(world, revisited):
    world.add(range(20, 25)).source.write("query.jpg", (revisited / "jpg/q0.jpg").read_bytes())
    record = world.run(f"evaluate.datasets={revisited}", "whiten.method=pca")
    assert "fitted on 5 photos" in world.live.whitening.description
    assert "without labels" in record.audit.benchmarks["toy"].notes[0]


@pytest.mark.parametrize(
    ("settings", "told"),
    [
        (["whiten.method=learned", "whiten.data={}"], "learned from"),
        (["whiten.method=pca", "whiten.data={}"], "30 photos of"),
        (["whiten.validation={}"], "validation set"),
    ],
)
def test_whitening_from_other_photos(world, labelled, settings, told):
    world.add(range(5)).run("whiten.dimensions=16", *(setting.format(labelled) for setting in settings))
    assert told in world.live.whitening.description
    assert world.live.whitening.dimensions == 16
    assert world.search(3)[0] == "3.jpg"
