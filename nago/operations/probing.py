"""Try a plugged-in operation at the widths that a network gives it, so that a fault shows before any training."""

import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from nago.errors import PluginError, message_of, show
from nago.operations.layers import LayerCosts
from nago.operations.measuring import measure
from nago.sizes import Sides

if TYPE_CHECKING:
    from nago.operations.table import PluggedLayer


def _fault(layer: "PluggedLayer", text: str) -> PluginError:
    call = f"{layer.module_class.__name__}({layer.inputs}, {layer.outputs})"
    return PluginError(f"Operation {layer.name!r}, as {call}, {text}")


@contextlib.contextmanager
def _trying(layer: "PluggedLayer", failure: str) -> Iterator[None]:
    """Run the user's code, whatever modes the caller has set, and without moving torch's random state."""
    try:
        with (
            torch.random.fork_rng([]),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast("cpu", enabled=False),
            torch.device("cpu"),
            warnings.catch_warnings(action="ignore"),
        ):
            yield
    except PluginError:
        raise
    except Exception as error:
        raise _fault(layer, f"{failure} {type(error).__name__}: {message_of(error)}") from error


def _build(layer: "PluggedLayer") -> Any:
    with _trying(layer, "cannot be built. It must take any two widths."):
        return layer.module(nn)


@functools.lru_cache(2**14)
def count_params(layer: "PluggedLayer") -> int:
    try:
        with _trying(layer, "cannot be built."), torch.device("meta"):  # Fitting tries many widths, some of them large.
            module = layer.module(nn)
    except PluginError:  # Its initialisation may need real numbers.
        module = _build(layer)
    if any(nn.parameter.is_lazy(weight) for weight in module.parameters()):
        raise _fault(layer, "has a lazy layer, whose parameters cannot be counted. Give that layer its width.")
    return sum(weight.numel() for weight in module.parameters())


def _check_call(layer: "PluggedLayer", module: nn.Module, x: Tensor) -> None:
    version = x._version
    result = module(x)
    expected = (len(x), layer.outputs, *x.shape[2:])
    found = tuple(result.shape) if isinstance(result, Tensor) else result
    if not isinstance(result, Tensor) or found != expected:
        raise _fault(layer, f"turned a map of shape {tuple(x.shape)} into {show(found)}. The shape must be {expected}.")
    if result.dtype != x.dtype:
        raise _fault(layer, f"turned a map of {x.dtype} into {result.dtype}. It must keep the type.")
    if x._version != version:
        raise _fault(layer, "changes its input in place, which other nodes share. Leave out inplace=True and +=.")
    if result.requires_grad:
        result.sum().backward()


@functools.lru_cache(2**12)
def checked_costs(layer: "PluggedLayer", sides: Sides) -> LayerCosts:
    """The costs on maps with these `sides`, once the operation has run there as training and evaluation will run it."""
    module = _build(layer)
    shape = layer.inputs, *sides
    with _trying(layer, f"failed on a channels-last map of shape {shape}."):
        module.to(memory_format=torch.channels_last)
        for training, images in (True, 2), (False, 1):
            x = torch.randn(images, *shape, requires_grad=True).clone(memory_format=torch.channels_last)
            _check_call(layer, module.train(training), x)
    with _trying(layer, f"failed on a map of shape {shape}."):
        return measure(module, shape)[0]
