"""Fused execution as a GPU likes it: widths that suit tensor cores, few launches, and several streams."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nago.models.blocks import NodeModule
from nago.models.filters import PaddedFilters, is_depthwise, padded_width
from nago.models.fused import Fused, Pending
from nago.models.kernels import Kernels
from nago.models.streams import Lanes
from nago.operations.modules import BlurredMaxPool, BlurredMaxPool1d, ChannelsFirstAvgPool2d, CosineFilters

LANES = 4
_POOLS = (nn.AvgPool2d, nn.MaxPool2d, BlurredMaxPool, BlurredMaxPool1d, ChannelsFirstAvgPool2d)
"""They treat each channel apart, and keep zeros."""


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
