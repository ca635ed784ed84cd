"""Proposals from Gaussian processes. This is the only part of the optimizers that loads PyTorch."""

import warnings

with warnings.catch_warnings(action="ignore"):  # It calls torch.jit.script, which is deprecated, as it loads.
    import botorch  # noqa: F401
