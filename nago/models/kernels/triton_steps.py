"""The steps of fused execution on a GPU. Maps are dense, channels-last, and a multiple of 8 channels wide."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
from torch import Tensor, nn

from nago.models.kernels import triton_kernels
from nago.models.kernels.pytorch import Kernels

_ROWS, _COLUMNS, _SLOTS = triton_kernels.ROWS.value, triton_kernels.COLUMNS.value, triton_kernels.SLOTS.value
_MOST_PARTS = 256
"""The programs that share a sum over the pixels of a map."""
_MOST_COLUMN_TILES = 2**16
"""CUDA allows no more along the second axis of a grid."""
WARPS = 8


def is_interpreted() -> bool:
    """Whether TRITON_INTERPRET made the kernels Python functions, which also run on a CPU."""
    return not isinstance(triton_kernels.mix, triton.JITFunction)


def launch(kernel: Any, grid: tuple[int, int], *arguments: object) -> None:
    kernel[grid](*arguments, num_warps=WARPS)


def _table(tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    return (*tensors, *[tensors[0]] * (_SLOTS - len(tensors)))


def _sizes(x: Tensor) -> tuple[int, int, int]:
    """A map's pixels in all images, its groups of 8 channels, and the tiles across those."""
    if x.shape[1] % 8 or not x.is_contiguous(memory_format=torch.channels_last):
        raise RuntimeError(f"The Triton kernels cannot read a map of shape {tuple(x.shape)} and strides {x.stride()}.")
    return x.numel() // x.shape[1], x.shape[1] // 8, triton.cdiv(x.shape[1], _COLUMNS)


def _spans(rows: int) -> tuple[int, int]:
    """The number of programs that share `rows`, and the rows of each."""
    span = _ROWS * triton.cdiv(rows, _ROWS * _MOST_PARTS)
    return triton.cdiv(rows, span), span


def _activation(relu: bool, silu: bool) -> int:
    return int(triton_kernels.RELU.value if relu else triton_kernels.SILU.value if silu else 0)


class TritonKernels(Kernels):
    """A BatchNorm may have fewer channels than its map. The others are padding, and come out as zeros."""

    most_terms = _SLOTS

    def __init__(self) -> None:
        self._counters: dict[object, Tensor] = {}

    def _counter(self, device: torch.device) -> Tensor:
        """Kernels on one stream run in turn, and each leaves its counters at zero. So a stream needs only one set."""
        stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        if stream not in self._counters:
            self._counters[stream] = torch.zeros(_MOST_COLUMN_TILES, dtype=torch.int32, device=device)
        return self._counters[stream]

    def measure(self, z: Tensor, norm: nn.BatchNorm2d) -> Tensor:
        rows, groups, across = _sizes(z)
        programs, span = _spans(rows)
        affine = norm.weight.new_empty(4, z.shape[1])
        parts = affine.new_empty(2 * programs, z.shape[1])
        state = norm.weight, norm.bias, norm.running_mean, norm.running_var, norm.num_batches_tracked
        scalars = rows, span, groups, norm.num_features, float(norm.momentum or 0), float(norm.eps)
        launch(
            triton_kernels.normalize, (programs, across), z, *state, affine, parts, self._counter(z.device), *scalars
        )
        return affine

    def normalize_backward(self, grad: Tensor, z: Tensor, affine: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        rows, groups, across = _sizes(z)
        programs, span = _spans(rows)
        sums = affine.new_empty(2, z.shape[1])
        parts = affine.new_empty(2 * programs, z.shape[1])
        d_z = torch.empty_like(z)
        counter = self._counter(z.device)
        launch(
            triton_kernels.normalize_sums, (programs, across), grad, z, affine, sums, parts, counter, rows, span, groups
        )
        launch(
            triton_kernels.normalize_backward,
            (triton.cdiv(rows, _ROWS), across),
            grad,
            z,
            affine,
            sums,
            d_z,
            rows,
            groups,
        )
        return d_z, sums[0], sums[1]

    def mix(
        self, xs: Sequence[Tensor], affines: Sequence[Tensor], weights: Tensor | None, relu: bool, silu: bool = False
    ) -> Tensor:
        result = torch.empty_like(xs[0])
        grid, tables, sizes = _terms(xs, affines, weights)
        launch(triton_kernels.mix, grid, *tables, result, *sizes, _activation(relu, silu))
        return result

    def mix_backward(
        self,
        grad: Tensor,
        rectified: Tensor | None,
        xs: Sequence[Tensor],
        affines: Sequence[Tensor],
        weights: Tensor | None,
        silu: bool = False,
    ) -> tuple[list[Tensor], Tensor | None]:
        activation = _activation(rectified is not None, silu)
        if weights is None and not activation:
            return [grad], None
        grid, tables, sizes = _terms(xs, affines, weights)
        grads = [torch.empty_like(x) for x in xs]
        d_weights = parts = None
        if weights is not None and weights.requires_grad:
            d_weights = torch.empty_like(weights)
            parts = weights.new_empty(len(xs), *grid)
        written = _table(grads), _or(d_weights, affines[0]), _or(parts, affines[0]), self._counter(grad.device)
        learns = int(d_weights is not None)
        launch(
            triton_kernels.mix_backward, grid, grad, _or(rectified, grad), *tables, *written, *sizes, activation, learns
        )
        return grads, d_weights


def _or(tensor: Tensor | None, unused: Tensor) -> Tensor:
    """A kernel takes an address of the right type even for what it does not use."""
    return unused if tensor is None else tensor


def _terms(
    xs: Sequence[Tensor], affines: Sequence[Tensor], weights: Tensor | None
) -> tuple[tuple[int, int], tuple[object, ...], tuple[int, ...]]:
    """The grid of a mix, the arguments that name its inputs, and those that give their sizes."""
    rows, groups, across = _sizes(xs[0])
    images = len(xs[0])
    grid = images * triton.cdiv(rows // images, _ROWS), across
    sizes = len(xs), 0 if weights is None else weights.shape[1], rows // images, groups
    return grid, (_table(xs), _table(affines), _or(weights, affines[0])), sizes
