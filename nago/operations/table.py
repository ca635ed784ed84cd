"""The registry of operations. A new built-in one is a line in `_BUILT_IN`, and perhaps a class in layers.py."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from nago.operations.layers import (
    Conv,
    Excite,
    Layer,
    LayerCosts,
    Layers,
    MaxPool,
    Norm,
    Pool,
    Relu,
    conv_norm,
    projection,
)
from nago.registry import Registry
from nago.sizes import Sides

if TYPE_CHECKING:
    from nago.architecture import Architecture

PAPER_OPERATIONS = ("conv3x3", "conv5x5", "conv1x1", "conv3x1", "conv1x3", "pool3x3", "pool5x5")
"""The operations of Ru, Esperança and Carlucci (2020). Seeds and stored records rest on this list: it never changes."""
_Class = TypeVar("_Class", bound=type)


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
        from nago.operations import probing

        return probing.count_params(self)

    def shape(self, width: int, sides: Sides) -> tuple[int, Sides]:
        return self.outputs, sides

    def costs(self, width: int, sides: Sides) -> LayerCosts:
        from nago.operations import probing

        return probing.checked_costs(self, sides)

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
