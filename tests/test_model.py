import argparse
import io

import numpy as np
import pytest
import safetensors.torch
import torch
import torchvision
from torch.nn.functional import normalize

from agem.errors import UsageError
from agem.model import pooling
from agem.model.build import create, restore, serialise
from agem.model.pretrained import load_pretrained
from agem.model.spec import Architecture

VIT = Architecture("test_vit", patch=16)


def pixels(height=64, width=96):
    return torch.rand(2, 3, height, width, generator=torch.Generator().manual_seed(0)) * 255


def with_attention(network):
    torch.manual_seed(1)
    for parameter in network.attention.parameters():
        if not parameter.any():
            torch.nn.init.normal_(parameter, std=0.05)
    return network


def test_poolings_by_hand():
    cells = torch.tensor([[[1.0], [2.0], [3.0]]])
    assert pooling.gem(cells, 3.0).item() == pytest.approx(12 ** (1 / 3))
    assert pooling.gem(cells, 2.0, torch.tensor([[0.5, 0.5, 0.0]])).item() == pytest.approx(2.5**0.5)
    assert (pooling.mac(cells).item(), pooling.spoc(cells).item()) == (3, 2)


def test_gem_does_not_overflow_fp16():
    assert pooling.gem(torch.full((1, 4, 1), 300, dtype=torch.float16), 3.0).item() == pytest.approx(300, rel=1e-5)


@pytest.mark.parametrize(("backbone", "channels"), [("resnet18", 512), ("resnet50", 2048), ("resnet101", 2048)])
@torch.no_grad()
def test_untrained_agem_is_gem(backbone, channels):
    agem, gem = create(Architecture(backbone)), create(Architecture(backbone, "gem"))
    gem.backbone.load_state_dict(agem.backbone.state_dict())
    assert agem(pixels()).shape == (2, channels)
    assert not agem.attention_trained
    torch.testing.assert_close(agem(pixels()), gem(pixels()), atol=1e-6, rtol=1e-4)


@torch.no_grad()
def test_agem_follows_the_paper():
    network = with_attention(create(Architecture("resnet50")))
    net, units = network.backbone, network.attention
    convolutions = [
        (m.in_channels, m.out_channels, m.kernel_size[0], m.stride[0])
        for m in units.modules()
        if isinstance(m, torch.nn.Conv2d)
    ]
    assert convolutions == [
        (1024, 1024, 3, 2),
        (1024, 512, 3, 1),
        (512, 512, 1, 1),
        (512, 2048, 1, 1),
        *[(2048, 2048, 1, 1)] * 2,
    ]
    x4 = net.layer3(net.layer2(net.layer1(net.maxpool(net.relu(net.bn1(net.conv1(network.stem(pixels()))))))))
    x5a = net.layer4[0](x4)
    x5b = net.layer4[1](x5a)
    x5c = net.layer4[2](x5b)
    a3 = units.att2_2(units.att2_1(units.att1(x4).sigmoid() * x5a).sigmoid() * x5b).sigmoid()
    expected = normalize((x5c + a3 * x5c).clamp(min=1e-6).pow(3).mean((2, 3)).pow(1 / 3))
    torch.testing.assert_close(network(pixels()), expected)


@pytest.mark.parametrize("architecture", [Architecture("resnet18"), Architecture("resnet18", attention="light"), VIT])
@torch.no_grad()
def test_freezing_and_storing_change_nothing(architecture, tmp_path):
    network = with_attention(create(architecture))
    for norm in network.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            norm.running_mean.normal_(std=0.1)
            norm.running_var.uniform_(0.5, 2)
    weights, identity = serialise(network)
    (tmp_path / "w").write_bytes(weights)
    restored = restore(architecture, tmp_path / "w")
    assert serialise(restored)[1] == identity != serialise(create(architecture))[1]
    restored.freeze(torch.float32)
    assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in restored.modules())
    torch.testing.assert_close(restored(pixels()), network(pixels()), atol=1e-5, rtol=1e-3)


@torch.no_grad()
def test_transformer_uses_timms_own_class_token_and_attention():
    network = create(Architecture("test_vit", "class", patch=16))
    unit, seen = network.backbone.blocks[-1].attn, []
    unit.fused_attn = False
    unit.attn_drop.register_forward_hook(lambda module, inputs, output: seen.append(output))
    tokens = network.backbone.forward_features((pixels() - network.mean) / network.std)
    torch.testing.assert_close(network(pixels()), normalize(tokens[:, 0]))
    expected = normalize(seen[0][0, :, 0, 1:], p=1).mean(0).view(4, 6)
    torch.testing.assert_close(network.attention_map(pixels()[:1]), expected)


def saved(value, **options):
    buffer = io.BytesIO()
    torch.save(value, buffer, **options)
    return buffer.getvalue()


def test_missing_or_unfitting_weights_are_errors(tmp_path):
    with pytest.raises(UsageError, match="no weights at"):
        load_pretrained(Architecture("resnet18"), str(tmp_path / "absent.pth"))
    with pytest.raises(UsageError, match="do not fit resnet18"):
        load_pretrained(Architecture("resnet18"), saved(torchvision.models.resnet34().state_dict()))
    with pytest.raises(UsageError, match="they lack"):
        load_pretrained(Architecture("resnet18"), safetensors.torch.save({"other": torch.zeros(1)}))
    with pytest.raises(UsageError, match="nor a timm model"):
        load_pretrained(Architecture("resnet5O"), None)


def test_no_code_in_a_checkpoint_is_run():
    with pytest.raises(UsageError, match="asks to run"):
        load_pretrained(Architecture("resnet18"), saved({"meta": argparse.Namespace()}))


@pytest.mark.parametrize("layer", [False, True])
@pytest.mark.parametrize("old_format", [False, True])
@torch.no_grad()
def test_cirtorch_checkpoint(layer, old_format):
    torch.manual_seed(0)
    features = torch.nn.Sequential(*list(torchvision.models.resnet18().children())[:-2]).eval()
    whiten, rng = torch.nn.Linear(512, 512), np.random.default_rng(0)
    mean, projection = rng.normal(size=(512, 1)) / 30, rng.normal(size=(512, 512))
    meta = {
        "architecture": "resnet18",
        "pooling": "gem",
        "mean": [0.4, 0.5, 0.6],
        "std": [0.2, 0.3, 0.2],
        "outputdim": 512,
        "whitening": layer,
    }
    state = {f"features.{name}": value for name, value in features.state_dict().items()} | {
        "pool.p": torch.tensor([2.5])
    }
    if layer:
        state |= {"whiten.weight": whiten.weight.data, "whiten.bias": whiten.bias.data}
    else:
        meta["Lw"] = {"retrieval-SfM-120k": {"ms": {"m": mean, "P": projection}}}
    data = saved({"meta": meta, "state_dict": state}, _use_new_zipfile_serialization=not old_format)
    if old_format:
        data = data.replace(b"numpy._core", b"numpy.core")
    network = load_pretrained(Architecture("resnet101"), data)

    def reference(image):
        image = (image / 255 - torch.tensor(meta["mean"]).view(3, 1, 1)) / torch.tensor(meta["std"]).view(3, 1, 1)
        pooled = normalize(features(image).clamp(min=1e-6).pow(2.5).mean((2, 3)).pow(1 / 2.5))
        return normalize(whiten(pooled)) if layer else pooled

    images, p = [pixels(), pixels(32, 64)], 1 if layer else 2.5
    expected = normalize(torch.stack([reference(image) ** p for image in images]).mean(0) ** (1 / p))
    if not layer:
        expected = normalize(torch.from_numpy((projection @ (expected.numpy().T - mean)).T).float())
    torch.testing.assert_close(network.combine([network(image) for image in images]), expected, atol=1e-5, rtol=1e-3)
