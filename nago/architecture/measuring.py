"""Measure the costs of any module by running it. A plugged-in operation is tried so, at each width that it gets."""

import contextlib
import functools
import warnings
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from nago.architecture.layers import LayerCosts
from nago.core.errors import PluginError, message_of, show
from nago.core.sizes import Sides

if TYPE_CHECKING:
    from nago.architecture.plan import PluggedLayer

_FLOAT_BYTES = 4
_TRAINING_IMAGES = 2
"""BatchNorm cannot train on one image."""


def _storages(tree: object) -> dict[int, torch.UntypedStorage]:
    """The memory of the tensors in `tree`, by its address."""
    tensors = [x for x in tree_leaves(tree) if isinstance(x, Tensor) and x.layout is torch.strided]
    return {x.untyped_storage().data_ptr(): x.untyped_storage() for x in tensors}


def _floats(storages: dict[int, torch.UntypedStorage]) -> float:
    return sum(storage.nbytes() for storage in storages.values()) / _FLOAT_BYTES


class _PeakMemory(TorchDispatchMode):
    """`peak` is the most bytes of newly made tensors that were alive at once."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.peak = 0
        self._alive: dict[int, int] = {}

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        given = _storages((args, kwargs))
        for address, storage in _storages(result).items():
            if address not in given:
                self._alive[address] = storage.nbytes()
                weakref.finalize(storage, self._alive.pop, address, None)
        self.peak = max(self.peak, sum(self._alive.values()))
        return result


def measure(module: nn.Module, shape: tuple[int, ...]) -> tuple[LayerCosts, float]:
    """The costs of one input of `shape`, and the floats in its output. This changes the module's mode and buffers."""
    # With gradients on, and attention by plain products, no fused operator hides its FLOPs from the counter.
    with torch.enable_grad(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        module.eval()(torch.randn(1, *shape))
    image = torch.randn(1, *shape)
    with torch.no_grad(), _PeakMemory() as memory:
        output_size = _floats(_storages(module(image)))

    saved: dict[int, torch.UntypedStorage] = {}

    def save(x: Tensor) -> Tensor:
        saved.update(_storages(x))
        return x.detach()

    images = torch.randn(_TRAINING_IMAGES, *shape).requires_grad_().clone()
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(save, lambda x: x):
        outputs = _storages(module.train()(images))
    inputs = _storages(images)
    others = _storages([*module.parameters(), *module.buffers()]) | inputs | outputs
    costs = LayerCosts(
        flops=counter.get_total_flops(),
        keeps_input=bool(saved.keys() & inputs.keys()),
        keeps_output=bool(saved.keys() & outputs.keys() - inputs.keys()),
        kept=_floats({address: saved[address] for address in saved.keys() - others.keys()}) / _TRAINING_IMAGES,
        scratch=max(0, memory.peak / _FLOAT_BYTES - output_size),
    )
    return costs, output_size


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
