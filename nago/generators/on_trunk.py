"""The three-level generator's stages, on top of a pretrained trunk."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

from nago.architecture.network import Architecture, checked_shape
from nago.architecture.plan import ACTIVATIONS, HEADS, TRUNK_STEMS, WIDENING_DOWNSAMPLES, WIDTH_STEP, Frame
from nago.architecture.trunk import Trunk
from nago.core import sizes, values
from nago.core.errors import ConfigError
from nago.core.sizes import Size
from nago.generators.generator import (
    Generator,
    LimitsLike,
    Models,
    Skeleton,
    WeightsLike,
    checked_limits,
    fit_to_limits,
    generator_record,
    head_width,
)
from nago.generators.graphs import GraphModel
from nago.generators.plus import SMALLEST_MAP

TOP_PARAMS = 1_000_000
"""The default for the most parameters beside the trunk's."""
_OF_GENERATOR = ("top", "mid", "bottom", "channel_ratios", "ops", "separable", "residual")
_MERGES = ("top_merge", "mid_merge", "bottom_merge")


@dataclass(frozen=True)
class TrunkGenerator:
    """A distribution over networks that begin with `trunk`. `max_params` and the limits count it.

    `stem` takes its maps to the first stage, by a 3x3 "conv" or a "conv1x1". With `stem_halvings` of 1, the former
    halves them. Maps that are too small are halved less often. The graphs and merges are as in `Generator`, and the
    other arguments as in `PlusGenerator`.
    """

    trunk: Trunk
    top: GraphModel | str = "chain:n=1"
    mid: Models = None
    bottom: Models = None
    max_params: float | None = None
    channel_ratios: Sequence[float] = (1,)
    ops: WeightsLike = "conv3x3"
    separable: float = 0.0
    top_merge: WeightsLike = "sum"
    mid_merge: WeightsLike = "sum"
    bottom_merge: WeightsLike = "sum"
    residual: bool = False
    stem: str = "conv"
    stem_halvings: int = 0
    downsample: str = "max"
    head: str = "both"
    activation: str = "silu"
    limits: LimitsLike = ()

    def __post_init__(self) -> None:
        checked = self._stages()
        values.settle(
            self,
            **{name: getattr(checked, name) for name in (*_OF_GENERATOR, *_MERGES, "max_params")},
            trunk=Trunk.of(self.trunk),
            stem=values.choice("stem", self.stem, TRUNK_STEMS),
            stem_halvings=values.integer("stem_halvings", self.stem_halvings, 0, 1),
            downsample=values.choice("downsample", self.downsample, WIDENING_DOWNSAMPLES),
            head=values.choice("head", self.head, HEADS),
            activation=values.choice("activation", self.activation, ACTIVATIONS),
            limits=checked_limits(self.limits),
        )

    def _stages(self) -> Generator:
        return Generator(**{name: getattr(self, name) for name in (*_OF_GENERATOR, *_MERGES, "max_params")})

    def sample(
        self,
        seed: int = 0,
        image_size: Size | None = None,
        channels: int | None = None,
        classes: int = 10,
        *,
        limits: LimitsLike = None,
    ) -> Architecture:
        """Draw one network, as wide as `max_params` and the limits allow. The images are those of the trunk."""
        if limits:
            return replace(self, limits=checked_limits(self.limits, limits)).sample(seed, image_size, channels, classes)
        seed = values.seed(seed)
        trunk = self.trunk
        shape = checked_shape(image_size or trunk.image_size, channels or trunk.channels, classes)
        if sizes.input_shape(shape["channels"], shape["image_size"]) != trunk.input_shape:
            raise ConfigError(f"The trunk is {trunk}, for {trunk.channels} channels. For others, use study.sample.")
        limit = int(self.max_params or trunk.params + TOP_PARAMS)
        frame, stages = self._frame(shape, limit - trunk.params)
        wiring = self._stages().wiring(seed, stages)
        skeleton = Skeleton(frame, wiring.output, wiring.aux_input, wiring.nodes)
        widths = skeleton.widest(self.channel_ratios[: wiring.stages], limit, WIDTH_STEP)
        arch = skeleton.architecture(widths, {"generator": self.to_dict(), "seed": seed})
        return fit_to_limits(arch, dict(checked_limits(self.limits)), WIDTH_STEP)

    def _frame(self, shape: Mapping[str, Any], top_params: int) -> tuple[Frame, int]:
        """The frame, and the number of stages that the maps have room for."""
        can_halve = self.stem == "conv" and min(self.trunk.sides) >= 2 * SMALLEST_MAP
        frame = Frame(
            **shape,
            head_width=-(-head_width(top_params, shape["classes"]) // WIDTH_STEP) * WIDTH_STEP,
            downsample=self.downsample,
            stem=self.stem,
            stem_halvings=self.stem_halvings if can_halve else 0,
            head=self.head,
            activation=self.activation,
            trunk=self.trunk,
        )
        roomy = [count for count in range(2, len(self.channel_ratios) + 1) if frame.room(count - 1) >= SMALLEST_MAP]
        return frame, max(roomy, default=1)

    def to_dict(self) -> dict[str, Any]:
        """The JSON form, which `from_dict` reads."""
        return generator_record(self) | {"trunk": self.trunk.to_dict()}

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> Self:
        return cls(**values.keywords("generator setting", record, [spec.name for spec in fields(cls)]))
