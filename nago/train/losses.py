"""The training loss: cross-entropy for a class or for each label, squared error for numbers, or the user's own."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nago.data import Dataset
from nago.errors import ConfigError, show
from nago.settings import Recipe
from nago.targets import CLASS, LABELS

Criterion = Callable[[Tensor, Tensor], Tensor]
"""From logits and targets to the loss, summed over the images.

Targets are indices of classes, or rows of probabilities or of standardised numbers.
"""


def cross_entropy(smoothing: float, weights: Tensor | None = None) -> Criterion:
    def summed(logits: Tensor, targets: Tensor) -> Tensor:
        def widened(x: Tensor) -> Tensor:
            """A module may have more outputs than there are classes."""
            return F.pad(x, (0, logits.shape[1] - x.shape[-1]))

        targets = targets if targets.ndim == 1 else widened(targets)
        weight = None if weights is None else widened(weights)
        if weight is None or not smoothing:
            return F.cross_entropy(logits, targets, weight, reduction="sum", label_smoothing=smoothing)
        # PyTorch would weigh the smoothed share by class too, which pulls every image towards the rare classes.
        own = weight[targets] if targets.ndim == 1 else targets @ weight
        return (own * F.cross_entropy(logits, targets, reduction="none", label_smoothing=smoothing)).sum()

    return summed


def binary_cross_entropy(smoothing: float) -> Criterion:
    def summed(logits: Tensor, targets: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(logits, targets * (1 - smoothing) + smoothing / 2, reduction="sum")

    return summed


def squared_error(outputs: Tensor, targets: Tensor) -> Tensor:
    """Its mean over the numbers, so that predicting their means costs 1 an image."""
    return (outputs - targets).square().mean(1).sum()


def _class_weights(recipe: Recipe, data: Dataset) -> np.ndarray:
    """Scaled so that the mean weight of a training image is 1, which leaves the learning rate as it is."""
    counts = np.bincount(data.train.labels[data.train.rows], minlength=len(data.class_names))
    weights = 1 / counts.clip(1) if recipe.class_weights == "balanced" else np.array(recipe.class_weights, float)
    if not weights @ counts:
        raise ConfigError(f"class_weights is {show(recipe.class_weights)}, which gives every training image weight 0.")
    return np.asarray(weights * counts.sum() / (weights @ counts))


def criterion(recipe: Recipe, data: Dataset, own: Any, device: torch.device) -> Criterion:
    """The loss that the recipe asks for, or the user's `own`, which gives a mean or a value for each image."""
    recipe.check_loss(len(data.class_names), is_own=own is not None)
    if own is None:
        if data.target != CLASS:
            return binary_cross_entropy(recipe.label_smoothing) if data.target == LABELS else squared_error
        if recipe.class_weights == "none":
            return cross_entropy(recipe.label_smoothing)
        weights = torch.tensor(_class_weights(recipe, data), dtype=torch.float32, device=device)
        return cross_entropy(recipe.label_smoothing, weights)
    if isinstance(own, nn.Module):
        own.to(device)

    def summed(logits: Tensor, targets: Tensor) -> Tensor:
        loss = own(logits, targets)
        if not isinstance(loss, Tensor) or not loss.requires_grad:
            raise ConfigError(f"loss must return a tensor that depends on the logits, but gave {show(loss)}.")
        return loss.mean() * len(logits)

    return summed
