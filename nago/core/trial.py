"""One evaluation of a config, and the objectives that it is judged by, as methods and studies both see them."""

import json
import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, TypeVar

Config = dict[str, Any]
INHERITED, CONTROL = FROM_A_PARENT = ("inherited", "control")
"""The sources of trials that begin with a parent's weights. Their scores cannot be compared with others."""
_SCALARS = frozenset([int, float, bool, str, type(None)])
MINIMIZE, MAXIMIZE = "minimize", "maximize"


def config_key(config: Config) -> str:
    """Text that is equal for equal configs. `from_json(json.loads(key))` gives the config back."""
    return json.dumps(to_json(config), sort_keys=True)


def config_identity(config: Config) -> Hashable:
    """Equal where `config_key` is, and far quicker for the usual values."""
    keys = sorted(config)
    found = list(map(config.__getitem__, keys))
    kinds = list(map(type, found))
    return (*keys, *found, *kinds) if _SCALARS.issuperset(kinds) else config_key(config)


def to_json(value: Any) -> Any:
    """A config, or a record that holds some, as strict JSON. Tuples and infinities are tagged, for `from_json`."""
    if isinstance(value, dict):
        return {key: to_json(entry) for key, entry in value.items()}
    if isinstance(value, list):
        return list(map(to_json, value))
    if isinstance(value, tuple):
        return {"$tuple": list(map(to_json, value))}
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": str(value)}
    return value


def from_json(value: Any) -> Any:
    """The inverse of `to_json`."""
    if isinstance(value, list):
        return list(map(from_json, value))
    if not isinstance(value, dict):
        return value
    if value.keys() == {"$tuple"}:
        return tuple(from_json(value["$tuple"]))
    if value.keys() == {"$float"}:
        return float(value["$float"])
    return {key: from_json(entry) for key, entry in value.items()}


class State(StrEnum):
    """Where a trial stands. A pruned one was stopped early, and has no result."""

    RUNNING = "running"
    DONE = "done"
    FAILED = "failed"
    PRUNED = "pruned"
    REJECTED = "rejected"
    """Rejected before any training. It is no trial, and its id goes to the next proposal."""


@dataclass(frozen=True)
class Proposal:
    """A config to evaluate for `budget` epochs.

    `source` says what chose it: "random", "model", "signal", "promotion", "given", or "fallback" where a model failed
    or was rejected again and again. An "inherited" trial is an edit that starts from the weights of its `parent`, and
    a "control" is that parent trained on for as long.
    `parent` is the id of that trial, or of the one that a promotion follows. `predictions` counts the networks that
    a refinement's predictor scored to find it.
    """

    config: Config
    budget: int
    source: str = "custom"
    bracket: int | None = None
    parent: int | None = None
    predictions: int = 0


@dataclass(frozen=True, kw_only=True)
class Trial(Proposal):
    """`cost` is in seconds, and `finished` a Unix time. Metrics that need no training are there from the start.

    `repeat_of` is the id of the first trial of a proposal that is sampled several times. A trial that failed
    because it was `lost` too often, with its worker or to a hang, says nothing about its config. In a search that
    prunes, `curve` has the objective after each epoch, with None where that was not finite.
    """

    id: int
    seed: int
    state: State = State.RUNNING
    metrics: dict[str, Any] = field(default_factory=dict)
    error: str | None = None
    cost: float = 0.0
    finished: float | None = None
    repeat_of: int | None = None
    lost: bool = False
    curve: list[float | None] = field(default_factory=list)

    @property
    def epochs(self) -> int:
        """Its budget, or as much of that as it had used when it was pruned."""
        return len(self.curve) if self.state is State.PRUNED else self.budget


@dataclass(frozen=True, kw_only=True)
class Score(Trial):
    """Several finished trials of one config and budget. `metrics` has their means, and `samples` each one's own."""

    samples: tuple[dict[str, Any], ...]


def samples_of(trial: Trial) -> tuple[dict[str, Any], ...]:
    """The metrics of each finished training that `trial` stands for."""
    if isinstance(trial, Score):
        return trial.samples
    return (trial.metrics,) if trial.state is State.DONE else ()


_Trial = TypeVar("_Trial", bound=Trial)


@dataclass(frozen=True)
class Objectives:
    """The metrics that a search optimises, each with its direction.

    Optimizers and rankings always minimise. They see a maximised `accuracy` as the further metric `-accuracy`.
    """

    names: tuple[str, ...]
    directions: tuple[str, ...]

    def is_maximized(self, name: str) -> bool:
        return (name, MAXIMIZE) in zip(self.names, self.directions, strict=True)

    def sign(self, name: str) -> int:
        """The factor that makes a metric one in which lower is better."""
        return -1 if self.is_maximized(name) else 1

    def losses(self, metrics: Mapping[str, Any]) -> list[float]:
        """One number for each objective, lower being better."""
        return [self.sign(name) * metrics[name] for name in self.names]

    @property
    def loss_names(self) -> tuple[str, ...]:
        """The metrics to minimise, among those that `with_losses` gives."""
        return tuple(f"-{name}" if self.is_maximized(name) else name for name in self.names)

    def with_losses(self, metrics: Mapping[str, Any]) -> dict[str, Any]:
        present = [name for name in self.names if isinstance(metrics.get(name), int | float)]
        return dict(metrics) | {f"-{name}": -metrics[name] for name in present if self.is_maximized(name)}

    def minimizing(self, trial: _Trial) -> _Trial:
        """`trial` as an optimizer hears it."""
        if MAXIMIZE not in self.directions:
            return trial
        changes: dict[str, Any] = {"metrics": self.with_losses(trial.metrics)}
        if isinstance(trial, Score):
            changes["samples"] = tuple(map(self.with_losses, trial.samples))
        return replace(trial, **changes)
