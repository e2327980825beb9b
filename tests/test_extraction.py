import copy
import pickle

import numpy as np
import pytest
import torch
from PIL import Image

from agem.extraction import batches, hardware
from agem.extraction.extractor import Extractor, Runtime, calibrate
from agem.images.loader import load
from agem.images.shapes import Preprocessing
from agem.model.build import create
from agem.model.pretrained import load_pretrained
from agem.model.spec import Architecture
from tests.support.photos import TINY, photo
from tests.test_model import VIT, with_attention

SHAPES = [(96, 72), (72, 96), (96, 72), (1, 1), (2000, 1), (96, 72), (50, 50)]
needs_openvino = pytest.mark.skipif(not hardware.has_openvino(), reason="OpenVINO is not installed")


def pictures(fit):
    return [
        *(load(photo(seed, shape), fit) for seed, shape in enumerate(SHAPES)),
        load(Image.new("RGB", (40, 40)), fit),
    ]


def embedded(network, fit, quantised=None, **runtime):
    return Extractor(copy.deepcopy(network), fit, Runtime(device="cpu", **runtime), quantised).embed_all(pictures(fit))


@pytest.mark.parametrize("architecture", [Architecture("resnet18"), VIT])
@pytest.mark.parametrize(
    ("precision", "bulk", "least"),
    [("bf16", False, 0.999), ("fp16", False, 0.999), ("fp32", True, 0.99999), ("auto", True, 0.999)],
)
def test_every_runtime_agrees_with_fp32(architecture, precision, bulk, least, monkeypatch):
    monkeypatch.setattr("agem.extraction.extractor.cpu_count", lambda: 2)
    network, fit = with_attention(create(architecture)), Preprocessing(96, (0.5, 1, 1.5), patch=architecture.patch)
    cosines = (embedded(network, fit, precision="fp32") * embedded(network, fit, precision=precision, bulk=bulk)).sum(1)
    assert cosines.min() > least
    assert cosines.max() < 1.00001


@needs_openvino
def test_int8_stays_close():
    network, fit = create(TINY), Preprocessing(96)
    graph = calibrate(network, fit, [photo(seed) for seed in range(20, 28)])
    assert b"FakeQuantize" in graph[0]
    assert (embedded(network, fit, graph) * embedded(network, fit, precision="fp32")).sum(1)[:3].min() > 0.99


def test_batches_hold_one_shape_and_lose_nothing():
    rng = np.random.default_rng(0)
    items = [(key, np.empty((rng.integers(1, 200), 1, 3))) for key in range(1000)]
    groups = list(batches.by_shape(items, 4))
    assert sorted(key for group in groups for key, _ in group) == list(range(1000))
    assert all(len(group) <= 4 and len({pixels.shape for _, pixels in group}) == 1 for group in groups)


def test_batch_mates_do_not_matter_and_out_of_memory_halves_the_batch():
    network, fit = create(TINY), Preprocessing(96, (1, 0.5))
    extractor = Extractor(copy.deepcopy(network), fit, Runtime("cpu", "fp32"))
    extractor.batch_size, body, sizes = 8, extractor._body, []

    def small_device(stemmed):
        sizes.append(len(stemmed))
        if len(stemmed) > 3:
            raise torch.OutOfMemoryError
        return body(stemmed)

    extractor._body = small_device
    together = extractor.embed_all([photo(seed) for seed in range(8)])
    assert sizes[:3] == [8, 4, 2]
    alone = Extractor(network, fit, Runtime("cpu", "fp32")).embed_all([photo(seed) for seed in range(8)])
    np.testing.assert_allclose(together, alone, atol=1e-5)


@pytest.mark.parametrize(("runtime", "least"), [(Runtime(precision="fp32"), 0.9999), (Runtime(bulk=True), 0.999)])
def test_parity_with_cirtorch(real_data, runtime, least):
    expected, folder = np.load(real_data / "expected/gem-r50-descriptors.npz"), real_data / "oxford-dev"
    truth = pickle.loads((folder / "gnd_oxford-dev.pkl").read_bytes())
    boxes = {name: entry["bbx"] for name, entry in zip(truth["qimlist"], truth["gnd"], strict=True)}
    wanted = [(name, None) for name in expected["database_names"][:3]] + [
        (name, boxes[name]) for name in expected["query_names"][:3]
    ]
    network = load_pretrained(Architecture("resnet50", "gem"), None)
    fit = network.architecture.default_preprocessing()
    found = Extractor(network, fit, runtime).embed_all(
        load((folder / f"jpg/{name}.jpg").read_bytes(), fit, box) for name, box in wanted
    )
    assert (found * np.vstack([expected["database"][:3], expected["queries"][:3]])).sum(1).min() >= least
