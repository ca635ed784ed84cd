"""Our own baselines."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nago.core.errors import ConfigError
from nago.core.sizes import Shape
from nago.models.network import FusableNetwork, convolution

_WIDTHS = (32, 64, 96)
_SMALLEST_POOLED = 4
_TEMPERATURE = 4
_VARIANCE_FLOOR = 5e-4
_MOST_PIXELS = 2**21
_TAPS = 9
_LONGEST_MAP = 512
_RESNET_WIDTHS = (16, 32, 64)
_FILTERS = 32
_WIDTH = 4 * _FILTERS
_KERNEL_SIZES = (39, 19, 9)
"""The paper has 40, 20 and 10. Odd lengths need no uneven padding."""


# A small network of the kind in Jordan's CIFAR-10 speed runs (arXiv:2404.00498).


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


# The ResNets for CIFAR of He et al. (2016, section 4.2), whose shortcuts have no weights.


def _residual(inputs: int, width: int) -> nn.Sequential:
    """A block's residual branch. One that widens also halves the feature map."""
    first = convolution(inputs, width, stride=1 if inputs == width else 2)
    return nn.Sequential(first, nn.BatchNorm2d(width), nn.ReLU(), convolution(width, width), nn.BatchNorm2d(width))


class CifarResNet(FusableNetwork):
    """A ResNet of `depth` = 6n + 2 layers: three stages of n blocks, a global average and a linear layer."""

    def __init__(self, depth: int, shape: Shape, classes: int, compiled: bool) -> None:
        super().__init__(shape, compiled)
        inputs = _RESNET_WIDTHS[0]
        self.stem = nn.Sequential(convolution(shape[0], inputs), nn.BatchNorm2d(inputs), nn.ReLU())
        self.blocks = nn.ModuleList()
        self._added_channels = []
        for width in _RESNET_WIDTHS:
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


# One network of InceptionTime (Ismail Fawaz et al., 2020), the usual baseline for signals.


class _Inception(nn.Module):
    """Three long convolutions behind a bottleneck, beside a max-pool."""

    def __init__(self, inputs: int) -> None:
        super().__init__()
        narrowed = _FILTERS if inputs > 1 else 1
        self.bottleneck = nn.Conv1d(inputs, narrowed, 1, bias=False) if inputs > 1 else nn.Identity()
        self.branches = nn.ModuleList(
            nn.Conv1d(narrowed, _FILTERS, length, padding=length // 2, bias=False) for length in _KERNEL_SIZES
        )
        self.pooled = nn.Sequential(nn.MaxPool1d(3, 1, 1), nn.Conv1d(inputs, _FILTERS, 1, bias=False))
        self.norm = nn.BatchNorm1d(_WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        narrow = self.bottleneck(x)
        joined: Tensor = self.norm(torch.cat([*(branch(narrow) for branch in self.branches), self.pooled(x)], 1))
        return joined.relu()


class InceptionTime(nn.Module):
    """Two residual blocks of three modules each, a global average and a linear layer."""

    def __init__(self, shape: tuple[int, ...], classes: int) -> None:
        super().__init__()
        self.input_shape = tuple(shape)
        entries = shape[0], _WIDTH
        self.blocks = nn.ModuleList(
            nn.Sequential(_Inception(inputs), _Inception(_WIDTH), _Inception(_WIDTH)) for inputs in entries
        )
        self.shortcuts = nn.ModuleList(
            nn.Sequential(nn.Conv1d(inputs, _WIDTH, 1, bias=False), nn.BatchNorm1d(_WIDTH)) for inputs in entries
        )
        self.classifier = nn.Linear(_WIDTH, classes)

    def forward(self, x: Tensor) -> Tensor:
        for block, shortcut in zip(self.blocks, self.shortcuts, strict=True):
            x = (block(x) + shortcut(x)).relu()
        logits: Tensor = self.classifier(x.mean(2))
        return logits
