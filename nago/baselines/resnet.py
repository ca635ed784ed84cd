"""The ResNets for CIFAR of He et al. (2016, section 4.2), whose shortcuts have no weights."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nago.baselines.fusable import FusableNetwork, Shape, convolution

_WIDTHS = (16, 32, 64)


def _residual(inputs: int, width: int) -> nn.Sequential:
    """A block's residual branch. One that widens also halves the feature map."""
    first = convolution(inputs, width, stride=1 if inputs == width else 2)
    return nn.Sequential(first, nn.BatchNorm2d(width), nn.ReLU(), convolution(width, width), nn.BatchNorm2d(width))


class CifarResNet(FusableNetwork):
    """A ResNet of `depth` = 6n + 2 layers: three stages of n blocks, a global average and a linear layer."""

    def __init__(self, depth: int, shape: Shape, classes: int, compiled: bool) -> None:
        super().__init__(shape, compiled)
        inputs = _WIDTHS[0]
        self.stem = nn.Sequential(convolution(shape[0], inputs), nn.BatchNorm2d(inputs), nn.ReLU())
        self.blocks = nn.ModuleList()
        self._added_channels = []
        for width in _WIDTHS:
            for _ in range((depth - 2) // 6):
                self.blocks.append(_residual(inputs, width))
                self._added_channels.append(width - inputs)
                inputs = width
        self.classifier = nn.Linear(inputs, classes)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, nonlinearity="relu")
        self.to(memory_format=torch.channels_last)

    def _sequences(self) -> list[nn.Module]:
        return [self.stem, *self.blocks]

    def _logits(self, run: Any, images: Tensor) -> Tensor:
        x = run.unwrap(run.layers(self.stem, run.wrap(images)))
        for block, added in zip(self.blocks, self._added_channels, strict=True):
            residual = run.unwrap(run.layers(block, run.wrap(x)))
            shortcut = F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, 0, added)) if added else x
            x = (residual + shortcut).relu_()
        logits: Tensor = self.classifier(x.mean((2, 3)))
        return logits
