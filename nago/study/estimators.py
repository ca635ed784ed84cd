"""The statistics of a study. Intervals hold 95%."""

import json
import math
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from nago.study.estimates import is_finite_number, magnitude
from nago.trial import Config

_FOLDS, _TREES, _SHUFFLES = 5, 40, 10
_MOST_CONFIGS, _MOST_KEYS = 1_000, 20


class Interval(NamedTuple):
    estimate: float
    low: float
    high: float


def rank_correlation(first: Sequence[float], second: Sequence[float]) -> Interval:
    """Spearman's, with the interval of Bonett and Wright (2000). It needs four pairs, and neither side constant."""
    rho = float(stats.spearmanr(first, second).statistic)
    centre = math.atanh(min(1 - 1e-12, max(rho, 1e-12 - 1)))
    half = stats.norm.ppf(0.975) * math.sqrt((1 + rho**2 / 2) / (len(first) - 3))
    return Interval(rho, math.tanh(centre - half), math.tanh(centre + half))


def quantiles(found: Sequence[float], shares: Sequence[float]) -> list[float]:
    """NumPy's, on halves so that the gap between two values cannot overflow."""
    return [2 * half for half in np.quantile(np.divide(found, 2), shares).tolist()]


def deviation(groups: Sequence[Sequence[float]]) -> float:
    """The pooled standard deviation within `groups`, for values of any size."""
    root = math.sqrt(sum(len(group) - 1 for group in groups))
    means = map(statistics.mean, groups)
    return math.hypot(*(one / root - mean / root for group, mean in zip(groups, means, strict=True) for one in group))


class Spread(NamedTuple):
    """The standard deviations `within` and `between` groups, and the `share` of the variance that is between."""

    within: float
    between: float
    share: Interval


def spread(groups: Sequence[Sequence[float]]) -> Spread:
    """A one-way analysis of variance with random effects. `share` is the intraclass correlation, cut off at 0.

    It needs two groups, one of them with two values, and values that are not all equal.
    """
    unit = magnitude(max(abs(one) for group in groups for one in group))
    sizes = np.array(list(map(len, groups)))
    means = np.array([statistics.mean(group) / unit for group in groups])
    freedom = len(groups) - 1, int(sizes.sum()) - len(groups)
    between = float(sizes @ (means - sizes @ means / sizes.sum()) ** 2) / freedom[0]
    within = deviation([[one / unit for one in group] for group in groups]) ** 2
    size = float(sizes.sum() - sizes @ sizes / sizes.sum()) / freedom[0]

    def share(factor: float) -> float:
        return max(0.0, float((between / factor - within) / (between / factor + (size - 1) * within)))

    ends = map(share, stats.f.ppf([0.975, 0.025], *freedom))
    return Spread(deviation(groups), unit * math.sqrt(max(0, between - within) / size), Interval(share(1), *ends))


def _codes(column: Sequence[Any]) -> np.ndarray:
    """Trees see only the order. A key that a config lacks comes first."""
    if all(value is None or value in (math.inf, -math.inf) or is_finite_number(value) for value in column):
        return np.unique([-math.inf if value is None else float(value) for value in column], return_inverse=True)[1]
    return np.unique([json.dumps(value) for value in column], return_inverse=True)[1]


def importance(configs: Sequence[Config], losses: Sequence[float]) -> tuple[float, dict[str, float]]:
    """The R² of a random forest on the ranks of held-out results, and how much of it is lost when a key is shuffled.

    The keys come most important first. They are at most 20 of those that vary.
    """
    from sklearn.ensemble import RandomForestRegressor
    from sklearn.inspection import permutation_importance
    from sklearn.metrics import r2_score

    rng = np.random.default_rng(0)
    rows = rng.permutation(len(configs))[:_MOST_CONFIGS]
    columns = {key: _codes([configs[row].get(key) for row in rows]) for key in sorted(set().union(*configs))}
    keys, y = [key for key, column in columns.items() if column.any()], stats.rankdata(np.array(losses)[rows])
    if not keys or not np.ptp(y):
        return 0.0, {}
    x = np.stack([columns[key] for key in keys], 1)
    predicted = np.zeros(len(y))
    lost = np.zeros(len(keys))
    for part in range(_FOLDS):
        held = np.arange(len(y)) % _FOLDS == part
        forest = RandomForestRegressor(_TREES, min_samples_leaf=2, max_features=0.6, random_state=0)
        predicted[held] = forest.fit(x[~held], y[~held]).predict(x[held])
        found = permutation_importance(
            forest, x[held], y[held], scoring="neg_mean_squared_error", n_repeats=_SHUFFLES, random_state=0
        )
        lost += found.importances_mean * held.mean() / y.var()
    return float(r2_score(y, predicted)), {keys[at]: float(lost[at]) for at in np.argsort(-lost)[:_MOST_KEYS]}
