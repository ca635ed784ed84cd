"""Numbers are learned standardised. A trained module gives them in the data's own units, through a forward hook."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Units:
    """The mean and deviation of each number in the training split. A call is the hook."""

    mean: Sequence[float]
    std: Sequence[float]

    def __call__(self, module: nn.Module, inputs: Any, outputs: Any) -> Any:
        if isinstance(outputs, tuple | list):
            return tuple(x if x is None else self(module, inputs, x) for x in outputs)
        outputs = outputs.to(torch.promote_types(outputs.dtype, torch.float32))
        return outputs * outputs.new_tensor(self.std) + outputs.new_tensor(self.mean)

    def standardised(self, device: torch.device) -> "Standardise":
        return Standardise(*(torch.tensor(x, dtype=torch.float64, device=device) for x in (self.mean, self.std)))


@dataclass(frozen=True)
class Standardise:
    mean: Tensor
    std: Tensor

    def __call__(self, numbers: Tensor) -> Tensor:
        return ((numbers - self.mean) / self.std).float()


def set_units(model: nn.Module, units: Units | None) -> None:
    """With None, the module gives standardised numbers again, as training needs."""
    for key in [key for key, hook in model._forward_hooks.items() if isinstance(hook, Units)]:
        del model._forward_hooks[key]
    if units:
        model.register_forward_hook(units)
