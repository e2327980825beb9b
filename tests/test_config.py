import re
from pathlib import Path

import pytest

from agem.config.loading import Choices, preset_names
from agem.config.schema import Config
from agem.errors import UsageError

ROOT = Path(__file__).parent.parent


def resolved(*overrides, preset=None, file=None, remembered=None):
    return Choices.typed(preset, file and str(file), list(overrides)).resolve(
        remembered and remembered.model_dump(mode="json")
    )


@pytest.mark.parametrize("name", preset_names())
def test_presets_survive_being_remembered(name):
    config = resolved(preset=name)
    assert resolved(remembered=config) == config


@pytest.mark.parametrize("file", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda file: file.name)
def test_example_configs_load(file):
    assert resolved(file=file) != Config()


def test_the_default_is_a_preset():
    assert resolved() == resolved(preset="agem-dinov2-b")


def test_every_key_is_documented():
    documented = set(re.findall(r"`(\w+\.\w+)`", (ROOT / "docs/config.md").read_text()))
    assert {f"{section}.{key}" for section, keys in Config().model_dump().items() for key in keys} <= documented


def test_layers(tmp_path):
    (tmp_path / "c.yaml").write_text(
        "preset: gem-r50\nextract:\n  size: 512\n  scales: [0.5, 1]\ntrain:\n  p_rate: 1e-5\n"
    )
    config = resolved("extract.size=256", file=tmp_path / "c.yaml")
    assert (config.model.pooling, config.extract.size, config.extract.scales, config.train.p_rate) == (
        "gem",
        256,
        (0.5, 1),
        1e-5,
    )


def test_a_preset_changes_the_descriptor_and_keeps_the_audit():
    before = resolved("evaluate.datasets=[/a, /b]", "extract.size=300", "gate.min_map=0.4", preset="gem-r50")
    after = resolved(preset="agem-dinov2-s", remembered=before)
    assert (after.model.weights, after.extract.size, after.whiten.method) == (None, None, "auto")
    assert (after.evaluate.datasets, after.gate.min_map) == (("/a", "/b"), 0.4)


def test_a_typed_backbone_outranks_the_remembered_model():
    model = resolved(
        "model.backbone=resnet18", remembered=resolved("model.registered=0123456", preset="agem-r50")
    ).model
    assert (model.backbone, model.weights, model.registered) == ("resnet18", None, None)


def test_a_file_from_windows(tmp_path):
    (tmp_path / "c.yaml").write_bytes(
        b"\xef\xbb\xbfevaluate:\r\n  datasets:\r\n    - data\\007\r\n\r\nmodel:\r\n  registered: 001234\r\n"
    )
    config = resolved(file=tmp_path / "c.yaml")
    assert (config.evaluate.datasets, config.model.registered) == ((str(Path.cwd() / "data/007"),), "001234")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("extract.sise=3", r"unknown key extract.sise \(did you mean extract.size"),
        ("train.epoch=3", "unknown key train.epoch"),
        ("extrac.size=3", "unknown key extrac"),
        ("extract.precision=fp8", "extract.precision"),
        ("train.epochs=0", "train.epochs"),
        ("whiten.strength=nan", "whiten.strength"),
        ("extract.scales=[]", "extract.scales"),
        ("whiten.method=learned", "needs data"),
        ("size", "section.key=value"),
    ],
)
def test_bad_settings_are_named(override, message):
    with pytest.raises(UsageError, match=message):
        resolved(override)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"gate: {}\ngate: {}\n", "line 2: gate is given twice"),
        (b"- a\n", "must hold sections"),
        (b"", "must hold sections"),
        ("a: b".encode("utf-16"), "not UTF-8"),
        (b"a:\n\tb: c", "line 2"),
    ],
)
def test_bad_files_are_named(tmp_path, content, message):
    (tmp_path / "c.yaml").write_bytes(content)
    with pytest.raises(UsageError, match=message):
        resolved(file=tmp_path / "c.yaml")


def test_nothing_is_selected_on_a_benchmark():
    with pytest.raises(UsageError, match="also a benchmark"):
        resolved("evaluate.datasets=/data/a", "whiten.validation=/data/a/")
