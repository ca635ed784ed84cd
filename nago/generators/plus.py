"""The generator of the space `hnag-plus`: a random graph in each stage, within the parts of networks made by hand."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

from nago.architecture.network import Architecture, checked_shape, checked_taps
from nago.architecture.plan import (
    ACTIVATIONS,
    HEADS,
    KERNEL_SIZE,
    MAX_STEM_HALVINGS,
    MEAN,
    SIGNAL_PATCH,
    WIDENING_DOWNSAMPLES,
    WIDTH_STEP,
    Frame,
)
from nago.core import seeds, sizes, values
from nago.core.errors import ConfigError
from nago.core.sizes import Size
from nago.generators.generator import (
    Level,
    LimitsLike,
    Models,
    Skeleton,
    WeightsLike,
    Wiring,
    checked_limits,
    checked_max_params,
    checked_models,
    checked_ratios,
    default_max_params,
    fit_to_limits,
    generator_record,
    head_width,
    operation_weights,
    with_taps,
)
from nago.generators.graphs import Chain

STEMS = ("whiten", "whiten1x1", "conv")
LARGEST_MAP, LONGEST_MAP = 63, 255
"""A stem halves an image's side or a signal's length down to this, and then `stem_halvings` more times."""
SMALLEST_MAP = 2
_MEAN = ((MEAN, 1.0),)


@dataclass(frozen=True)
class PlusGenerator:
    """A distribution over networks with one graph of operations a stage, drawn by `bottom`. Widths are multiples of 8.

    The defaults give the six convolutions of the baseline `speedrun`. `channel_ratios` has an entry a stage.
    With `residual`, each operation adds its input to its result. `stem` is "conv", or "whiten", or "whiten1x1", which
    narrows the whitened map. Between stages a 3x3 convolution widens the map, and `downsample` halves it: by a "max"
    pool, a "blur"red one, or the convolution's "stride". `head` is a global "max", "average" or "both", or the paper's
    "wide" one. `activation` is "relu" or "silu". Images that are too small get fewer halvings in the stem, and then
    fewer stages. The other arguments are those of `Generator`.
    """

    bottom: Models = "chain:n=1"
    max_params: float | None = None
    channel_ratios: Sequence[float] = (1, 2, 3)
    ops: WeightsLike = "conv3x3"
    separable: float = 0.0
    residual: bool = False
    stem: str = "whiten"
    stem_halvings: int = 1
    downsample: str = "max"
    head: str = "max"
    activation: str = "relu"
    limits: LimitsLike = ()
    kernel_size: int = KERNEL_SIZE
    dilation: int = 1

    def __post_init__(self) -> None:
        ratios = checked_ratios("channel_ratios", self.channel_ratios)
        bottom = checked_models("bottom", self.bottom, len(ratios))
        if bottom is None or not ratios:
            raise ConfigError("hnag-plus needs a graph model as bottom, and an entry of channel_ratios for each stage.")
        values.settle(
            self,
            bottom=bottom,
            max_params=checked_max_params(self.max_params),
            channel_ratios=ratios,
            ops=operation_weights(self.ops),
            separable=values.number("separable", self.separable, 0, 1),
            residual=values.boolean("residual", self.residual),
            stem=values.choice("stem", self.stem, STEMS),
            stem_halvings=values.integer("stem_halvings", self.stem_halvings, 0, MAX_STEM_HALVINGS),
            downsample=values.choice("downsample", self.downsample, WIDENING_DOWNSAMPLES),
            head=values.choice("head", self.head, HEADS),
            activation=values.choice("activation", self.activation, ACTIVATIONS),
            limits=checked_limits(self.limits),
            **checked_taps(self.kernel_size, self.dilation),
        )

    def sample(
        self, seed: int = 0, image_size: Size = 32, channels: int = 3, classes: int = 10, *, limits: LimitsLike = None
    ) -> Architecture:
        """Draw one network, as wide as `max_params` and the limits allow. A seed gives the same one in any process."""
        if limits:
            return replace(self, limits=checked_limits(self.limits, limits)).sample(seed, image_size, channels, classes)
        seed = values.seed(seed)
        shape = checked_shape(image_size, channels, classes)
        limit = int(self.max_params or default_max_params(shape["image_size"]))
        frame, stages = self._frame(shape, limit)
        models: Any = self.bottom if isinstance(self.bottom, tuple) else (self.bottom,) * stages
        levels = [Level([Chain(stages)], _MEAN), Level(models, _MEAN)]
        ops = operation_weights(self.ops)
        wiring = Wiring(levels, [1] * stages, ops, self.separable, self.residual, seeds.derive(seed, "wiring"))
        skeleton = Skeleton(frame, wiring.output, wiring.aux_input, wiring.nodes)
        widths = skeleton.widest(self.channel_ratios[:stages], limit, WIDTH_STEP)
        arch = skeleton.architecture(widths, {"generator": self.to_dict(), "seed": seed})
        return fit_to_limits(arch, dict(checked_limits(self.limits)), WIDTH_STEP)

    def _frame(self, shape: Mapping[str, Any], max_params: int) -> tuple[Frame, int]:
        """The frame, and the number of stages that the images have room for."""
        size = shape["image_size"]
        if sizes.is_signal(size):
            excess = sizes.area(size) // (LONGEST_MAP + 1)
            can_whiten = sizes.area(size) > SIGNAL_PATCH
        else:
            excess = sizes.side(size) // (LARGEST_MAP + 1)
            can_whiten = min(sizes.sides(size)) > 1
        halvings = min(MAX_STEM_HALVINGS, self.stem_halvings + excess.bit_length())
        head = -(-head_width(max_params, shape["classes"]) // WIDTH_STEP) * WIDTH_STEP
        stem = self.stem if can_whiten else "conv"
        frame = Frame(
            size, shape["channels"], shape["classes"], head, self.downsample, stem, halvings, self.head, self.activation
        )
        frame = with_taps(frame, self.kernel_size, self.dilation)
        stages = len(self.channel_ratios)
        while frame.room(stages - 1) < SMALLEST_MAP and (frame.stem_halvings or stages > 1):
            if frame.stem_halvings:
                frame = replace(frame, stem_halvings=frame.stem_halvings - 1)
            else:
                stages -= 1
        return frame, stages

    def to_dict(self) -> dict[str, Any]:
        """The JSON form, which `from_dict` reads."""
        return generator_record(self)

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> Self:
        return cls(**values.keywords("generator setting", record, [spec.name for spec in fields(cls)]))
