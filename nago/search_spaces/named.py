"""The named spaces of generators, and a user's changes to them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from nago import sizes, values
from nago.architecture import COSTS
from nago.architecture.nodes import MAX_STAGES, MERGES, PAPER_DOWNSAMPLES
from nago.errors import ConfigError, PluginError
from nago.generators import Chain, Generator, check_generator, generator_names, generator_ranges
from nago.generators import registry as models
from nago.generators.generator import LEVELS, default_max_params, is_left_out
from nago.generators.plugins import check_ranges
from nago.generators.registry import Range
from nago.operations import PAPER_OPERATIONS
from nago.search_spaces.blueprint import PLUS, SIZE, Blueprint
from nago.search_spaces.changes import Changes, pin
from nago.search_spaces.plus import SMALL_PLUS_PARAMS, plus_blueprint
from nago.settings import SEARCHABLE, GeneratorSettings
from nago.sizes import Size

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

_DEFAULT_MODELS = {"top": "ws", "mid": "er", "bottom": "ws"}
_SMALL_NODES = {"top": 5, "mid": 3, "bottom": 4}
_SMALL_PARAMS = 200_000
_SIZES = Range(0.1, 1, log=True)
_OF_SIGNALS = {"kernel_size": Range(3, 41, integer=True, log=True), "dilation": Range(1, 4, integer=True, log=True)}
_RNAG_NODES = {False: (10, 40), True: (3, 12)}  # By whether the space is small.


def _choices(slot: str, earlier: Blueprint | None) -> list[str]:
    """The graph models among which `hnag-full` chooses: all that need no value from the user."""
    found = {name: models.graph_model(name) for name in models.graph_model_names()}
    before = earlier.slots.get(slot, {}) if earlier and earlier.name.startswith("hnag-full") else found
    names = [
        name
        for name, model in found.items()
        if (models.is_built_in(model) or name in before) and set(models.required(model)) <= models.ranges(model).keys()
    ]
    return sorted(names)


def _model_ranges(model: type, level: str, stages: int, small: bool, flat: bool) -> dict[str, Range]:
    """The declared ranges, with `n` taken as the number of nodes and suited to the place."""
    spans = models.ranges(model)
    if (nodes := spans.get("n")) and not nodes.choices:
        low, high = nodes.low, nodes.high
        if flat and models.is_built_in(model):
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


def make_blueprint(
    space: object, image_size: Size, given: Mapping[str, Any], stored: Mapping[str, Any] | None = None
) -> Blueprint:
    """The space of that name, changed by the settings in `given`.

    `stored` is the blueprint of a study which resumes. Plug-ins that were installed since it began do not join it, and
    it has the key `size` only if it had it then.
    """
    name = values.choice("space", space, [*SPACES, *generator_names()], "One of your own needs --plugin FILE.")
    changes = Changes(given)
    settings = GeneratorSettings.checked(given)
    earlier = Blueprint.from_dict(stored) if stored else None
    is_plus = name.startswith(PLUS)
    small_params = SMALL_PLUS_PARAMS if is_plus else _SMALL_PARAMS
    settings.setdefault("max_params", small_params if name.endswith("-small") else default_max_params(image_size))
    if is_plus:
        blueprint = plus_blueprint(name, settings, given.get("stages"), changes, sizes.is_signal(image_size))
    elif name in SPACES:
        blueprint = _hierarchical(name, given, settings, changes, earlier)
    else:
        blueprint = _plugged(name, settings | {key: given[key] for key in ["stages"] if key in given}, changes)
    if name in SPACES and sizes.is_signal(image_size):
        taps = {key: changes.apply(span, key) for key, span in _OF_SIGNALS.items()}
        blueprint = replace(blueprint, ranges={**blueprint.ranges, **taps})
    weighs_cost = any(values.find(objective, (*COSTS, "latency")) for objective in given.get("objectives", ()))
    weighs_cost |= any(values.find(cost, ["latency"]) for cost in given.get("limits", ()))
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
    name: str, given: Mapping[str, Any], settings: dict[str, Any], changes: Changes, earlier: Blueprint | None
) -> Blueprint:
    family = name.removesuffix("-small")
    small = name != family
    settings = {key: value for key, value in settings.items() if key not in LEVELS}
    fixed = _fixed_settings(settings, given.get("stages"))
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
        model, pinned = models.split_spec(level, given.get(level) or _DEFAULT_MODELS[level])
        options: Sequence[str] = [models.name_of(model)]
        if family == "hnag-full":
            span = Range(choices=tuple(options if given.get(level) else _choices(slot, earlier)))
            spans[f"{slot}_model"] = span if given.get(level) else changes.apply(span, f"{slot}_model")
            options = spans[f"{slot}_model"].choices
        slots[slot] = {}
        for option in options:
            model, prefix = models.graph_model(option), f"{slot}_{option}" if family == "hnag-full" else slot
            declared = _model_ranges(model, level, stages, small, family == "rnag")
            own = {
                field: changes.apply(span, f"{prefix}_{field}", f"{slot}_{field}", f"{level}_{field}")
                for field, span in declared.items()
                if field not in pinned
            } | {field: pin(value) for field, value in pinned.items()}
            check_ranges(model, own, {}, points=0 if models.is_built_in(model) else 10)
            slots[slot][option] = {field: f"{prefix}_{field}" for field in own}
            spans |= {f"{prefix}_{field}": span for field, span in own.items()}
    for setting, group in _setting_ranges(family, list(places), stages).items():
        if setting not in settings:
            spans |= {key: changes.apply(span, key) for key, span in group.items()}
    return Blueprint(name, spans, slots, fixed)


def _fixed_settings(settings: Mapping[str, Any], stages: object) -> dict[str, Any]:
    """The generator's settings apart from its graph models, checked and in their JSON form."""
    count = None if stages is None else values.integer("stages", stages, 1, MAX_STAGES)
    equal: dict[str, Any] = {"stage_ratios": [1] * count} if count else {}
    record = Generator(Chain(1), **equal | dict(settings)).to_dict()
    if count not in (None, len(record["stage_ratios"])):
        raise ConfigError(f"stages is {count}, but stage_ratios has {len(record['stage_ratios'])} entries. Give one.")
    return {key: value for key, value in record.items() if key not in LEVELS}
