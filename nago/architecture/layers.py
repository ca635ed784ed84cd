"""The layers that each node consists of. Models are built, and costs counted, from this one plan."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from nago.architecture.nodes import JUNCTION, WIDENING_DOWNSAMPLES, Node
from nago.operations import OPERATIONS, operation
from nago.operations.layers import (
    BlurPool,
    Conv,
    Layers,
    MaxPool,
    Norm,
    Pool,
    Relu,
    Taps,
    conv_norm,
    for_signals,
    projection,
    with_activation,
)

Sources = tuple[tuple[int, int], ...]
"""Each input's width, and by how many stages it lies before the node."""
_POOLS = {"max": MaxPool(2, 2), "blur": BlurPool()}


def count_params(layers: Layers) -> int:
    return sum(layer.params for layer in layers)


@dataclass(frozen=True)
class NodePlan:
    """Each input passes its adapter; the results merge, with `gates` learned scalars; `body` follows.

    In a residual node the merged map also passes `shortcut`, and is added to the result. `width` is the output's.
    """

    adapters: tuple[Layers, ...]
    gates: int
    body: Layers
    shortcut: Layers | None
    width: int

    @cached_property
    def params(self) -> int:
        return sum(map(count_params, (*self.adapters, self.body, self.shortcut or ()))) + self.gates

    def with_activation(self, activation: str) -> "NodePlan":
        if activation == "relu":
            return self
        adapters = tuple(with_activation(layers, activation) for layers in self.adapters)
        return replace(self, adapters=adapters, body=with_activation(self.body, activation))


def halving(inputs: int, outputs: int, downsample: str) -> Layers:
    """A 3x3 convolution and a BatchNorm at half the resolution: by a pool between them, or else by a stride."""
    if downsample in _POOLS:
        return Conv(inputs, outputs, (3, 3)), _POOLS[downsample], Norm(outputs)
    return conv_norm(inputs, outputs, (3, 3), stride=2)


def _shrink(inputs: int, outputs: int, halvings: int, downsample: str) -> Layers:
    if not halvings:
        return ()
    if downsample == "pool":
        return (Pool(2**halvings, 2**halvings),)
    later = (Relu(), *halving(outputs, outputs, downsample)) * (halvings - 1)
    return Relu(), *halving(inputs, outputs, downsample), *later


def plan_node(node: Node, stage_width: int, sources: Sources, downsample: str, taps: Taps | None = None) -> NodePlan:
    # The entry is part of the cache's key, since a plug-in's class may be registered anew.
    entry = OPERATIONS.entries.get(node.op)
    return _plan_node(node.op, entry, node.separable, node.residual, node.merge, stage_width, sources, downsample, taps)


@lru_cache(maxsize=8192)
def _plan_node(
    op: str,
    _: object,
    separable: bool,
    residual: bool,
    merge: str,
    width: int,
    sources: Sources,
    downsample: str,
    taps: Taps | None,
) -> NodePlan:
    arriving = [width if gap and downsample in WIDENING_DOWNSAMPLES else source for source, gap in sources]
    merged = sum(arriving) if merge == "concat" else max(arriving)
    adapters = tuple(
        for_signals(_shrink(source, arrives, gap, downsample), taps)
        + projection(arrives, arrives if merge == "concat" else merged)
        for (source, gap), arrives in zip(sources, arriving, strict=True)
    )
    gates = len(sources) if len(sources) > 1 and merge in ("sum", "attention") else 0
    if op == JUNCTION:
        return NodePlan(adapters, gates, (), None, merged)
    shortcut = projection(merged, width) if residual else None
    body = for_signals(operation(op).layers(merged, width, separable), taps)
    return NodePlan(adapters, gates, body, shortcut, width)
