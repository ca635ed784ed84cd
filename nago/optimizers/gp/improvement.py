"""Expected hypervolume improvement in closed form. With one objective it is expected improvement."""

from collections.abc import Sequence

import numpy as np
import torch
from botorch.utils.multi_objective.box_decompositions.non_dominated import FastNondominatedPartitioning
from scipy.special import log_ndtr, ndtr

from nago.optimizers.gp.surrogate import Belief


def _shortfall(belief: Belief | np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """(candidates, bounds): the expected value of max(0, bound - metric). An array holds exact values."""
    if isinstance(belief, np.ndarray):
        return np.asarray(np.maximum(0, bounds - belief[:, None]))
    distinct, places = np.unique(bounds, return_inverse=True)
    room, mean, deviation = np.maximum(distinct - belief.floor, 1e-300), belief.mean[:, None], belief.deviation[:, None]
    z = (np.log(room) - mean) / deviation
    return np.asarray(room * ndtr(z) - np.exp(mean + deviation**2 / 2 + log_ndtr(z - deviation)))[:, places]


def chance_within(belief: Belief | np.ndarray, limit: float) -> np.ndarray:
    if isinstance(belief, np.ndarray):
        return np.asarray(belief <= limit)
    return np.asarray(ndtr((np.log(max(limit - belief.floor, 1e-300)) - belief.mean) / belief.deviation))


class Improvement:
    """Over `points`, which is (count, objectives), and up to `reference`. All objectives are minimised."""

    def __init__(self, points: np.ndarray, reference: np.ndarray) -> None:
        if len(reference) == 1:
            self._low, self._high = np.array([[-np.inf]]), np.array([[points.min(initial=reference[0])]])
        else:  # The boxes that no point dominates. BoTorch maximises.
            boxes = FastNondominatedPartitioning(torch.from_numpy(-reference), torch.from_numpy(-points))
            self._high, self._low = -boxes.get_hypercell_bounds().numpy()

    def expected(self, beliefs: Sequence[Belief | np.ndarray]) -> np.ndarray:
        """For each candidate, given an independent belief about each objective."""
        sides = [
            np.maximum(0, _shortfall(belief, high) - _shortfall(belief, low))
            for belief, low, high in zip(beliefs, self._low.T, self._high.T, strict=True)
        ]
        return np.asarray(np.prod(sides, axis=0).sum(1))
