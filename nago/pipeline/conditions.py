"""What the families of `auto` are told: the data, the limits, the time, and how fast the engine trains."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from nago.architecture.trunk import Trunk
from nago.core import sizes
from nago.core.sizes import Size
from nago.data.dataset import DataInfo
from nago.search_spaces.on_trunk import Option
from nago.study.contenders import Contender
from nago.study.latency import Timer

MOST_EPOCHS = 600
WANTED_EPOCHS, _WANTED_IMAGES = 40, 200_000
"""Networks from scratch grow beyond the baseline only once their final training has room for both."""
SMALL_SIDE, _LARGEST_SMALL, _MOST_RESIZED_CHANNELS = 32, 40, 4
_MOST_GROWTH = 100
_SLOWEST_GAIN = 0.25
"""A narrow network is not as quick as its FLOPs suggest."""
_TUNING_SLOWNESS = 4
"""Depthwise convolutions make a small pretrained network so many times slower than the baseline, FLOP for FLOP."""
_FEWEST_TUNED_IMAGES, _FEWEST_TUNED_EPOCHS = 12_000, 2
_TUNED_FLOPS = 2e7, 4e9


def at_side(info: DataInfo, side: int) -> Size:
    """The data's size in its proportions, shrunk to about that side. Signals, and arrays of many channels, stay."""
    scale = side / math.sqrt(sizes.area(info.image_size))
    if scale >= SMALL_SIDE / _LARGEST_SMALL or sizes.is_signal(info.image_size):
        return info.image_size
    if info.channels > _MOST_RESIZED_CHANNELS:
        return info.image_size
    return sizes.of(*(max(2, round(scale * length)) for length in sizes.sides(info.image_size)))


@dataclass(frozen=True)
class Conditions:
    """`info` describes the data at their own size, or at the `image_size` that the user has set.

    A final training may expect `final_seconds`, and has `epochs` if the user has set them. `timed` is the baseline
    after a short training. `trunks` are the best by their probes, and `large` is a network whose probe beat theirs.
    """

    info: DataInfo
    limits: Mapping[str, float]
    image_size: Size | None
    seed: int
    final_seconds: float
    epochs: int | None
    timed: Contender
    timer: Timer | None = None
    trunks: Sequence[Option] = ()
    large: Trunk | None = None

    def size_at(self, side: int) -> Size:
        return self.image_size or at_side(self.info, side)

    def training_seconds(self, flops: float) -> float:
        """A guess at those of training a network from scratch on one input."""
        return self.timed.image_seconds * max(_SLOWEST_GAIN, flops / self.timed.flops)

    def tuning_seconds(self, flops: float) -> float:
        """The same for a small pretrained network."""
        return _TUNING_SLOWNESS * self.training_seconds(flops)

    def scoring_seconds(self, flops: float) -> float:
        """The same for one forward pass of a large network."""
        return self.training_seconds(flops) / 3

    @property
    def growth(self) -> float:
        """By what factor a network from scratch may be larger than the baseline, and still train for long enough."""
        count = self.info.train_images
        epochs = max(self.epochs or 0, WANTED_EPOCHS, min(MOST_EPOCHS, _WANTED_IMAGES // count))
        return min(_MOST_GROWTH, max(1.0, self.final_seconds / (epochs * count * self.timed.image_seconds)))

    @property
    def scratch_flops(self) -> float:
        return min(self.growth * self.timed.flops, self.limits.get("flops", math.inf))

    @property
    def tuned_flops(self) -> float:
        """The most that a pretrained network may have, by the limit and by the time to tune it."""
        images = max(_FEWEST_TUNED_IMAGES, (self.epochs or _FEWEST_TUNED_EPOCHS) * self.info.train_images)
        affordable = self.timed.flops * self.final_seconds / (images * self.tuning_seconds(self.timed.flops))
        return min(max(affordable, _TUNED_FLOPS[0]), _TUNED_FLOPS[1], self.limits.get("flops", math.inf))
