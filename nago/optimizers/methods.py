"""The named methods, each a schedule with a proposer."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from nago.optimizers.base import Optimizer
from nago.optimizers.proposers import DensityProposer, RandomProposer
from nago.optimizers.schedules import Hyperband
from nago.trial import Proposal, Trial

if TYPE_CHECKING:
    from nago.search_spaces.space import SearchSpace

log = logging.getLogger(__name__)


class Scheduled(Optimizer):
    def __init__(
        self, space: "SearchSpace", budgets: Sequence[int], objectives: Sequence[str], proposer: type[RandomProposer]
    ) -> None:
        super().__init__(space, budgets, objectives)
        self._schedule, self._proposer = Hyperband(self.budgets, self.loss), proposer(space, self.loss)

    def tell(self, trial: Trial) -> None:
        super().tell(trial)
        self._schedule.tell(trial)
        self._proposer.tell(trial)

    def ask(self, rng: np.random.Generator) -> Proposal:
        slot = self._schedule.next_slot()
        if slot.parent:
            return Proposal(slot.parent.config, slot.budget, "promotion", slot.bracket, slot.parent.id)
        try:
            config, source = self._proposer.propose(rng)
        except (ArithmeticError, ValueError) as error:
            log.warning("The model of results failed (%r), so this proposal is random.", error)
            config, source = self.space.sample(rng), "fallback"
        return Proposal(config, slot.budget, source, slot.bracket)


@dataclass(frozen=True)
class Method:
    summary: str
    proposer: type[RandomProposer]
    uses_all_budgets: bool


METHODS = {
    "bohb": Method("Hyperband, with new configs from a density model of the results", DensityProposer, True),
    "hyperband": Method("successive halving of random configs", RandomProposer, True),
    "random": Method("random configs at the full budget", RandomProposer, False),
}
