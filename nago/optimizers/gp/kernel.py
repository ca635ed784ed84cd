"""The covariance between results of any config at any budget, and the fit of its settings."""

import math
import warnings
from collections.abc import Sequence

import gpytorch
import numpy as np
import torch
from botorch.models import SingleTaskGP
from botorch.optim.fit import fit_gpytorch_mll_scipy
from torch import Tensor

_FIT_STEPS = 40
_EFFECTS = 1.5
_SLOPE_VARIANCE = 0.25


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
