"""How far a result may be off, and whether a gap between two is more than that. Intervals hold 95%."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from scipy import stats

from nago.study.estimators import deviation
from nago.targets import Target

FEWEST_RANDOM = 5
"""Fewer random samples say too little of their spread to compare with."""
_Z = 1.959964
_RATES = ("error", "accuracy", "balanced_error", "balanced_accuracy", "mean_ap", "f1")
_OF_NORMAL_ERRORS = {"rmse": math.sqrt(1 / 2), "error": math.sqrt(1 / 2), "mae": math.sqrt(math.pi / 2 - 1)}
Outcome = Literal["better", "worse", "level", "ahead", "behind"]
"""The last two are for a gap whose noise is unknown."""


def _is_rate(metric: str, target: Target) -> bool:
    return target.has_rates and metric.partition("_")[2] in _RATES


def sampling_error(metric: str, value: float, images: int, target: Target) -> float | None:
    """The standard error of a metric such as val_error, from scoring on only so many images. None if unknown.

    An RMSE's or MAE's is that of normal errors. A balanced figure, a mean average precision and an F1 are treated as
    rates, which is rough.
    """
    if _is_rate(metric, target):
        rate = min(max(value, 1 / (images + 1)), images / (images + 1))
        return math.sqrt(rate * (1 - rate) / images)
    factor = _OF_NORMAL_ERRORS.get(metric.partition("_")[2])
    return None if factor is None else factor * value / math.sqrt(images)


def interval(metric: str, value: float, images: int, target: Target) -> tuple[float, float] | None:
    """The interval that goes with `sampling_error`. A rate's is Wilson's."""
    if _is_rate(metric, target):
        wilson = stats.binomtest(round(min(max(value, 0), 1) * images), images).proportion_ci(method="wilson")
        return float(wilson.low), float(wilson.high)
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
            return total * float(stats.norm.ppf(level))
        freedom = self.freedom * (total / self.measured) ** 4  # Welch and Satterthwaite's.
        return total * float(stats.t.ppf(level, freedom))


def of_mean(found: Sequence[float]) -> Noise | None:
    """That of the mean of random samples. None if they are too few."""
    if len(found) < FEWEST_RANDOM:
        return None
    return Noise(0, deviation([found]) / math.sqrt(len(found)), len(found) - 1)


class Figure(NamedTuple):
    """The `value` of a metric such as val_error, on so many `images`."""

    metric: str
    value: float
    images: int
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
    return Gap(size, first.noise + second.noise, picked_from)
