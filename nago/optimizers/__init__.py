"""What to try next, and for how long. No torch."""

from nago.optimizers.base import Optimizer
from nago.optimizers.methods import METHODS

__all__ = ["METHODS", "Optimizer"]
