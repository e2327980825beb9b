"""Pooling of a convolutional feature map, and any such network that timm names."""

from torch import Tensor

from agem.model.network import Network
from agem.model.spec import Architecture


class ConvNet(Network):
    def pool(self, *outputs: Tensor) -> Tensor:
        return self.pool_cells(outputs[0].permute(0, 2, 3, 1).flatten(1, 2))

    def attention_map(self, pixels: Tensor) -> Tensor:
        """Each cell's share in the pooled descriptor, which plain GeM has too."""
        cells = self.body(self.stem(pixels))[0][0].permute(1, 2, 0).float()
        shares = cells.clamp(min=1e-6).pow(self.exponent)
        return shares / shares.sum((0, 1)) @ self.pool(cells.permute(2, 0, 1)[None])[0].square()


class TimmConvNet(ConvNet):
    """MAC, SPoC or GeM. The attention branch is particular to a ResNet's blocks."""

    attention = None

    def __init__(self, architecture: Architecture, p: float) -> None:
        import timm  # on use: it adds a second to every ResNet search

        super().__init__(architecture, p)
        backbone = timm.create_model(architecture.backbone, num_classes=0)
        self.backbone, self.channels = backbone, backbone.num_features
        self.add_projections()

    def features(self, stemmed: Tensor) -> tuple[Tensor, ...]:
        return (self.backbone.forward_features(stemmed),)  # type: ignore[operator]
