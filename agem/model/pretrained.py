"""Published weights: from the Hugging Face hub by name, or from a file or folder."""

import io
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from agem.errors import AgemError, UsageError, describe
from agem.model import cirtorch
from agem.model.build import create
from agem.model.network import Network
from agem.model.spec import RESNETS, Architecture, default_weights

_FILE_NAMES = ("model.safetensors", "pytorch_model.bin", "*.safetensors", "*.pth", "*.pt")


def load_pretrained(
    wanted: Architecture, weights: str | bytes | None, p: float = 3.0, learned_whitening: bool = True
) -> Network:
    """Missing or ill-fitting weights are an error, never random weights."""
    architecture, hub_name = _describe(wanted)
    weights = weights or hub_name
    state = _read(weights if isinstance(weights, bytes) else _find(weights))
    if cirtorch.is_checkpoint(state):
        return cirtorch.to_network(state, wanted, learned_whitening)
    network = create(architecture, p)
    state = state.get("state_dict", state)
    try:
        if architecture.patch:
            from timm.models.vision_transformer import checkpoint_filter_fn

            state = checkpoint_filter_fn(state, network.backbone)
        missing = network.backbone.load_state_dict(state, strict=False).missing_keys
    except RuntimeError:
        raise UsageError(f"the weights do not fit {architecture.backbone}: their shapes differ") from None
    if missing := [name for name in missing if not name.endswith("num_batches_tracked")]:
        raise UsageError(f"the weights do not fit {architecture.backbone}: they lack {missing[0]}")
    if architecture.backbone in RESNETS and (deeper := _unused_layers(state, network)):
        raise UsageError(f"the weights do not fit {architecture.backbone}: it has no {deeper[0]}")
    return network


def _unused_layers(state: dict[str, Any], network: Network) -> list[str]:
    known = network.backbone.state_dict()
    return [name for name in state if name.startswith("layer") and name not in known]


def _describe(wanted: Architecture) -> tuple[Architecture, str]:
    """Fill in what timm knows of a backbone, and name its default weights."""
    name = wanted.backbone
    if hub_name := default_weights(name):
        return _checked(wanted, ("attention", "gem", "mac", "spoc")), hub_name
    import timm

    try:
        with torch.device("meta"):
            model = timm.create_model(name)
    except RuntimeError:
        raise UsageError(f"model.backbone: {name} is neither one of {', '.join(RESNETS)} nor a timm model") from None
    published = model.pretrained_cfg
    architecture = replace(wanted, mean=tuple(published["mean"]), std=tuple(published["std"]))
    if type(model) is timm.models.VisionTransformer and model.cls_token is not None:
        architecture = replace(architecture, patch=model.patch_embed.patch_size[0])
    elif published.get("fixed_input_size") or getattr(model, "output_fmt", "NCHW") != "NCHW":
        raise UsageError(f"model.backbone: {name} is neither convolutional nor a plain ViT with a class token")
    else:
        _checked(architecture, ("gem", "mac", "spoc"))
    return architecture, published.get("hf_hub_id", f"timm/{name}")


def _checked(architecture: Architecture, poolings: tuple[str, ...]) -> Architecture:
    if architecture.pooling not in poolings:
        raise UsageError(f"model.pooling: {architecture.backbone} takes {', '.join(poolings)}")
    return architecture


def _find(weights: str) -> bytes:
    path = Path(weights)
    if path.is_dir():
        path = next((file for pattern in _FILE_NAMES for file in sorted(path.glob(pattern))), path)
    if path.is_file():
        return path.read_bytes()
    if not re.fullmatch(r"[\w.-]+/[\w.-]+", weights):
        raise UsageError(f"model.weights: there are no weights at {weights}")
    import huggingface_hub

    huggingface_hub.logging.set_verbosity_error()
    cached = huggingface_hub.try_to_load_from_cache(weights, _FILE_NAMES[0])
    try:
        file = cached if isinstance(cached, str) else huggingface_hub.hf_hub_download(weights, _FILE_NAMES[0])
    except Exception as error:
        raise AgemError(
            f"cannot download the weights {weights} ({type(error).__name__}): "
            "check the name and the network, or set model.weights to a file"
        ) from error
    return Path(file).read_bytes()


def _read(data: bytes) -> dict[str, Any]:
    try:
        if data[8:9] == b"{":
            return safetensors.torch.load(data)
        with torch.serialization.safe_globals(cirtorch.NUMPY_GLOBALS):
            state = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True, encoding="latin1")
        return dict(state)
    except Exception as error:
        refused = re.search(r"Unsupported global: GLOBAL (\S+)", str(error))
        cause = f"it asks to run {refused[1]}" if refused else describe(error)[:120]
        raise UsageError(f"model.weights: not a file of plain tensors: {cause}") from None
