"""Learn, from the trials that have ended, how long a config takes to train."""

from collections import deque

import numpy as np
from sklearn.linear_model import Ridge

from nago.optimizers.problem import Problem
from nago.trial import State, Trial

EXPONENT = 0.5
"""With 1, a proposal would seek the most improvement for each second, which clings to cheap and poor configs."""
_FEWEST, _LATEST = 5, 200
_RIDGE = 0.1


class TimeModel:
    """Ridge regression of the logarithm of the seconds for an epoch."""

    def __init__(self, problem: Problem) -> None:
        self._space = problem.space
        self._is_wanted = problem.weighs_time
        self._rows: deque[tuple[np.ndarray, float, float]] = deque(maxlen=_LATEST)

    def tell(self, trial: Trial) -> None:
        if self._is_wanted and trial.state is State.DONE and trial.cost > 0:
            point = self._space.encode(trial.config)
            self._rows.append((point, np.log(trial.budget), np.log(trial.cost / trial.budget)))

    def log_discount(self, points: np.ndarray) -> np.ndarray:
        """For each encoded config, the logarithm of a factor for its score. A config of the usual speed gets 0."""
        if len(self._rows) < _FEWEST:
            return np.zeros(len(points))
        seen, budgets, seconds = map(np.array, zip(*self._rows, strict=True))
        x = np.column_stack([self._space.features(seen), budgets])  # A short trial's epochs carry more of its start.
        weights = Ridge(_RIDGE).fit(x, seconds).coef_[:-1]
        return np.asarray(-EXPONENT * (self._space.features(points) - x.mean(0)[:-1]) @ weights)
