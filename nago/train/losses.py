"""The training loss: the target's, with the recipe's class weights, or the user's own."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nago.data import Dataset
from nago.errors import ConfigError, show
from nago.settings import Recipe
from nago.targets.base import Criterion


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
        if recipe.class_weights == "none":
            return data.kind.loss(recipe.label_smoothing, None)
        weights = torch.tensor(_class_weights(recipe, data), dtype=torch.float32, device=device)
        return data.kind.loss(recipe.label_smoothing, weights)
    if isinstance(own, nn.Module):
        own.to(device)

    def summed(logits: Tensor, targets: Tensor) -> Tensor:
        loss = own(logits, targets)
        if not isinstance(loss, Tensor) or not loss.requires_grad:
            raise ConfigError(f"loss must return a tensor that depends on the logits, but gave {show(loss)}.")
        return loss.mean() * len(logits)

    return summed
