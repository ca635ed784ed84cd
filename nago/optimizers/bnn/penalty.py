"""Local penalisation (González et al., 2016), with the hard penaliser and local slopes of Alvi et al. (2019)."""

import math

import numpy as np
from scipy.spatial.distance import cdist

from nago.optimizers.bnn.surrogate import BnnPosterior

_TINY = 1e-9


def exclusion_radii(posterior: BnnPosterior, running: np.ndarray, seeks_minimum: bool) -> np.ndarray:
    """For the features of each running config, the distance within which another trial would add little.

    Over it, the metric can change by the posterior's deviation. If only the minimum is sought, it can also fall to the
    best result's level. A config's Lipschitz constant is its steepest slope to a result, as a root mean square over
    the posterior's samples.
    """
    at_running = posterior.samples(running)[0]
    at_results = posterior.samples(posterior.features)[0]
    rises = cdist(at_running.T, at_results.T) / math.sqrt(len(at_running))
    distances = cdist(running, posterior.features)
    slopes = np.divide(rises, distances, out=np.zeros_like(rises), where=distances > _TINY)
    change = at_running.std(0)
    if seeks_minimum:
        change += abs(at_running.mean(0) - at_results.mean(0).min())
    return np.asarray(change / slopes.max(1).clip(min=_TINY))


def log_penalty(candidates: np.ndarray, running: np.ndarray, radii: np.ndarray) -> np.ndarray:
    """For each candidate, the logarithm of a factor that rises from nearly 0 at a running config to 1 at its radius."""
    shares = cdist(candidates, running) / radii.clip(min=_TINY)
    return np.asarray(np.log(shares.clip(_TINY, 1)).sum(1))
