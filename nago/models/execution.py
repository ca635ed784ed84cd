"""The choice between fused and plain execution, for a module in training."""

from collections.abc import Callable

import torch
from torch import Tensor

from nago.models import kernels, native
from nago.models.fused import Fused, Plain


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
    repays = device == "cpu" or (device == "cuda" and compiled)
    if not repays or stored not in (torch.float32, torch.float64) or torch._C._are_functorch_transforms_active():
        return Plain()
    if not can_fuse():
        return Plain()
    mixed = torch.is_autocast_enabled(device) and stored == torch.float32
    dtype = torch.get_autocast_dtype(device) if mixed else stored
    if device == "cuda":
        return Fused(kernels.torch_compiled(), dtype)
    return Fused((compiled and dtype in native.DTYPES and native.load()) or kernels.Kernels(), dtype)
