"""The layers that torch.nn lacks."""

import itertools
import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

POOL_IGNORES_PADDING = torch.__version__ < "2.14"
"""Whether the backward pass of a channels-last average pool on CUDA ignores its padding: pytorch#188344."""
_COLOUR_FREQUENCY = 1.5
"""Where a difference between channels ranks among the spatial frequencies, by its variance in photographs."""


def _cosines(size: int) -> Tensor:
    """The orthonormal basis of the discrete cosine transform, as rows."""
    steps = torch.arange(size, dtype=torch.float64)
    rows = torch.cos(math.pi * steps[:, None] * (steps + 0.5) / size)
    return F.normalize(rows, dim=1)


class CosineFilters(nn.Module):
    """The `count` lowest frequencies of each patch, with both signs, so that a ReLU loses nothing. It has no weights.

    The cosine transform is near the principal components of natural images. With a BatchNorm behind it, it whitens
    them, and needs no data to be built.
    """

    filters: Tensor

    def __init__(self, channels: int, count: int, kernel: tuple[int, int], stride: int) -> None:
        super().__init__()
        self.stride = stride
        across, down, along = map(_cosines, (channels, *kernel))
        frequencies = sorted(
            itertools.product(range(channels), *map(range, kernel)),
            key=lambda index: _COLOUR_FREQUENCY * (index[0] > 0) + index[1] + index[2],
        )
        filters = torch.stack(
            [across[c][:, None, None] * torch.outer(down[y], along[x]) for c, y, x in frequencies[:count]]
        )
        self.register_buffer("filters", torch.cat([filters, -filters]).to(torch.get_default_dtype()), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        return F.conv2d(images, self.filters, stride=self.stride)


class ChannelsFirstAvgPool2d(nn.AvgPool2d):
    """Has the right gradients on CUDA even where POOL_IGNORES_PADDING."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.contiguous() if isinstance(input, Tensor) and input.is_cuda else input)


def blurred_max_pool(x: Tensor) -> Tensor:
    return F.avg_pool2d(F.max_pool2d(x, 2, 1), 2, ceil_mode=True, count_include_pad=False)


class BlurredMaxPool(nn.Module):
    """Halves a map, rounding down. Each result is the mean of the 2x2 maxima within a 3x3 window.

    A shift by a pixel changes it less than it does a plain max-pool (Zhang, 2019).
    """

    def forward(self, x: Tensor) -> Tensor:
        return blurred_max_pool(x)


class BlurredMaxPool1d(nn.Module):
    """`BlurredMaxPool` for maps of height 1."""

    def forward(self, x: Tensor) -> Tensor:
        return F.avg_pool2d(F.max_pool2d(x, (1, 2), 1), (1, 2), ceil_mode=True, count_include_pad=False)


class SqueezeExcite(nn.Module):
    """Scales each channel by a gate that is computed from the means of all channels (Hu et al., 2018)."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.squeeze = nn.Conv2d(width, hidden, 1)
        self.excite = nn.Conv2d(hidden, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        gates: Tensor = self.excite(self.squeeze(x.mean((2, 3), keepdim=True)).relu()).sigmoid()
        return x * gates
