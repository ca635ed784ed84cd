"""The interface of a search method."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from nago.trial import Proposal, State, Trial

if TYPE_CHECKING:
    from nago.search_spaces.domain import SearchSpace


class Optimizer:
    """A search method. Subclass it, and pass the class as `method` or name it by `register_method`.

    `ask` only reads, and `tell` alone changes state, so a study resumes by telling its stored trials again. It always
    minimises: `objectives` names a maximised `accuracy` as `-accuracy`, which each trial's metrics hold too.
    """

    keeps_limits = False
    """Whether proposals from its model allow for the limits on costs. If not, the study asks until one looks fit."""

    def __init__(self, space: "SearchSpace", budgets: Sequence[int], objectives: Sequence[str]) -> None:
        self.space, self.budgets, self.objectives = space, tuple(budgets), tuple(objectives)
        self.max_budget = self.budgets[-1]
        self.done: dict[int, Trial] = {}

    def loss(self, trial: Trial) -> float:
        """The first objective; lower is better. A trial without a result ranks last."""
        return float(trial.metrics[self.objectives[0]]) if trial.state is State.DONE else math.inf

    def tell(self, trial: Trial) -> None:
        """Hear that a trial has started or ended, or that a proposal was rejected.

        With `repeats`, the samples of a proposal are heard as one trial with their mean metrics.
        """
        if trial.state is State.DONE:
            self.done[trial.id] = trial

    def ask(self, rng: np.random.Generator) -> Proposal:
        raise NotImplementedError(f"{type(self).__name__} must define ask(self, rng).")
