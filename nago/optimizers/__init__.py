"""What to try next, and for how long."""

from nago.optimizers.base import Optimizer
from nago.optimizers.methods import METHODS

__all__ = ["METHODS", "Optimizer"]
