"""The convolutions that oneDNN 3 gets wrong in bfloat16 on a CPU. A model with one of them runs in float32."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

LONGEST_DEPTHWISE = 13


def _is_faulty(
    input: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> bool:
    """A longer depthwise filter never returns. On a map narrower than its stride, the gradient holds garbage."""
    return (groups > 1 and weight.shape[-1] > LONGEST_DEPTHWISE) or bool(input.shape[-1] < np.max(stride))


class _Convolutions(TorchFunctionMode):
    has_fault = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (F.conv1d, F.conv2d):
            self.has_fault |= _is_faulty(*args, **kwargs)
        return func(*args, **kwargs)


def safe_dtype(dtype: torch.dtype, model: nn.Module, shape: Sequence[int], device: torch.device) -> torch.dtype:
    """`dtype`, or float32 in place of a faulty bfloat16. `model` is on `device`, and is left as it was."""
    if dtype is not torch.bfloat16 or device.type != "cpu":
        return dtype
    training = [part for part in model.modules() if part.training]
    try:
        for part in training:
            part.training = False
        with torch.random.fork_rng([]), torch.no_grad(), _Convolutions() as seen:
            model(torch.zeros(2, *shape))
    finally:
        for part in training:
            part.training = True
    return torch.float32 if seen.has_fault else dtype
