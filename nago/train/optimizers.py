"""SGD, AdamW and Muon as steps that can be captured: their state exists from the start, and nothing is read back.

They call torch's functional forms. The first use of torch.optim's classes imports the whole compiler, which costs every
trial's process seconds.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from nago.settings import Recipe

State = dict[str, dict[str, Tensor]]


class Optimizer:
    """What the three share, with all that GradScaler asks for. Fused, the rate is a tensor, as capture needs."""

    found_inf: Tensor | None

    def __init__(self, model: nn.Module, recipe: Recipe, device: torch.device, fused: bool) -> None:
        self._recipe = recipe
        self._fused = self._step_supports_amp_scaling = fused
        self._rate: Any = torch.zeros((), device=device) if fused else 0.0
        self._named: dict[str, Tensor] = {name: x for name, x in model.named_parameters() if x.requires_grad}
        self.params = list(self._named.values())
        self.param_groups = [{"params": self.params}]
        self.state: State = {"momentum": {name: torch.zeros_like(x) for name, x in self._named.items()}}

    def set_rate(self, rate: float) -> None:
        self._rate = self._rate.fill_(rate) if self._fused else rate

    def zero_grad(self) -> None:
        for param in self.params:
            param.grad = None

    def _lists(self, names: list[str], *groups: str) -> list[list[Any]]:
        """The parameters among `names` that have a gradient, their gradients, and their state in each of `groups`."""
        used = [name for name in names if self._named[name].grad is not None]
        params = [self._named[name] for name in used]
        return [params, [x.grad for x in params], *([self.state[group][name] for name in used] for group in groups)]

    def _scaling(self) -> dict[str, Any]:
        """GradScaler sets these for the length of a step."""
        return {name: getattr(self, name, None) for name in ("grad_scale", "found_inf")}

    def _sgd(self, names: list[str], rate: Any, momentum: float, nesterov: bool) -> None:
        params, grads, buffers = self._lists(names, "momentum")
        sgd(
            params,
            grads,
            buffers,
            fused=self._fused or None,
            weight_decay=self._recipe.weight_decay,
            momentum=momentum,
            lr=rate,
            dampening=0,
            nesterov=nesterov,
            maximize=False,
            **self._scaling(),
        )


class Sgd(Optimizer):
    @torch.no_grad()
    def step(self) -> None:
        self._sgd(list(self._named), self._rate, self._recipe.momentum, nesterov=False)


class AdamW(Optimizer):
    """AdamW, with the recipe's momentum as its first beta. Biases and the scales of norms do not decay."""

    def __init__(self, model: nn.Module, recipe: Recipe, device: torch.device, fused: bool) -> None:
        super().__init__(model, recipe, device, fused)
        self.state["variance"] = {name: torch.zeros_like(x) for name, x in self._named.items()}
        self.state["steps"] = {name: torch.zeros((), device=device if fused else "cpu") for name in self._named}

    @torch.no_grad()
    def step(self) -> None:
        for decays in True, False:
            names = [name for name, x in self._named.items() if (x.ndim > 1) == decays]
            params, grads, means, variances, steps = self._lists(names, "momentum", "variance", "steps")
            adamw(
                params,
                grads,
                means,
                variances,
                [],
                steps,
                fused=self._fused,
                amsgrad=False,
                beta1=self._recipe.momentum,
                beta2=0.999,
                lr=self._rate,
                weight_decay=self._recipe.weight_decay if decays else 0.0,
                eps=1e-8,
                maximize=False,
                **self._scaling(),
            )


def orthogonalized(matrices: Tensor) -> Tensor:
    """Each of (count, rows, columns) with its singular values brought near 1, by three Newton-Schulz steps."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalized(matrices.mT).mT
    x = matrices
    for _ in range(3):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


def _norms(matrices: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True)
    return norms.clamp_min(1e-12)


class Muon(Optimizer):
    """Muon (Jordan et al., 2024) for filters and hidden matrices, and Nesterov SGD for the other parameters.

    A matrix keeps its norm, and steps by a share of it, so the rate suits any width and any initialisation. Matrices
    of one shape step as one batch. A classifier wider than NARROW steps more slowly, since its curvature grows with
    its inputs. So does a model with more than FEW matrices, since their changes to its output add up.
    """

    SGD_FACTOR = 5.0
    SGD_MOMENTUM = 0.9
    NARROW = 128
    FEW = 6

    def __init__(self, model: nn.Module, recipe: Recipe, device: torch.device, fused: bool) -> None:
        super().__init__(model, recipe, device, fused)
        linears = [module for module in model.modules() if isinstance(module, nn.Linear)]
        classifiers = {id(layer.weight) for layer in linears if layer.out_features == linears[-1].out_features}
        embeddings = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
        self._by_shape: dict[torch.Size, list[str]] = defaultdict(list)
        self._by_factor: dict[float, list[str]] = defaultdict(list)
        for name, x in self._named.items():
            if id(x) in classifiers:
                self._by_factor[self.SGD_FACTOR * min(1, self.NARROW / x.shape[1])].append(name)
            elif x.ndim > 1 and name.endswith("weight") and id(x) not in embeddings and x.any():  # Zeros have no scale.
                self._by_shape[x.shape].append(name)
            else:
                self._by_factor[self.SGD_FACTOR].append(name)
        self._rate_share = (self.FEW / max(self.FEW, sum(map(len, self._by_shape.values())))) ** 0.25
        self._buffers = {}
        for shape, names in self._by_shape.items():
            self._buffers[shape] = self._named[names[0]].new_zeros(len(names), *shape)
            self.state["momentum"].update(zip(names, self._buffers[shape], strict=True))

    def set_rate(self, rate: float) -> None:
        super().set_rate(self._rate_share * rate)

    @torch.no_grad()
    def step(self) -> None:
        for factor, names in self._by_factor.items():
            self._sgd(names, factor * self._rate, self.SGD_MOMENTUM, nesterov=True)
        for shape, names in self._by_shape.items():
            self._step_matrices([self._named[name] for name in names], self._buffers[shape].flatten(2))

    def _step_matrices(self, params: list[Tensor], buffers: Tensor) -> None:
        momentum = self._recipe.momentum
        rate = self._rate / len(params[0]) ** 0.5
        grads = torch.stack([torch.zeros_like(x) if x.grad is None else x.grad for x in params]).flatten(2)
        if (found_inf := getattr(self, "found_inf", None)) is not None:  # Such a step must change nothing.
            grads = torch.where(found_inf > 0, (1 - momentum) * buffers, grads)
            rate = rate * (found_inf == 0)
        directions = grads.add_(buffers.mul_(momentum).add_(grads), alpha=momentum)
        updates = orthogonalized(directions.div_(_norms(directions)))
        weights = torch.stack(params).flatten(2)
        norms = _norms(weights)
        weights.addcmul_(updates, norms * rate, value=-1)
        weights.mul_(norms / _norms(weights))
        torch._foreach_copy_(params, list(weights.reshape(-1, *params[0].shape)))


OPTIMIZERS = {"sgd": Sgd, "adamw": AdamW, "muon": Muon}
