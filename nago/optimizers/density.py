"""A kernel density over encoded configs."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from nago.search_spaces.dimension import Dimension


class Density:
    """An even mixture of the uniform density and one product kernel at each point of the unit cube.

    An ordered key has a Gaussian cut to 0..1. An unordered one keeps its value, or is drawn anew. Bandwidths shrink
    by Scott's rule but do not follow the points' spread, so points that share a value leave the density proper.
    A NaN, which is a key that a config lacks, is uniform in a kernel and left out of a query.
    """

    def __init__(self, dimensions: Sequence["Dimension"], points: Sequence[np.ndarray]) -> None:
        self._points = np.array([*points, np.full(len(dimensions), np.nan)])
        self._levels = np.array([dimension.levels for dimension in dimensions])
        self._ordered = np.array([dimension.ordered for dimension in dimensions])
        shrink = max(1, len(points)) ** (-1 / (len(dimensions) + 4))
        self._width = np.maximum(0.2 * shrink, np.where(self._levels, 0.4 / np.maximum(self._levels, 1), 0))
        self._anew = 0.4 * shrink

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """(count, dimensions), without NaNs."""
        from scipy.special import ndtr, ndtri

        centres = self._points[rng.integers(len(self._points), size=count)]
        uniform = rng.random(centres.shape)
        low, high = ndtr(-centres / self._width), ndtr((1 - centres) / self._width)
        near = (centres + self._width * ndtri(low + uniform * (high - low))).clip(0, 1)
        same = np.where(rng.random(centres.shape) < self._anew, uniform, centres)
        return np.where(np.isnan(centres), uniform, np.where(self._ordered, near, same))

    def log_density(self, queries: np.ndarray) -> np.ndarray:
        from scipy.special import logsumexp, ndtr

        total = np.zeros((len(queries), len(self._points)))
        for axis, (width, levels) in enumerate(zip(self._width, self._levels, strict=True)):
            centres = self._points[:, axis]
            gaps = queries[:, axis, None] - centres
            if self._ordered[axis]:
                mass = ndtr((1 - centres) / width) - ndtr(-centres / width)
                logs = -0.5 * (gaps / width) ** 2 - np.log(width * np.sqrt(2 * np.pi) * mass)
            else:
                logs = np.log(self._anew + (1 - self._anew) * levels * (abs(gaps) < 0.5 / levels))
            total += np.where(np.isnan(gaps), 0, logs)
        return np.asarray(logsumexp(total, axis=1) - np.log(len(self._points)))
