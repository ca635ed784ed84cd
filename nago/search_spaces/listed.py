"""A space that holds only some of its keys' combinations, as a table of results does."""

from collections.abc import Sequence

import ConfigSpace as CS
import numpy as np
from scipy.spatial import KDTree

from nago.search_spaces.domain import SearchSpace
from nago.trial import Config


class ListedSpace(SearchSpace):
    """Any point stands for the listed config that is nearest to it."""

    def __init__(self, configuration_space: CS.ConfigurationSpace, configs: Sequence[Config]) -> None:
        super().__init__(configuration_space)
        self._configs, self._points = configs, np.array(list(map(self.encode, configs)))
        self._tree = KDTree(self._places(self._points))

    def _places(self, points: np.ndarray) -> np.ndarray:
        return np.hstack([self.features(points), 1e-3 * np.isnan(points)])

    def _nearest(self, points: np.ndarray) -> np.ndarray:
        return np.asarray(self._tree.query(self._places(points))[1])

    def sample(self, rng: np.random.Generator) -> Config:
        return dict(self._configs[int(rng.integers(len(self._configs)))])

    def snap(self, points: np.ndarray) -> np.ndarray:
        return np.asarray(self._points[self._nearest(points)])

    def decode(self, vector: np.ndarray) -> Config:
        return dict(self._configs[self._nearest(vector[None])[0]])
