"""The kinds of layer, as plain values. Each gives both its costs and its module, so the two cannot drift apart."""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

from nago.core.sizes import Sides


class LayerCosts(NamedTuple):
    """A layer's costs for one image. `kept` and `scratch` count floats beside the layer's input and output.

    `keeps_input`, `keeps_output` and `kept` are what autograd saves. `scratch` is the most that is alive in inference.
    """

    flops: int = 0
    keeps_input: bool = True
    keeps_output: bool = False
    kept: float = 0
    scratch: float = 0


class Taps(NamedTuple):
    """The length and dilation that a 3x3 convolution has on signals."""

    kernel_size: int
    dilation: int


def _strided(sides: Sides, stride: int) -> Sides:
    return -(-sides[0] // stride), -(-sides[1] // stride)


class Layer:
    """One step from a feature map to another. The defaults suit a layer without weights that keeps the shape."""

    steps: ClassVar[int] = 1
    """The most nodes that it takes in an ONNX graph."""

    @property
    def params(self) -> int:
        return 0

    def shape(self, width: int, sides: Sides) -> tuple[int, Sides]:
        """The width and sides of the output, given those of the input."""
        return width, sides

    def costs(self, width: int, sides: Sides) -> LayerCosts:
        """`width` and `sides` are those of the output."""
        return LayerCosts()

    def for_signals(self, taps: Taps) -> "Layer":
        """Its one-dimensional form, for maps of height 1."""
        return self

    def module(self, nn: Any) -> Any:
        """A new module. `nn` is `torch.nn`, which planning a network must not import."""
        raise NotImplementedError


Layers = tuple[Layer, ...]


@dataclass(frozen=True)
class Conv(Layer):
    """A convolution without bias, padded so that only the stride changes the resolution."""

    inputs: int
    outputs: int
    kernel: tuple[int, int] = (1, 1)
    stride: int = 1
    groups: int = 1
    dilation: int = 1

    @property
    def params(self) -> int:
        return self.inputs // self.groups * self.outputs * self.kernel[0] * self.kernel[1]

    def shape(self, width: int, sides: Sides) -> tuple[int, Sides]:
        return self.outputs, _strided(sides, self.stride)

    def for_signals(self, taps: Taps) -> Layer:
        """A 5x5 convolution reaches twice as far as a 3x3 one, and a 7x7 one three times."""
        if self.kernel == (1, 1):
            return self
        length = 1 + max(self.kernel) // 2 * (taps.kernel_size - 1)
        return replace(self, kernel=(1, length), dilation=self.dilation * taps.dilation)

    def costs(self, width: int, sides: Sides) -> LayerCosts:
        return LayerCosts(flops=2 * self.params * math.prod(sides))

    def module(self, nn: Any) -> Any:
        padding = self.kernel[0] // 2 * self.dilation, self.kernel[1] // 2 * self.dilation
        return nn.Conv2d(
            self.inputs, self.outputs, self.kernel, self.stride, padding, self.dilation, self.groups, bias=False
        )


@dataclass(frozen=True)
class Norm(Layer):
    width: int

    @property
    def params(self) -> int:
        return 2 * self.width

    def module(self, nn: Any) -> Any:
        return nn.BatchNorm2d(self.width)


@dataclass(frozen=True)
class Relu(Layer):
    def costs(self, width: int, sides: Sides) -> LayerCosts:
        return LayerCosts(keeps_input=False, keeps_output=True)

    def module(self, nn: Any) -> Any:
        return nn.ReLU()


@dataclass(frozen=True)
class Silu(Layer):
    steps = 2

    def module(self, nn: Any) -> Any:
        return nn.SiLU()


def with_activation(layers: Layers, activation: str) -> Layers:
    """Layers are planned with ReLU. This gives them with "relu" or "silu"."""
    return tuple(Silu() if activation == "silu" and layer == Relu() else layer for layer in layers)


def for_signals(layers: Layers, taps: Taps | None) -> Layers:
    """Layers are planned for images. With `taps`, this gives their one-dimensional forms."""
    return tuple(layer.for_signals(taps) for layer in layers) if taps else layers


@dataclass(frozen=True)
class Pool(Layer):
    """An average pool that keeps the resolution if `stride` is 1, and else divides it, rounding up."""

    steps = 3

    kernel: int
    stride: int = 1

    def shape(self, width: int, sides: Sides) -> tuple[int, Sides]:
        return width, _strided(sides, self.stride)

    def module(self, nn: Any) -> Any:
        from nago.architecture import modules

        padding = self.kernel // 2 if self.stride == 1 else 0
        kind = modules.ChannelsFirstAvgPool2d if padding and modules.POOL_IGNORES_PADDING else nn.AvgPool2d
        return kind(self.kernel, self.stride, padding, ceil_mode=self.stride > 1, count_include_pad=False)


@dataclass(frozen=True)
class MaxPool(Layer):
    """A max-pool that keeps the resolution if `stride` is 1, and else divides it, rounding down."""

    kernel: int
    stride: int = 1
    is_1d: bool = False

    def shape(self, width: int, sides: Sides) -> tuple[int, Sides]:
        return width, (1 if self.is_1d else sides[0] // self.stride, sides[1] // self.stride)

    def for_signals(self, taps: Taps) -> Layer:
        return replace(self, is_1d=True)

    def costs(self, width: int, sides: Sides) -> LayerCosts:
        indices = 2 * width * math.prod(sides)  # Each has 64 bits.
        return LayerCosts(kept=indices, scratch=indices)

    def module(self, nn: Any) -> Any:
        padding = self.kernel // 2 if self.stride == 1 else 0
        if self.is_1d:
            return nn.MaxPool2d((1, self.kernel), (1, self.stride), (0, padding))
        return nn.MaxPool2d(self.kernel, self.stride, padding)


@dataclass(frozen=True)
class BlurPool(Layer):
    """See `BlurredMaxPool`."""

    steps = 3

    is_1d: bool = False

    def shape(self, width: int, sides: Sides) -> tuple[int, Sides]:
        return width, (1 if self.is_1d else sides[0] // 2, sides[1] // 2)

    def for_signals(self, taps: Taps) -> Layer:
        return replace(self, is_1d=True)

    def costs(self, width: int, sides: Sides) -> LayerCosts:
        # Each has an index of 64 bits. An even side has a row less.
        maxima = 3 * width * (2 if self.is_1d else 4) * math.prod(sides)
        return LayerCosts(kept=maxima, scratch=maxima)

    def module(self, nn: Any) -> Any:
        from nago.architecture.modules import BlurredMaxPool, BlurredMaxPool1d

        return BlurredMaxPool1d() if self.is_1d else BlurredMaxPool()


@dataclass(frozen=True)
class Cosines(Layer):
    """Fixed filters on the patches of an image, without padding. See `CosineFilters`."""

    channels: int
    count: int
    kernel: Sides
    stride: int

    def shape(self, width: int, sides: Sides) -> tuple[int, Sides]:
        rows, columns = ((side - patch) // self.stride + 1 for side, patch in zip(sides, self.kernel, strict=True))
        return 2 * self.count, (rows, columns)

    def costs(self, width: int, sides: Sides) -> LayerCosts:
        flops = 2 * width * self.channels * math.prod(self.kernel) * math.prod(sides)
        return LayerCosts(flops=flops, keeps_input=False)

    def module(self, nn: Any) -> Any:
        from nago.architecture.modules import CosineFilters

        return CosineFilters(self.channels, self.count, self.kernel, self.stride)


@dataclass(frozen=True)
class Excite(Layer):
    """Squeeze-and-excite."""

    steps = 8

    width: int

    @property
    def hidden(self) -> int:
        return max(8, self.width // 32 * 8)

    @property
    def params(self) -> int:
        return 2 * self.width * self.hidden + self.width + self.hidden

    def costs(self, width: int, sides: Sides) -> LayerCosts:
        return LayerCosts(flops=4 * width * self.hidden, kept=2 * width + self.hidden, scratch=width)

    def module(self, nn: Any) -> Any:
        from nago.architecture.modules import SqueezeExcite

        return SqueezeExcite(self.width, self.hidden)


def conv_norm(
    inputs: int, outputs: int, kernel: tuple[int, int], stride: int = 1, separable: bool = False, dilation: int = 1
) -> Layers:
    if separable:
        return Conv(inputs, inputs, kernel, stride, inputs, dilation), Conv(inputs, outputs), Norm(outputs)
    return Conv(inputs, outputs, kernel, stride, dilation=dilation), Norm(outputs)


def projection(inputs: int, outputs: int) -> Layers:
    return () if inputs == outputs else (Conv(inputs, outputs),)
