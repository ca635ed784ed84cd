"""Fused execution as a GPU likes it: widths that suit tensor cores, few launches, and several streams."""

import contextlib
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from nago.architecture.modules import BlurredMaxPool, BlurredMaxPool1d, ChannelsFirstAvgPool2d, CosineFilters
from nago.architecture.plan import WIDTH_STEP
from nago.models.blocks import Fused, NodeModule, Pending
from nago.models.kernels.pytorch import Kernels

LANES = 4
_POOLS = (nn.AvgPool2d, nn.MaxPool2d, BlurredMaxPool, BlurredMaxPool1d, ChannelsFirstAvgPool2d)
"""They treat each channel apart, and keep zeros."""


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


# Run nodes that do not depend on each other on several CUDA streams.
#
# Only the forward pass needs this care. Autograd runs each backward step on the stream of its forward step, and adds
# the waits between those itself.


@dataclass(frozen=True)
class Mark:
    """Where a result is made: its lane, the number of nodes that must run one after another for it, and its event."""

    lane: int
    depth: int
    event: Any


class Lanes:
    """The schedule of one forward pass. Lane 0 is the current stream, and the others are `streams`.

    Without streams the schedule is the same, but all lanes run in turn on the current one.
    """

    def __init__(self, count: int, streams: Sequence[Any] = ()) -> None:
        self._streams = [torch.cuda.current_stream(), *streams] if streams else []
        self._depths = [0] * count
        self.current = 0

    def mark(self) -> Mark:
        """Of all that has been launched in the current lane."""
        event = self._streams[self.current].record_event() if self._streams else None
        return Mark(self.current, self._depths[self.current], event)

    def wait_for(self, mark: Mark) -> None:
        if self._streams and mark.lane != self.current:
            self._streams[self.current].wait_event(mark.event)

    def uses(self, tensors: Iterable[Tensor | None]) -> None:
        """Keep the allocator from handing out the memory of `tensors` while the current lane may still read it."""
        for tensor in tensors if self._streams else ():
            if tensor is not None:
                tensor.record_stream(self._streams[self.current])

    @contextlib.contextmanager
    def after(self, marks: Sequence[Mark]) -> Iterator[None]:
        """Switch to the lane in which a node with these inputs can start first. An input's own lane needs no wait."""
        ready = max(marks, key=lambda mark: mark.depth)
        starts = [max(depth, ready.depth) for depth in self._depths]
        lane = min(range(len(starts)), key=lambda lane: (starts[lane], lane != ready.lane, -self._depths[lane]))
        self._depths[lane] = starts[lane] + 1
        self.current = lane
        try:
            with torch.cuda.stream(self._streams[lane]) if self._streams else contextlib.nullcontext():
                yield
        finally:
            self.current = 0


class PaddedSteps:
    """What lasts from step to step. A call starts one forward pass of `model`, which must stay on its device.

    Nodes run at the same time only once `streams` is given: one for each lane but the first.
    """

    def __init__(self, model: nn.Module, kernels: Kernels) -> None:
        self.kernels = kernels
        self.lanes = 1 if getattr(model, "low_memory", False) else LANES
        self.streams: Sequence[Any] = ()
        self.constants: dict[Hashable, Tensor] = {}
        self.filters = PaddedFilters(model)
        self._gates = {
            node: node.gates for node in model.modules() if type(node) is NodeModule and node.gates is not None
        }

    def gates(self) -> dict[NodeModule, Tensor]:
        """Each sum's weights, (inputs, 1), from one sigmoid for them all."""
        if not self._gates:
            return {}
        gates: list[Tensor] = list(self._gates.values())
        weights = torch.cat(gates).sigmoid()[:, None].split([len(own) for own in gates])
        return dict(zip(self._gates, weights, strict=True))

    def __call__(self, dtype: torch.dtype) -> "Padded":
        return Padded(self, dtype)


class Padded(Fused):
    """Maps carry zeros up to a multiple of 8 channels. Layers that would notice get them without."""

    def __init__(self, steps: PaddedSteps, dtype: torch.dtype) -> None:
        super().__init__(steps.kernels, dtype)
        self._constants = steps.constants
        self._filters = steps.filters(dtype)
        self._gates = steps.gates()
        self._lanes = Lanes(steps.lanes, steps.streams)

    def wrap(self, x: Tensor) -> Pending:
        if x.ndim != 4 or not (more := padded_width(x.shape[1]) - x.shape[1]):
            return super().wrap(x)
        padded = F.pad(x.permute(0, 2, 3, 1), (0, more)).permute(0, 3, 1, 2)
        return Pending([(padded, None)], width=x.shape[1])

    def unwrap(self, value: Pending) -> Tensor:
        self._wait_for(value)
        x = self._computed(value)
        return x[:, : value.width] if x.ndim == 4 and x.shape[1] != value.width else x

    def layers(self, layers: Iterable[nn.Module], value: Pending) -> Pending:
        self._wait_for(value)
        return super().layers(layers, value)

    def node(self, module: NodeModule, inputs: Sequence[Pending], keep: Tensor | None) -> Pending:
        for value in inputs:
            value.mark = value.mark or self._lanes.mark()
        with self._lanes.after([value.mark for value in inputs]):
            for value in inputs:
                self._wait_for(value)
            self._lanes.uses([keep, self._gates.get(module)])
            result = super().node(module, inputs, keep)
            # A junction may hand on its input, which must keep its own mark.
            marked = Pending(result.terms, result.weights, result.width)
            marked.computed, marked.mark = result.computed, self._lanes.mark()
        return marked

    def _wait_for(self, value: Pending) -> None:
        if value.mark:
            self._lanes.wait_for(value.mark)
            self._lanes.uses([value.weights, *(tensor for term in value.terms for tensor in term)])

    def _key(self, what: Hashable) -> Hashable:
        """What one lane has made is not ready for another."""
        return what, self._lanes.current

    def _constant(self, what: Hashable, make: Callable[[], Tensor]) -> Tensor:
        constant = super()._constant(what, make)
        self._lanes.uses([constant])
        return constant

    def _weights(self, module: NodeModule, keep: Tensor | None, device: torch.device) -> Tensor:
        if module not in self._gates:
            return super()._weights(module, keep, device)
        return self._gates[module] if keep is None else self._gates[module] * keep

    def _layer(self, layer: Any, value: Pending) -> Pending:
        if type(layer) in _POOLS:
            return Pending([(layer(self._computed(value)), None)], width=value.width)
        if layer not in self._filters:
            return self.wrap(layer(self.unwrap(value)))
        x, filters = self._computed(value).to(self._dtype), self._filters[layer]
        self._lanes.uses([filters])
        if type(layer) is CosineFilters:
            return Pending([(F.conv2d(x, filters, stride=layer.stride), None)], width=len(layer.filters))
        bias = None if layer.bias is None else F.pad(layer.bias, (0, len(filters) - layer.out_channels))
        groups = len(filters) if is_depthwise(layer) else 1
        result = F.conv2d(x, filters, bias, layer.stride, layer.padding, layer.dilation, groups)
        return Pending([(result, None)], width=layer.out_channels)
