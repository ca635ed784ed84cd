"""How a config becomes a generator: the named spaces, with a user's pins and ranges applied.

A study stores its blueprint, so a later change of defaults leaves it as it is.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

from nago.architecture.plan import (
    ACTIVATIONS,
    HEADS,
    KERNEL_SIZE,
    MAX_STAGES,
    MERGES,
    PAPER_DOWNSAMPLES,
    PAPER_OPERATIONS,
    WIDENING_DOWNSAMPLES,
)
from nago.core import sizes, values
from nago.core.errors import ConfigError, PluginError, show
from nago.core.registry import is_built_in
from nago.core.sizes import Size
from nago.core.trial import Config
from nago.generators.generator import LEVELS, Generator, default_max_params, is_left_out
from nago.generators.graphs import (
    Chain,
    Range,
    check_ranges,
    declared_ranges,
    graph_model,
    graph_model_name,
    graph_model_names,
    required,
    split_spec,
)
from nago.generators.plugins import GENERATORS, AnyGenerator, PluggedGenerator, check_generator, generator_ranges
from nago.generators.plus import STEMS, PlusGenerator
from nago.settings import SEARCHABLE, GeneratorSettings, SpaceSettings

PLUS = "hnag-plus"
SIZE = "size"
_SCALED_LIMITS = ("params", "flops")
SMALL_PLUS_PARAMS = 250_000
_SETTINGS = ("bottom", "max_params", "channel_ratios", "ops", "separable", "downsample")
_DECIDED_BY = {"op": "ops", "widening": "channel_ratios", "stages": "channel_ratios", "downsample": "downsample"}
"""The setting that takes the place of a key."""
_RANGES = {
    "bottom_n": Range(1, 14, integer=True, log=True),
    "op": Range(choices=("conv3x3", "double3x3", "excited3x3", "inverted3x3", "dilated3x3", "conv5x5", "sep_conv7x7")),
    "residual": Range(choices=(False, True)),
    "stages": Range(2, 4, integer=True),
    "widening": Range(1, 8, log=True),
    "stem": Range(choices=STEMS),
    "stem_halvings": Range(0, 2, integer=True),
    "downsample": Range(choices=WIDENING_DOWNSAMPLES),
    "head": Range(choices=HEADS),
    "activation": Range(choices=ACTIVATIONS),
}
_SHARED = {"bottom_k": 2, "bottom_p": 0.5, "stages": 3, SIZE: 1.0}
_SIGNAL_STAGES = Range(2, 5, integer=True)
_SIGNAL_TAPS = {"kernel_size": KERNEL_SIZE, "dilation": 1}
_STARTS = (
    {"bottom_n": 1, "op": "conv3x3", "residual": False, "widening": 3.0, "stem": "whiten", "stem_halvings": 1}
    | {"downsample": "max", "head": "max", "activation": "relu"},
    {"bottom_n": 2, "op": "double3x3", "residual": True, "widening": 4.0, "stem": "conv", "stem_halvings": 0}
    | {"downsample": "stride", "head": "average", "activation": "relu"},
    {"bottom_n": 1, "op": "conv3x3", "residual": False, "widening": 4.0, "stem": "whiten1x1", "stem_halvings": 1}
    | {"downsample": "blur", "head": "both", "activation": "silu"},
)
"""The baseline `speedrun`, a ResNet, and a smoother `speedrun` that spends less on its stem and more on its end."""
_FAMILIES = {
    "hnag": "the three graphs' eight numbers",
    "hnag-sc": "hnag, and the stage and channel ratios",
    "hnag-full": "hnag-sc, and each level's graph model, operation and merge odds, downsampling and size",
    "rnag": "the flat baseline: one Watts-Strogatz graph a stage",
}
SPACES = _FAMILIES | {f"{name}-small": f"{name} with few nodes and 0.2 M parameters, for CPUs" for name in _FAMILIES}
SPACES[PLUS] = "one random graph a stage, with the stems, heads and blocks of networks made by hand"
SPACES[f"{PLUS}-small"] = f"{PLUS} with few nodes and 0.25 M parameters, for CPUs"
_PLUGGED_SETTINGS = ("max_params", "channel_ratios", "downsample")
DEFAULT_MODELS = {"top": "ws", "mid": "er", "bottom": "ws"}
_SMALL_NODES = {"top": 5, "mid": 3, "bottom": 4}
_SMALL_PARAMS = 200_000
_SIZES = Range(0.1, 1, log=True)
_OF_SIGNALS = {"kernel_size": Range(3, 41, integer=True, log=True), "dilation": Range(1, 4, integer=True, log=True)}
_RNAG_NODES = {False: (10, 40), True: (3, 12)}  # By whether the space is small.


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
            **{key: config.get(key) for key in ("separable", "downsample", "residual")},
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


def operation_settings(op: str) -> dict[str, Any]:
    """A generator's arguments for a value of the key `op`, where `sep_conv3x3` is the separable form."""
    return {"ops": op.removeprefix("sep_"), "separable": float(op.startswith("sep_"))}


def _plus(config: Config, fixed: Mapping[str, Any]) -> PlusGenerator:
    own = "residual", "stem", "stem_halvings", "downsample", "head", "activation"
    searched: dict[str, Any] = {key: config[key] for key in own if key in config}
    if "op" in config:
        searched |= operation_settings(config["op"])
    if "widening" in config:  # The last stage's width over the first's. Those between rise evenly.
        stages = values.integer("stages", config["stages"], 1, MAX_STAGES)
        rise = (config["widening"] - 1) / max(1, stages - 1)
        searched["channel_ratios"] = [1 + rise * stage for stage in range(stages)]
    return PlusGenerator(**searched, **fixed)


def pin(value: object) -> Range:
    return Range(choices=(value,))


def _changed(key: str, span: Range, value: object, is_pin: bool) -> Range:
    if key.endswith("_model"):
        names = [graph_model_name(graph_model(name)) for name in values.items(value)]
        if not names or (is_pin and len(names) > 1):
            raise ConfigError(f"{key} is {show(value)}. Pin one graph model, or give several as a range.")
        return Range(choices=tuple(dict.fromkeys(names)))
    if is_pin:
        return pin(span.read(key, value))
    ends = re.split(r"\.\.|[,:]|(?<=\d)\s*-(?=\s*[\d.])", value) if isinstance(value, str) else values.items(value)
    if isinstance(value, Mapping) and value.keys() == {"low", "high"}:
        ends = [value["low"], value["high"]]
    read = [span.read(key, end) for end in ends]
    if span.choices and read:
        return Range(choices=tuple(dict.fromkeys(read)))
    if len(read) != 2 or read[0] > read[1] or (span.log and read[0] <= 0):
        rule = "LOW..HIGH, both above 0" if span.log else "LOW..HIGH"
        raise ConfigError(f"The range of {key} must be {rule}, such as {span}, but is {show(value)}.")
    return pin(read[0]) if read[0] == read[1] else replace(span, low=read[0], high=read[1])


def _recipe_range(name: str, value: object, is_pin: bool) -> Range:
    """A range of numbers that spans a factor of ten or more is searched on a logarithmic scale."""
    setting = SEARCHABLE[name]
    if is_pin or setting.type not in (int, float):
        return Range(choices=tuple(dict.fromkeys(setting.check(name, entry) for entry in values.items(value))))
    span = _changed(name, Range(0, 1, integer=setting.type is int), value, is_pin)
    return replace(span, log=0 < 10 * span.low <= span.high)


class Changes:
    """A user's pins and ranges. Each must find a key to apply to."""

    def __init__(self, space: SpaceSettings) -> None:
        pins, spans = dict(space.pins or {}), dict(space.ranges or {})
        if both := pins.keys() & spans.keys():
            raise ConfigError(f"{min(both)} has both a pin and a range. Keep one.")
        self._changes = {key: (value, key in pins) for key, value in (pins | spans).items()}
        self._used: set[str] = set()
        self._keys: list[str] = []

    def apply(self, span: Range, *names: str) -> Range:
        """`span` as changed under the first of `names` that the user gave."""
        self._keys += names
        found = [key for name in names for key in self._changes if values.find(key, [name])]
        self._used.update(found)
        return _changed(names[0], span, *self._changes[found[0]]) if found else span

    def has(self, *names: str) -> bool:
        """Whether the user gave a pin or a range for one of `names`."""
        return any(values.find(key, names) for key in self._changes)

    def recipe_ranges(self) -> dict[str, Range]:
        """The settings of the recipe that the user has given a range or a pin."""
        spans = {}
        for key, (value, is_pin) in self._changes.items():
            if name := values.find(key, SEARCHABLE):
                self._used.add(key)
                spans[name] = _recipe_range(name, value, is_pin)
        self._keys += SEARCHABLE
        return spans

    def check_all_used(self, space: str) -> None:
        for key in self._changes.keys() - self._used:
            values.choice(f"key of {space}", key, dict.fromkeys(self._keys), "--dry-run lists the keys of a space.")


_SMALL_RANGES = {
    "bottom_n": Range(1, 4, integer=True, log=True),
    "bottom_k": pin(2),
    "bottom_p": pin(0.5),
    "op": Range(choices=("conv3x3", "double3x3", "excited3x3")),
    "widening": Range(2, 8, integer=True, log=True),  # In narrow networks, finer steps give the same widths.
    "head": Range(choices=("max", "both", "average")),
}
"""What the small form searches, unless the user says otherwise. A pin or a range may still name any value."""


def plus_blueprint(
    name: str, settings: Mapping[str, Any], stages: object, changes: Changes, is_signal: bool
) -> Blueprint:
    """`settings` are those of the generator that the user gave, with `max_params`."""
    if idle := [key for key in settings if key not in _SETTINGS]:
        raise ConfigError(f"{idle[0]} has no effect on {name}, which has one graph a stage. Remove it.")
    if "separable" in settings and "ops" not in settings:
        raise ConfigError(f"separable needs ops in {name}. Or search separable operations, as --pin op=sep_conv7x7.")
    model, pinned = split_spec("bottom", settings.get("bottom") or "ws")
    declared = {f"bottom_{field}": span for field, span in declared_ranges(model).items()}
    defaults = _SMALL_RANGES if name.endswith("-small") else {}
    if not is_built_in(model):
        defaults = {key: span for key, span in defaults.items() if not key.startswith("bottom_")}
    elif "bottom_n" in declared:
        declared["bottom_n"] = _RANGES["bottom_n"]
    declared |= {key: span for key, span in _RANGES.items() if key != "bottom_n"}
    if is_signal:
        declared["stages"] = _SIGNAL_STAGES

    spans = {f"bottom_{field}": pin(value) for field, value in pinned.items()}
    if stages is not None:
        spans["stages"] = pin(values.integer("stages", stages, 1, MAX_STAGES))
    for key, span in declared.items():
        if key not in spans and _DECIDED_BY.get(key) not in settings:
            changed = changes.apply(span, key)
            spans[key] = changed if changes.has(key) else defaults.get(key, span)
    fields = {key.removeprefix("bottom_"): key for key in spans if key.startswith("bottom_")}
    own = {field: spans[key] for field, key in fields.items()}
    check_ranges(model, own, {}, points=0 if is_built_in(model) else 10)

    given = {key: value for key, value in settings.items() if key != "bottom"}
    record = PlusGenerator(**given).to_dict()
    if "channel_ratios" in given and stages not in (None, len(record["channel_ratios"])):
        raise ConfigError(f"stages is {stages}, but channel_ratios has {len(record['channel_ratios'])} entries.")
    blueprint = Blueprint(
        name, spans, {"bottom": {graph_model_name(model): fields}}, {key: record[key] for key in given}
    )
    shared = _SHARED | (_SIGNAL_TAPS if is_signal else {})
    return replace(blueprint, starts=[shared | start for start in _STARTS])


def _choices(slot: str, earlier: Blueprint | None) -> list[str]:
    """The graph models among which `hnag-full` chooses: all that need no value from the user."""
    found = {name: graph_model(name) for name in graph_model_names()}
    before = earlier.slots.get(slot, {}) if earlier and earlier.name.startswith("hnag-full") else found
    names = [
        name
        for name, model in found.items()
        if (is_built_in(model) or name in before) and set(required(model)) <= declared_ranges(model).keys()
    ]
    return sorted(names)


def _model_ranges(model: type, level: str, stages: int, small: bool, flat: bool) -> dict[str, Range]:
    """The declared ranges, with `n` taken as the number of nodes and suited to the place."""
    spans = declared_ranges(model)
    if (nodes := spans.get("n")) and not nodes.choices:
        low, high = nodes.low, nodes.high
        if flat and is_built_in(model):
            low, high = _RNAG_NODES[small]
        elif small:
            high = max(
                low, min(high, _RNAG_NODES[True][1] if flat else max(_SMALL_NODES[level], stages * (level == "top")))
            )
        spans["n"] = replace(nodes, low=min(max(low, stages), high) if level == "top" else low, high=high)
    return spans


def _setting_ranges(family: str, levels: Sequence[str], stages: int) -> dict[str, dict[str, Range]]:
    """For each setting of the generator that `family` searches, the config keys that make it up."""
    found: dict[str, dict[str, Range]] = {}
    if family in ("hnag-sc", "hnag-full"):
        widest = 4 if stages <= 3 else 8
        found["stage_ratios"] = {f"stage_ratio_{i + 1}": Range(0.1, 1) for i in range(stages)}
        found["channel_ratios"] = {f"channel_ratio_{i + 1}": Range(1, widest, log=True) for i in range(stages)}
    if family == "hnag-full":
        # The first of each set of odds stays above 0, so that something can always be drawn.
        found["ops"] = {f"op_{op}": Range(0 if i else 0.01, 1) for i, op in enumerate(PAPER_OPERATIONS)}
        for level in levels:
            merges = {f"{level}_merge_{merge}": Range(0 if i else 0.01, 1) for i, merge in enumerate(MERGES)}
            found[f"{level}_merge"] = merges
        found["separable"] = {"separable": Range(0, 1)}
        found["downsample"] = {"downsample": Range(choices=PAPER_DOWNSAMPLES)}
        found["size"] = {"size": Range(0.25, 1, log=True)}
    return found


def _is_of_plus(space: SpaceSettings, generator: GeneratorSettings) -> bool:
    """Whether the settings name nothing that only the three-level generator has."""
    keys = [str(key).lower() for key in (*(space.pins or ()), *(space.ranges or ()))]
    is_of_paper = values.find(generator.downsample or "", PAPER_DOWNSAMPLES) or (
        generator.separable and not generator.ops
    )
    is_of_paper = is_of_paper or any(key.startswith(("top", "mid")) for key in keys)
    return set(generator.given()) <= set(_SETTINGS) and not is_of_paper


def make_blueprint(
    space: SpaceSettings,
    generator: GeneratorSettings,
    image_size: Size,
    weighs_cost: bool = False,
    stored: Mapping[str, Any] | None = None,
) -> Blueprint:
    """The named space that the settings ask for. A search that `weighs_cost` needs networks of many sizes.

    `stored` is the blueprint of a study which resumes. Plug-ins that were installed since it began do not join it, and
    it has the key `size` only if it had it then.
    """
    if space.space is None:
        space = replace(space, space=stored["name"] if stored else PLUS if _is_of_plus(space, generator) else "hnag")
    name = values.choice("space", space.space, [*SPACES, *GENERATORS.names()], "One of your own needs --plugin FILE.")
    changes = Changes(space)
    settings = generator.given()
    earlier = Blueprint.from_dict(stored) if stored else None
    is_plus = name.startswith(PLUS)
    small_params = SMALL_PLUS_PARAMS if is_plus else _SMALL_PARAMS
    settings.setdefault("max_params", small_params if name.endswith("-small") else default_max_params(image_size))
    if is_plus:
        blueprint = plus_blueprint(name, settings, space.stages, changes, sizes.is_signal(image_size))
    elif name in SPACES:
        blueprint = _hierarchical(name, settings, space.stages, changes, earlier)
    else:
        blueprint = _plugged(name, settings | ({"stages": space.stages} if space.stages else {}), changes)
    if name in SPACES and sizes.is_signal(image_size):
        taps = {key: changes.apply(span, key) for key, span in _OF_SIGNALS.items()}
        blueprint = replace(blueprint, ranges={**blueprint.ranges, **taps})
    if SIZE not in blueprint.ranges and (changes.has(SIZE) or (weighs_cost and (not earlier or earlier.scales))):
        blueprint = replace(blueprint, ranges={**blueprint.ranges, SIZE: changes.apply(_SIZES, SIZE)}, scales=True)
    blueprint = replace(blueprint, ranges={**blueprint.ranges, **changes.recipe_ranges()})
    changes.check_all_used(name)
    for config in blueprint.end_configs():
        values.positive("size, a share of max_params,", blueprint.size(config), 1)
        blueprint.generator(config)
    return blueprint


def _plugged(name: str, settings: dict[str, Any], changes: Changes) -> Blueprint:
    if idle := [key for key in settings if key not in _PLUGGED_SETTINGS]:
        raise ConfigError(f"{idle[0]} has no effect on {name}, which draws its own graph. Remove it.")
    spans = {key: changes.apply(span, key) for key, span in generator_ranges(name).items()}
    if taken := spans.keys() & SEARCHABLE.keys():
        raise PluginError(f"Generator {name!r} has the field {min(taken)}, a name of the recipe's. Rename it.")
    if not spans:
        raise PluginError(f"Generator {name!r} has nothing to search. Declare a field with nago.tunable.")
    check_generator(name, spans, points=10)
    generator = Blueprint(name, spans, {}, settings).generator(Blueprint(name, spans, {}, {}).end_configs()[0])
    return Blueprint(name, spans, {}, {key: generator.to_dict()[key] for key in _PLUGGED_SETTINGS})


def _hierarchical(
    name: str, given: Mapping[str, Any], count: int | None, changes: Changes, earlier: Blueprint | None
) -> Blueprint:
    family = name.removesuffix("-small")
    small = name != family
    settings = {key: value for key, value in given.items() if key not in LEVELS}
    fixed = _fixed_settings(settings, count)
    stages = len(fixed["stage_ratios"])

    places = {level: level for level in LEVELS if given.get(level) is None or not is_left_out(given[level])}
    if family == "rnag":
        if given.get("top") or given.get("mid"):
            raise ConfigError(f"{name} has one graph a stage, and no top or mid level. Choose its model with --bottom.")
        places = {f"stage{i + 1}": level for i in range(stages) for level in places if level == "bottom"}
    if not {"top", "stage1"} & places.keys():
        raise ConfigError(f"{name} needs its outermost level. Only --mid and then --bottom of hnag can be none.")

    spans: dict[str, Range] = {}
    slots: dict[str, dict[str, dict[str, str]]] = {}
    for slot, level in places.items():
        model, pinned = split_spec(level, given.get(level) or DEFAULT_MODELS[level])
        options: Sequence[str] = [graph_model_name(model)]
        if family == "hnag-full":
            span = Range(choices=tuple(options if given.get(level) else _choices(slot, earlier)))
            spans[f"{slot}_model"] = span if given.get(level) else changes.apply(span, f"{slot}_model")
            options = spans[f"{slot}_model"].choices
        slots[slot] = {}
        for option in options:
            model, prefix = graph_model(option), f"{slot}_{option}" if family == "hnag-full" else slot
            declared = _model_ranges(model, level, stages, small, family == "rnag")
            own = {
                field: changes.apply(span, f"{prefix}_{field}", f"{slot}_{field}", f"{level}_{field}")
                for field, span in declared.items()
                if field not in pinned
            } | {field: pin(value) for field, value in pinned.items()}
            check_ranges(model, own, {}, points=0 if is_built_in(model) else 10)
            slots[slot][option] = {field: f"{prefix}_{field}" for field in own}
            spans |= {f"{prefix}_{field}": span for field, span in own.items()}
    for setting, group in _setting_ranges(family, list(places), stages).items():
        if setting not in settings:
            spans |= {key: changes.apply(span, key) for key, span in group.items()}
    if changes.has("residual"):
        spans["residual"] = changes.apply(_RANGES["residual"], "residual")
    return Blueprint(name, spans, slots, fixed)


def _fixed_settings(settings: Mapping[str, Any], stages: object) -> dict[str, Any]:
    """The generator's settings apart from its graph models, checked and in their JSON form."""
    count = None if stages is None else values.integer("stages", stages, 1, MAX_STAGES)
    equal: dict[str, Any] = {"stage_ratios": [1] * count} if count else {}
    record = Generator(Chain(1), **equal | dict(settings)).to_dict()
    if count not in (None, len(record["stage_ratios"])):
        raise ConfigError(f"stages is {count}, but stage_ratios has {len(record['stage_ratios'])} entries. Give one.")
    return {key: value for key, value in record.items() if key not in LEVELS}
