"""The kinds of layer, as plain values. Each gives both its costs and its module, so the two cannot drift apart."""

from dataclasses import dataclass
from typing import Any, NamedTuple


class LayerCosts(NamedTuple):
    """A layer's costs for one image. `kept` and `scratch` count floats beside the layer's input and output.

    `keeps_input`, `keeps_output` and `kept` are what autograd saves. `scratch` is the most that is alive in inference.
    """

    flops: int = 0
    keeps_input: bool = True
    keeps_output: bool = False
    kept: float = 0
    scratch: float = 0


class Layer:
    """One step from a feature map to another. The defaults suit a layer without weights that keeps the shape."""

    @property
    def params(self) -> int:
        return 0

    def shape(self, width: int, side: int) -> tuple[int, int]:
        """The width and side of the output, given those of the input."""
        return width, side

    def costs(self, width: int, side: int) -> LayerCosts:
        """`width` and `side` are those of the output."""
        return LayerCosts()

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

    def shape(self, width: int, side: int) -> tuple[int, int]:
        return self.outputs, -(-side // self.stride)

    def costs(self, width: int, side: int) -> LayerCosts:
        return LayerCosts(flops=2 * self.params * side**2)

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
    def costs(self, width: int, side: int) -> LayerCosts:
        return LayerCosts(keeps_input=False, keeps_output=True)

    def module(self, nn: Any) -> Any:
        return nn.ReLU()


@dataclass(frozen=True)
class Silu(Layer):
    def module(self, nn: Any) -> Any:
        return nn.SiLU()


def with_activation(layers: Layers, activation: str) -> Layers:
    """Layers are planned with ReLU. This gives them with "relu" or "silu"."""
    return tuple(Silu() if activation == "silu" and layer == Relu() else layer for layer in layers)


@dataclass(frozen=True)
class Pool(Layer):
    """An average pool that keeps the resolution if `stride` is 1, and else divides it, rounding up."""

    kernel: int
    stride: int = 1

    def shape(self, width: int, side: int) -> tuple[int, int]:
        return width, -(-side // self.stride)

    def module(self, nn: Any) -> Any:
        from nago.operations import modules

        padding = self.kernel // 2 if self.stride == 1 else 0
        kind = modules.ChannelsFirstAvgPool2d if padding and modules.POOL_IGNORES_PADDING else nn.AvgPool2d
        return kind(self.kernel, self.stride, padding, ceil_mode=self.stride > 1, count_include_pad=False)


@dataclass(frozen=True)
class MaxPool(Layer):
    """A max-pool that keeps the resolution if `stride` is 1, and else divides it, rounding down."""

    kernel: int
    stride: int = 1

    def shape(self, width: int, side: int) -> tuple[int, int]:
        return width, side // self.stride

    def costs(self, width: int, side: int) -> LayerCosts:
        indices = 2 * width * side**2  # Each has 64 bits.
        return LayerCosts(kept=indices, scratch=indices)

    def module(self, nn: Any) -> Any:
        return nn.MaxPool2d(self.kernel, self.stride, self.kernel // 2 if self.stride == 1 else 0)


@dataclass(frozen=True)
class BlurPool(Layer):
    """See `BlurredMaxPool`."""

    def shape(self, width: int, side: int) -> tuple[int, int]:
        return width, side // 2

    def costs(self, width: int, side: int) -> LayerCosts:
        maxima = 3 * width * (2 * side) ** 2  # Each has an index of 64 bits. An even side has a row less.
        return LayerCosts(kept=maxima, scratch=maxima)

    def module(self, nn: Any) -> Any:
        from nago.operations.modules import BlurredMaxPool

        return BlurredMaxPool()


@dataclass(frozen=True)
class Cosines(Layer):
    """Fixed filters on the patches of an image, without padding. See `CosineFilters`."""

    channels: int
    count: int
    kernel: int
    stride: int

    def shape(self, width: int, side: int) -> tuple[int, int]:
        return 2 * self.count, (side - self.kernel) // self.stride + 1

    def costs(self, width: int, side: int) -> LayerCosts:
        return LayerCosts(flops=2 * width * self.channels * self.kernel**2 * side**2, keeps_input=False)

    def module(self, nn: Any) -> Any:
        from nago.operations.modules import CosineFilters

        return CosineFilters(self.channels, self.count, self.kernel, self.stride)


@dataclass(frozen=True)
class Excite(Layer):
    """Squeeze-and-excite."""

    width: int

    @property
    def hidden(self) -> int:
        return max(8, self.width // 32 * 8)

    @property
    def params(self) -> int:
        return 2 * self.width * self.hidden + self.width + self.hidden

    def costs(self, width: int, side: int) -> LayerCosts:
        return LayerCosts(flops=4 * width * self.hidden, kept=2 * width + self.hidden, scratch=width)

    def module(self, nn: Any) -> Any:
        from nago.operations.modules import SqueezeExcite

        return SqueezeExcite(self.width, self.hidden)


def conv_norm(
    inputs: int, outputs: int, kernel: tuple[int, int], stride: int = 1, separable: bool = False, dilation: int = 1
) -> Layers:
    if separable:
        return Conv(inputs, inputs, kernel, stride, inputs, dilation), Conv(inputs, outputs), Norm(outputs)
    return Conv(inputs, outputs, kernel, stride, dilation=dilation), Norm(outputs)


def projection(inputs: int, outputs: int) -> Layers:
    return () if inputs == outputs else (Conv(inputs, outputs),)
