"""All of a network but its nodes and their widths: the data's shape, the stem, the head and the resolutions."""

from dataclasses import dataclass

from nago import sizes
from nago.architecture.layers import count_params, halving
from nago.architecture.nodes import KERNEL_SIZE
from nago.operations.layers import Cosines, Layers, Norm, Relu, Taps, conv_norm, for_signals, with_activation
from nago.sizes import Size

LARGE_IMAGE = 40
"""From this many pixels on, the paper's stem quarters the resolution."""
WIDTH_STEP = 8
SIGNAL_PATCH = 8
"""How many steps of a signal are whitened together, unless the stride asks for more."""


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

    @property
    def taps(self) -> Taps | None:
        """None for images."""
        return Taps(self.kernel_size, self.dilation) if sizes.is_signal(self.image_size) else None

    def stem_layers(self, width: int) -> Layers:
        """They are never dilated, since they would skip steps of the signal itself."""
        layers = self._paper_stem(width) if self.stem == "paper" else self._plus_stem(width)
        return with_activation(for_signals(layers, self.taps and Taps(self.kernel_size, 1)), self.activation)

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
        """Those of the stem, the head and the classifier, given the widths of the first stage and the last node."""
        return count_params(self.stem_layers(first) + self.head_layers(last)) + (self.features(last) + 1) * self.classes

    def stage_sides(self, stage: int) -> tuple[int, int]:
        """The height and width of a stage's feature maps. One is below 1 if the inputs are too small."""
        sides = sizes.sides(self.image_size)
        for layer in self.stem_layers(1) + for_signals(halving(1, 1, self.downsample), self.taps) * stage:
            _, sides = layer.shape(1, sides)
        return sides

    def stage_size(self, stage: int) -> Size:
        return sizes.of(*self.stage_sides(stage))

    def room(self, stage: int) -> int:
        """The short side of a stage's feature maps, or for signals their length."""
        return self.stage_sides(stage)[1] if self.taps else min(self.stage_sides(stage))
