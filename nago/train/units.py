"""Numbers are learned standardised. A trained module gives them in the data's own units, through a forward hook."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

_FLOAT32_REACH = 2**14
"""Up to this many deviations from 0, float32 rounds a number by under a thousandth of one."""


@dataclass(frozen=True)
class Units:
    """The mean and deviation of each number in the training split. A call is the hook, and gives float64 if needed."""

    mean: Sequence[float]
    std: Sequence[float]

    def __call__(self, module: nn.Module, inputs: Any, outputs: Any) -> Any:
        if isinstance(outputs, tuple | list):
            return tuple(x if x is None else self(module, inputs, x) for x in outputs)
        is_far = any(abs(mean) > _FLOAT32_REACH * std for mean, std in zip(self.mean, self.std, strict=True))
        outputs = outputs.to(torch.promote_types(outputs.dtype, torch.float64 if is_far else torch.float32))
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
