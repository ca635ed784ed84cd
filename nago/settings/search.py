"""The settings of a search and of a refinement."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from nago.core import values
from nago.core.errors import ConfigError, show
from nago.core.trial import MAXIMIZE, MINIMIZE
from nago.settings.recipe import AUGMENTS, SEARCHABLE
from nago.settings.schema import (
    SWITCH,
    Group,
    Options,
    entry_list,
    epoch_count,
    key_values,
    name_list,
    one_of,
    or_none,
    setting,
    unchecked,
    whole,
)
from nago.settings.training import (
    CommonSettings,
    CustomCode,
    DataSettings,
    EngineSettings,
    Execution,
    FileSettings,
    changeable,
)

MAX_TRIALS = 1_000_000
MAX_RUNGS = 32
USUAL_EPOCHS = 120
MAX_OBJECTIVES = 3
RUNTIMES = ("cpu", "onnx", "cuda")
PROXIES = ("naswot", "zen", "synflow")
KNOWN_SIGNALS, NO_SIGNALS = "known", "none"


def _objectives(name: str, value: object) -> tuple[str, ...]:
    names = name_list(name, value)
    if not all(isinstance(one, str) for one in names) or not 1 <= len(set(names)) == len(names) <= MAX_OBJECTIVES:
        raise ConfigError(f"{name} must be 1 to {MAX_OBJECTIVES} different names, but is {show(list(names))}.")
    return names


def _direction(value: object) -> str:
    spellings = {"min": MINIMIZE, "minimise": MINIMIZE, "max": MAXIMIZE, "maximise": MAXIMIZE}
    short = values.find(value, spellings)
    return spellings[short] if short else values.choice("direction", value, (MINIMIZE, MAXIMIZE))


def _directions(name: str, value: object) -> tuple[str, ...] | dict[str, str]:
    if isinstance(value, Mapping):
        return {key: _direction(entry) for key, entry in value.items()}
    return tuple(map(_direction, name_list(name, value)))


def _budgets(name: str, value: object) -> list[int]:
    budgets = [epoch_count(f"Each of {name}", budget) for budget in values.items(value)]
    if not 1 <= len(budgets) <= MAX_RUNGS or budgets != sorted(set(budgets)):
        raise ConfigError(f"{name} must be 1 to {MAX_RUNGS} rising numbers of epochs, but is {show(budgets)}.")
    return budgets


def _limits(name: str, value: object) -> dict[str, float]:
    given = key_values("limit", value)
    return {cost: or_none(values.positive)(f"The limit on {cost}", limit) for cost, limit in given.items()}


def _latency(name: str, value: object) -> Any:
    if callable(value) or (isinstance(value, str) and ":" in value):
        return value
    return values.choice(name, value, RUNTIMES, "Or name a function of your own, as module:function.")


def _signals(name: str, value: object) -> str:
    if isinstance(value, bool):
        return KNOWN_SIGNALS if value else NO_SIGNALS
    return values.choice(name, value, (KNOWN_SIGNALS, NO_SIGNALS, *PROXIES))


def merged_limits(earlier: Mapping[str, float], given: object) -> dict[str, float]:
    """The `earlier` limits on cost with the `given` ones on top. Giving `{}` lifts them all."""
    return {} if given == {} else dict(earlier) | _limits("limits", given)


@dataclass(frozen=True)
class SearchSettings(Group):
    title = "Search"

    method: Any = setting(
        unchecked, "NAME", "See nago list methods. Default: mf-bo, and to refine morph. The paper's is bohb."
    )
    objectives: tuple[str, ...] | None = setting(
        _objectives,
        "NAME",
        "What to optimise: val_error (the default), val_accuracy, val_balanced_error, val_loss, a cost, "
        "latency or train_seconds. For labels, val_mean_ap (the default) or val_f1. For a number, val_rmse (the "
        "default), val_mae or val_r2.",
        singular="objective",
        repeats=True,
    )
    directions: tuple[str, ...] | Mapping[str, str] | None = setting(
        _directions,
        "minimize|maximize",
        "One for each objective. NAGO's own metrics need none, and nor does a plain error or loss.",
        singular="direction",
        repeats=True,
    )
    limits: Mapping[str, float] | None = changeable(
        _limits,
        "COST=N",
        "Keep a cost under N, such as flops=1e9, bytes=100k for the ONNX file, or latency=5 in milliseconds.",
        singular="limit",
        repeats=True,
    )
    trunks: tuple[Any, ...] = setting(
        entry_list,
        "auto|timm/NAME.TAG|DIR",
        "Search on top of this pretrained network, with its cut and the images' size. auto picks the network too.",
        (),
        singular="trunk",
        repeats=True,
    )
    repeats: int = setting(whole(1, 1_000), "N", "Score each config by N trials.", 1)
    start_from: tuple[Any, ...] = setting(
        entry_list,
        "DIR|KEY=VALUE,...",
        "Try these first: a config, or a study's best configs. Its data and the recipe's "
        "settings that it was given carry over.",
        (),
        repeats=True,
    )
    signals: str | None = setting(
        _signals,
        "known|none|naswot|zen|synflow",
        "What mf-bo takes as hints of quality, as far as results bear them out: the metrics that need no training, "
        "nothing, or those and a zero-cost proxy. Default: known, for one objective.",
    )
    baselines: tuple[str, ...] = changeable(
        name_list,
        "NAME",
        "Also train this network made by hand, to compare; see nago list baselines.",
        (),
        singular="baseline",
        repeats=True,
    )
    prune: bool = changeable(values.boolean, SWITCH, "Stop a trial early if its learning curve is behind most.", False)
    latency: Any = setting(
        _latency,
        "cpu|onnx|cuda|MODULE:FUNCTION",
        "What times networks before they train: PyTorch or ONNX Runtime on one thread, a GPU, or function(model), "
        "which returns milliseconds. Default: cpu in a search on a CPU, and onnx in auto.",
    )
    detach: bool = changeable(
        values.boolean, SWITCH, "Return at once. It goes on as a Slurm job, or else in the background.", False
    )
    keep_checkpoints: bool = changeable(values.boolean, SWITCH, "Keep the weights of finished trials.", False)


@dataclass(frozen=True)
class BudgetSettings(Group):
    title = "Budgets"

    min_epochs: int | None = setting(
        epoch_count, "N", "The smallest budget. Default: a quarter of the largest; on a trunk, half."
    )
    max_epochs: int | None = setting(epoch_count, "N", "The largest budget. Default: 120, and 4 to 30 on a trunk.")
    eta: float | None = setting(
        partial(values.number, low=1.1, high=1e6), "X", "The factor between budgets. Default: 2."
    )
    budgets: list[int] | None = setting(_budgets, "N,N,...", "The budgets in epochs, in place of the three above.")


@dataclass(frozen=True)
class StopSettings(Group):
    title = "Stopping (the first limit that is reached ends the search; none lifts one)"

    trials: int | None = changeable(
        or_none(whole(1, MAX_TRIALS)), "N", "Stop after N trainings. Default: 100, if no other limit is given."
    )
    total_epochs: int | None = changeable(or_none(whole(1)), "N", "Stop before the budgets add up to more than N.")
    max_hours: float | None = changeable(
        or_none(values.positive), "X", "Start no trial once trials have been running for this long."
    )


@dataclass(frozen=True)
class SpaceSettings(Group):
    title = "Space"

    space: Any = setting(
        unchecked,
        "NAME",
        "What to search; see nago list spaces. Default: hnag-plus. On a trunk, or with settings that only it has, "
        "the paper's hnag.",
    )
    stages: int | None = setting(whole(1), "N", "The number of stages. Default: 3.")
    pins: Mapping[str, Any] | None = setting(
        key_values, "KEY=VALUE", "Fix a key of the space, such as mid_n=1.", singular="pin", repeats=True
    )
    ranges: Mapping[str, Any] | None = setting(
        key_values,
        "KEY=LOW..HIGH",
        "Change a key's range, such as top_n=3..6, or search a setting of the recipe.",
        singular="range",
        repeats=True,
    )


@dataclass(frozen=True)
class GeneratorSettings(Group):
    """The arguments of `Generator`, which checks them."""

    title = "Generator"

    top: Any = setting(unchecked, "MODEL", "The graph of cells, such as ws:n=8,k=5,p=0.6; see nago list graphs.")
    mid: Any = setting(unchecked, "MODEL", "The graph of blocks in a cell, or none.")
    bottom: Any = setting(unchecked, "MODEL", "The graph of operations in a block, or none.")
    max_params: float | None = setting(unchecked, "N", "The most parameters, such as 4e6 or 4M.")
    stage_ratios: Any = setting(unchecked, "X,X,...", "Each stage's share of the cells. Default: 1,1,1.")
    channel_ratios: Any = setting(unchecked, "X,X,...", "The stages' relative widths. Default: 1,2,4.")
    ops: Any = setting(unchecked, "NAME=X,...", "Operations with weights, as conv3x3=3,pool3x3=1. Default: conv3x3.")
    separable: float | None = setting(unchecked, "X", "The share of depthwise-separable convolutions. Default: 0.")
    top_merge: Any = setting(unchecked, "NAME=X,...", "Between cells: sum (the default), concat or attention.")
    mid_merge: Any = setting(unchecked, "NAME=X,...", "Between blocks: sum (the default), concat or attention.")
    bottom_merge: Any = setting(unchecked, "NAME=X,...", "Within a block: sum (the default), concat or attention.")
    downsample: str | None = setting(unchecked, "NAME", "Between stages: pool (the default) or conv.")


def _proxy(name: str, value: object) -> str:
    return str(one_of(PROXIES)(name, "zen" if values.find(value, ["zen-score"]) else value))


@dataclass(frozen=True)
class MethodSettings(Group):
    title = "Methods that refine"

    encoder: Any = setting(unchecked, "FILE", "arch2vec: a pre-trained encoder. Default: pre-train one on the pool.")
    proxy: str | None = setting(_proxy, "NAME", "Delta-NAS: naswot (the default), zen (as published) or synflow.")
    pairs: int | None = setting(
        whole(2, 2_000), "N", "Delta-NAS: the pairs of networks that the proxy scores. Default: 64; as published, 256."
    )


@dataclass(frozen=True)
class AutoSettings(Group):
    title = "Auto"

    max_hours: float = setting(values.positive, "X", "The time that all of it may take, in hours.")
    epochs: int | None = setting(epoch_count, "N", "The length of the final training. Default: to fill the time.")
    augment: str | None = setting(
        one_of(AUGMENTS),
        "NAME",
        "The augmentation. Default: what auto's own tests find; it mirrors only if that is safe.",
    )
    objective: str | None = setting(
        unchecked,
        "NAME",
        "The validation metric that judges. Default: val_error; with a rare class, val_balanced_error.",
    )
    class_weights: str | tuple[float, ...] | None = setting(
        SEARCHABLE["class_weights"].check,
        "balanced|none|X,X,...",
        "Weigh each class in the loss. Default: balanced, if a class is rare.",
    )
    pretrained: bool = setting(values.boolean, SWITCH, "Let pretrained networks take part.", True)
    int8: bool = setting(values.boolean, SWITCH, "Quantise model.onnx, as far as that loses under a point.", False)
    unlabelled: Path | None = setting(values.path, "PATH", "More inputs, without labels, for a teacher to label.")
    start_from: Path | None = setting(
        values.path, "OLD", "Go on from this auto on data that have grown: with its splits, its choices and its winner."
    )


@dataclass(frozen=True)
class RefineSettings(Group):
    title = "Refinement"

    epochs: int | None = setting(epoch_count, "N", "Each trial's budget. Default: the study's largest, or else 120.")
    trial: int | None = setting(whole(0), "ID", "Take this trial of the study, not the best.")
    pool: int = setting(whole(2, 20_000), "N", "How many samples or variants there are to pick from.", 256)


@dataclass(frozen=True)
class SearchOptions(Options):
    """All that one search is asked for, checked. `recipe` has those of the recipe's settings that are set."""

    common: CommonSettings = field(default_factory=CommonSettings)
    data: DataSettings = field(default_factory=DataSettings)
    reading: FileSettings = field(default_factory=FileSettings)
    space: SpaceSettings = field(default_factory=SpaceSettings)
    generator: GeneratorSettings = field(default_factory=GeneratorSettings)
    search: SearchSettings = field(default_factory=SearchSettings)
    budgets: BudgetSettings = field(default_factory=BudgetSettings)
    stop: StopSettings = field(default_factory=StopSettings)
    method: MethodSettings = field(default_factory=MethodSettings)
    recipe: Mapping[str, Any] = field(default_factory=dict, metadata={"settings": SEARCHABLE})
    code: CustomCode = field(default_factory=CustomCode)
    execution: Execution = field(default_factory=Execution)
    engine: EngineSettings = field(default_factory=EngineSettings)
