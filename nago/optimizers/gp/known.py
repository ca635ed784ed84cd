"""The objectives and limited costs that need no training."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from nago.optimizers.gp.surrogate import Posterior, Surrogate
from nago.optimizers.problem import Problem
from nago.trial import Trial, config_key

PROBES = 128
_LATEST = 1_000


class KnownCosts:
    """Counting every candidate would take too long, so a model of counted configs draws up a shortlist.

    It starts from PROBES random configs, and adds the latest that the search proposes.
    """

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._told: dict[str, tuple[np.ndarray, Mapping[str, Any]]] = {}
        self._surrogates: dict[str, Surrogate] = {}
        self.names = list(problem.limits)

    def tell(self, trial: Trial, point: np.ndarray) -> None:
        """Hear of a trial that starts or is rejected. Its metrics are those that need no training."""
        wanted = dict.fromkeys((*self._problem.objectives, *self._problem.limits))
        self.names = [name for name in wanted if name in trial.metrics or name in self.names]
        self._told.setdefault(config_key(trial.config), (point, trial.metrics))
        if len(self._told) > _LATEST:
            del self._told[next(iter(self._told))]

    @cached_property
    def probes(self) -> list[tuple[np.ndarray, Mapping[str, Any]]]:
        """Random configs, each encoded and with its metrics."""
        space, rng = self._problem.space, np.random.default_rng(0)
        configs = [space.sample(rng) for _ in range(PROBES)]
        return [(space.encode(config), self._problem.counting.rough(config)) for config in configs]

    @property
    def told(self) -> list[tuple[np.ndarray, Mapping[str, Any]]]:
        """The latest proposed configs, as `probes`."""
        return list(self._told.values())

    def _counted(self, name: str) -> list[tuple[np.ndarray, Mapping[str, Any]]]:
        """The probes lack a cost that is too slow to find for them all, such as latency."""
        probes = self.probes if any(name in metrics for _, metrics in self.probes) else []
        return probes + self.told

    def values(self, name: str) -> np.ndarray:
        """Of all counted configs; NaN for those that cannot be built."""
        return np.array([metrics.get(name) for _, metrics in self._counted(name)], float)

    def posterior(self, name: str) -> Posterior:
        space = self._problem.space
        features = space.features(np.array([point for point, _ in self._counted(name)]))
        levels = np.zeros(len(features), int)
        surrogate = self._surrogates.setdefault(name, Surrogate(space.feature_keys, [1]))
        values = self.values(name)
        if name in self._problem.limits:  # Samples are narrowed to a limit, so no counted value need lie beyond it.
            limit = self._problem.limits[name]
            values = np.nan_to_num(values, nan=np.nanmax([*values, limit + abs(limit)]))
        return surrogate.posterior(features, levels, values, (features[:0], levels[:0]))
