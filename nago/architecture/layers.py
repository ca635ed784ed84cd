"""The layers that each part of a network consists of. Models are built, and costs counted, from this one plan."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

from nago.architecture.nodes import JUNCTION, Node
from nago.operations import OPERATIONS, operation
from nago.operations.layers import Layers, Pool, Relu, conv_norm, projection

LARGE_IMAGE = 40
"""From this many pixels on, the stem quarters the resolution."""


def count_params(layers: Layers) -> int:
    return sum(layer.params for layer in layers)


@dataclass(frozen=True)
class NodePlan:
    """Each input passes its adapter; the results merge, with `gates` learned scalars; `body` follows."""

    adapters: tuple[Layers, ...]
    gates: int
    body: Layers

    @cached_property
    def params(self) -> int:
        return sum(map(count_params, self.adapters)) + self.gates + count_params(self.body)


def _shrink(width: int, halvings: int, downsample: str) -> Layers:
    if downsample == "conv":
        return (Relu(), *conv_norm(width, width, (3, 3), stride=2)) * halvings
    return (Pool(2**halvings, 2**halvings),) if halvings else ()


def merged_width(merge: str, widths: Sequence[int]) -> int:
    return sum(widths) if merge == "concat" else max(widths)


Sources = tuple[tuple[int, int], ...]
"""Each input's width, and by how many stages it lies before the node."""


def plan_node(node: Node, width: int, sources: Sources, downsample: str) -> NodePlan:
    # The entry is part of the cache's key, since a plug-in's class may be registered anew.
    return _plan_node(node.op, OPERATIONS.entries.get(node.op), node.separable, node.merge, width, sources, downsample)


@lru_cache(maxsize=8192)
def _plan_node(
    op: str, _: object, separable: bool, merge: str, width: int, sources: Sources, downsample: str
) -> NodePlan:
    merged = merged_width(merge, [source for source, _ in sources])
    adapters = tuple(
        _shrink(source, gap, downsample) + projection(source, source if merge == "concat" else merged)
        for source, gap in sources
    )
    body = () if op == JUNCTION else operation(op).layers(merged, width, separable)
    return NodePlan(adapters, len(sources) if len(sources) > 1 and merge in ("sum", "attention") else 0, body)


def plan_stem(image_size: int, channels: int, width: int) -> Layers:
    if image_size < LARGE_IMAGE:
        return *conv_norm(channels, width, (3, 3)), Relu(), *conv_norm(width, width, (3, 3))
    half = max(1, width // 2)
    return *conv_norm(channels, half, (3, 3), 2, True), Relu(), *conv_norm(half, width, (3, 3), 2, True)


def plan_head(width: int, head_width: int) -> Layers:
    """The head up to its global average. Dropout and the classifier follow."""
    return Relu(), *conv_norm(width, head_width, (1, 1)), Relu()


def outer_params(image_size: int, channels: int, classes: int, first: int, last: int, head_width: int) -> int:
    """The parameters outside the nodes: stem, head and classifier."""
    return (
        count_params(plan_stem(image_size, channels, first) + plan_head(last, head_width)) + (head_width + 1) * classes
    )


def stage_size(image_size: int, stage: int) -> int:
    """The side of a stage's feature maps, in pixels."""
    return -(-image_size // ((1 if image_size < LARGE_IMAGE else 4) << stage))
