"""AGeM as Gu, Li and Xie (2018) define it, on torchvision's ResNets."""

from collections.abc import Iterator
from itertools import pairwise

import torch
import torchvision
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from agem.model.convnet import ConvNet
from agem.model.spec import Architecture


class AttentionBranch(nn.Module):
    """Att1, Att2_1 and Att2_2. The light form narrows each unit eightfold."""

    def __init__(self, inputs: int, channels: int, light: bool) -> None:
        super().__init__()
        wide, narrow = (channels // 16, channels // 16) if light else (channels // 2, channels // 4)
        self.att1 = nn.Sequential(
            *_convolution(inputs, wide, kernel=3, stride=2),
            *_convolution(wide, narrow, kernel=3),
            *_convolution(narrow, narrow, kernel=1),
            nn.Conv2d(narrow, channels, 1),
        )
        self.att2_1, self.att2_2 = (
            nn.Sequential(nn.Conv2d(channels, narrow, 1), nn.Conv2d(narrow, channels, 1))
            if light
            else nn.Sequential(nn.Conv2d(channels, channels, 1))
            for _ in range(2)
        )
        # A3 is then 0.5 everywhere, so that an untrained AGeM is exactly GeM.
        for parameter in self.att2_2[-1].parameters():
            nn.init.zeros_(parameter)

    def forward(self, x4: Tensor, x5a: Tensor, x5b: Tensor) -> Tensor:
        a1 = self.att1(x4).sigmoid()
        a2 = self.att2_1(a1 * x5a).sigmoid()
        return self.att2_2(a2 * x5b).sigmoid()

    @property
    def trained(self) -> bool:
        return any(bool(parameter.any()) for parameter in self.att2_2[-1].parameters())


class ResNetAGeM(ConvNet):
    backbone: torchvision.models.ResNet
    attention: AttentionBranch | None

    def __init__(self, architecture: Architecture, p: float) -> None:
        super().__init__(architecture, p)
        self.backbone = torchvision.models.get_model(architecture.backbone)
        self.channels = self.backbone.fc.in_features
        del self.backbone.fc
        attends, light = architecture.pooling == "attention", architecture.attention == "light"
        self.attention = AttentionBranch(self.channels // 2, self.channels, light) if attends else None
        self.add_projections()

    def features(self, stemmed: Tensor) -> tuple[Tensor, ...]:
        net = self.backbone
        x = net.maxpool(net.relu(net.bn1(net.conv1(stemmed))))
        maps = [net.layer3(net.layer2(net.layer1(x)))]
        for block in net.layer4:
            maps.append(block(maps[-1]))
        if self.attention is None:
            return (maps[-1],)
        return maps[0], maps[1], maps[2], maps[-1]  # ResNet-18 has two blocks: X5c is X5b

    def attend(self, *features: Tensor) -> tuple[Tensor, ...]:
        *earlier, x5c = features
        return (x5c if self.attention is None else x5c + self.attention(*earlier) * x5c,)

    @property
    def attention_trained(self) -> bool:
        return self.attention is not None and self.attention.trained

    def attention_spread(self, pixels: Tensor) -> float | None:
        if self.attention is None:
            return None
        gates = self.attention(*self.features(self.stem(pixels))[:-1])
        return float(gates.std((2, 3), correction=0).mean() / gates.mean())

    def freeze(self, dtype: torch.dtype, keep_attention: bool = False) -> None:
        if not (keep_attention or self.attention_trained):
            self.attention = None
        fold_batch_norms(self.eval())
        super().freeze(dtype)
        self.to(memory_format=torch.channels_last)

    def heavy_modules(self) -> Iterator[nn.Module]:
        yield self.backbone
        if self.attention is not None:
            yield self.attention


def fold_batch_norms(network: nn.Module) -> None:
    """Each BatchNorm here is registered right after the convolution that feeds it."""
    for parent in list(network.modules()):
        for (conv_name, conv), (norm_name, norm) in pairwise(list(parent.named_children())):
            if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                setattr(parent, conv_name, fuse_conv_bn_eval(conv, norm))
                setattr(parent, norm_name, nn.Identity())


def _convolution(inputs: int, outputs: int, kernel: int, stride: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]
