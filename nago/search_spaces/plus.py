"""The keys of the space `hnag-plus`, and the networks made by hand that a search of it starts from."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from nago import values
from nago.architecture.nodes import ACTIVATIONS, HEADS, KERNEL_SIZE, MAX_STAGES, WIDENING_DOWNSAMPLES
from nago.errors import ConfigError
from nago.generators import PlusGenerator
from nago.generators import registry as models
from nago.generators.plugins import check_ranges
from nago.generators.plus import STEMS
from nago.generators.registry import Range
from nago.search_spaces.blueprint import SIZE, Blueprint
from nago.search_spaces.changes import Changes, pin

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
_SMALL_RANGES = {
    "bottom_n": Range(1, 4, integer=True, log=True),
    "bottom_k": pin(2),
    "bottom_p": pin(0.5),
    "op": Range(choices=("conv3x3", "double3x3", "excited3x3")),
    "widening": Range(2, 8, integer=True, log=True),  # In narrow networks, finer steps give the same widths.
    "head": Range(choices=("max", "both", "average")),
}
"""What the small form searches, unless the user says otherwise. A pin or a range may still name any value."""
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


def plus_blueprint(
    name: str, settings: Mapping[str, Any], stages: object, changes: Changes, is_signal: bool
) -> Blueprint:
    """`settings` are those of the generator that the user gave, with `max_params`."""
    if idle := [key for key in settings if key not in _SETTINGS]:
        raise ConfigError(f"{idle[0]} has no effect on {name}, which has one graph a stage. Remove it.")
    if "separable" in settings and "ops" not in settings:
        raise ConfigError(f"separable needs ops in {name}. Or search separable operations, as --pin op=sep_conv7x7.")
    model, pinned = models.split_spec("bottom", settings.get("bottom") or "ws")
    declared = {f"bottom_{field}": span for field, span in models.ranges(model).items()}
    defaults = _SMALL_RANGES if name.endswith("-small") else {}
    if not models.is_built_in(model):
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
    check_ranges(model, own, {}, points=0 if models.is_built_in(model) else 10)

    given = {key: value for key, value in settings.items() if key != "bottom"}
    record = PlusGenerator(**given).to_dict()
    if "channel_ratios" in given and stages not in (None, len(record["channel_ratios"])):
        raise ConfigError(f"stages is {stages}, but channel_ratios has {len(record['channel_ratios'])} entries.")
    blueprint = Blueprint(name, spans, {"bottom": {models.name_of(model): fields}}, {key: record[key] for key in given})
    shared = _SHARED | (_SIGNAL_TAPS if is_signal else {})
    return replace(blueprint, starts=[shared | start for start in _STARTS])
