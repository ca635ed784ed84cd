"""Augment a whole batch at once on its device. Batches are (images, height, width, channels); colours are in 0..1."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from nago import sizes
from nago.sizes import Sides, Size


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
    columns = left + torch.where(_uniform(x, generator)[:, None] < flip, steps.flip(0), steps)
    padded = F.pad(x.permute(0, 3, 1, 2), (beside, beside, above, above), mode).permute(0, 2, 3, 1).flatten(2)
    rows = padded.gather(1, (top + torch.arange(height, device=x.device))[:, :, None].expand(-1, -1, padded.shape[2]))
    numbers = (columns[:, :, None] * channels + torch.arange(channels, device=x.device)).view(count, 1, -1)
    return rows.gather(2, numbers.expand(-1, height, -1)).view(x.shape)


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
