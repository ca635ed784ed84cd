"""Train a module that NAGO did not build faster on a CPU, by giving some of PyTorch's calls to the native kernels."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from nago.models.kernels.native import NativeKernels, empty_map, is_readable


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


class _BatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, z: Tensor, gamma: Tensor, beta: Tensor, kernels: NativeKernels, *rest: Any) -> Tensor:
        affine = kernels.normalize(z, gamma, beta, *rest)
        ctx.kernels = kernels
        ctx.save_for_backward(z, affine)
        return kernels.mix([z], [affine], None, relu=False)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *ctx.kernels.normalize_backward(_dense(grad), *ctx.saved_tensors), None, None, None, None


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


class Substitutes(TorchFunctionMode):
    """Within this, results are PyTorch's to rounding. A call on other than channels-last float32 maps is its own."""

    def __init__(self, kernels: NativeKernels) -> None:
        super().__init__()
        self._kernels = kernels
        self._substitutes: dict[Any, Any] = {
            F.conv2d: self._conv2d,
            F.batch_norm: self._batch_norm,
            F.adaptive_avg_pool2d: self._adaptive_avg_pool2d,
            Tensor.mean: self._mean,
        }

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_ours = func in self._substitutes and args and is_readable(args[0]) and not torch.is_autocast_enabled("cpu")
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

    def _batch_norm(
        self,
        x: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor | None:
        if not training or any(part is None for part in (running_mean, running_var, weight, bias)):
            return None
        if x.numel() == x.shape[1]:
            return None
        result: Tensor = _BatchNorm.apply(x, weight, bias, self._kernels, (running_mean, running_var), momentum, eps)
        return result

    def _adaptive_avg_pool2d(self, x: Tensor, output_size: Any) -> Tensor | None:
        return self._mean(x, (2, 3), keepdim=True) if _same(output_size) == 1 else None

    def _mean(self, x: Tensor, dim: Any = None, keepdim: bool = False, **others: Any) -> Tensor | None:
        if others or dim not in ((2, 3), [2, 3], (-2, -1)):
            return None
        result: Tensor = _Averaged.apply(x)
        return result if keepdim else result.flatten(1)
