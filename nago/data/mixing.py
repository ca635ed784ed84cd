"""Mix the images of a batch and their labels: mixup (Zhang et al., 2018) and CutMix (Yun et al., 2019)."""

import math

import numpy as np
import torch
from torch import Tensor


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
