"""How far a result may be off, and the one rule for whether a gain is real. Intervals hold 95%."""

import json
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import scipy  # Its `stats` load on first use, which takes most of a second.

from nago.core.trial import Config
from nago.methods.base import is_finite_number, magnitude
from nago.targets import Target

_FOLDS, _TREES, _SHUFFLES = 5, 40, 10
_MOST_CONFIGS, _MOST_KEYS = 1_000, 20
FEWEST_RANDOM = 5
"""Fewer random samples say too little of their spread to compare with."""
_Z = 1.959964
_RATES = ("error", "accuracy", "balanced_error", "balanced_accuracy", "mean_ap", "f1")
_OF_NORMAL_ERRORS = {"rmse": math.sqrt(1 / 2), "error": math.sqrt(1 / 2), "mae": math.sqrt(math.pi / 2 - 1)}
Outcome = Literal["better", "worse", "level", "ahead", "behind"]
"""The last two are for a gap whose noise is unknown."""


class Interval(NamedTuple):
    estimate: float
    low: float
    high: float


def rank_correlation(first: Sequence[float], second: Sequence[float]) -> Interval:
    """Spearman's, with the interval of Bonett and Wright (2000). It needs four pairs, and neither side constant."""
    rho = float(scipy.stats.spearmanr(first, second).statistic)
    centre = math.atanh(min(1 - 1e-12, max(rho, 1e-12 - 1)))
    half = scipy.stats.norm.ppf(0.975) * math.sqrt((1 + rho**2 / 2) / (len(first) - 3))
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


def variance_components(groups: Sequence[Sequence[float]]) -> Spread:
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

    ends = map(share, scipy.stats.f.ppf([0.975, 0.025], *freedom))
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
    keys, y = [key for key, column in columns.items() if column.any()], scipy.stats.rankdata(np.array(losses)[rows])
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


def _is_rate(metric: str, target: Target) -> bool:
    return target.has_rates and metric.partition("_")[2] in _RATES


def sampling_error(metric: str, value: float, images: float, target: Target) -> float | None:
    """The standard error of a metric such as val_error, from scoring on only so many images. None if unknown.

    Where they come in groups, `images` is their `effective_count`.
    An RMSE's or MAE's is that of normal errors. A balanced figure, a mean average precision and an F1 are treated as
    rates, which is rough.
    """
    if not images:
        return None
    if _is_rate(metric, target):
        rate = min(max(value, 1 / (images + 1)), images / (images + 1))
        return math.sqrt(rate * (1 - rate) / images)
    factor = _OF_NORMAL_ERRORS.get(metric.partition("_")[2])
    return None if factor is None else factor * value / math.sqrt(images)


def interval(metric: str, value: float, images: float, target: Target) -> tuple[float, float] | None:
    """The interval that goes with `sampling_error`. A rate's is Wilson's. SciPy's takes only whole counts."""
    if images and _is_rate(metric, target):
        rate, weight = min(max(value, 0), 1), _Z**2 / images
        half = math.sqrt(weight * rate * (1 - rate) + weight**2 / 4)
        return max(0.0, (rate + weight / 2 - half) / (1 + weight)), min(1.0, (rate + weight / 2 + half) / (1 + weight))
    error = sampling_error(metric, value, images, target)
    return None if error is None else (max(0.0, value - _Z * error), value + _Z * error)


@dataclass(frozen=True)
class Noise:
    """The standard error of a figure: a part that is `known`, and one `measured` with so many degrees of `freedom`."""

    known: float = 0.0
    measured: float = 0.0
    freedom: int = 0

    def __add__(self, other: "Noise") -> "Noise":
        """That of a difference of independent figures."""
        freedom = min((one.freedom for one in (self, other) if one.measured), default=0)
        return Noise(math.hypot(self.known, other.known), math.hypot(self.measured, other.measured), freedom)

    def margin(self, picked_from: int = 1) -> float:
        """Half the interval's width. For the best of several it is wider, by Bonferroni's rule."""
        total = math.hypot(self.known, self.measured)
        level = 1 - 0.025 / picked_from
        if not self.measured or total > 100 * self.measured or math.isinf(total):
            return total * float(scipy.stats.norm.ppf(level))
        freedom = self.freedom * (total / self.measured) ** 4  # Welch and Satterthwaite's.
        return total * float(scipy.stats.t.ppf(level, freedom))


def noise_of_mean(found: Sequence[float]) -> Noise | None:
    """That of the mean of random samples. None if they are too few."""
    if len(found) < FEWEST_RANDOM:
        return None
    return Noise(0, deviation([found]) / math.sqrt(len(found)), len(found) - 1)


class Figure(NamedTuple):
    """The `value` of a metric such as val_error, on so many `images`."""

    metric: str
    value: float
    images: float
    target: Target

    @property
    def noise(self) -> Noise:
        """From the images alone. It leaves out the noise of training."""
        return Noise(sampling_error(*self) or 0)


@dataclass(frozen=True)
class Gap:
    """By how much one result is better than another, which was `picked_from` so many as the best.

    Its `outcome` is the one rule for whether a gain is real.
    """

    size: float
    noise: Noise | None
    picked_from: int = 1

    @property
    def margin(self) -> float:
        """Picking the best flatters it, so a lead has more to prove than a lag."""
        return self.noise.margin(self.picked_from if self.size > 0 else 1) if self.noise else 0.0

    @property
    def outcome(self) -> Outcome:
        if abs(self.size) <= self.margin:
            return "level"
        if self.noise is None:
            return "ahead" if self.size > 0 else "behind"
        return "better" if self.size > 0 else "worse"


def lead(first: Figure, second: Figure, picked_from: int = 1) -> Gap:
    """By how much one figure on so many inputs is better than another, from the noise of those inputs alone."""
    is_higher_better = first.target.has_rates and not first.metric.endswith("error")
    size = first.value - second.value if is_higher_better else second.value - first.value
    return Gap(size, first.noise + second.noise if first.images and second.images else None, picked_from)
