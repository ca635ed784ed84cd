"""Stochastic gradient Hamiltonian Monte Carlo (Chen, Fox and Guestrin, 2014), on several chains at once."""

import math
from collections.abc import Callable

import numpy as np

CHAINS = 8
DESCENT, BURN_IN, DRAWS, THINNING = 100, 100, 10, 20
"""Steps of descent, steps whose samples are dropped, samples from each chain, and steps between them."""
RATE, STEP, FRICTION = 0.05, 0.15, 0.03
_FORGETTING = 0.05
_START = 0.5
"""Chains start at this share of the prior's spread, where no unit is saturated."""
Gradient = Callable[[np.ndarray], np.ndarray]


def _descend(gradient: Gradient, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The weights after RMSProp with momentum and a falling rate, and the mean square of their recent gradients."""
    squares = gradient(weights) ** 2
    velocity = np.zeros_like(weights)
    for count in range(DESCENT):
        slope = gradient(weights)
        squares += _FORGETTING * (slope**2 - squares)
        velocity += 0.2 * (slope / np.sqrt(np.maximum(squares, 1)) - velocity)
        weights = weights - RATE * (1 - count / DESCENT) * velocity
    return weights, squares


def sample_posterior(gradient: Gradient, size: int, rng: np.random.Generator) -> np.ndarray:
    """(CHAINS * DRAWS, size) samples. `gradient` is that of the negative log posterior, for (CHAINS, size) weights.

    The prior is taken to be standard normal. Each weight's step is divided by the root mean square of its recent
    gradients. Near a mode that estimates the root of the curvature, so one step size suits any data. Far from one it
    makes the steps too short, so the chains descend first. There is no Metropolis test: the samples are approximate.
    """
    shape = CHAINS, size
    weights, squares = _descend(gradient, _START * rng.standard_normal(shape, np.float32))
    momentum = rng.standard_normal(shape, np.float32)
    kick = math.sqrt(FRICTION * (2 - FRICTION))
    samples = []
    for count in range(1, BURN_IN + DRAWS * THINNING + 1):
        slope = gradient(weights)
        squares += _FORGETTING * (slope**2 - squares)
        step = STEP / np.sqrt(np.maximum(squares, 1))
        momentum = (1 - FRICTION) * momentum - step * slope + kick * rng.standard_normal(shape, np.float32)
        weights = weights + step * momentum
        if count > BURN_IN and count % THINNING == 0:
            samples.append(weights)
    return np.vstack(samples)
