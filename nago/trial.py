"""One evaluation of a config, as optimizers and studies both see it."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

Config = dict[str, Any]


class State(StrEnum):
    RUNNING = "running"
    DONE = "done"
    FAILED = "failed"
    REJECTED = "rejected"
    """Turned away before any training. It is no trial, and its id goes to the next proposal."""


@dataclass(frozen=True)
class Proposal:
    """A config to evaluate for `budget` epochs.

    `source` says what chose it: "random", "model", "promotion", or "fallback" where a model failed.
    `parent` is the id of the trial that a promotion follows.
    """

    config: Config
    budget: int
    source: str = "custom"
    bracket: int | None = None
    parent: int | None = None


@dataclass(frozen=True, kw_only=True)
class Trial(Proposal):
    """`cost` is in seconds, and `finished` a Unix time. Metrics that need no training are there from the start."""

    id: int
    seed: int
    state: State = State.RUNNING
    metrics: dict[str, Any] = field(default_factory=dict)
    error: str | None = None
    cost: float = 0.0
    finished: float | None = None
