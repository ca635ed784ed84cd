"""Train timm's networks faster on a CPU, by giving some of their layers to the native kernels."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode, handle_torch_function

from nago.models.kernels.native import ACTIVATIONS, NativeKernels, empty_map, is_readable


def _is_ours(x: Tensor) -> bool:
    return is_readable(x) and not torch.is_autocast_enabled("cpu")


def _dense(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


class _Depthwise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, stride: int, padding: int, kernels: NativeKernels) -> Tensor:
        ctx.kernels, ctx.steps = kernels, (stride, padding)
        ctx.save_for_backward(x, weight)
        return kernels.depthwise(x, weight, stride, padding)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *ctx.kernels.depthwise_backward(_dense(grad), *ctx.saved_tensors, *ctx.steps), None, None, None


class _Normalized(torch.autograd.Function):
    """BatchNorm in training, and an activation. It keeps only its input."""

    @staticmethod
    def forward(
        ctx: Any, z: Tensor, gamma: Tensor, beta: Tensor, norm: nn.BatchNorm2d, activation: type, kernels: NativeKernels
    ) -> Tensor:
        affine = kernels.measure(z, norm)
        ctx.kernels, ctx.activation = kernels, activation
        ctx.save_for_backward(z, affine)
        return kernels.activate(z, affine, activation)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *ctx.kernels.activate_backward(_dense(grad), *ctx.saved_tensors, ctx.activation), None, None, None


class _Averaged(torch.autograd.Function):
    """The mean of each channel. PyTorch's own gradient is channels-first, which slows every layer before it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.shape = x.shape
        return x.mean((2, 3), keepdim=True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return empty_map(ctx.shape, grad.dtype).copy_(grad / (ctx.shape[2] * ctx.shape[3]))


def _same(pair: Any) -> int | None:
    """The one number of a convolution's setting, unless it differs by side or is a word."""
    sides = set(pair) if isinstance(pair, tuple | list) else {pair}
    return side if len(sides) == 1 and isinstance(side := sides.pop(), int) else None


def _activation_of(layer: Any) -> type | None:
    """What follows a BatchNorm within its module. None unless the native kernels do all that the module does."""
    from timm.layers.norm_act import BatchNormAct2d

    if type(layer) not in (nn.BatchNorm2d, BatchNormAct2d) or not (layer.affine and layer.track_running_stats):
        return None
    activation, dropout = (type(getattr(layer, name, nn.Identity())) for name in ("act", "drop"))
    return activation if layer.momentum and activation in ACTIVATIONS and dropout is nn.Identity else None


def _outside_the_mode(function: Callable[..., Any], layer: nn.Module, x: Tensor) -> Any:
    """Within a mode, every look at a tensor's shape or address would be a call of it."""
    return handle_torch_function(function, (x,), layer, x)


class Substitutes(TorchFunctionMode):
    """Within this, `model` gives PyTorch's results to rounding. Only channels-last float32 maps take the kernels."""

    def __init__(self, model: nn.Module, kernels: NativeKernels) -> None:
        super().__init__()
        self._kernels = kernels
        self._norms = {layer: activation for layer in model.modules() if (activation := _activation_of(layer))}
        self._substitutes: dict[Any, Any] = {
            F.conv2d: self._conv2d,
            F.adaptive_avg_pool2d: self._adaptive_avg_pool2d,
            Tensor.mean: self._mean,
        }

    def __enter__(self) -> Any:
        for layer in self._norms:
            vars(layer)["forward"] = functools.partial(_outside_the_mode, self._normalized, layer)
        return super().__enter__()  # type: ignore[no-untyped-call]

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)  # type: ignore[no-untyped-call]
        for layer in self._norms:
            del vars(layer)["forward"]

    def _normalized(self, layer: Any, z: Tensor) -> Any:
        if layer.training and _is_ours(z) and z.numel() > z.shape[1]:
            return _Normalized.apply(z, layer.weight, layer.bias, layer, self._norms[layer], self._kernels)
        return type(layer).forward(layer, z)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_ours = func in self._substitutes and args and _is_ours(args[0])
        result = self._substitutes[func](*args, **kwargs) if is_ours else None
        return func(*args, **kwargs) if result is None else result

    def _conv2d(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Tensor | None:
        kernel, step, margin = _same(tuple(weight.shape[2:])), _same(stride), _same(padding)
        if not kernel or not step or margin is None or _same(dilation) != 1 or weight.dtype != x.dtype:
            return None
        if (kernel, step, margin, groups) == (1, 1, 0, 1):
            return F.linear(x.permute(0, 2, 3, 1), weight.flatten(1), bias).permute(0, 3, 1, 2)
        if weight.shape[:2] != (groups, 1) or groups != x.shape[1] or min(x.shape[2:]) + 2 * margin < kernel:
            return None
        result: Tensor = _Depthwise.apply(x, weight, step, margin, self._kernels)
        return result if bias is None else result + bias.view(-1, 1, 1)

    def _adaptive_avg_pool2d(self, x: Tensor, output_size: Any) -> Tensor | None:
        return self._mean(x, (2, 3), keepdim=True) if _same(output_size) == 1 else None

    def _mean(self, x: Tensor, dim: Any = None, keepdim: bool = False, **others: Any) -> Tensor | None:
        if others or dim not in ((2, 3), [2, 3], (-2, -1)):
            return None
        result: Tensor = _Averaged.apply(x)
        return result if keepdim else result.flatten(1)
