"""Networks from an architecture, and to and from safetensors. A new family is added in `create`."""

from dataclasses import asdict
from pathlib import Path

import safetensors.torch
import torch

from agem.hashing import checksum, fingerprint
from agem.model.network import Network
from agem.model.spec import RESNETS, Architecture


def create(architecture: Architecture, p: float = 3.0, seed: int = 0) -> Network:
    """A network with seeded weights: the same arguments always give the same one."""
    family: type[Network]
    if architecture.backbone in RESNETS:
        from agem.model.resnet import ResNetAGeM as family
    elif architecture.patch:
        from agem.model.transformer import TransformerAGeM as family
    else:
        from agem.model.convnet import TimmConvNet as family
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return family(architecture, p).eval()


def restore(architecture: Architecture, weights: Path) -> Network:
    with torch.device("meta"):  # initialising weights that are about to be replaced is wasted time
        network = create(architecture)
    network.load_state_dict(safetensors.torch.load_file(weights), assign=True)
    return network


def serialise(network: Network) -> tuple[bytes, str]:
    """The weights, and the model's identity."""
    state = {name: value.detach().cpu().contiguous() for name, value in network.state_dict().items()}
    weights = safetensors.torch.save(state)
    return weights, fingerprint(asdict(network.architecture), checksum(weights))
