"""The operations that a node may apply, and the layers of each node, of the stem and of the head.

Models are built, and costs counted, from this one plan. A new built-in operation is a line in `_BUILT_IN`.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, TypeVar

from nago.architecture.layers import (
    BlurPool,
    Conv,
    Cosines,
    Excite,
    Layer,
    LayerCosts,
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
from nago.architecture.trunk import Trunk
from nago.core import sizes
from nago.core.registry import Registry
from nago.core.sizes import Sides, Size

if TYPE_CHECKING:
    from nago.architecture.network import Architecture

PAPER_OPERATIONS = ("conv3x3", "conv5x5", "conv1x1", "conv3x1", "conv1x3", "pool3x3", "pool5x5")
"""The operations of Ru, Esperança and Carlucci (2020). Seeds and stored records rest on this list: it never changes."""
_Class = TypeVar("_Class", bound=type)
STEM = 0
"""The id by which nodes refer to the stem's output."""
JUNCTION = "junction"
MERGES = ("sum", "concat", "attention")
MEAN = "mean"
PAPER_DOWNSAMPLES = ("pool", "conv")
WIDENING_DOWNSAMPLES = ("max", "blur", "stride")
"""These bring a map to the next stage's width by a 3x3 convolution, where the paper's leave that to the next node."""
DOWNSAMPLES = PAPER_DOWNSAMPLES + WIDENING_DOWNSAMPLES
STEMS = ("paper", "conv", "whiten", "whiten1x1")
TRUNK_STEMS = ("conv", "conv1x1")
HEADS = ("wide", "average", "max", "both")
ACTIVATIONS = ("relu", "silu")
KERNEL_SIZE = 9
"""The default length of a 3x3 convolution on signals, which keeps its number of weights."""
MAX_NODES = 20_000
MAX_EDGES = 200_000
MAX_STAGES = 12
MAX_STEM_HALVINGS = 6
MAX_WIDTH = 16_384
MAX_PARAMS = 2_000_000_000
MAX_KERNEL_SIZE = 1_023
MAX_DILATION = 1_024
MAX_CHANNELS = 1_024
MAX_CLASSES = 1_000_000
Sources = tuple[tuple[int, int], ...]
"""Each input's width, and by how many stages it lies before the node."""
_POOLS = {"max": MaxPool(2, 2), "blur": BlurPool()}
LARGE_IMAGE = 40
"""From this many pixels on, the paper's stem quarters the resolution."""
WIDTH_STEP = 8
SIGNAL_PATCH = 8
"""How many steps of a signal are whitened together, unless the stride asks for more."""


@dataclass(frozen=True)
class Convolution:
    kernel: tuple[int, int]
    dilation: int = 1

    def layers(self, inputs: int, outputs: int, separable: bool) -> Layers:
        return Relu(), *conv_norm(inputs, outputs, self.kernel, separable=separable, dilation=self.dilation)


@dataclass(frozen=True)
class Block:
    """Several layers that count as one operation. `plan` takes the widths of the input and the output."""

    plan: Callable[[int, int], Layers]

    def layers(self, inputs: int, outputs: int, separable: bool) -> Layers:
        return self.plan(inputs, outputs)


def _double(inputs: int, outputs: int) -> Layers:
    """The two convolutions of a ResNet's basic block."""
    return Relu(), *conv_norm(inputs, outputs, (3, 3)), Relu(), *conv_norm(outputs, outputs, (3, 3))


def _inverted(inputs: int, outputs: int) -> Layers:
    """MobileNetV2's inverted bottleneck, three times as wide inside."""
    wide = 3 * outputs
    depthwise = Conv(wide, wide, (3, 3), groups=wide), Norm(wide)
    return *conv_norm(inputs, wide, (1, 1)), Relu(), *depthwise, Relu(), *conv_norm(wide, outputs, (1, 1))


def _depthwise(inputs: int, outputs: int) -> Layers:
    """It mixes no channels, and so costs almost nothing at any width."""
    return Relu(), Conv(inputs, inputs, (3, 3), groups=inputs), *projection(inputs, outputs), Norm(outputs)


def _excited(inputs: int, outputs: int) -> Layers:
    return Relu(), *conv_norm(inputs, outputs, (3, 3)), Excite(outputs)


@dataclass(frozen=True)
class Pooling:
    layer: Layer

    def layers(self, inputs: int, outputs: int, separable: bool) -> Layers:
        # Without the projection, a row of concats and pools would double in width at every node.
        return self.layer, *projection(inputs, outputs)


@dataclass(frozen=True)
class PluggedOperation:
    name: str
    module_class: type

    def layers(self, inputs: int, outputs: int, separable: bool) -> Layers:
        return (PluggedLayer(self.name, self.module_class, inputs, outputs),)


@dataclass(frozen=True)
class PluggedLayer(Layer):
    """A user's module at one pair of widths. Its costs are measured, which raises PluginError if it is faulty."""

    name: str
    module_class: type
    inputs: int
    outputs: int

    @property
    def params(self) -> int:
        from nago.architecture import measuring

        return measuring.count_params(self)

    def shape(self, width: int, sides: Sides) -> tuple[int, Sides]:
        return self.outputs, sides

    def costs(self, width: int, sides: Sides) -> LayerCosts:
        from nago.architecture import measuring

        return measuring.checked_costs(self, sides)

    def module(self, nn: Any) -> Any:
        return self.module_class(self.inputs, self.outputs)


_BUILT_IN: dict[str, Convolution | Pooling | Block] = {
    "conv3x3": Convolution((3, 3)),
    "conv5x5": Convolution((5, 5)),
    "conv1x1": Convolution((1, 1)),
    "conv3x1": Convolution((3, 1)),
    "conv1x3": Convolution((1, 3)),
    "pool3x3": Pooling(Pool(3)),
    "pool5x5": Pooling(Pool(5)),
    "conv7x7": Convolution((7, 7)),
    "dilated3x3": Convolution((3, 3), dilation=2),
    "max3x3": Pooling(MaxPool(3)),
    "double3x3": Block(_double),
    "inverted3x3": Block(_inverted),
    "excited3x3": Block(_excited),
    "depthwise3x3": Block(_depthwise),
}


def _fault(module_class: type, name: str) -> str | None:
    from torch import nn

    return None if issubclass(module_class, nn.Module) else "must be a subclass of nn.Module."


OPERATIONS = Registry("operation", "nago.operations", _fault, _BUILT_IN, reserved="none|stem|junction|sep_.*")


def register_operation(name: str) -> Callable[[_Class], _Class]:
    """Make an nn.Module class known as the operation `name`, for `ops`, edits and generators.

    It is built as `Class(inputs, outputs)`, and maps (images, inputs, height, width) to (images, outputs, height,
    width). For signals the height is 1. NAGO measures its costs, and keeps its initial weights.
    """
    return OPERATIONS.register(name)


def operation(name: str) -> Convolution | Pooling | Block | PluggedOperation:
    entry = OPERATIONS.get(name)
    return PluggedOperation(name, entry) if isinstance(entry, type) else entry


def has_separable_form(name: str) -> bool:
    """Whether the operation is a convolution larger than 1x1."""
    entry = OPERATIONS.entries.get(name)
    return isinstance(entry, Convolution) and entry.kernel != (1, 1)


def in_fixed_order(names: Iterable[str]) -> list[str]:
    """The paper's among `names` in its order, then the others by name, whatever the order of registering."""
    given = set(names)
    return [name for name in PAPER_OPERATIONS if name in given] + sorted(given.difference(PAPER_OPERATIONS))


def plugged_in(arch: "Architecture") -> dict[str, type]:
    """The users' classes that `arch` needs. Cloudpickle can take them to another process."""
    entries = {node.op: OPERATIONS.get(node.op) for node in arch.operations}
    return {name: entry for name, entry in entries.items() if isinstance(entry, type)}


@dataclass(frozen=True)
class Node:
    """Merge `inputs`, then apply `op`.

    An operation has its stage's width. A junction, whose `op` is "junction", only merges: it is the entry or exit
    of a block, a cell or the network, and is as wide as its merge. `cell` and `block` are None for a junction that
    lies outside any. `merge` has no effect on a single input. A `residual` operation adds its merged inputs to its
    result.
    """

    id: int
    op: str
    inputs: tuple[int, ...]
    width: int
    stage: int
    cell: int | None = None
    block: int | None = None
    merge: str = "sum"
    separable: bool = False
    residual: bool = False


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


def _half(width: int) -> int:
    return max(1, width // (2 * WIDTH_STEP)) * WIDTH_STEP


@dataclass(frozen=True)
class Frame:
    """These fields of an `Architecture`. The defaults are the paper's stem and head."""

    image_size: Size
    channels: int
    classes: int
    head_width: int
    downsample: str
    stem: str = "paper"
    stem_halvings: int = 0
    head: str = "wide"
    activation: str = "relu"
    kernel_size: int = KERNEL_SIZE
    dilation: int = 1
    trunk: Trunk | None = None

    @property
    def stem_input(self) -> tuple[int, Sides]:
        """The width and sides of what the stem takes: an image, or a trunk's maps."""
        return (self.trunk.width, self.trunk.sides) if self.trunk else (self.channels, sizes.sides(self.image_size))

    @property
    def taps(self) -> Taps | None:
        """None for images."""
        return Taps(self.kernel_size, self.dilation) if sizes.is_signal(self.image_size) else None

    def stem_layers(self, width: int) -> Layers:
        """They are never dilated, since they would skip steps of the signal itself."""
        if self.trunk:
            return self._trunk_stem(self.trunk.width, width)
        layers = self._paper_stem(width) if self.stem == "paper" else self._plus_stem(width)
        return with_activation(for_signals(layers, self.taps and Taps(self.kernel_size, 1)), self.activation)

    def _trunk_stem(self, inputs: int, width: int) -> Layers:
        """A trunk's channels differ widely in scale, so they are standardised first."""
        if self.stem_halvings:
            return Norm(inputs), *halving(inputs, width, self.downsample)
        return Norm(inputs), *conv_norm(inputs, width, (3, 3) if self.stem == "conv" else (1, 1))

    def _plus_stem(self, width: int) -> Layers:
        entry, inputs = self._strided_entry(width) if self.stem == "conv" else self._whitening()
        if self.stem == "whiten1x1":
            entry += *conv_norm(inputs, _half(width), (1, 1)), Relu()
            inputs = _half(width)
        last = halving(inputs, width, self.downsample) if self.stem_halvings else conv_norm(inputs, width, (3, 3))
        return entry + last

    def _paper_stem(self, width: int) -> Layers:
        if sizes.side(self.image_size) < LARGE_IMAGE:
            return *conv_norm(self.channels, width, (3, 3)), Relu(), *conv_norm(width, width, (3, 3))
        half = max(1, width // 2)
        return *conv_norm(self.channels, half, (3, 3), 2, True), Relu(), *conv_norm(half, width, (3, 3), 2, True)

    def _whitening(self) -> tuple[Layers, int]:
        """The layers before the stem's last convolution, and their width. They do all halvings but the last."""
        stride = 2 ** max(0, self.stem_halvings - 1)
        if self.taps:
            count = SIGNAL_PATCH * self.channels
            patch = 1, max(SIGNAL_PATCH, 2 * stride)
        else:
            count = 4 * self.channels * min(2, stride)
            patch = 2 * stride, 2 * stride
        return (Cosines(self.channels, count, patch, stride), Norm(2 * count), Relu()), 2 * count

    def _strided_entry(self, width: int) -> tuple[Layers, int]:
        """As `_whitening`, by learned convolutions."""
        layers: Layers = ()
        inputs = self.channels
        half = _half(width)
        for _ in range(self.stem_halvings - 1):
            layers += *conv_norm(inputs, half, (3, 3), stride=2), Relu()
            inputs = half
        return layers, inputs

    def head_layers(self, width: int) -> Layers:
        """The head up to its global pool. The classifier follows, after dropout in the wide head."""
        widening = (*conv_norm(width, self.head_width, (1, 1)), Relu()) if self.head == "wide" else ()
        return with_activation((Relu(), *widening), self.activation)

    def features(self, last: int) -> int:
        """The classifier's inputs, if the last node has the width `last`."""
        return self.head_width if self.head == "wide" else last

    def params(self, first: int, last: int) -> int:
        """All but those of the nodes, given the widths of the first stage and the last node."""
        ends = count_params(self.stem_layers(first) + self.head_layers(last)) + (self.features(last) + 1) * self.classes
        return ends + (self.trunk.params if self.trunk else 0)

    def stage_sides(self, stage: int) -> tuple[int, int]:
        """The height and width of a stage's feature maps. One is below 1 if the inputs are too small."""
        _, sides = self.stem_input
        for layer in self.stem_layers(1) + for_signals(halving(1, 1, self.downsample), self.taps) * stage:
            _, sides = layer.shape(1, sides)
        return sides

    def stage_size(self, stage: int) -> Size:
        return sizes.of(*self.stage_sides(stage))

    def room(self, stage: int) -> int:
        """The short side of a stage's feature maps, or for signals their length."""
        return self.stage_sides(stage)[1] if self.taps else min(self.stage_sides(stage))
