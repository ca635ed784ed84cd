"""All filters of a model, cast and padded to multiples of 8 channels, in a few calls for the whole step."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from nago.architecture.frame import WIDTH_STEP
from nago.operations.modules import CosineFilters


def padded_width(width: int) -> int:
    return -(-width // WIDTH_STEP) * WIDTH_STEP


def _filters(layer: Any) -> Tensor:
    found: Tensor = layer.filters if type(layer) is CosineFilters else layer.weight
    return found


def is_depthwise(layer: nn.Module) -> bool:
    return type(layer) is nn.Conv2d and 1 < layer.groups == layer.in_channels == layer.out_channels


def _convolutions(model: nn.Module) -> Iterator[nn.Module]:
    """Those that fused execution may meet, and whose channels can be padded."""
    for layers in model.modules():
        for layer in layers if type(layers) is nn.Sequential else ():
            is_usual = type(layer) is nn.Conv2d and layer.padding_mode == "zeros"
            if type(layer) is CosineFilters or (is_usual and (layer.groups == 1 or is_depthwise(layer))):
                yield layer


class _Spread(torch.autograd.Function):
    """Takes `sources` of the numbers, with a zero after the last. `places` says where each has gone."""

    @staticmethod
    def forward(ctx: Any, numbers: Tensor, sources: Tensor, places: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.places, ctx.dtype = places, numbers.dtype
        return nn.functional.pad(numbers.to(dtype), (0, 1)).index_select(0, sources)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad.index_select(0, ctx.places).to(ctx.dtype), None, None, None


class PaddedFilters:
    """The model keeps its own weights, so checkpoints and costs do not change. The padding is zeros."""

    def __init__(self, model: nn.Module) -> None:
        self._shapes: dict[nn.Module, tuple[int, ...]] = {}
        sources = []
        start = 0
        for layer in dict.fromkeys(_convolutions(model)):
            outputs, inputs, height, width = _filters(layer).shape
            more_inputs = 0 if is_depthwise(layer) else padded_width(inputs) - inputs
            own = torch.arange(start, start + _filters(layer).numel(), dtype=torch.int32)
            padding = 0, more_inputs, 0, 0, 0, 0, 0, padded_width(outputs) - outputs
            sources.append(nn.functional.pad(own.view(outputs, height, width, inputs), padding, value=-1))
            self._shapes[layer] = sources[-1].shape
            start += len(own)
        flat = torch.cat([part.flatten() for part in sources])
        device = next(model.parameters()).device
        self._places = (flat >= 0).nonzero()[:, 0].to(device, torch.int32)
        self._sources = flat.where(flat >= 0, start).to(device)

    def __call__(self, dtype: torch.dtype) -> dict[nn.Module, Tensor]:
        """Each convolution's filters as they are now, channels-last."""
        numbers = torch.cat([_filters(layer).permute(0, 2, 3, 1).flatten() for layer in self._shapes])
        spread = _Spread.apply(numbers, self._sources, self._places, dtype)
        parts = spread.split([math.prod(shape) for shape in self._shapes.values()])
        found = {}
        for (layer, shape), part in zip(self._shapes.items(), parts, strict=True):
            filters = part.view(shape).permute(0, 3, 1, 2)
            found[layer] = filters if _filters(layer).requires_grad else filters.detach()
        return found
