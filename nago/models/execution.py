"""The choice between fused and plain execution, for a module in training."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

import torch
from torch import Tensor

from nago.models import kernels, native
from nago.models.fused import Fused, Plain

Executor = Callable[[torch.dtype], Fused | Plain]
"""Starts a forward pass whose feature maps have that type."""
_executor: ContextVar[Executor | None] = ContextVar("executor", default=None)


@contextlib.contextmanager
def executing(executor: Executor | None) -> Iterator[None]:
    """Within this, a model that can run fused runs by `executor`, if there is one."""
    token = _executor.set(executor)
    try:
        yield
    finally:
        _executor.reset(token)


def can_compile(device: torch.device) -> bool:
    """Whether compiled steps can be had on `device`. For a CPU, this builds the native kernels."""
    return device.type == "cuda" or native.load() is not None


def choose_execution(
    images: Tensor, stored: torch.dtype, compiled: bool, can_fuse: Callable[[], bool]
) -> Fused | Plain:
    """Fused steps where they are possible and faster. `stored` is the dtype of the module's weights."""
    traced = torch.compiler.is_compiling() or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
    if traced or type(images) not in kernels.PLAIN_TENSORS:
        return Plain()
    device = images.device.type
    # Uncompiled on a GPU, cuDNN's BatchNorm needs fewer launches than our steps.
    executor = _executor.get()
    repays = executor or device == "cpu" or (device == "cuda" and compiled)
    if not repays or stored not in (torch.float32, torch.float64) or torch._C._are_functorch_transforms_active():
        return Plain()
    if not can_fuse():
        return Plain()
    mixed = torch.is_autocast_enabled(device) and stored == torch.float32
    dtype = torch.get_autocast_dtype(device) if mixed else stored
    if executor:
        return executor(dtype)
    if device == "cuda":
        return Fused(kernels.torch_compiled(), dtype)
    return Fused((compiled and dtype in native.DTYPES and native.load()) or kernels.Kernels(), dtype)
