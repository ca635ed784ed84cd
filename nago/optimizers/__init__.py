"""What to try next, and for how long."""

from nago.optimizers.base import Optimizer

__all__ = ["Optimizer"]
