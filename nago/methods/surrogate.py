"""A Gaussian process of one metric over configs and budgets, and the improvement that it expects in closed form."""

import math
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import log_ndtr, ndtr
from torch import Tensor

with warnings.catch_warnings(action="ignore"):  # They call torch.jit.script, which is deprecated, as they load.
    import gpytorch
    from botorch.models import SingleTaskGP
    from botorch.optim.fit import fit_gpytorch_mll_scipy
    from botorch.utils.multi_objective.box_decompositions.non_dominated import FastNondominatedPartitioning

_FIT_STEPS = 40
_EFFECTS = 1.5
_SLOPE_VARIANCE = 0.25
FITTED_ROWS, USED_ROWS = 200, 1_000
"""The most results that the settings are fitted to, and that predictions rest on."""
_REFITS = frozenset(math.ceil(3 * 1.4**step) for step in range(50))
_SHIFT_QUANTILE = 0.5
_WIDEST = 100
PRIOR_SLOPE = -0.5
"""What a standard deviation more of the signals is expected to do to a standardised loss, before any result."""


class BudgetKernel(gpytorch.kernels.Kernel):  # type: ignore[misc]
    """Matérn 5/2 with a length for each key, times a correlation that fades with the ratio of two budgets.

    A row holds a config's features and then the index of its budget. `keys` gives the key of each feature. Each
    budget has its own scale and offset. All settings are logarithms with normal priors; the lengths' prior grows
    with the number of keys (Hvarfner, Hellsten and Nardi, 2024).

    Each unordered choice also has an effect of its own, whose variance is not fitted. So a choice that was never tried
    stays in doubt, even where the others of its key have made no difference.

    The last `signals` features belong to no key. They act linearly, with slopes that all budgets share.
    """

    def __init__(self, keys: np.ndarray, budgets: Sequence[int], signals: int = 0) -> None:
        super().__init__()
        self.signals = signals
        self.levels = len(budgets)
        count, logs = int(keys.max(initial=0)) + 1, torch.tensor(budgets, dtype=torch.float64).log()
        self._keys, self._gaps = torch.as_tensor(keys), (logs[:, None] - logs).abs() / (logs[-1] - logs[0] + 1e-9)
        is_choice = np.bincount(keys)[keys] > 1  # A choice's feature is the root of 1/8.
        slopes = np.full(signals, _SLOPE_VARIANCE / max(1, signals))
        self._effects = torch.as_tensor(np.concatenate([is_choice * 8 * _EFFECTS / count, slopes]))
        priors = {
            "lengths": (count, math.log(0.6 * math.sqrt(count)), 0.5),
            "scale": (1, 0.2, 0.5),
            "budget_scales": (len(budgets), 0.0, 0.3),
            "fading": (1, -1.5, 1.0),
        }
        for name, (size, mean, deviation) in priors.items():
            self.register_parameter(name, torch.nn.Parameter(torch.full((size,), mean, dtype=torch.float64)))
            self.register_prior(f"{name}_prior", gpytorch.priors.NormalPrior(mean, deviation), name)

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **_: object) -> Tensor:
        lengths, scales = self.lengths.exp()[self._keys] / math.sqrt(5), (self.scale + self.budget_scales).exp()
        between = scales[:, None] * scales * (-self.fading.exp() * self._gaps).exp()
        width = len(self._keys)
        a, b, first, second = x1[:, :width] / lengths, x2[:, :width] / lengths, x1[:, -1].long(), x2[:, -1].long()
        if diag:
            squares, shared, same = (a - b).square().sum(1), between[first, second], first == second
        else:
            squares = torch.addmm(a.square().sum(1)[:, None] + b.square().sum(1), a, b.T, alpha=-2)
            shared, same = between[first][:, second], first[:, None] == second
        distances = squares.clamp_min(1e-18).sqrt()
        u, v = x1[:, :-1] * self._effects, x2[:, :-1]
        effects = (u * v).sum(1) if diag else u @ v.T
        result: Tensor = shared * (1 + distances + squares / 3) * (-distances).exp() + same + effects
        return result


def fit_settings(kernel: BudgetKernel, x: Tensor, y: Tensor) -> float:
    """Give `kernel` its most probable settings, and return the variance of the noise. `y` is standardised."""
    likelihood = gpytorch.likelihoods.GaussianLikelihood(
        noise_constraint=gpytorch.constraints.GreaterThan(1e-5, torch.exp, torch.log, torch.tensor(0.02))
    )
    likelihood.register_prior("noise_prior", gpytorch.priors.NormalPrior(-4.0, 2.0), lambda own: own.noise.log())
    with warnings.catch_warnings(action="ignore"), torch.enable_grad():  # BoTorch checks for a unit cube.
        model = SingleTaskGP(x, y[:, None], None, likelihood, kernel, gpytorch.means.ZeroMean(), outcome_transform=None)
        evidence = gpytorch.mlls.ExactMarginalLogLikelihood(likelihood, model).train()
        fit_gpytorch_mll_scipy(evidence, options={"maxiter": _FIT_STEPS, "ftol": 1e-5})
    kernel.requires_grad_(False)
    return float(likelihood.noise.detach())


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


class Scale:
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

    def __init__(self, kernel: BudgetKernel, noise: float, x: Tensor, scale: Scale, pending: Tensor) -> None:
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
    names are standardised proxies.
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
            y = Scale(values[rows], levels[rows]).standardised - trend(x)
            self._fitted = due, kernel, fit_settings(kernel, x, y)
        rows = _kept(values, levels, USED_ROWS)
        scale = Scale(values[rows], levels[rows])
        return Posterior(*self._fitted[1:], _rows(features[rows], levels[rows]), scale, _rows(*pending))


def _shortfall(belief: Belief | np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """(candidates, bounds): the expected value of max(0, bound - metric). An array holds exact values."""
    if isinstance(belief, np.ndarray):
        return np.asarray(np.maximum(0, bounds - belief[:, None]))
    distinct, places = np.unique(bounds, return_inverse=True)
    room, mean, deviation = np.maximum(distinct - belief.floor, 1e-300), belief.mean[:, None], belief.deviation[:, None]
    z = (np.log(room) - mean) / deviation
    return np.asarray(room * ndtr(z) - np.exp(mean + deviation**2 / 2 + log_ndtr(z - deviation)))[:, places]


def chance_within(belief: Belief | np.ndarray, limit: float) -> np.ndarray:
    if isinstance(belief, np.ndarray):
        return np.asarray(belief <= limit)
    return np.asarray(ndtr((np.log(max(limit - belief.floor, 1e-300)) - belief.mean) / belief.deviation))


class Improvement:
    """Over `points`, which is (count, objectives), and up to `reference`. All objectives are minimised."""

    def __init__(self, points: np.ndarray, reference: np.ndarray) -> None:
        if len(reference) == 1:
            self._low, self._high = np.array([[-np.inf]]), np.array([[points.min(initial=reference[0])]])
        else:  # The boxes that no point dominates. BoTorch maximises.
            boxes = FastNondominatedPartitioning(torch.from_numpy(-reference), torch.from_numpy(-points))
            self._high, self._low = -boxes.get_hypercell_bounds().numpy()

    def expected(self, beliefs: Sequence[Belief | np.ndarray]) -> np.ndarray:
        """For each candidate, given an independent belief about each objective."""
        sides = [
            np.maximum(0, _shortfall(belief, high) - _shortfall(belief, low))
            for belief, low, high in zip(beliefs, self._low.T, self._high.T, strict=True)
        ]
        return np.asarray(np.prod(sides, axis=0).sum(1))
