"""Stop a trial whose learning curve is behind those of most trials before it.

This is the stopping form of asynchronous successive halving (Li et al., 2020). A job takes its bars along, and so
needs no word from the driver while it runs.
"""

import math
import statistics
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from nago.errors import ConfigError, show
from nago.objectives import Objectives
from nago.study.estimates import is_finite_number
from nago.trial import State, Trial

CHECKS = (0.2, 0.4, 0.6)
"""The shares of its budget after which a trial must be no worse than the median of those that came as far."""
FEWEST_RIVALS = 3
MOST_RIVALS = 200


@dataclass(frozen=True)
class Bars:
    """After each of some epochs, the most that `sign` times the metric `objective` may be."""

    objective: str
    sign: float
    after: Mapping[int, float] = field(default_factory=dict)

    def curve(self, history: Sequence[Mapping[str, Any]]) -> list[float | None]:
        found = (metrics.get(self.objective) for metrics in history)
        return [value if is_finite_number(value) else None for value in found]

    def stops(self, history: Sequence[Mapping[str, Any]]) -> bool:
        """Whether the last of the metrics in `history`, which has an entry an epoch, misses a bar."""
        if len(history) not in self.after:
            return False
        return _loss(self.curve(history[-1:])[0], self.sign) > self.after[len(history)]


def _loss(value: float | None, sign: float) -> float:
    return math.inf if value is None else sign * value


class Pruner:
    """Keeps the curves of the latest trials of each budget."""

    def __init__(self, goal: Objectives) -> None:
        self._goal = goal
        self._ended: dict[int, deque[Trial]] = defaultdict(lambda: deque(maxlen=MOST_RIVALS))

    def tell(self, trial: Trial) -> None:
        if trial.curve and trial.state in (State.DONE, State.PRUNED):
            self._ended[trial.budget].append(trial)

    def bars(self, trial: Trial) -> Bars:
        """For a trial that is about to start. Its rivals are those that are no worse in the other objectives."""
        goal = self._goal
        known = [name for name in goal.names if name in trial.metrics]
        objective = learned_objective(goal.names, known)
        sign = goal.sign(objective)
        rivals = [
            other
            for other in self._ended[trial.budget]
            if all(goal.sign(name) * (other.metrics[name] - trial.metrics[name]) <= 0 for name in known)
        ]
        after = {}
        for epoch in {math.ceil(share * trial.budget - 1e-9) for share in CHECKS} - {trial.budget}:
            came_as_far = [other for other in rivals if len(other.curve) >= epoch]
            if len(came_as_far) >= FEWEST_RIVALS:
                after[epoch] = statistics.median(_loss(other.curve[epoch - 1], sign) for other in came_as_far)
        return Bars(objective, sign, after)


def learned_objective(objectives: Sequence[str], known: Sequence[str]) -> str:
    """The one objective that has a learning curve."""
    learned = [name for name in objectives if name not in known]
    if len(learned) != 1:
        raise ConfigError(
            f"prune needs exactly one objective that is not known before training, but there are {show(learned)}. "
            "Leave prune out."
        )
    return learned[0]
