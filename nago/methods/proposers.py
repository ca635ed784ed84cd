"""What to try: by chance, by BOHB's ratio of two densities, or by evolution; with a model of costs.

`bohb` fits its first model from d + 2 results on a budget, where HpBandSter needs 2d + 2. A third of its proposals are
random. Running, failed and rejected configs count as bad, which keeps parallel proposals apart.
"""

import math
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from nago.core.trial import Config, State, Trial, config_key
from nago.methods.base import GOOD_SHARE, MOST_RESULTS, Problem, RandomProposer, thin

if TYPE_CHECKING:
    from nago.search_spaces.domain import Dimension, SearchSpace

_FEWEST_COSTS, _LATEST_COSTS = 5, 1_000
_COST_RIDGE = 0.05
RANDOM_SHARE = 1 / 3
CANDIDATES = 64
POPULATION, TOURNAMENT = 10, 3
_TRIES = 20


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


class CostModel:
    """Ridge regression of each limited cost's logarithm. It has no say until a proposal has been rejected."""

    def __init__(self, space: "SearchSpace", limits: Mapping[str, float]) -> None:
        self._space, self._limits = space, limits
        self._rows: dict[str, tuple[Config, list[float]]] = {}
        self._active = False
        self._weights: np.ndarray | None = None

    def tell(self, trial: Trial) -> None:
        key = config_key(trial.config)
        if key not in self._rows and all(name in trial.metrics for name in self._limits):
            self._rows[key] = trial.config, [trial.metrics[name] / limit for name, limit in self._limits.items()]
            self._active |= trial.state is State.REJECTED
            self._weights = None
            if len(self._rows) > _LATEST_COSTS:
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
        if not self._active or len(self._rows) < _FEWEST_COSTS:
            return 0.0
        if self._weights is None:
            from sklearn.linear_model import ridge_regression

            configs, shares = zip(*self._rows.values(), strict=True)
            x, y = np.array(list(map(self._features, configs))), np.log(np.maximum(shares, 1e-3))
            self._weights = ridge_regression(x, y, _COST_RIDGE).T
        return float((self._features(config) @ self._weights).max())


class DensityProposer(RandomProposer):
    """Models the largest budget that has d + 2 results, for d keys that can vary (Falkner, Klein and Hutter, 2018).

    The best 15% of them, and at least two, are good. All others are bad, and so are failed, running and rejected
    configs, which keeps proposals away from them.
    """

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self._needed = sum(dimension.levels != 1 for dimension in self.space.dimensions) + 2
        self._results: dict[int, dict[int, Trial]] = defaultdict(dict)
        self._points: dict[int, np.ndarray] = {}
        self._running: set[int] = set()
        self._rejected: deque[np.ndarray] = deque(maxlen=MOST_RESULTS)
        self._seen: set[bytes] = set()

    def tell(self, trial: Trial) -> None:
        is_new = trial.state is State.REJECTED or trial.id not in self._points
        point = self.space.encode(trial.config) if is_new else self._points[trial.id]
        self._seen.add(point.tobytes())
        if trial.state is State.REJECTED:
            self._rejected.append(point)
            return
        self._points[trial.id] = point
        if trial.state is State.RUNNING:
            self._running.add(trial.id)
        else:
            self._running.discard(trial.id)
            if not trial.lost:
                self._results[trial.budget][trial.id] = trial
                thin(self._results[trial.budget], self.problem)

    def propose(self, rng: np.random.Generator, budget: int) -> tuple[Config, str]:
        ready = [key for key, found in self._results.items() if len(found) >= self._needed and _done(found.values())]
        if not ready or rng.random() < RANDOM_SHARE:
            return super().propose(rng, budget)
        ranked = self.problem.ranked(self._results[max(ready)].values())
        count = min(max(2, math.ceil(GOOD_SHARE * len(ranked))), len(_done(ranked)))
        points = [self._points[id] for id in [trial.id for trial in ranked] + sorted(self._running)]
        points += self._rejected
        good, bad = Density(self.space.dimensions, points[:count]), Density(self.space.dimensions, points[count:])

        candidates = self.space.snap(good.sample(CANDIDATES, rng))
        scores = good.log_density(candidates) - bad.log_density(candidates)
        best = max(range(len(candidates)), key=lambda i: (candidates[i].tobytes() not in self._seen, scores[i]))
        return self.space.config_at(candidates[best]), "model"


class EvolutionProposer(RandomProposer):
    """Mutates the winner of a tournament.

    With one objective the oldest die, as in regularised evolution (Real et al., 2019). With several, the best by
    Pareto front and crowding survive and two winners are crossed first, as in NSGA-II.
    """

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self._ended: dict[int, Trial] = {}
        self._seen: set[str] = set()

    def tell(self, trial: Trial) -> None:
        self._seen.add(config_key(trial.config))
        if trial.state in (State.DONE, State.FAILED) and not trial.lost:
            self._ended[trial.id] = trial
            thin(self._ended, self.problem)

    def propose(self, rng: np.random.Generator, budget: int) -> tuple[Config, str]:
        ended, several = list(self._ended.values()), len(self.problem.objectives) > 1
        ranked = self.problem.ranked(ended)[: 2 * POPULATION] if several else self.problem.ranked(ended[-POPULATION:])
        if len(ended) < POPULATION or not _done(ranked):
            return super().propose(rng, budget)

        def winner() -> Config:
            return ranked[int(rng.choice(len(ranked), TOURNAMENT, replace=False).min())].config

        for _ in range(_TRIES):
            parent = winner()
            if several:
                first, second = self.space.encode(parent), self.space.encode(winner())
                parent = self.space.decode(np.where(rng.random(len(first)) < 0.5, first, second)) or parent
            if config_key(child := self.space.mutate(parent, rng)) not in self._seen:
                break
        return child, "model"


def _done(trials: Iterable[Trial]) -> list[Trial]:
    return [trial for trial in trials if trial.state is State.DONE]
