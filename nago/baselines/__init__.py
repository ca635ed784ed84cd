"""Networks made by hand, by name, to compare with searched ones. Importing this package does not import torch."""

from nago.baselines.factory import create_baseline
from nago.baselines.names import find_baseline, list_baselines

__all__ = ["create_baseline", "find_baseline", "list_baselines"]
