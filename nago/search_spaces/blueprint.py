"""How a config becomes a generator. A study stores this, so a later change of default ranges cannot alter it."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

from nago.generators import Generator, PluggedGenerator
from nago.generators.generator import LEVELS
from nago.generators.registry import Range
from nago.settings import SEARCHABLE
from nago.trial import Config

AnyGenerator = Generator | PluggedGenerator


@dataclass(frozen=True)
class Blueprint:
    """The keys of a named space, and how they make a generator.

    `ranges` has every key of a config; a pinned one has a single choice.

    `slots` says, for each place that takes a graph model, which models may stand there and which config key fills
    which of their fields. Where there are several, the key `<slot>_model` chooses. `fixed` holds the other
    arguments of the generator. A plugged-in one has no slots, and its keys are its fields.
    """

    name: str
    ranges: Mapping[str, Range]
    slots: Mapping[str, Mapping[str, Mapping[str, str]]]
    fixed: Mapping[str, Any]

    def generator(self, config: Config) -> AnyGenerator:
        if not self.slots:
            fields = {key: config[key] for key in self.ranges if key not in SEARCHABLE}
            return PluggedGenerator(self.name, fields, **self.fixed)

        def group(prefix: str) -> dict[str, Any]:
            return {key.removeprefix(prefix): config[key] for key in self.ranges if key.startswith(prefix)}

        models = {}
        for slot, options in self.slots.items():
            name = config.get(f"{slot}_model") or next(iter(options))
            models[slot] = {"model": name} | {field: config[key] for field, key in options[name].items()}
        searched = {
            **{level: models.get(level) for level in LEVELS},
            "stage_ratios": list(group("stage_ratio_").values()),
            "channel_ratios": list(group("channel_ratio_").values()),
            "ops": group("op_"),
            **{f"{level}_merge": group(f"{level}_merge_") for level in LEVELS},
            **{key: config.get(key) for key in ("separable", "downsample")},
            "max_params": self.fixed["max_params"] * config.get("size", 1),
        }
        if stages := [model for slot, model in models.items() if slot not in LEVELS]:
            searched |= {"top": f"chain:n={len(stages)}", "bottom": stages}
        return Generator(**dict(self.fixed) | {key: value for key, value in searched.items() if value})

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
        return asdict(self) | {"ranges": ranges}

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> Self:
        spans = {key: Range(**span | {"choices": tuple(span["choices"])}) for key, span in record["ranges"].items()}
        return cls(record["name"], spans, record["slots"], record["fixed"])
