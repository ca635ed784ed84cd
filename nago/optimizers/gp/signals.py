"""Free signals: the metrics that need no training, such as counted costs or a zero-cost proxy, as hints of quality."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy.spatial.distance import cdist
from scipy.stats import skew

from nago.optimizers.gp.known import KnownCosts
from nago.optimizers.problem import Problem

Metrics = Mapping[str, Any]
_LOWEST, _HIGHEST = -3, 4
_RIDGE = 1e-3
_LINEAR_WEIGHT = 10
_MEMORIES, _SIZES = ("memory", "peak_memory"), ("params", "flops")
_LEAST_SPREAD = 0.1


def _numbers(found: Sequence[Metrics], name: str) -> np.ndarray:
    """NaN for whatever is no finite number."""
    given = [metrics.get(name) for metrics in found]
    numbers = np.array([value if isinstance(value, int | float) else np.nan for value in given], float)
    return np.where(np.isfinite(numbers), numbers, np.nan)


def _is_uninformative(name: str, numbers: np.ndarray) -> bool:
    """Memory is no measure of capacity. A size that widths are fitted to differs only by their rounding."""
    if name in _SIZES and not np.isnan(numbers).all():
        low, median, high = np.nanquantile(numbers, [0.16, 0.5, 0.84])
        return bool(high - low < _LEAST_SPREAD * median)
    return name in _MEMORIES


@dataclass(frozen=True)
class _Standardiser:
    """Takes a signal to about the standard deviations from the median of random configs, with its tails drawn in."""

    is_logarithmic: bool
    median: float
    deviation: float

    @classmethod
    def of(cls, numbers: np.ndarray) -> Self | None:
        """None if the numbers do not vary."""
        numbers = numbers[~np.isnan(numbers)]
        if not len(numbers) or np.ptp(numbers) <= 1e-9 * abs(numbers).max():
            return None
        is_logarithmic = numbers.min() > 0 and skew(numbers / numbers.max()) > 1
        numbers = np.log(numbers) if is_logarithmic else numbers
        low, median, high = np.quantile(numbers, [0.16, 0.5, 0.84])
        return cls(is_logarithmic, median, (high - low) / 2 or np.ptp(numbers) / 2)

    def __call__(self, numbers: np.ndarray) -> np.ndarray:
        """A missing number counts as the lowest."""
        numbers = np.log(np.maximum(numbers, 1e-300)) if self.is_logarithmic else numbers
        softened = 2 * np.arcsinh((numbers - self.median) / self.deviation / 2)
        return np.asarray(np.nan_to_num(softened, nan=_LOWEST).clip(_LOWEST, _HIGHEST))


def _similarity(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.asarray(_LINEAR_WEIGHT * (1 + first @ second.T) + np.exp(-cdist(first, second)))


class SignalModel:
    """Kernel ridge regression of standardised signals, since counting every candidate would take too long."""

    def __init__(self, features: np.ndarray, signals: np.ndarray) -> None:
        self._features = features
        self._weights = np.linalg.solve(_similarity(features, features) + _RIDGE * np.eye(len(features)), signals)

    def predict(self, features: np.ndarray) -> np.ndarray:
        """(candidates, signals)."""
        return np.asarray(_similarity(features, self._features) @ self._weights).clip(_LOWEST, _HIGHEST)


class Signals:
    """Each known metric that differs among random configs. A study without the setting `signals` has none."""

    def __init__(self, problem: Problem, known: KnownCosts) -> None:
        self._problem = problem
        self._known = known

    @cached_property
    def _standardisers(self) -> dict[str, _Standardiser]:
        if not self._problem.signals:
            return {}
        probed = [metrics for _, metrics in self._known.probes]
        names = sorted(set().union(*probed))
        if not set(self._problem.objectives).isdisjoint(names):  # The objective itself needs no training.
            return {}
        columns = {name: _numbers(probed, name) for name in names}
        kept = {name: numbers for name, numbers in columns.items() if not _is_uninformative(name, numbers)}
        return {name: found for name, numbers in kept.items() if (found := _Standardiser.of(numbers))}

    def __len__(self) -> int:
        return len(self._standardisers)

    def of(self, found: Sequence[Metrics]) -> np.ndarray:
        """(configs, signals), standardised."""
        columns = [standardise(_numbers(found, name)) for name, standardise in self._standardisers.items()]
        return np.array(columns).reshape(len(self), len(found)).T

    def model(self) -> SignalModel:
        """Of all configs that have been counted."""
        points, found = zip(*self._known.probes, *self._known.told, strict=True)
        return SignalModel(self._problem.space.features(np.array(points)), self.of(found))
