import pickle
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from agem.errors import AgemError, UsageError
from agem.images.shapes import Preprocessing
from agem.model.build import create, serialise
from agem.model.spec import Architecture
from agem.store.files import Store
from agem.training import losses, mining
from agem.training.data import Photos, split
from agem.training.history import Epoch, diagnose
from agem.training.recipe import Recipe
from agem.training.trainer import Trainer
from tests.support.faults import Crash
from tests.support.photos import encoded, jpeg, labelled_folder, photo, write_tiny_weights
from tests.test_gate import colour_blind
from tests.test_model import VIT

RECIPE = Recipe(epochs=3, batch=8, negatives=2, pairs=16, size=64)
RESNET = Architecture("resnet18", attention="light")
QUICK = [
    "train.mode=full",
    "train.epochs=3",
    "train.negatives=2",
    "train.batch=8",
    "train.backbone_rate=1e-3",
    "train.mixed_precision=false",
]


def photos_in(folder):
    files = sorted(folder.rglob("*.jpg"))
    return Photos(
        [str(file.relative_to(folder)) for file in files],
        lambda name: (folder / name).read_bytes(),
        [file.parent.name for file in files],
    )


def trainer(labelled, architecture=RESNET, **changes):
    fit = Preprocessing(64, patch=architecture.patch)
    return Trainer(create(architecture), split(photos_in(labelled), 0.25, 0), fit, replace(RECIPE, **changes), "cpu")


def test_losses_by_hand():
    # From the query, the positive is at 0.5, and the negatives at 0.3 and 1.
    tuples = torch.tensor([[[0.0, 0.0], [0.3, 0.4], [0.3, 0.0], [0.0, 1.0]]])
    contrastive, triplet = (0.25 + 0.4**2 + 0) / 2, (0.25 - 0.09 + 0.7) + 0
    assert losses.tuple_loss("contrastive", tuples, 0.7).item() == pytest.approx(contrastive)
    assert losses.tuple_loss("triplet", tuples, 0.7).item() == pytest.approx(triplet)
    assert losses.tuple_loss("both", tuples.repeat(2, 1, 1), 0.7).item() == pytest.approx(2 * (contrastive + triplet))


def test_identical_descriptors_have_a_finite_gradient():
    tuples = torch.ones(1, 3, 4, requires_grad=True)
    losses.tuple_loss("both", tuples, 0.7).backward()
    assert tuples.grad.isfinite().all()


def test_mining_takes_the_nearest_of_other_labels():
    similarities, labels = np.array([[0.9, 0.8, 0.7, 0.6, 0.1]]), np.array([0, 1, 1, 2, 3])
    assert mining.hardest_negatives(similarities, [0], labels, 2, one_per_label=True).tolist() == [[1, 3]]
    assert mining.hardest_negatives(similarities, [0], labels, 2, one_per_label=False).tolist() == [[1, 2]]


@pytest.mark.parametrize("mode", ["head", "full"])
@pytest.mark.parametrize("architecture", [Architecture("resnet18"), VIT])
def test_gradients_reach_every_attention_unit_and_p(labelled, mode, architecture):
    training = trainer(labelled, architecture, mode=mode)
    network = training.network
    statistics = {name: value.clone() for name, value in network.backbone.named_buffers()}
    with training.prepared():
        for _ in range(2):  # the last unit starts at zero, so the first step reaches only it
            training.step(training.mine(1)[:4])
    assert not [
        name for name, value in [*network.attention.named_parameters(), ("p", network.p)] if not value.grad.any()
    ]
    assert any(value.grad is not None for value in network.backbone.parameters()) == (mode == "full")
    assert all(torch.equal(value, statistics[name]) for name, value in network.backbone.named_buffers())


@pytest.mark.parametrize(("mode", "architecture"), [("head", RESNET), ("full", RESNET), ("head", VIT)])
def test_a_resumed_run_ends_as_an_unbroken_one(labelled, mode, architecture):
    unbroken, resumed = (trainer(labelled, architecture, mode=mode, pairs=8) for _ in range(2))
    checkpoints, repeated = [], []
    unbroken.run(save=checkpoints.append)
    resumed.run(checkpoints[0], repeated.append)
    assert len(repeated) == 2
    assert [epoch.loss for epoch in resumed.epochs] == [epoch.loss for epoch in unbroken.epochs]
    assert serialise(resumed.network)[1] == serialise(unbroken.network)[1]


def test_it_stops_early_and_on_a_non_finite_loss(labelled):
    idle = trainer(labelled, epochs=50, patience=2, attention_rate=0, p_rate=0)
    idle.run()
    assert (len(idle.epochs), idle.best.number) == (3, 0)
    assert diagnose(idle.epochs)[-1].startswith("uniform attention")
    exploding = trainer(labelled, mode="full", backbone_rate=1e30)
    exploding.run()
    assert diagnose(exploding.epochs)[0].startswith("non-finite loss")
    assert all(value.isfinite().all() for value in exploding.network.parameters())


def test_collapse_and_oscillation_are_named():
    def findings(values, similarity=0.5):
        return [
            text.partition(":")[0]
            for text in diagnose(
                [Epoch(at, loss, 0.5, 0.5, 3, similarity, 0.1, 1) for at, loss in enumerate([None, *values])]
            )
        ]

    assert findings([0.9, 0.7, 0.72, 0.6, 0.61, 0.5]) == []
    assert findings([0.9, 0.5, 0.9, 0.4, 1.0, 0.5]) == ["oscillating loss"]
    assert findings([0.9], similarity=0.9999) == ["collapsed descriptors"]


def test_many_labels_are_held_out_whole(tmp_path):
    held = split(photos_in(labelled_folder(tmp_path, labels=24, each=3)), 0.25, 0)
    assert len(set(held.labels[held.validation])) == 6
    assert set(held.labels[held.validation]).isdisjoint(held.labels[held.training])


@pytest.mark.parametrize("seed", range(3))
def test_copies_never_straddle_the_split(seed):
    files = {f"{number % 3}/{number}.jpg": jpeg(number, (200, 150)) for number in range(18)}
    files |= {f"{number % 2}/{number}.png": encoded(photo(number, (160, 120)), "PNG") for number in range(18)} | {
        "0/bad.jpg": b"x"
    }
    held = split(Photos(list(files), files.get, [name[0] for name in files]), 0.4, seed)
    assert set(held.labels[held.validation]) == {0, 1, 2}
    assert sorted(index % 18 for index in [*held.training, *held.validation]) == list(range(18))
    assert held.unreadable == ("0/bad.jpg",)
    with pytest.raises(UsageError, match="too little to train on"):
        split(Photos(list(files)[:3], files.get, ["a", "a", "b"]), 0.25, seed)


@pytest.fixture
def weak(tmp_path):
    return f"model.weights={write_tiny_weights(tmp_path / 'weak.safetensors', change=colour_blind)}"


def test_a_better_model_is_adopted_in_one_commit_and_not_trained_again(world, labelled, weak, monkeypatch):
    world.add(range(6)).run(weak)
    record = world.run(f"train.data={labelled}", *QUICK)
    assert record.adoption.adopted and record.adoption.after > record.adoption.before
    assert (record.snapshot, record.embedded, world.live.encoder.model) == (2, 6, record.training.model)
    assert not any(name.startswith("checkpoints/") for name in world.store_files())
    monkeypatch.setattr(Trainer, "run", None)
    assert world.add([6]).run().training is None

    world.store.folder.delete(world.live.encoder.model.weights.path)
    with pytest.raises(AgemError, match="are lost and cannot be derived"):
        world.run()


def test_a_worse_model_is_turned_down_with_nothing_re_extracted(world, labelled, weak):
    world.add(range(6)).run()
    encoder = world.live.encoder
    record = world.run(weak, f"train.data={labelled}", *QUICK, "train.backbone_rate=1e-6", "train.epochs=1")
    assert not record.adoption.adopted and record.adoption.after < record.adoption.before
    assert (record.embedded, world.live.encoder) == (0, encoder)
    assert world.run().verdict == "unchanged"


def test_train_alone_resumes_from_the_store(cli, tmp_path, labelled, tiny, weak, monkeypatch):
    settings, save, epochs = [*tiny, weak, *QUICK], Store.save, []
    unbroken = cli("train", labelled, "--store", tmp_path / "a", "--json", sets=settings).json
    assert unbroken["val_map_after"] > unbroken["val_map_before"]

    def dying(store, name, record):
        save(store, name, record)
        if "checkpoints/" in record.model_dump_json():
            raise Crash

    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(Store, "save", dying)
        cli("train", labelled, "--store", tmp_path / "b", sets=settings)
    train_epoch = Trainer.train_epoch
    monkeypatch.setattr(Trainer, "train_epoch", lambda self, number: epochs.append(number) or train_epoch(self, number))
    assert cli("train", labelled, "--store", tmp_path / "b", "--json", sets=settings).json["model"] == unbroken["model"]
    assert epochs == [2, 3]
    assert (
        cli("evaluate", labelled, "--store", tmp_path / "b", "--model", unbroken["model"], "--json").json["medium"][
            "map"
        ]
        > 0.5
    )


def test_training_that_gains_nothing_says_so(cli, tmp_path, labelled, tiny):
    frozen = ["train.attention_rate=1e-12", "train.p_rate=1e-12", "train.epochs=1"]
    said = cli("train", labelled, "--store", tmp_path, sets=[*tiny, *QUICK, *frozen]).out
    assert "no epoch beat the starting model" in said and "To index with it" not in said


def test_unlabelled_photos_train_on_their_own_views(world):
    record = world.add(range(16)).run("train.data=source", *QUICK, "train.epochs=1")
    assert (record.training.training_photos, record.training.validation_photos) == (12, 4)
    assert world.add([16]).run().training is None


def test_sfm120k_layout(cli, tmp_path, labelled, tiny, world):
    parts = {}
    for part, labels in {"train": range(4), "val": range(4, 6)}.items():
        cids = [f"{label:016x}{number:016x}" for label in labels for number in range(5)]
        for cid in cids:
            target = tmp_path / "sfm/ims" / cid[-2:] / cid[-4:-2] / cid[-6:-4] / cid
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(labelled / f"label{int(cid[:16], 16)}/{int(cid[16:], 16)}.jpg", target)
        firsts = list(range(0, len(cids), 5))
        parts[part] = {
            "cids": cids,
            "cluster": [at // 5 for at in range(len(cids))],
            "qidxs": firsts,
            "pidxs": [at + 1 for at in firsts],
        }
    (tmp_path / "sfm/retrieval-SfM-120k.pkl").write_bytes(pickle.dumps(parts))
    (tmp_path / "sfm/retrieval-SfM-120k-whiten.pkl").write_bytes(
        pickle.dumps({key: parts["train"][key] for key in ("cids", "qidxs", "pidxs")})
    )
    record = world.add(range(3)).run(
        f"train.data={tmp_path}/sfm", *QUICK, "train.epochs=1", "whiten.method=learned", f"whiten.data={tmp_path}/sfm"
    )
    assert record.training.validation_photos == 10
    assert world.live.whitening.description.startswith("learned from 4 pairs")
