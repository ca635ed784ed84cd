"""What the schedules and proposers of one search share."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from nago.optimizers.rankings import best_first
from nago.trial import Config, State, Trial

if TYPE_CHECKING:
    from nago.search_spaces.domain import SearchSpace

ENCODER, PROXIES = "encoder.safetensors", "proxies.json"
"""What a refinement prepares once, and keeps in the study's folder."""


@dataclass(frozen=True)
class Counting:
    """Gives the metrics that need no training; a config that cannot be built has none.

    `rough` may be quicker than `exact`, of which a proposal can afford `shortlist` calls.
    """

    exact: Callable[[Config], Mapping[str, Any]]
    rough: Callable[[Config], Mapping[str, Any]]
    shortlist: int


@dataclass(frozen=True)
class Problem:
    """With `weighs_time`, the search has only so many hours, and proposers prefer configs that train quickly."""

    space: "SearchSpace"
    budgets: tuple[int, ...]
    objectives: tuple[str, ...]
    limits: Mapping[str, float]
    counting: Counting
    folder: Path
    seed: int
    options: Mapping[str, Any]
    """The method's own settings."""
    signals: str | None = None
    weighs_time: bool = False

    def losses(self, trial: Trial) -> list[float]:
        """Lower is better, and infinite for a trial without a result."""
        return [trial.metrics[name] if trial.state is State.DONE else math.inf for name in self.objectives]

    def ranked(self, trials: Iterable[Trial]) -> list[Trial]:
        """The best first, whatever order the results came in."""
        listed = sorted(trials, key=lambda trial: trial.id)
        losses = np.array([self.losses(trial) for trial in listed], float).reshape(-1, len(self.objectives))
        return [listed[row] for row in best_first(losses)]
