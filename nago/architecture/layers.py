"""The layers that each part of a network consists of. Models are built, and costs counted, from this one plan."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

from nago.architecture.nodes import JUNCTION, KERNELS, POOLS

LARGE_IMAGE = 40
"""From this many pixels on, the stem quarters the resolution."""


@dataclass(frozen=True)
class Conv:
    """Without bias, and padded so that only the stride changes the resolution."""

    inputs: int
    outputs: int
    kernel: tuple[int, int] = (1, 1)
    stride: int = 1
    groups: int = 1

    @property
    def weights(self) -> int:
        return self.inputs // self.groups * self.outputs * self.kernel[0] * self.kernel[1]


@dataclass(frozen=True)
class Norm:
    width: int


@dataclass(frozen=True)
class Relu:
    pass


@dataclass(frozen=True)
class Pool:
    """An average that keeps the resolution if `stride` is 1, and else divides it, rounding up."""

    kernel: int
    stride: int = 1


Layers = tuple[Conv | Norm | Relu | Pool, ...]


def count_params(layers: Layers) -> int:
    convs = sum(layer.weights for layer in layers if isinstance(layer, Conv))
    return convs + sum(2 * layer.width for layer in layers if isinstance(layer, Norm))


@dataclass(frozen=True)
class NodePlan:
    """Each input passes its adapter; the results merge, with `gates` learned scalars; `body` follows."""

    adapters: tuple[Layers, ...]
    gates: int
    body: Layers

    @cached_property
    def params(self) -> int:
        return sum(map(count_params, self.adapters)) + self.gates + count_params(self.body)


def _conv_norm(inputs: int, outputs: int, kernel: tuple[int, int], stride: int = 1, separable: bool = False) -> Layers:
    if separable:
        return Conv(inputs, inputs, kernel, stride, groups=inputs), Conv(inputs, outputs), Norm(outputs)
    return Conv(inputs, outputs, kernel, stride), Norm(outputs)


def _match(inputs: int, outputs: int) -> Layers:
    return () if inputs == outputs else (Conv(inputs, outputs),)


def _shrink(width: int, halvings: int, downsample: str) -> Layers:
    if downsample == "conv":
        return (Relu(), *_conv_norm(width, width, (3, 3), stride=2)) * halvings
    return (Pool(2**halvings, 2**halvings),) if halvings else ()


def merged_width(merge: str, widths: Sequence[int]) -> int:
    return sum(widths) if merge == "concat" else max(widths)


@lru_cache(maxsize=8192)
def plan_node(
    op: str, separable: bool, merge: str, width: int, sources: tuple[tuple[int, int], ...], downsample: str
) -> NodePlan:
    """`sources` gives each input's width, and by how many stages it lies before the node."""
    merged = merged_width(merge, [source for source, _ in sources])
    adapters = tuple(
        _shrink(source, gap, downsample) + _match(source, source if merge == "concat" else merged)
        for source, gap in sources
    )
    body: Layers
    if op == JUNCTION:
        body = ()
    elif op in POOLS:
        # Without the projection, a row of concats and pools would double in width at every node.
        body = (Pool(POOLS[op]), *_match(merged, width))
    else:
        body = (Relu(), *_conv_norm(merged, width, KERNELS[op], separable=separable))
    return NodePlan(adapters, len(sources) if len(sources) > 1 and merge in ("sum", "attention") else 0, body)


def plan_stem(image_size: int, channels: int, width: int) -> Layers:
    if image_size < LARGE_IMAGE:
        return *_conv_norm(channels, width, (3, 3)), Relu(), *_conv_norm(width, width, (3, 3))
    half = max(1, width // 2)
    return *_conv_norm(channels, half, (3, 3), 2, True), Relu(), *_conv_norm(half, width, (3, 3), 2, True)


def plan_head(width: int, head_width: int) -> Layers:
    """The head up to its global average. Dropout and the classifier follow."""
    return Relu(), *_conv_norm(width, head_width, (1, 1)), Relu()


def outer_params(image_size: int, channels: int, classes: int, first: int, last: int, head_width: int) -> int:
    """The parameters outside the nodes: stem, head and classifier."""
    return (
        count_params(plan_stem(image_size, channels, first) + plan_head(last, head_width)) + (head_width + 1) * classes
    )


def stage_size(image_size: int, stage: int) -> int:
    """The side of a stage's feature maps, in pixels."""
    return -(-image_size // ((1 if image_size < LARGE_IMAGE else 4) << stage))
