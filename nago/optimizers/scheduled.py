"""An optimizer made of a schedule, which says how long to train, and a proposer, which says what."""

import logging
from collections.abc import Callable

import numpy as np

from nago.errors import NagoError
from nago.optimizers.base import Optimizer
from nago.optimizers.problem import Problem
from nago.optimizers.proposers import RandomProposer
from nago.optimizers.schedules import Hyperband, Tapering
from nago.trial import Config, Proposal, State, Trial

STUCK, HOPELESS = 10, 100
"""After so many rejections in a row, proposals are random, and then a config that was admitted before."""
log = logging.getLogger(__name__)


class Scheduled(Optimizer):
    def __init__(
        self, proposer: Callable[[Problem], RandomProposer], schedule: type[Hyperband | Tapering], problem: Problem
    ) -> None:
        super().__init__(problem.space, problem.budgets, problem.objectives)
        self._schedule = schedule(problem)
        self._proposer = proposer(problem)
        self.keeps_limits = self._proposer.keeps_limits
        self._rejected_in_a_row = 0
        self._admitted: list[Config] = []

    def tell(self, trial: Trial) -> None:
        super().tell(trial)
        self._schedule.tell(trial)
        self._proposer.tell(trial)
        if trial.state is State.REJECTED:
            self._rejected_in_a_row += 1
        elif trial.state is State.RUNNING:
            self._rejected_in_a_row = 0
            self._admitted.append(trial.config)

    def ask(self, rng: np.random.Generator) -> Proposal:
        slot = self._schedule.next_slot()
        if slot.parent:
            return Proposal(slot.parent.config, slot.budget, "promotion", slot.bracket, slot.parent.id)
        if self._rejected_in_a_row >= HOPELESS and self._admitted:
            return Proposal(self._admitted[rng.integers(len(self._admitted))], slot.budget, "fallback", slot.bracket)
        if self._rejected_in_a_row >= STUCK and type(self._proposer) is not RandomProposer:
            return Proposal(self.space.sample(rng), slot.budget, "fallback", slot.bracket)
        try:
            config, source = self._proposer.propose(rng, slot.budget)
        except NagoError:
            raise
        except (ArithmeticError, ValueError, RuntimeError) as error:
            log.warning("The model of results failed (%r), so this proposal is random.", error)
            config, source = self.space.sample(rng), "fallback"
        return Proposal(config, slot.budget, source, slot.bracket)
