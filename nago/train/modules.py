"""What lets any nn.Module be trained and scored."""

import contextlib
import logging
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from nago.architecture import Costs, count_costs
from nago.baselines.fusable import FusableNetwork
from nago.models.costs import measure_costs
from nago.models.custom import try_step
from nago.models.network import Network
from nago.models.spec import Shape
from nago.operations.modules import POOL_IGNORES_PADDING
from nago.targets.base import Moments
from nago.train.units import Units, set_units

log = logging.getLogger(__name__)


def costs_of(model: nn.Module, shape: Shape) -> Costs:
    """Counted for a sampled network, which is quicker, and measured for any other module."""
    return count_costs(model.arch) if isinstance(model, Network) else measure_costs(model, shape)


class _PaddedPools(TorchFunctionMode):
    """Notes whether an average pool with padding was called."""

    seen = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.avg_pool2d:
            self.seen |= bool(np.any(args[3] if len(args) > 3 else kwargs.get("padding", 0)))
        return func(*args, **kwargs)


def memory_format(model: nn.Module, shape: Shape, fused: bool, device: torch.device) -> torch.memory_format:
    """Channels-last, which is faster, if the module works in it. One that calls `view` on a map does not."""
    if isinstance(model, Network) or (isinstance(model, FusableNetwork) and len(shape) == 2):
        return torch.channels_last if model.tuned else torch.contiguous_format
    if not fused or len(shape) == 2:
        return torch.contiguous_format
    pools = _PaddedPools()
    try:
        with pools if device.type == "cuda" and POOL_IGNORES_PADDING else contextlib.nullcontext():
            try_step(model, shape, torch.channels_last)
    except RuntimeError:
        log.debug("The module does not run channels-last.", exc_info=True)
        return torch.contiguous_format
    return torch.contiguous_format if pools.seen else torch.channels_last


def frozen_parts(model: nn.Module) -> list[nn.Module]:
    """Those that the user has put in evaluation mode, where training must leave them.

    In a module that is in that mode as a whole, as a trained one is, they are the parts with only frozen parameters.
    """
    if model.training:
        return [part for part in model.modules() if not part.training]
    weights = ((part, list(part.parameters())) for part in model.modules())
    frozen = [part for part, own in weights if own and not any(weight.requires_grad for weight in own)]
    return list({inner: None for part in frozen for inner in part.modules() if not inner.training})


def describe_inputs(model: nn.Module, **attributes: tuple[Any, ...]) -> None:
    """Note on a trained module what it takes and gives, under those of the names that it does not use itself."""
    for name, value in attributes.items():
        if isinstance(getattr(model, name, ()), tuple) and not isinstance(getattr(type(model), name, None), property):
            setattr(model, name, value)


def describe_outputs(model: nn.Module, target: str, units: Moments | None) -> None:
    """Note what a trained module predicts, and have it give numbers in the data's own units."""
    model.nago_target = target  # type: ignore[assignment]
    set_units(model, units and Units(*units))


def target_of(model: nn.Module) -> str | None:
    return getattr(model, "nago_target", None)


def noted(model: nn.Module, name: str) -> tuple[Any, ...]:
    """What `describe_inputs` has noted under `name`, or else nothing."""
    value = getattr(model, name, ())
    return value if isinstance(value, tuple) else ()
