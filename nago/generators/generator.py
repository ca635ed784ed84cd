"""The hierarchical network generator of Ru, Esperança and Carlucci (2020)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

from nago import seeds, sizes, values
from nago.architecture import Architecture
from nago.architecture import nodes as terms
from nago.architecture.frame import LARGE_IMAGE, Frame
from nago.architecture.network import checked_shape, checked_taps
from nago.errors import ConfigError, show
from nago.generators.limits import LimitsLike, checked_limits, fit_to_limits
from nago.generators.registry import GraphModel, build_model, describe_model, split_spec
from nago.generators.widths import Skeleton, head_width
from nago.generators.wiring import Level, Weights, Wiring
from nago.operations import OPERATIONS, in_fixed_order
from nago.sizes import Size

LEVELS = ("top", "mid", "bottom")
Models = GraphModel | str | Sequence[GraphModel | str] | None
WeightsLike = str | Mapping[str, float] | Weights


def default_max_params(image_size: Size) -> int:
    return 4_000_000 if sizes.side(image_size) < LARGE_IMAGE else 6_000_000


@dataclass(frozen=True)
class Generator:
    """A distribution over networks: cells wired by `top`, blocks in a cell by `mid`, operations in a block by `bottom`.

    Leave out `mid` for two levels, and `bottom` too for one. Either may be a list with one model a stage.

    `stage_ratios` splits the cells into stages (default: three equal ones), and `channel_ratios` sets their relative
    widths (default: doubling). `max_params` defaults to 4 M, and to 6 M for images of 40 px and more. `ops` and the
    merges take one name, or weights such as `{"conv3x3": 3, "pool3x3": 1}`. `separable` is the probability
    that a convolution larger than 1x1 is depthwise-separable. `downsample` is "pool" or "conv". `limits`, such as
    `{"flops": 1e9}`, narrow each sample that would pass one. On signals, whose `image_size` is (1, length), a 3x3
    convolution has the length `kernel_size` and the given `dilation`.
    """

    top: GraphModel | str
    mid: Models = None
    bottom: Models = None
    max_params: float | None = None
    stage_ratios: Sequence[float] = ()
    channel_ratios: Sequence[float] = ()
    ops: WeightsLike = "conv3x3"
    separable: float = 0.0
    top_merge: WeightsLike = "sum"
    mid_merge: WeightsLike = "sum"
    bottom_merge: WeightsLike = "sum"
    downsample: str = "pool"
    limits: LimitsLike = ()
    kernel_size: int = terms.KERNEL_SIZE
    dilation: int = 1

    def __post_init__(self) -> None:
        stage_ratios = checked_ratios("stage_ratios", self.stage_ratios)
        channel_ratios = checked_ratios("channel_ratios", self.channel_ratios)
        stages = len(stage_ratios) or len(channel_ratios) or 3
        if channel_ratios and len(channel_ratios) != stages:
            raise ConfigError(
                f"stage_ratios has {stages} entries and channel_ratios {len(channel_ratios)}. Give each one a stage."
            )
        separable = float(self.separable) if isinstance(self.separable, bool) else self.separable
        values.settle(
            self,
            top=_model("top", self.top),
            mid=checked_models("mid", self.mid, stages),
            bottom=checked_models("bottom", self.bottom, stages),
            max_params=checked_max_params(self.max_params),
            stage_ratios=stage_ratios or (1.0,) * stages,
            channel_ratios=channel_ratios or tuple(2.0**stage for stage in range(stages)),
            ops=operation_weights(self.ops),
            separable=values.number("separable", separable, 0, 1),
            **{name: _weights(name, getattr(self, name), terms.MERGES) for name in (f"{x}_merge" for x in LEVELS)},
            downsample=values.choice("downsample", self.downsample, terms.PAPER_DOWNSAMPLES),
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
        levels = [
            Level(models if isinstance(models, tuple) else (models,) * len(self.stage_ratios), merge)
            for models, merge in ((getattr(self, name), getattr(self, f"{name}_merge")) for name in LEVELS)
            if models is not None
        ]
        ops = operation_weights(self.ops)
        wiring = Wiring(levels, self.stage_ratios, ops, self.separable, seeds.derive(seed, "wiring"))
        limit = int(self.max_params or default_max_params(shape["image_size"]))
        frame = Frame(**shape, head_width=head_width(limit, shape["classes"]), downsample=self.downsample)
        frame = with_taps(frame, self.kernel_size, self.dilation)
        skeleton = Skeleton(frame, wiring.output, wiring.aux_input, wiring.nodes)
        widths = skeleton.widest(self.channel_ratios[: wiring.stages], limit)
        arch = skeleton.architecture(widths, {"generator": self.to_dict(), "seed": seed})
        return fit_to_limits(arch, dict(checked_limits(self.limits)))

    def to_dict(self) -> dict[str, Any]:
        """The JSON form, which `from_dict` reads."""
        return generator_record(self)

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> Self:
        return cls(**values.keywords("generator setting", record, [spec.name for spec in fields(cls)]))


def with_taps(frame: Frame, kernel_size: int, dilation: int) -> Frame:
    """Only signals take them, so a generator that was searched on signals can also give networks for images."""
    return replace(frame, kernel_size=kernel_size, dilation=dilation) if frame.taps else frame


def generator_record(generator: Any) -> dict[str, Any]:
    """A built-in generator's fields as JSON. Those that the first release lacks are left out at their defaults."""
    record = {spec.name: getattr(generator, spec.name) for spec in fields(generator)}
    for name, value in record.items():
        if name in LEVELS and value is not None:
            record[name] = list(map(describe_model, value)) if isinstance(value, tuple) else describe_model(value)
        elif isinstance(value, tuple):
            record[name] = list(value) if name.endswith("ratios") else dict(value)
    unwritten = [("limits", {}), ("kernel_size", terms.KERNEL_SIZE), ("dilation", 1)]
    return {name: value for name, value in record.items() if (name, value) not in unwritten}


def is_left_out(spec: object) -> bool:
    """Whether a level's setting says that there is no such level."""
    return spec is None or values.find(spec, ["none"]) is not None


def _model(level: str, spec: Any) -> Any:
    is_instance = callable(getattr(spec, "sample", None)) and not isinstance(spec, type)
    return spec if is_instance else build_model(*split_spec(level, spec))


def checked_models(level: str, spec: object, stages: int) -> Any:
    if not isinstance(spec, list | tuple):
        return None if is_left_out(spec) else _model(level, spec)
    if len(spec) != stages:
        raise ConfigError(f"{level} lists {len(spec)} graph models for {stages} stages. Give one, or one a stage.")
    return tuple(_model(level, entry) for entry in spec)


def checked_max_params(given: object) -> int | None:
    return None if given is None else int(values.number("max_params", given, 1, terms.MAX_PARAMS))


def checked_ratios(name: str, given: object) -> tuple[float, ...]:
    listed = [] if given is None else values.items(given, ",:")
    values.integer(f"The number of stages in {name}", len(listed), 0, terms.MAX_STAGES)
    return tuple(values.number(f"Each of {name}", ratio, 1e-6, 1e6) for ratio in listed)


def _named_weights(name: str, given: object) -> dict[str, Any]:
    listed = values.items(given)
    if all(isinstance(entry, str) and "=" not in entry for entry in listed):
        return dict.fromkeys(listed, 1)
    return values.pairs(name, given)


def _weights(name: str, given: object, known: Sequence[str]) -> Weights:
    """The entries above 0, in the order of `known`."""
    named = values.keywords(f"entry of {name}", _named_weights(name, given), known)
    weights = [(key, values.number(f"{name}[{key}]", named[key], 0, 1e9)) for key in known if key in named]
    if not any(weight for _, weight in weights):
        raise ConfigError(f"{name} needs at least one entry above 0, but is {show(given)}.")
    return tuple((key, weight) for key, weight in weights if weight)


def operation_weights(given: object) -> Weights:
    names = [OPERATIONS.resolve(name, "entry of ops") for name in _named_weights("ops", given)]
    return _weights("ops", given, in_fixed_order(names))
