"""Learn, from the costs that were counted, which configs would pass a limit."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from nago.trial import Config, State, Trial, config_key

if TYPE_CHECKING:
    from nago.search_spaces.domain import SearchSpace

_FEWEST, _LATEST = 5, 1_000
_RIDGE = 0.05


class CostModel:
    """Ridge regression of each limited cost's logarithm. It has no say until a proposal has been rejected."""

    def __init__(self, space: "SearchSpace", limits: Mapping[str, float]) -> None:
        self._space, self._limits = space, limits
        self._rows: dict[str, tuple[Config, list[float]]] = {}
        self._active = False
        self._weights: np.ndarray | None = None

    def tell(self, trial: Trial) -> None:
        if not self._limits:
            return
        key = config_key(trial.config)
        if key not in self._rows and all(name in trial.metrics for name in self._limits):
            self._rows[key] = trial.config, [trial.metrics[name] / limit for name, limit in self._limits.items()]
            self._active |= trial.state is State.REJECTED
            self._weights = None
            if len(self._rows) > _LATEST:
                del self._rows[next(iter(self._rows))]

    def _features(self, config: Config) -> np.ndarray:
        features = [10.0]  # So large that the ridge leaves the intercept free.
        for dimension, unit in zip(self._space.dimensions, self._space.encode(config), strict=True):
            if dimension.ordered:
                features += [0, 0] if np.isnan(unit) else [unit - 0.5, (unit - 0.5) ** 2]
            else:
                features += list(np.arange(dimension.levels) == np.floor(unit * dimension.levels))
        return np.array(features)

    def excess(self, config: Config) -> float:
        """The logarithm of the predicted cost over its limit, for the worst of the limits. At most 0 is within."""
        if not self._active or len(self._rows) < _FEWEST:
            return 0.0
        if self._weights is None:
            from sklearn.linear_model import ridge_regression

            configs, shares = zip(*self._rows.values(), strict=True)
            x, y = np.array(list(map(self._features, configs))), np.log(np.maximum(shares, 1e-3))
            self._weights = ridge_regression(x, y, _RIDGE).T
        return float((self._features(config) @ self._weights).max())
