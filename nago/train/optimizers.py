"""torch's SGD step without its Optimizer class, whose first use imports the whole compiler and takes seconds."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.sgd import sgd

from nago.settings import Recipe


class Sgd:
    """SGD with momentum. It has what GradScaler asks of an optimizer.

    Fused, its rate is a tensor, so that a captured step sees changes.
    """

    def __init__(self, model: nn.Module, recipe: Recipe, device: torch.device, fused: bool) -> None:
        self._recipe = recipe
        self._fused = self._step_supports_amp_scaling = fused
        named = {name: param for name, param in model.named_parameters() if param.requires_grad}
        self._rate: Any = torch.zeros((), device=device) if fused else 0.0
        self.params: list[Any] = list(named.values())
        self.param_groups = [{"params": self.params}]
        # Made now, so that the first step is like every other, and each has its parameter's memory layout.
        self.momentum: dict[str, Tensor] = {name: torch.zeros_like(param) for name, param in named.items()}

    def set_rate(self, rate: float) -> None:
        self._rate = self._rate.fill_(rate) if self._fused else rate

    def zero_grad(self) -> None:
        for param in self.params:
            param.grad = None

    @torch.no_grad()
    def step(self) -> None:
        used = [pair for pair in zip(self.params, self.momentum.values(), strict=True) if pair[0].grad is not None]
        sgd(
            [param for param, _ in used],
            [param.grad for param, _ in used],
            [momentum for _, momentum in used],
            fused=self._fused or None,
            grad_scale=getattr(self, "grad_scale", None),
            found_inf=getattr(self, "found_inf", None),
            weight_decay=self._recipe.weight_decay,
            momentum=self._recipe.momentum,
            lr=self._rate,
            dampening=0,
            nesterov=False,
            maximize=False,
        )
