"""Stochastic gradient Hamiltonian Monte Carlo (Chen, Fox and Guestrin, 2014), on several chains at once."""

import math
from collections.abc import Callable

import numpy as np

CHAINS, BURN_IN, DRAWS, THINNING = 8, 200, 10, 20
STEP, FRICTION = 0.15, 0.03
_FORGETTING = 0.02
_START = 0.5
"""Chains start at this share of the prior's spread, where no unit is saturated."""


def sample_posterior(gradient: Callable[[np.ndarray], np.ndarray], size: int, rng: np.random.Generator) -> np.ndarray:
    """(CHAINS * DRAWS, size) samples. `gradient` is that of the negative log posterior, for (CHAINS, size) weights.

    The prior is taken to be standard normal. Each weight's step is divided by the root mean square of its recent
    gradients, which estimates the root of the curvature, so one step size suits any data. There is no Metropolis
    test, so the samples are approximate.
    """
    shape = CHAINS, size
    weights = _START * rng.standard_normal(shape, np.float32)
    momentum = np.zeros(shape, np.float32)
    curvature = gradient(weights) ** 2
    kick = math.sqrt(FRICTION * (2 - FRICTION))
    samples = []
    for count in range(1, BURN_IN + DRAWS * THINNING + 1):
        slope = gradient(weights)
        curvature += _FORGETTING * (slope**2 - curvature)
        step = STEP / np.sqrt(np.maximum(curvature, 1))
        momentum = (1 - FRICTION) * momentum - step * slope + kick * rng.standard_normal(shape, np.float32)
        weights = weights + step * momentum
        if count > BURN_IN and count % THINNING == 0:
            samples.append(weights)
    return np.vstack(samples)
