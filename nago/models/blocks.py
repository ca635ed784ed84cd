"""The modules of a network, which hold the weights, and their plain execution."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from nago.architecture import Node
from nago.architecture.layers import NodePlan
from nago.architecture.nodes import MEAN
from nago.operations.layers import Layers
from nago.operations.table import PluggedLayer

MASK_EPSILON = 1e-4
RESIDUAL_SCALE = 0.5
"""The first scale of a residual operation's last BatchNorm, so that a deep network starts near a shallow one."""


def build(layers: Layers) -> nn.Sequential:
    return nn.Sequential(*(layer.module(nn) for layer in layers))


def auxiliary_head(width: int, classes: int) -> nn.Sequential:
    return nn.Sequential(
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(2),
        nn.Conv2d(width, 128, 1, bias=False),
        nn.BatchNorm2d(128),
        nn.ReLU(),
        nn.Conv2d(128, 768, 2, bias=False),
        nn.BatchNorm2d(768),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(768, classes),
    )


def drop_path_scales(inputs: int, images: int, rate: Tensor) -> Tensor:
    """(inputs, images): 0 where an input is dropped, and else what makes its expectation 1. One always stays."""
    draws = torch.rand(inputs, images, device=rate.device)
    kept = (draws >= rate) | (draws == draws.amax(0))
    return kept / (1 - rate + rate**inputs / inputs)


def _scaled(maps: Sequence[Tensor], weights: Tensor) -> list[Tensor]:
    """Each map times its row of `weights`. The rows are indexed, since torch.fx cannot iterate over a tensor."""
    rows = weights.unbind()
    return [x * rows[index].to(x.dtype).view(-1, 1, 1, 1) for index, x in enumerate(maps)]


def _total(terms: Sequence[Tensor]) -> Tensor:
    return functools.reduce(torch.add, terms)


class NodeModule(nn.Module):
    """One node: an adapter for each input, the merge, and the operation."""

    def __init__(self, node: Node, plan: NodePlan) -> None:
        super().__init__()
        self.merge = node.merge
        # Attention's first input is the mask. It carries no signal, so DropPath leaves it alone.
        self.droppable = len(node.inputs) - (node.merge == "attention")
        self.adapters = nn.ModuleDict({str(i): build(layers) for i, layers in enumerate(plan.adapters) if layers})
        self.gates = nn.Parameter(torch.ones(plan.gates)) if plan.gates else None
        self.body = build(plan.body)
        self.is_plugged = any(isinstance(layer, PluggedLayer) for layer in plan.body)
        self.shortcut = None if plan.shortcut is None else build(plan.shortcut)
        if self.shortcut is not None:
            for norm in [layer for layer in self.body if isinstance(layer, nn.BatchNorm2d)][-1:]:
                nn.init.constant_(norm.weight, RESIDUAL_SCALE)

    def weights(self, keep: Tensor | None, device: torch.device) -> Tensor:
        """(inputs, 1) or (inputs, images): the factor of each input of a sum or a mean."""
        if self.gates is not None:
            weights = self.gates.sigmoid()[:, None]
            return weights if keep is None else weights * keep
        if keep is None:
            return torch.full((self.droppable, 1), 1 / self.droppable, dtype=torch.float64, device=device)
        return keep.double() * (1 / self.droppable)

    def merged(self, inputs: Sequence[Tensor], keep: Tensor | None) -> Tensor:
        if len(inputs) == 1:
            return inputs[0]
        if self.merge == "concat":
            return torch.cat(list(inputs) if keep is None else _scaled(inputs, keep), dim=1)
        if self.merge == MEAN and keep is None:
            return _total(inputs) / len(inputs)
        if self.merge != "attention":
            return _total(_scaled(inputs, self.weights(keep, inputs[0].device)))
        gates = self.weights(None, inputs[0].device)
        others = _total(_scaled(inputs[1:], gates[1:] if keep is None else gates[1:] * keep))
        low = inputs[0].amin((1, 2, 3), keepdim=True)
        high = inputs[0].amax((1, 2, 3), keepdim=True)
        mask = (inputs[0] - low) / (high - low + MASK_EPSILON)
        return (gates[0, 0] + mask) * others

    def forward(self, inputs: Sequence[Tensor], keep: Tensor | None = None) -> Tensor:
        """`keep` is this merge's `drop_path_scales`."""
        adapted = [self.adapters[str(i)](x) if str(i) in self.adapters else x for i, x in enumerate(inputs)]
        merged = self.merged(adapted, keep)
        del adapted
        result: Tensor = self.body(merged)
        return result if self.shortcut is None else result + self.shortcut(merged)
