"""A small network of the kind in Jordan's CIFAR-10 speed runs (arXiv:2404.00498)."""

from typing import Any

import torch
from torch import Tensor, nn

from nago.baselines.fusable import FusableNetwork, Shape, convolution
from nago.errors import ConfigError

_WIDTHS = (32, 64, 96)
_SMALLEST_POOLED = 4
_TEMPERATURE = 4
_VARIANCE_FLOOR = 5e-4
_MOST_PIXELS = 2**21
_TAPS = 9
_LONGEST_MAP = 512


def whitening_filters(images: Tensor) -> Tensor:
    """Filters (4 * channels, channels, 2, 2) whose responses to `images` are uncorrelated, with a mean square near 1.

    Of many images, an even share is used.
    """
    count, channels, height, width = images.shape
    stride = -(-count * height * width // _MOST_PIXELS)
    moments = torch.zeros(4 * channels, 4 * channels, dtype=torch.float64)
    sample = images[::stride].detach().cpu()
    for chunk in sample.split(64):
        patches = chunk.double().unfold(2, 2, 1).unfold(3, 2, 1).permute(0, 2, 3, 1, 4, 5).reshape(-1, 4 * channels)
        moments += patches.T @ patches
    variances, directions = torch.linalg.eigh(moments / (len(sample) * (height - 1) * (width - 1)))
    filters: Tensor = directions * (variances + _VARIANCE_FLOOR).rsqrt()
    return filters.T.reshape(-1, channels, 2, 2).float()


class Speedrun(FusableNetwork):
    """A frozen whitening layer, three groups of two convolutions, a global max and a linear layer.

    A group halves the feature map only if at least 2 px remain.
    """

    def __init__(self, shape: Shape, classes: int, images: Tensor | None, compiled: bool) -> None:
        super().__init__(shape, compiled)
        channels = shape[0]
        side = min(shape[1:]) - 1
        if side < 1:
            raise ConfigError(f"speedrun needs images of at least 2 px, but these have {side + 1}. Use larger ones.")
        inputs = 8 * channels
        whitening = nn.Conv2d(channels, inputs, 2)
        whitening.weight.requires_grad_(False)
        whitening.bias = nn.Parameter(torch.zeros(inputs))
        if images is not None:
            filters = whitening_filters(images)
            whitening.weight.copy_(torch.cat([filters, -filters]))  # With both signs, ReLU loses nothing.
        self.features = nn.Sequential(whitening, nn.ReLU())
        for width in _WIDTHS:
            self.features.append(convolution(inputs, width))
            if side >= _SMALLEST_POOLED:
                self.features.append(nn.MaxPool2d(2))
                side //= 2
            self.features.extend([nn.BatchNorm2d(width), nn.ReLU()])
            self.features.extend([convolution(width, width), nn.BatchNorm2d(width), nn.ReLU()])
            inputs = width
        self.classifier = nn.Linear(inputs, classes)
        self.to(memory_format=torch.channels_last)

    def _sequences(self) -> list[nn.Module]:
        return [self.features]

    def _logits(self, run: Any, images: Tensor) -> Tensor:
        features = run.unwrap(run.layers(self.features, run.wrap(images)))
        logits: Tensor = self.classifier(features.amax((2, 3)))
        return logits / _TEMPERATURE


class SignalSpeedrun(FusableNetwork):
    """`Speedrun` for signals: three groups of two convolutions of length 9, a global average and a linear layer.

    The first convolution strides, so that a long signal leaves fewer than 512 steps.
    """

    def __init__(self, shape: Shape, classes: int, compiled: bool) -> None:
        super().__init__(shape, compiled)
        inputs, length = shape
        stride = 2 ** (length // _LONGEST_MAP).bit_length()
        self.features = nn.Sequential()
        for width in _WIDTHS:
            reach = max(_TAPS // 2, stride)
            self.features.append(nn.Conv2d(inputs, width, (1, 2 * reach + 1), (1, stride), (0, reach), bias=False))
            length = -(-length // stride)
            if length >= _SMALLEST_POOLED:
                self.features.append(nn.MaxPool2d((1, 2)))
                length //= 2
            second = nn.Conv2d(width, width, (1, _TAPS), padding=(0, _TAPS // 2), bias=False)
            self.features.extend([nn.BatchNorm2d(width), nn.ReLU(), second, nn.BatchNorm2d(width), nn.ReLU()])
            inputs = width
            stride = 1
        self.classifier = nn.Linear(inputs, classes)
        self.to(memory_format=torch.channels_last)

    def _sequences(self) -> list[nn.Module]:
        return [self.features]

    def _logits(self, run: Any, images: Tensor) -> Tensor:
        logits: Tensor = self.classifier(run.unwrap(run.layers(self.features, run.wrap(images))).mean((2, 3)))
        return logits
