"""A Gaussian process of one metric, on a logarithmic scale that gives the best results the most room."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from nago.optimizers.gp.kernel import BudgetKernel, fit_settings

FITTED_ROWS, USED_ROWS = 200, 1_000
"""The most results that the settings are fitted to, and that predictions rest on."""
_REFITS = frozenset(math.ceil(3 * 1.4**step) for step in range(50))
_SHIFT_QUANTILE = 0.5
_WIDEST = 100
PRIOR_SLOPE = -0.5
"""What a standard deviation more of the signals is expected to do to a standardised loss, before any result."""


@dataclass(frozen=True)
class Belief:
    """For each candidate, a metric is `floor + exp(normal(mean, deviation))`."""

    floor: float
    mean: np.ndarray
    deviation: np.ndarray

    @property
    def median(self) -> np.ndarray:
        return np.asarray(self.floor + np.exp(self.mean))

    def __getitem__(self, rows: np.ndarray | slice) -> "Belief":
        return Belief(self.floor, self.mean[rows], self.deviation[rows])


class _Scale:
    """Takes each budget's values to logarithms above a floor, and standardises those. NaN counts as the worst."""

    def __init__(self, values: np.ndarray, levels: np.ndarray) -> None:
        self.floors: dict[int, float] = {}
        self.centres: dict[int, float] = {}
        logs = np.zeros(len(values))
        for level in np.unique(levels[np.isfinite(values)]).tolist():
            own = values[levels == level]
            gaps = np.nan_to_num(own, nan=np.nanmax(own)) - np.nanmin(own)
            shift = np.quantile(gaps[gaps > 0], _SHIFT_QUANTILE, method="lower") if gaps.any() else 1.0
            gaps = np.where(np.isnan(own), max(gaps.max(), shift), gaps).clip(max=_WIDEST * shift)
            self.floors[level], self.centres[level] = np.nanmin(own) - shift, np.log(gaps + shift).mean()
            logs[levels == level] = np.log(gaps + shift) - self.centres[level]
        self.unit = float(logs.std()) or 1.0
        self.standardised = torch.from_numpy(logs / self.unit)


def _kept(values: np.ndarray, levels: np.ndarray, count: int) -> np.ndarray:
    """Up to `count` rows. The budgets take turns, and so do each one's best rows and rows picked by chance."""
    turns = np.zeros(len(values))
    for level in np.unique(levels):
        rows = np.flatnonzero(levels == level)
        by_value = np.argsort(np.argsort(values[rows], kind="stable"))
        turns[rows] = np.minimum(2 * by_value, np.random.default_rng(0).permutation(len(rows)))
    return np.sort(np.argsort(turns, kind="stable")[:count])


def _rows(features: np.ndarray, levels: np.ndarray | int) -> Tensor:
    return torch.from_numpy(np.column_stack([features, np.broadcast_to(levels, len(features))]).astype(float))


class _Trend:
    """The prior mean: it falls with the kernel's signals, and is zero at their mean over the rows `x`.

    Short trials understate what a signal such as size is worth, so it counts up to twice as much at longer budgets.
    That holds for whatever slope the results show, and so also for a signal that points the wrong way.
    """

    def __init__(self, x: Tensor, kernel: BudgetKernel) -> None:
        self._columns = slice(-1 - kernel.signals, -1)
        self._slope = PRIOR_SLOPE / max(1, kernel.signals)
        self._centre = x[:, self._columns].mean(0)
        self._weights = torch.linspace(1, 2, kernel.levels, dtype=torch.float64)

    def centred(self, x: Tensor) -> Tensor:
        """The rows as the kernel takes them, with their signals centred and weighted by budget."""
        x = x.clone()
        x[:, self._columns] = (x[:, self._columns] - self._centre) * self._weights[x[:, -1:].long()]
        return x

    def __call__(self, centred: Tensor) -> Tensor:
        return self._slope * centred[:, self._columns].sum(1)


def _local_noise(x: Tensor, y: Tensor, covariance: Tensor, noise: float) -> Tensor:
    """Each result's own noise: the common one, scaled by the residuals of like configs with like results.

    It is MacKay's update of a variance, summed over neighbours. Two residuals' worth of prior steadies it.
    """
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(covariance + noise * torch.eye(len(y))))
    weights = inverse @ y
    places = [part / (part.var(0).sum().sqrt() + 1e-9) for part in (x[:, :-1], (y - noise * weights)[:, None])]
    near = (-torch.cdist(torch.cat(places, 1), torch.cat(places, 1)).square()).exp() * (x[:, -1:] == x[:, -1])
    return noise * (near @ (noise * weights**2) + 2) / (near @ (noise * inverse.diagonal()) + 2)


class Posterior:
    """`pending` rows are being trained. They are taken to end as expected, which removes the doubt about them."""

    def __init__(self, kernel: BudgetKernel, noise: float, x: Tensor, scale: _Scale, pending: Tensor) -> None:
        self._kernel, self._noise, self._scale = kernel, noise, scale
        self._trend = _Trend(x, kernel)
        self._x = self._trend.centred(torch.cat([x, pending]))
        y = scale.standardised - self._trend(self._x[: len(x)])
        covariance = kernel.forward(self._x, self._x)
        self.noises = _local_noise(x, y, covariance[: len(y), : len(y)], noise)
        covariance.diagonal().add_(torch.cat([self.noises, torch.full((len(pending),), noise)]))
        self._root = torch.linalg.cholesky(covariance)
        self._weights = torch.cholesky_solve(y[:, None], self._root[: len(y), : len(y)])[:, 0]

    def _explained(self, x: Tensor) -> tuple[Tensor, Tensor]:
        cross = self._kernel.forward(self._x, x)
        mean = self._trend(x) + self._weights @ cross[: len(self._weights)]
        return mean, torch.linalg.solve_triangular(self._root, cross, upper=False)

    def belief(self, features: np.ndarray, level: int, trained_at: int | None = None) -> Belief:
        """Of the noise-free metric at `level`. The deviation is that of what a trial at `trained_at` would teach."""
        x = self._trend.centred(_rows(features, level))
        mean, explained = self._explained(x)
        variance = self._kernel.forward(x, x, diag=True) - explained.square().sum(0)
        if trained_at is not None and trained_at < level:
            short = self._trend.centred(_rows(features, trained_at))
            other = self._explained(short)[1]
            shared = self._kernel.forward(x, short, diag=True) - (explained * other).sum(0)
            own = self._kernel.forward(short, short, diag=True) - other.square().sum(0)
            variance = shared.square() / (own.clamp_min(0) + self._noise)
        unit = self._scale.unit
        deviation = unit * variance.clamp_min(1e-18).sqrt().numpy()
        return Belief(self._scale.floors[level], self._scale.centres[level] + unit * mean.numpy(), deviation)


class Surrogate:
    """The settings are fitted again each time a budget's results have grown by 40%.

    They depend on the results up to then alone, so a resumed study finds the same. Features beyond those that `keys`
    names are standardised free signals.
    """

    def __init__(self, keys: np.ndarray, budgets: Sequence[int]) -> None:
        self._keys, self._budgets = keys, budgets
        self._fitted: tuple[int, BudgetKernel, float] | None = None

    def posterior(
        self, features: np.ndarray, levels: np.ndarray, values: np.ndarray, pending: tuple[np.ndarray, np.ndarray]
    ) -> Posterior:
        """Results in the order they came, with the index of each one's budget. `pending` is features and levels."""
        counts, due = Counter[int](), 0
        for row, level in enumerate(levels.tolist(), 1):
            counts[level] += 1
            due = row if counts[level] in _REFITS else due
        due = due or len(values)
        if not self._fitted or self._fitted[0] != due:
            rows = _kept(values[:due], levels[:due], FITTED_ROWS)
            kernel = BudgetKernel(self._keys, self._budgets, signals=features.shape[1] - len(self._keys))
            x = _rows(features[rows], levels[rows])
            trend = _Trend(x, kernel)
            x = trend.centred(x)
            y = _Scale(values[rows], levels[rows]).standardised - trend(x)
            self._fitted = due, kernel, fit_settings(kernel, x, y)
        rows = _kept(values, levels, USED_ROWS)
        scale = _Scale(values[rows], levels[rows])
        return Posterior(*self._fitted[1:], _rows(features[rows], levels[rows]), scale, _rows(*pending))
