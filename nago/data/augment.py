"""Augment and mix a whole batch at once on its device. Batches are (images, height, width, channels), in 0..1."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from nago.core import sizes
from nago.core.sizes import Sides, Size

_MOST_SHIFT = 0.3
_MOST_ANGLE = math.radians(135)


def _uniform(x: Tensor, generator: torch.Generator, low: float = 0, high: float = 1) -> Tensor:
    """One number for each image."""
    return torch.empty(len(x), device=x.device).uniform_(low, high, generator=generator)


def shift_and_flip(
    x: Tensor, pad: Size, generator: torch.Generator, flip: float = 0.5, mode: str = "constant"
) -> Tensor:
    """Pad, crop back to size at a random place, and mirror each image with the probability `flip`.

    `mode` is that of F.pad, so by default the padding is 0.
    """
    count, height, width, channels = x.shape
    above, beside = sizes.sides(pad)
    top, left = _offsets(x, (2 * above + 1, 2 * beside + 1), generator)
    steps = torch.arange(width, device=x.device)
    columns = left - beside + torch.where(_uniform(x, generator)[:, None] < flip, steps.flip(0), steps)
    rows = top - above + torch.arange(height, device=x.device)
    inner_rows, inner_columns = _inside(rows, height, mode), _inside(columns, width, mode)
    starts = (torch.arange(count, device=x.device)[:, None] * height + inner_rows) * width
    shifted = x.reshape(-1, channels).index_select(0, (starts[:, :, None] + inner_columns[:, None]).flatten())
    if mode != "constant":
        return shifted.view(x.shape)
    is_padding = (rows != inner_rows)[:, :, None] | (columns != inner_columns)[:, None]
    return shifted.view(x.shape).masked_fill_(is_padding[..., None], 0)


def turned(x: Tensor, generator: torch.Generator) -> Tensor:
    """Each square image upside down, and transposed, each with the probability 1/2. With a mirror, that is 8 views."""
    x = torch.where(_uniform(x, generator).view(-1, 1, 1, 1) < 0.5, x.flip(1), x)
    return torch.where(_uniform(x, generator).view(-1, 1, 1, 1) < 0.5, x.transpose(1, 2), x).contiguous()


def _inside(places: Tensor, side: int, mode: str) -> Tensor:
    """Each of `places`, or for one beyond an edge the place that pads it."""
    return side - 1 - (side - 1 - places.abs()).abs() if mode == "reflect" else places.clamp(0, side - 1)


def _offsets(x: Tensor, ends: Sides, generator: torch.Generator) -> list[Tensor]:
    """A row and a column for each image, (images, 1) each, below `ends`."""
    draws = torch.randint(math.lcm(*ends), (2, len(x), 1), generator=generator, device=x.device)
    return [drawn % end for drawn, end in zip(draws, ends, strict=True)]


def cut_out(x: Tensor, length: int, generator: torch.Generator) -> Tensor:
    """Zero a square about a random pixel of each image, or a stretch of each signal. It may reach over the edge."""
    sides = x.shape[1], x.shape[2]
    spans = []
    for side, middle in zip(sides, _offsets(x, sides, generator), strict=True):
        offsets = torch.arange(side, device=x.device) - (middle - length // 2)
        spans.append((offsets >= 0) & (offsets < length))
    rows, columns = spans
    return x.masked_fill((rows[:, :, None] & columns[:, None, :])[..., None], 0)


def warp(x: Tensor, generator: torch.Generator) -> Tensor:
    """Stretch or squeeze each signal by up to a fifth, shift it by up to a tenth, and scale it by up to a tenth."""
    count, _, length, channels = x.shape
    rate = _uniform(x, generator, -math.log(1.2), math.log(1.2)).exp()[:, None]
    middle = (length - 1) / 2
    centre = middle + length * _uniform(x, generator, -0.1, 0.1)[:, None]
    times = (centre + rate * (torch.arange(length, device=x.device) - middle)).clamp_(0, length - 1)
    before, after = (
        x.gather(2, steps.long().view(count, 1, length, 1).expand(-1, -1, -1, channels))
        for steps in (times.floor(), times.ceil())
    )
    warped = before.lerp(after, times.frac().view(count, 1, length, 1))
    return warped * _uniform(x, generator, 0.9, 1.1).view(-1, 1, 1, 1)


def vary_sound(x: Tensor, generator: torch.Generator) -> Tensor:
    """Standardised spectrograms, as from another speaker, microphone and room. Time keeps its direction.

    Each is stretched and shifted in time and a little in pitch, and gets another frequency response, contrast and floor
    of noise. A band and a stretch of time are masked (Park et al., 2019).
    """
    count, bands, frames, _ = x.shape

    def around(centre: float, reach: float) -> Tensor:
        return _uniform(x, generator, centre - reach, centre + reach).view(-1, 1, 1)

    pitches, times = (torch.linspace(-1, 1, length, device=x.device) for length in (bands, frames))
    pitches, times = pitches[:, None].expand(count, bands, frames), times.expand(count, bands, frames)
    bent = around(1, 0.25) * times + around(0, 0.2) + around(0, 0.2) * (1 - times.square())
    grid = torch.stack([bent, around(1, 0.08) * pitches + around(0, 0.06)], 3)
    levels = F.grid_sample(x.permute(0, 3, 1, 2), grid, padding_mode="border", align_corners=True)[:, 0]
    response = sum(around(0, 0.3) * (order * math.pi / 2 * (pitches + 1)).cos() for order in range(4))
    levels = torch.logaddexp(3 * around(1, 0.2) * (levels + response), 3 * around(-1.5, 1.5)) / 3
    for places in pitches, times:
        levels = levels.masked_fill((places - around(0, 1)).abs() < around(0.06, 0.1), 0)
    return levels[..., None]


def resized_crop(x: Tensor, size: Size, generator: torch.Generator) -> Tensor:
    """8% to 100% of the area, at an aspect from 3:4 to 4:3, resized to `size` and mirrored for half of the images."""
    area, aspect = _uniform(x, generator, 0.08, 1), _uniform(x, generator, -math.log(4 / 3), math.log(4 / 3)).exp()
    width, height = (area * aspect).sqrt().clamp(max=1), (area / aspect).sqrt().clamp(max=1)
    across, down = (1 - width) * _uniform(x, generator, -1, 1), (1 - height) * _uniform(x, generator, -1, 1)
    mirror, zero = torch.where(_uniform(x, generator) < 0.5, -1.0, 1.0), torch.zeros_like(width)
    theta = torch.stack([width * mirror, zero, across, zero, height, down], dim=1).view(-1, 2, 3)
    grid = F.affine_grid(theta, [len(x), x.shape[3], *sizes.sides(size)], align_corners=False)
    return F.grid_sample(x.permute(0, 3, 1, 2), grid, padding_mode="border", align_corners=False).permute(0, 2, 3, 1)


def colour_jitter(x: Tensor, generator: torch.Generator) -> Tensor:
    """Brightness, contrast and saturation by up to 0.4, then hue by up to 0.2 of a turn about the grey axis.

    The last three are one affine map of each pixel, so they take one pass over the batch.
    """
    brightness, contrast, saturation = (_uniform(x, generator, 0.6, 1.4).view(-1, 1, 1) for _ in range(3))
    pixels = (x.flatten(1, 2) * brightness).clamp_(max=1)
    if x.shape[3] != 3:
        return pixels.mean((1, 2), keepdim=True).lerp(pixels, contrast).clamp_(0, 1).view(x.shape)
    same = torch.eye(3, device=x.device)
    grey = 0.299 * same[:, :1] + 0.587 * same[:, 1:2] + 0.114 * same[:, 2:]
    angle = _uniform(x, generator, -0.4 * math.pi, 0.4 * math.pi).view(-1, 1, 1)
    turn = 1 / 3 + angle.cos() * (same - 1 / 3) + angle.sin() * (same.roll(1, 1) - same.roll(-1, 1)) / math.sqrt(3)
    level = (pixels.flatten(1).view(len(x), x.shape[1], -1).mean(1).view(len(x), -1, 3) @ grey).mean(1, keepdim=True)
    matrix = contrast * (grey + saturation * (same - grey)) @ turn
    return torch.bmm(pixels, matrix).add_((1 - contrast) * level).clamp_(0, 1).view(x.shape)


# Mix the images of a batch and their labels: mixup (Zhang et al., 2018) and CutMix (Yun et al., 2019).


def mixed(
    images: Tensor, labels: Tensor, classes: int, mixup: float, cutmix: float, rng: np.random.Generator
) -> tuple[Tensor, Tensor]:
    """NCHW `images` or NCL signals, each mixed with the one before it, and their float32 (batch, classes) targets.

    `mixup` and `cutmix` are the alpha of a Beta distribution, and 0 turns one off. With both, a batch gets either
    with equal probability. A batch shares one weight and one box. The arguments are left unchanged.
    """
    rows = labels[:, None] == torch.arange(classes, device=labels.device) if labels.ndim == 1 else labels
    probabilities = rows.float()
    if not (mixup or cutmix):
        return images, probabilities
    partners = images.roll(1, 0)
    if cutmix and (not mixup or rng.random() < 0.5):
        sides = images.shape[2:]
        scale = rng.beta(cutmix, cutmix) ** (1 / len(sides))
        spans = [_span(side, scale, rng) for side in sides]
        images = images.clone()
        images[:, :, *spans] = partners[:, :, *spans]
        share = math.prod(span.stop - span.start for span in spans) / math.prod(sides)
    else:
        share = float(rng.beta(mixup, mixup))
        images = images.lerp(partners, share)
    return images, probabilities.lerp(probabilities.roll(1, 0), share)


def _span(side: int, scale: float, rng: np.random.Generator) -> slice:
    """`scale` of `side` about a random pixel, cut off at the edges."""
    length = round(side * scale)
    start = int(rng.integers(side)) - length // 2
    return slice(max(0, start), min(side, start + length))


# TrivialAugment (Müller and Hutter, 2021) for a whole batch on its device.
#
# Each operation takes (images, height, width, channels) in 0..1, and a strength in -1..1 of the shape (images, 1, 1,
# 1). The ranges are the paper's wide ones, except that translation follows the image's size.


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
