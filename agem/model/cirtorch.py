"""Retrieval-tuned checkpoints in cirtorch's layout."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy._core import multiarray

from agem.errors import UsageError
from agem.model.build import create
from agem.model.network import Network
from agem.model.spec import RESNETS, Architecture

_REBUILDERS: list[Any] = [multiarray._reconstruct, multiarray.scalar]
NUMPY_GLOBALS: list[Any] = [
    *_REBUILDERS,
    *((function, f"numpy.core.multiarray.{function.__name__}") for function in _REBUILDERS),
    np.ndarray,
    np.dtype,
    np.dtypes.Float32DType,
    np.dtypes.Float64DType,
]
"""What a checkpoint's arrays need in order to load. None of it runs code from the file."""

_PREFIXES = {
    "features.0.": "backbone.conv1.",
    "features.1.": "backbone.bn1.",
    **{f"features.{layer + 3}.": f"backbone.layer{layer}." for layer in (1, 2, 3, 4)},
    "lwhiten.": "local_projection.",
    "whiten.": "projection.",
    "pool.": "",
}


def is_checkpoint(state: dict[str, Any]) -> bool:
    return "meta" in state and "state_dict" in state


def to_network(checkpoint: dict[str, Any], wanted: Architecture, learned_whitening: bool) -> Network:
    """The checkpoint decides the backbone. A GeM one can take an attention branch, which starts neutral."""
    meta = checkpoint["meta"]
    pooling = meta.get("pooling")
    if meta.get("architecture") not in RESNETS or pooling not in ("gem", "mac", "spoc") or meta.get("regional"):
        kind = f"{meta.get('architecture')} with {'regional ' if meta.get('regional') else ''}{pooling}"
        raise UsageError(f"model.weights: this checkpoint is {kind}; agem reads ResNets with gem, mac or spoc")
    whitening = _learned_whitening(meta) if learned_whitening else {}
    # The neutral branch scales the map by 1.5, which only a bias before the pooling would notice.
    attends = pooling == "gem" and wanted.pooling == "attention" and not meta.get("local_whitening")
    network = create(
        replace(
            wanted,
            backbone=meta["architecture"],
            pooling="attention" if attends else pooling,
            mean=tuple(map(float, meta["mean"])),
            std=tuple(map(float, meta["std"])),
            local_projection=bool(meta.get("local_whitening")),
            projection=bool(meta.get("whitening")),
            learned_whitening=bool(whitening),
        )
    )
    state = {_renamed(name): value for name, value in checkpoint["state_dict"].items()} | whitening
    state["p"] = state.get("p", network.p).reshape(())
    try:
        missing = network.load_state_dict(state, strict=False).missing_keys
    except RuntimeError:
        raise UsageError(f"model.weights: the checkpoint's tensors do not fit {meta['architecture']}") from None
    if missing := [name for name in missing if not name.startswith("attention.") and "num_batches" not in name]:
        raise UsageError(f"model.weights: the checkpoint lacks {missing[0]}")
    return network


def _learned_whitening(meta: dict[str, Any]) -> dict[str, torch.Tensor]:
    """P (x - m) as a linear layer, from SfM-120k and for several scales where there is a choice."""
    fitted = meta.get("Lw") or {}
    if not fitted:
        return {}
    by_scales = fitted.get("retrieval-SfM-120k") or next(iter(fitted.values()))
    chosen = by_scales.get("ms") or by_scales["ss"]
    projection, mean = (np.asarray(chosen[name], dtype=np.float64) for name in ("P", "m"))
    return {
        "learned_whitening.weight": torch.from_numpy(projection).float(),
        "learned_whitening.bias": torch.from_numpy(-projection @ mean.ravel()).float(),
    }


def _renamed(name: str) -> str:
    return next((new + name.removeprefix(old) for old, new in _PREFIXES.items() if name.startswith(old)), name)
