"""Measure the costs of any module by running it."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from nago.operations.layers import LayerCosts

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
