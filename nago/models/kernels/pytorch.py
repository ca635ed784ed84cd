"""The steps of fused execution, written with PyTorch's operators.

Feature maps are channels-last. An `affine` is (4, channels): BatchNorm's scale and shift, then the batch's mean
and inverse deviation. `weights` is (inputs, 1) or (inputs, images), or None for one input that counts in full.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.grad import conv2d_input, conv2d_weight

from nago.architecture.modules import blurred_max_pool

PLAIN_TENSORS = (Tensor, nn.Parameter)
"""A subclass may hold its numbers elsewhere, or give operators another meaning."""


def _rows(x: Tensor) -> Tensor:
    """(images, height, width x channels). Long rows keep the vector units busy, which a few channels do not."""
    return x.permute(0, 2, 3, 1).flatten(2)


def _maps(rows: Tensor, like: Tensor) -> Tensor:
    return torch.unflatten(rows.to(like.dtype), 2, (like.shape[3], like.shape[1])).permute(0, 3, 1, 2)


def _per_channel(rows: Tensor, channels: int) -> Tensor:
    return rows.sum((0, 1)).view(-1, channels).sum(0)


def _weighted_sum(xs: Sequence[Tensor], affines: Sequence[Tensor], weights: Tensor | None) -> Tensor:
    """As rows, in the affines' precision."""
    maps = torch.stack(list(affines))[:, :2, None, None].repeat(1, 1, 1, 1, xs[0].shape[3])
    if weights is not None:
        maps = maps * weights[:, None, :, None, None]
    total = torch.addcmul(maps[:, 1].sum(0), _rows(xs[0]), maps[0, 0])
    for i in range(1, len(xs)):
        total.addcmul_(_rows(xs[i]), maps[i, 0])
    return total


class Kernels:
    most_terms: int | None = None
    """The inputs that one `mix` can take."""

    def convolves(self, layer: nn.Module, x: Tensor) -> bool:
        """Whether `convolve` does the work of `layer` on `x`, and faster."""
        return False

    def convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        """A 3x3 convolution with stride 1 and padding 1."""
        return F.conv2d(x, weight.to(x.dtype), padding=1)

    def convolve_backward(self, grad: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        """The gradients of `x` and `weight`."""
        grad = grad.to(x.dtype)
        d_x = conv2d_input(x.shape, weight.to(x.dtype), grad, padding=1)
        d_weight = conv2d_weight(x, weight.shape, grad, padding=1)
        return d_x, d_weight.to(weight.dtype)

    def pools(self, layer: nn.Module, x: Tensor) -> bool:
        """Whether `pool` does the work of `layer` on `x`, and faster."""
        return False

    def pool(self, x: Tensor, blurred: bool) -> Tensor:
        """A 2x2 max-pool with stride 2, or the blurred one."""
        return blurred_max_pool(x) if blurred else F.max_pool2d(x, 2)

    def pool_backward(self, grad: Tensor, x: Tensor, blurred: bool) -> Tensor:
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            return torch.autograd.grad(Kernels.pool(self, x, blurred), x, grad)[0]

    def measure(self, z: Tensor, norm: Any) -> Tensor:
        """`normalize` for the BatchNorm `norm`, which counts the batch."""
        running = norm.running_mean, norm.running_var
        affine = self.normalize(z, norm.weight, norm.bias, running, norm.momentum, norm.eps)
        norm.num_batches_tracked.add_(1)
        return affine

    def normalize(
        self, z: Tensor, gamma: Tensor, beta: Tensor, running: tuple[Tensor, Tensor], momentum: float, eps: float
    ) -> Tensor:
        """The affine that normalises `z`. Updates the running mean and variance."""
        channels, width = z.shape[1], z.shape[3]
        rows, count = _rows(z).to(gamma.dtype), z.numel() // channels
        mean = _per_channel(rows, channels) / count
        variance = _per_channel((rows - mean.repeat(width)).square_(), channels) / count
        running[0].lerp_(mean.to(running[0].dtype), momentum)
        running[1].lerp_((variance * (count / (count - 1))).to(running[1].dtype), momentum)
        inverse = (variance + eps).rsqrt()
        scale = gamma * inverse
        return torch.stack([scale, torch.addcmul(beta, mean, scale, value=-1), mean, inverse])

    def normalize_backward(self, grad: Tensor, z: Tensor, affine: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The gradients of `z`, gamma and beta, given that of the normalised map."""
        channels, width = z.shape[1], z.shape[3]
        scale, _, mean, inverse = affine
        rows, centred = _rows(grad).to(affine.dtype), _rows(z).to(affine.dtype) - mean.repeat(width)
        d_beta, d_gamma = _per_channel(rows, channels), _per_channel(rows * centred, channels) * inverse
        share = scale * (-channels / z.numel())
        slope, offset, direct = torch.stack([share * inverse * d_gamma, share * d_beta, scale]).repeat(1, width)
        return _maps(centred.mul_(slope).add_(offset).addcmul_(rows, direct), z), d_gamma, d_beta

    def mix(
        self, xs: Sequence[Tensor], affines: Sequence[Tensor], weights: Tensor | None, relu: bool, silu: bool = False
    ) -> Tensor:
        """The weighted sum of `xs`, each after its affine, and then ReLU or SiLU if asked."""
        total = _weighted_sum(xs, affines, weights)
        return _maps(total.relu_() if relu else F.silu(total, inplace=True) if silu else total, xs[0])

    def mix_backward(
        self,
        grad: Tensor,
        rectified: Tensor | None,
        xs: Sequence[Tensor],
        affines: Sequence[Tensor],
        weights: Tensor | None,
        silu: bool = False,
    ) -> tuple[list[Tensor], Tensor | None]:
        """The gradients of the inputs after their affines, and of `weights`.

        `rectified` is the result of a ReLU. SiLU's input was not kept, and is computed again.
        """
        if rectified is not None:
            grad = torch.ops.aten.threshold_backward(grad, rectified, 0)
        if silu:
            total = _weighted_sum(xs, affines, weights)
            grad = _maps(torch.ops.aten.silu_backward(_rows(grad).to(total.dtype), total), grad)
        if weights is None:
            return [grad], None
        maps = torch.stack(list(affines))[:, :2, None].repeat(1, 1, 1, grad.shape[3])
        rows = _rows(grad).to(maps.dtype)
        dots = torch.stack([(rows * _rows(x)).sum(1) for x in xs])
        d_weights = torch.addcmul(dots * maps[:, 0], rows.sum(1), maps[:, 1]).sum(2).sum_to_size(weights.shape)
        return [_maps(rows * weight[:, None, None], grad) for weight in weights], d_weights


@functools.cache
def torch_compiled() -> Kernels:
    """The same steps through `torch.compile`, once for each fan-in and whatever the shapes. Torch caches them."""
    kernels = Kernels()
    for name in "normalize", "normalize_backward", "mix", "mix_backward":
        compiled = torch.compile(getattr(kernels, name), dynamic=True)
        setattr(kernels, name, torch._dynamo.config.patch(recompile_limit=128)(compiled))
    return kernels
