"""How a config becomes a generator. A study stores this, so a later change of default ranges cannot alter it."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from nago import values
from nago.architecture.nodes import MAX_STAGES
from nago.generators import Generator, PluggedGenerator, PlusGenerator
from nago.generators.generator import LEVELS
from nago.generators.plugged import AnyGenerator
from nago.generators.registry import Range
from nago.settings import SEARCHABLE
from nago.trial import Config

PLUS = "hnag-plus"
SIZE = "size"
_SCALED_LIMITS = ("params", "flops")


@dataclass(frozen=True)
class Blueprint:
    """The keys of a named space, and how they make a generator.

    `ranges` has every key of a config; a pinned one has a single choice.

    `slots` says, for each place that takes a graph model, which models may stand there and which config key fills
    which of their fields. Where there are several, the key `<slot>_model` chooses. `fixed` holds the other
    arguments of the generator. A plugged-in one has no slots, and its keys are its fields.

    Samples are narrowed to keep `limits`. With `scales`, the key `size` was added to those of the space. A search tries
    `starts` first, as far as they fit the ranges.
    """

    name: str
    ranges: Mapping[str, Range]
    slots: Mapping[str, Mapping[str, Mapping[str, str]]]
    fixed: Mapping[str, Any]
    limits: Mapping[str, float] = field(default_factory=dict)
    scales: bool = False
    starts: Sequence[Config] = ()

    def size(self, config: Config) -> float:
        """The share of the parameters and FLOPs allowed that a config takes. A plug-in may have its own `size`."""
        return float(config.get(SIZE, 1)) if self.slots or self.scales else 1.0

    def generator(self, config: Config) -> AnyGenerator:
        size = self.size(config)
        limits = {cost: limit * (size if cost in _SCALED_LIMITS else 1) for cost, limit in self.limits.items()}
        fixed: dict[str, Any] = dict(self.fixed) | {"limits": limits}
        if size != 1:
            fixed["max_params"] *= size
        if not self.slots:
            keys = [key for key in self.ranges if key not in SEARCHABLE and not (self.scales and key == SIZE)]
            return PluggedGenerator(self.name, {key: config[key] for key in keys}, **fixed)
        models = {}
        for slot, options in self.slots.items():
            name = config.get(f"{slot}_model") or next(iter(options))
            models[slot] = {"model": name} | {field: config[key] for field, key in options[name].items()}
        if "kernel_size" in self.ranges:
            fixed["kernel_size"] = config["kernel_size"] | 1  # The next odd length.
        if "dilation" in self.ranges:
            fixed["dilation"] = config["dilation"]
        if self.name.startswith(PLUS):
            return _plus(config, models | fixed)
        return self._hierarchical(config, models, fixed)

    def _hierarchical(self, config: Config, models: Mapping[str, Any], fixed: dict[str, Any]) -> Generator:
        def group(prefix: str) -> dict[str, Any]:
            return {key.removeprefix(prefix): config[key] for key in self.ranges if key.startswith(prefix)}

        searched: dict[str, Any] = {
            **{level: models.get(level) for level in LEVELS},
            "stage_ratios": list(group("stage_ratio_").values()),
            "channel_ratios": list(group("channel_ratio_").values()),
            "ops": group("op_"),
            **{f"{level}_merge": group(f"{level}_merge_") for level in LEVELS},
            **{key: config.get(key) for key in ("separable", "downsample")},
        }
        if stages := [model for slot, model in models.items() if slot not in LEVELS]:
            searched |= {"top": f"chain:n={len(stages)}", "bottom": stages}
        return Generator(**fixed | {key: value for key, value in searched.items() if value})

    def end_configs(self) -> list[Config]:
        """The configs with every key at the low end of its range, and at the high end."""
        return [
            {key: (span.choices or (span.low, span.high))[end] for key, span in self.ranges.items()} for end in (0, -1)
        ]

    def conditions(self) -> dict[str, tuple[str, str]]:
        """For each key that counts only under one graph model: the key that chooses, and that model."""
        return {
            key: (f"{slot}_model", name)
            for slot, options in self.slots.items()
            for name, keys in options.items()
            for key in keys.values()
            if len(options) > 1
        }

    def to_dict(self) -> dict[str, Any]:
        ranges = {key: asdict(span) | {"choices": list(span.choices)} for key, span in self.ranges.items()}
        return asdict(self) | {"ranges": ranges, "starts": list(self.starts)}

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> Self:
        spans = {key: Range(**span | {"choices": tuple(span["choices"])}) for key, span in record["ranges"].items()}
        return cls(**{**record, "ranges": spans})


def _plus(config: Config, fixed: Mapping[str, Any]) -> PlusGenerator:
    own = "residual", "stem", "stem_halvings", "downsample", "head", "activation"
    searched: dict[str, Any] = {key: config[key] for key in own if key in config}
    if "op" in config:
        searched |= {"ops": config["op"].removeprefix("sep_"), "separable": float(config["op"].startswith("sep_"))}
    if "widening" in config:  # The last stage's width over the first's. Those between rise evenly.
        stages = values.integer("stages", config["stages"], 1, MAX_STAGES)
        rise = (config["widening"] - 1) / max(1, stages - 1)
        searched["channel_ratios"] = [1 + rise * stage for stage in range(stages)]
    return PlusGenerator(**searched, **fixed)
