"""The named spaces of generators, and a user's changes to them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from nago import values
from nago.architecture.nodes import DOWNSAMPLES, MAX_STAGES, MERGES
from nago.errors import ConfigError, show
from nago.generators import Chain, Generator
from nago.generators import registry as models
from nago.generators.generator import LEVELS, default_max_params, is_left_out
from nago.generators.plugins import check_ranges
from nago.generators.registry import Range
from nago.operations import PAPER_OPERATIONS
from nago.search_spaces.blueprint import Blueprint

_FAMILIES = {
    "hnag": "the three graphs' eight numbers",
    "hnag-sc": "hnag, and the stage and channel ratios",
    "hnag-full": "hnag-sc, and each level's graph model, operation and merge odds, downsampling and size",
    "rnag": "the flat baseline: one Watts-Strogatz graph a stage",
}
SPACES = _FAMILIES | {f"{name}-small": f"{name} with few nodes and 0.2 M parameters, for CPUs" for name in _FAMILIES}
_SETTINGS = tuple(spec.name for spec in fields(Generator) if spec.name not in LEVELS)
SPACE_KEYS = (*LEVELS, *_SETTINGS, "stages", "pins", "ranges")

_DEFAULT_MODELS = {"top": "ws", "mid": "er", "bottom": "ws"}
_SMALL_NODES = {"top": 5, "mid": 3, "bottom": 4}
_SMALL_PARAMS = 200_000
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


def _pin(value: object) -> Range:
    return Range(choices=(value,))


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
        found["downsample"] = {"downsample": Range(choices=DOWNSAMPLES)}
        found["size"] = {"size": Range(0.25, 1, log=True)}
    return found


def _changed(key: str, span: Range, value: object, is_pin: bool) -> Range:
    if key.endswith("_model"):
        names = [models.name_of(models.graph_model(name)) for name in values.items(value)]
        if not names or (is_pin and len(names) > 1):
            raise ConfigError(f"{key} is {show(value)}. Pin one graph model, or give several as a range.")
        return Range(choices=tuple(dict.fromkeys(names)))
    if is_pin:
        return _pin(span.read(key, value))
    ends = re.split(r"\.\.|[,:]|(?<=\d)\s*-(?=\s*[\d.])", value) if isinstance(value, str) else values.items(value)
    if isinstance(value, Mapping) and value.keys() == {"low", "high"}:
        ends = [value["low"], value["high"]]
    read = [span.read(key, end) for end in ends]
    if span.choices and read:
        return Range(choices=tuple(dict.fromkeys(read)))
    if len(read) != 2 or read[0] > read[1] or (span.log and read[0] <= 0):
        rule = "LOW..HIGH, both above 0" if span.log else "LOW..HIGH"
        raise ConfigError(f"The range of {key} must be {rule}, such as {span}, but is {show(value)}.")
    return _pin(read[0]) if read[0] == read[1] else replace(span, low=read[0], high=read[1])


class _Changes:
    """A user's pins and ranges. Each must find a key to apply to."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        pins, spans = (values.pairs(key, given.get(key) or {}) for key in ("pins", "ranges"))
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

    def check_all_used(self, space: str) -> None:
        for key in self._changes.keys() - self._used:
            values.choice(f"key of {space}", key, dict.fromkeys(self._keys), "--dry-run lists the keys of a space.")


def make_blueprint(
    space: object, image_size: int, given: Mapping[str, Any], earlier: Blueprint | None = None
) -> Blueprint:
    """The space of that name, changed by the SPACE_KEYS in `given`.

    `earlier` is that of a study which resumes. Plug-ins that were installed since it began do not join it.
    """
    name = values.choice("space", space, SPACES)
    family, small, changes = name.removesuffix("-small"), name.endswith("-small"), _Changes(given)
    settings = {key: given[key] for key in _SETTINGS if given.get(key) is not None}
    settings.setdefault("max_params", _SMALL_PARAMS if small else default_max_params(image_size))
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
            } | {field: _pin(value) for field, value in pinned.items()}
            check_ranges(model, own, {}, points=0 if models.is_built_in(model) else 10)
            slots[slot][option] = {field: f"{prefix}_{field}" for field in own}
            spans |= {f"{prefix}_{field}": span for field, span in own.items()}
    for setting, group in _setting_ranges(family, list(places), stages).items():
        if setting not in settings:
            spans |= {key: changes.apply(span, key) for key, span in group.items()}
    changes.check_all_used(name)

    blueprint = Blueprint(name, spans, slots, fixed)
    _check_ends(blueprint)
    return blueprint


def _fixed_settings(settings: Mapping[str, Any], stages: object) -> dict[str, Any]:
    """The generator's settings apart from its graph models, checked and in their JSON form."""
    count = None if stages is None else values.integer("stages", stages, 1, MAX_STAGES)
    equal: dict[str, Any] = {"stage_ratios": [1] * count} if count else {}
    record = Generator(Chain(1), **equal | dict(settings)).to_dict()
    if count not in (None, len(record["stage_ratios"])):
        raise ConfigError(f"stages is {count}, but stage_ratios has {len(record['stage_ratios'])} entries. Give one.")
    return {key: value for key, value in record.items() if key not in LEVELS}


def end_config(blueprint: Blueprint, high: bool) -> dict[str, Any]:
    """Every key at the low or at the high end of its range."""
    return {key: (span.choices or (span.low, span.high))[-high] for key, span in blueprint.ranges.items()}


def _check_ends(blueprint: Blueprint) -> None:
    for high in False, True:
        config = end_config(blueprint, high)
        values.positive("size, a share of max_params,", config.get("size", 1), 1)
        blueprint.generator(config)
