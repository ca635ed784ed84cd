"""Run a part of a network without keeping its activations. The backward pass computes them again."""

import contextlib
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

from nago.architecture import Architecture
from nago.models.blocks import NodeModule
from nago.operations.modules import BlurredMaxPool, ChannelsFirstAvgPool2d, SqueezeExcite

Segment = Callable[..., tuple[Tensor, ...]]
_DETERMINISTIC = {
    NodeModule,
    BlurredMaxPool,
    ChannelsFirstAvgPool2d,
    SqueezeExcite,
    nn.ModuleDict,
    nn.Sequential,
    nn.Conv2d,
    nn.BatchNorm2d,
    nn.ReLU,
    nn.SiLU,
    nn.AvgPool2d,
    nn.MaxPool2d,
}
"""Any other module may draw random numbers, which a repeated forward pass must draw again."""


def segments(arch: Architecture) -> list[range]:
    """Runs of positions in `arch.nodes`, cut so that the maps kept between them and those within one are fewest."""
    sizes = np.array([node.width / 4**node.stage for node in arch.nodes])
    last_use = np.array([arch.last_use[node.id] for node in arch.nodes])
    before = np.concatenate([[0], sizes.cumsum()])
    crossing = before - np.concatenate([[0], np.bincount(last_use, sizes).cumsum()[:-1]])

    def cut(share: float) -> list[range]:
        """Each ends where the least crosses, within the second half of that share of all maps."""
        stops = [0]
        while (end := max(stops[-1] + 1, np.searchsorted(before, before[stops[-1]] + share * before[-1]))) < len(sizes):
            stops.append(int(end - crossing[end : (stops[-1] + end) // 2 : -1].argmin()))
        return list(itertools.starmap(range, itertools.pairwise([*stops, len(sizes)])))

    def memory(runs: list[range]) -> float:
        kept = sum(sizes[run][last_use[run] >= run.stop].sum() for run in runs)
        return float(kept + 2 * max(sizes[run].sum() for run in runs))  # A node keeps its input and its result.

    return min((cut(factor / math.sqrt(len(sizes))) for factor in (0.5, 0.75, 1, 1.5, 2)), key=memory)


class _StatisticsKept:
    """Lets BatchNorms update copies of their statistics, so that a repeated forward pass counts once.

    It is entered anew by each backward pass.
    """

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._kept = [(module, *named) for module in modules for named in module.named_buffers(recurse=False)]

    def contexts(self) -> tuple[Any, Any]:
        return contextlib.nullcontext(), self

    def __enter__(self) -> None:
        for module, name, buffer in self._kept:
            setattr(module, name, buffer.clone())

    def __exit__(self, *_: object) -> None:
        for module, name, buffer in self._kept:
            setattr(module, name, buffer)


class _WithoutGraph(torch.autograd.Function):
    """`tensors` are the segment's `count` inputs, and then its weights."""

    @staticmethod
    def forward(ctx: Any, segment: Segment, kept: _StatisticsKept, count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.segment, ctx.kept, ctx.weights = segment, kept, tensors[count:]
        ctx.autocast = {"dtype": torch.get_autocast_dtype("cpu"), "enabled": torch.is_autocast_enabled("cpu")}
        ctx.save_for_backward(*tensors[:count])
        return segment(*tensors[:count])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        inputs = [x.detach().requires_grad_() for x in ctx.saved_tensors]
        with torch.enable_grad(), torch.autocast("cpu", cache_enabled=False, **ctx.autocast), ctx.kept:
            outputs = ctx.segment(*inputs)
        return None, None, None, *torch.autograd.grad(outputs, [*inputs, *ctx.weights], grads, allow_unused=True)


def recomputed(segment: Segment, inputs: Sequence[Tensor], nodes: Sequence[nn.Module], lean: bool) -> Sequence[Tensor]:
    """`segment(*inputs)`, which runs `nodes`.

    `lean` suits fused steps on a CPU, which have no second derivatives anyway. It spares what PyTorch's general way
    costs: a graph of the first pass, and the import of its compiler, which alone takes 70 MiB.
    """
    modules = [module for node in nodes for module in node.modules()]
    draws = any(type(module) not in _DETERMINISTIC for module in modules)
    kept = _StatisticsKept(modules)
    if lean and not draws:
        weights = dict.fromkeys(weight for node in nodes for weight in node.parameters() if weight.requires_grad)
        return tuple(_WithoutGraph.apply(segment, kept, len(inputs), *inputs, *weights))
    return tuple(checkpoint(segment, *inputs, use_reentrant=False, preserve_rng_state=draws, context_fn=kept.contexts))
