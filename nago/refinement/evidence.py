"""Choose the noise of a Bayesian regression by its evidence."""

from typing import NamedTuple

import numpy as np


class NoiseFit(NamedTuple):
    """Results have the covariance `scale` * (kernel + `noise`).

    `cost` is minus twice the log evidence, less a constant.
    """

    cost: float
    scale: float
    noise: float


def fit_noise(spectrum: np.ndarray, along: np.ndarray, noises: np.ndarray, least_scale: float) -> NoiseFit:
    """The best of `noises`, for a kernel with these eigenvalues, and results that lie so far `along` its axes."""
    totals = spectrum.clip(0) + np.reshape(noises, (-1, 1))
    scales = (along**2 / totals).mean(1) + least_scale
    costs = len(along) * np.log(scales) + np.log(totals).sum(1)
    best = costs.argmin()
    return NoiseFit(costs[best], scales[best], noises[best])
