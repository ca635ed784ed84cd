"""TrivialAugment (Müller and Hutter, 2021) for a whole batch on its device.

Each operation takes (images, height, width, channels) in 0..1, and a strength in -1..1 of the shape (images, 1, 1, 1).
The ranges are the paper's wide ones, except that translation follows the image's size.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

_MOST_SHIFT = 0.3
_MOST_ANGLE = math.radians(135)


def _warp(x: Tensor, entries: dict[tuple[int, int], Tensor]) -> Tensor:
    """An affine map about the centre, filled with black. Its 2x3 matrix is the identity but for `entries`."""
    theta = torch.eye(2, 3, device=x.device).repeat(len(x), 1, 1)
    for (row, column), entry in entries.items():
        theta[:, row, column] = entry.flatten()
    theta[:, 0, 1] *= x.shape[1] / x.shape[2]  # The grid runs from -1 to 1 along both sides, however long they are.
    theta[:, 1, 0] *= x.shape[2] / x.shape[1]
    maps = x.permute(0, 3, 1, 2)
    grid = F.affine_grid(theta, list(maps.shape), align_corners=False)
    return F.grid_sample(maps, grid, align_corners=False).permute(0, 2, 3, 1)


def _grey(x: Tensor) -> Tensor:
    if x.shape[3] != 3:
        return x.mean(3, keepdim=True)
    return 0.299 * x[..., :1] + 0.587 * x[..., 1:2] + 0.114 * x[..., 2:]


def _levels(x: Tensor) -> Tensor:
    return (255 * x).round().clamp_(0, 255)


def _away_from(base: Tensor, x: Tensor, strength: Tensor) -> Tensor:
    return (x + strength * (x - base)).clamp_(0, 1)


def identity(x: Tensor, strength: Tensor) -> Tensor:
    return x


def shear_x(x: Tensor, strength: Tensor) -> Tensor:
    return _warp(x, {(0, 1): strength})


def shear_y(x: Tensor, strength: Tensor) -> Tensor:
    return _warp(x, {(1, 0): strength})


def translate_x(x: Tensor, strength: Tensor) -> Tensor:
    return _warp(x, {(0, 2): 2 * _MOST_SHIFT * strength})


def translate_y(x: Tensor, strength: Tensor) -> Tensor:
    return _warp(x, {(1, 2): 2 * _MOST_SHIFT * strength})


def rotate(x: Tensor, strength: Tensor) -> Tensor:
    cos = (_MOST_ANGLE * strength).cos()
    sin = (_MOST_ANGLE * strength).sin()
    return _warp(x, {(0, 0): cos, (0, 1): -sin, (1, 0): sin, (1, 1): cos})


def brightness(x: Tensor, strength: Tensor) -> Tensor:
    return (x * (1 + strength)).clamp_(0, 1)


def saturation(x: Tensor, strength: Tensor) -> Tensor:
    return _away_from(_grey(x), x, strength)


def contrast(x: Tensor, strength: Tensor) -> Tensor:
    return _away_from(_grey(x).mean((1, 2), keepdim=True), x, strength)


def sharpness(x: Tensor, strength: Tensor) -> Tensor:
    """Sharpen or blur by Pillow's smoothing filter, in which a pixel weighs 5 and each neighbour 1."""
    maps = F.pad(x.permute(0, 3, 1, 2), (1, 1, 1, 1), mode="replicate")
    box = F.avg_pool2d(maps, 3, stride=1).permute(0, 2, 3, 1)
    return _away_from((9 * box + 4 * x) / 13, x, strength)


def posterize(x: Tensor, strength: Tensor) -> Tensor:
    """Drop up to 6 of the 8 bits."""
    step = 2 ** (6 * strength.abs()).round()
    return (_levels(x) / step).floor() * step / 255


def solarize(x: Tensor, strength: Tensor) -> Tensor:
    return torch.where(x >= 1 - strength.abs(), 1 - x, x)


def autocontrast(x: Tensor, strength: Tensor) -> Tensor:
    """Stretch each channel to the whole range, unless it is flat."""
    low = x.amin((1, 2), keepdim=True)
    spread = x.amax((1, 2), keepdim=True) - low
    return torch.where(spread > 0.5 / 255, (x - low) / spread, x)


def equalize(x: Tensor, strength: Tensor) -> Tensor:
    """Flatten each channel's histogram, unless the channel is flat: a level becomes its cumulative share."""
    levels = _levels(x).long().flatten(1, 2)
    counts = levels.new_zeros(len(x), 256, x.shape[3]).scatter_add_(1, levels, torch.ones_like(levels))
    ranks = counts.cumsum(1).gather(1, levels).view(x.shape)
    ranks = ranks - ranks.amin((1, 2), keepdim=True)
    highest = ranks.amax((1, 2), keepdim=True)
    return torch.where(highest > 0, ranks / highest, x)


_AFFINE = (shear_x, shear_y, translate_x, translate_y, rotate)
_COLOUR = (brightness, saturation, contrast, sharpness, posterize, solarize, autocontrast, equalize)
OPERATIONS = (identity, *_AFFINE, *_COLOUR)


def trivial_augment(x: Tensor, generator: torch.Generator) -> Tensor:
    """Apply one of `OPERATIONS` to each image, with the operation and its strength drawn uniformly.

    The images are dealt into equal groups, one for each operation, and spare places hold copies. So an image is
    worked on once, and no shape depends on a random number, which the host would have to wait for.
    """
    group = math.ceil(len(x) / len(OPERATIONS))
    places = group * len(OPERATIONS)
    order = torch.rand(places, generator=generator, device=x.device).argsort()
    strengths = torch.empty(places, 1, 1, 1, device=x.device).uniform_(-1, 1, generator=generator)
    groups = zip(OPERATIONS, x[order % len(x)].split(group), strengths.split(group), strict=True)
    changed = torch.cat([operation(images, strength) for operation, images, strength in groups])
    return changed[order.argsort()[: len(x)]]
