"""The losses of the targets. Only this module of the package loads PyTorch."""

from torch import Tensor
from torch.nn import functional as F

from nago.targets.base import Criterion

log_sigmoid = F.logsigmoid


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
