"""The space of a search on pretrained trunks: a few trunks, and the three-level generator's stages on top."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from nago.architecture.limits import Limits
from nago.architecture.network import Architecture
from nago.architecture.plan import MAX_STAGES, TRUNK_STEMS
from nago.architecture.trunk import Trunk
from nago.core import sizes, values
from nago.core.errors import ConfigError
from nago.core.registry import is_built_in
from nago.core.trial import Config
from nago.generators.generator import LEVELS, checked_limits, checked_max_params, is_left_out
from nago.generators.graphs import Range, check_ranges, declared_ranges, graph_model_name, split_spec
from nago.generators.on_trunk import TOP_PARAMS, TrunkGenerator
from nago.search_spaces.blueprints import (
    DEFAULT_MODELS,
    SIZE,
    SMALL_PLUS_PARAMS,
    Blueprint,
    Changes,
    operation_settings,
    pin,
)
from nago.search_spaces.spaces import GeneratorSpace, Wanted
from nago.settings import GeneratorSettings, SpaceSettings

TRUNK = "trunk"
_MOST_NODES = {"hnag": {"top": 3, "mid": 2, "bottom": 4}, "hnag-small": {"top": 2, "mid": 1, "bottom": 3}}
_OF_SMALL_GRAPHS = {"k": pin(2), "p": pin(0.5), "m": pin(1)}
"""So few nodes hardly differ by these fields of the built-in graph models."""
_RANGES = {
    "op": Range(choices=("depthwise3x3", "sep_conv3x3", "conv3x3", "conv1x1", "inverted3x3")),
    "residual": Range(choices=(False, True)),
    "stages": Range(1, 2, integer=True),
    "stem": Range(choices=TRUNK_STEMS),
    "stem_halvings": Range(0, 1, integer=True),
    "head": Range(choices=("both", "average", "max")),
    SIZE: Range(0.25, 1, log=True),
}
_DECIDED_BY = {"op": "ops", "stages": "channel_ratios"}
_START = {"top_n": 1, "mid_n": 1, "bottom_n": 1, "op": "sep_conv3x3", "residual": True, "stages": 1}
_START |= {"head": "both", SIZE: 1.0}
_NARROW_MAP, _LARGE_MAP = 200, 8


class Option(NamedTuple):
    """A trunk to search on. With its stages it may take `flops`. `probe` is the R² of a linear probe on its maps."""

    trunk: Trunk
    flops: float
    probe: float | None


class TrunkRanges(NamedTuple):
    """What a user's pins and ranges leave of the cuts and of the images' side. None leaves all."""

    cuts: Range | None
    sides: Range | None

    @classmethod
    def of(cls, changes: Changes) -> "TrunkRanges":
        whole = Range(0, sizes.MAX_IMAGE_SIZE, integer=True)
        spans = {key: changes.apply(whole, key) for key in ("cut", "image_size")}
        return cls(*(span if changes.has(key) else None for key, span in spans.items()))


@dataclass(frozen=True)
class TrunkBlueprint(Blueprint):
    """The key `trunk` has the labels of `trunks`, which are `Option`s as JSON. `size` is the share of what one leaves.

    `asked` has all that the choice of those depends on.
    """

    trunks: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    asked: Mapping[str, Any] = field(default_factory=dict)

    def trunk(self, config: Config) -> Trunk:
        return Trunk.of(self.trunks[config[TRUNK]]["trunk"])

    def generator(self, config: Config) -> TrunkGenerator:
        trunk, size = self.trunk(config), self.size(config)

        def with_share(own: float, most: float) -> float:
            return own + size * (most - own)

        limits = {"flops": self.trunks[config[TRUNK]]["flops"]}
        limits |= {cost: min(limit, limits.get(cost, limit)) for cost, limit in self.limits.items()}
        limits |= {cost: with_share(getattr(trunk, cost), limits[cost]) for cost in limits.keys() & {"params", "flops"}}
        usual = SMALL_PLUS_PARAMS if self.name.endswith("-small") else TOP_PARAMS
        searched: dict[str, Any] = {key: config[key] for key in ("residual", "stem", "stem_halvings", "head")}
        for slot, options in self.slots.items():
            [(model, keys)] = options.items()
            searched[slot] = {"model": model} | {name: config[key] for name, key in keys.items()}
        if "op" in config:
            searched |= operation_settings(config["op"])
        if "stages" in config:
            searched["channel_ratios"] = [2**stage for stage in range(config["stages"])]
        most = with_share(trunk.params, self.fixed.get("max_params") or trunk.params + usual)
        searched |= {**self.fixed, "max_params": most, "limits": limits}
        return TrunkGenerator(trunk, **searched)

    def on(self, options: Sequence[Option], asked: Mapping[str, Any]) -> "TrunkBlueprint":
        """With these trunks. A search tries each first, in their order, with stages that suit its maps."""
        trunks: dict[str, Mapping[str, Any]] = {}
        starts = []
        for option in options:
            trunk = option.trunk
            label = trunk.label if trunk.label not in trunks else f"{trunk.label}#{len(trunks)}"
            trunks[label] = option._asdict() | {"trunk": trunk.to_dict()}
            stem = {"stem": TRUNK_STEMS[trunk.width > _NARROW_MAP], "stem_halvings": int(min(trunk.sides) > _LARGE_MAP)}
            starts.append({TRUNK: label} | _START | stem)
        ranges = {TRUNK: Range(choices=tuple(trunks)), **self.ranges}
        return replace(self, ranges=ranges, trunks=trunks, starts=starts, asked=asked)


def _graph_ranges(level: str, spec: object, most_nodes: int, changes: Changes) -> tuple[str, dict[str, Range]]:
    """The name of a level's graph model, and the ranges of its fields."""
    model, pinned = split_spec(level, spec)
    spans = {}
    for name, span in declared_ranges(model).items():
        if name in pinned:
            continue
        if changes.has(f"{level}_{name}"):
            spans[name] = changes.apply(span, f"{level}_{name}")
        elif name == "n" and not span.choices:
            low = 1 if is_built_in(model) else span.low
            spans[name] = replace(span, low=low, high=max(low, min(span.high, most_nodes)), log=low > 0)
        else:
            spans[name] = _OF_SMALL_GRAPHS.get(name, span) if is_built_in(model) else span
    spans |= {name: pin(value) for name, value in pinned.items()}
    check_ranges(model, spans, {}, points=0 if is_built_in(model) else 10)
    return graph_model_name(model), spans


def trunk_blueprint(
    space: SpaceSettings, generator: GeneratorSettings, limits: Limits
) -> tuple[TrunkBlueprint, TrunkRanges]:
    """The one that the settings ask for, still without its trunks, and what the settings leave of those."""
    if not (name := values.find(space.space or "hnag", _MOST_NODES)):
        raise ConfigError(f"On a trunk, the space is {' or '.join(_MOST_NODES)}. Leave --space out.")
    changes = Changes(space)
    given = generator.given()
    settings = {key: value for key, value in given.items() if key not in LEVELS}
    if "stage_ratios" in settings or ("separable" in settings and "ops" not in settings):
        raise ConfigError("On a trunk, stage_ratios has no effect, and separable needs ops. Leave it out.")
    if is_left_out(given.get("top", "")):
        raise ConfigError(f"{name} needs its outermost level. Only --mid and --bottom can be none.")
    spans: dict[str, Range] = {}
    slots = {}
    for level in LEVELS:
        if not is_left_out(spec := given.get(level, DEFAULT_MODELS[level])):
            model, own = _graph_ranges(level, spec, _MOST_NODES[name][level], changes)
            slots[level] = {model: {key: f"{level}_{key}" for key in own}}
            spans |= {f"{level}_{key}": span for key, span in own.items()}
    spans |= {key: changes.apply(span, key) for key, span in _RANGES.items() if _DECIDED_BY.get(key) not in settings}
    if space.stages and "stages" in spans:
        spans["stages"] = pin(values.integer("stages", space.stages, 1, MAX_STAGES))
    spans |= changes.recipe_ranges()
    ranges = TrunkRanges.of(changes)
    changes.check_all_used(f"{name} on a trunk")
    settings["max_params"] = checked_max_params(settings.get("max_params"))
    return TrunkBlueprint(name, spans, slots, settings, limits), ranges


class TrunkSpace(GeneratorSpace):
    """Its record has a TrunkBlueprint. `shape` has the data's own size, and each trunk has another."""

    key = "on_trunk"

    @cached_property
    def blueprint(self) -> TrunkBlueprint:
        return TrunkBlueprint.from_dict(self.record[self.key])

    def settings(self) -> dict[str, Any]:
        hashes = {label: option["trunk"]["weights"]["sha256"] for label, option in self.blueprint.trunks.items()}
        return super().settings() | {"trunk": self.blueprint.asked["trunks"], "the hash of the weights": hashes}

    def shape_of(self, config: Config) -> dict[str, Any]:
        return self.shape | {"image_size": self.blueprint.trunk(config).image_size}

    def pretrained(self) -> list[Trunk]:
        return [Trunk.of(option["trunk"]) for option in self.blueprint.trunks.values()]

    def check(self) -> None:
        for config in self.blueprint.end_configs():
            values.positive("size, a share of what the trunk leaves,", self.blueprint.size(config), 1)
        super().check()

    def sample(self, config: Config, first_seeds: Sequence[int], wanted: Wanted, limits: Limits) -> list[Architecture]:
        """For other images, the stages keep what they could take beside the trunk, as far as the limits allow."""
        generator = self.blueprint.generator(config)
        limits = limits if wanted.limits is None else wanted.limits
        old = new = generator.trunk
        if (shape := sizes.input_shape(wanted.shape["channels"], wanted.shape["image_size"])) != old.input_shape:
            from nago.models.trunk import measured_trunk

            new = measured_trunk(old.weights, old.cut, shape)
        own = {
            cost: min(limit + getattr(new, cost) - getattr(old, cost), limits.get(cost, float("inf")))
            for cost, limit in checked_limits(generator.limits)
            if wanted.max_params is None and self.blueprint.limits.get(cost) == limits.get(cost)
        }
        most = wanted.max_params or (generator.max_params or 0) + new.params - old.params
        generator = replace(generator, trunk=new, max_params=most, limits=checked_limits(limits, own))
        return self._drawn(generator, first_seeds, wanted.shape, limits)
