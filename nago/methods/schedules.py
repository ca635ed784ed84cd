"""How long to train, and the optimizer that joins such a schedule to a proposer.

With one budget, every schedule gives every trial that budget.
"""

import itertools
import logging
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from nago.core.errors import ConfigError, NagoError
from nago.core.trial import Config, Proposal, State, Trial, config_key
from nago.methods.base import Optimizer, Problem, RandomProposer, non_dominated
from nago.settings.search import MAX_RUNGS

HANDFUL = 5
"""The results that a Gaussian process starts from."""
_MOST_SHORT_TRIALS = 24
STARTS = 2
"""The full trials before the first round."""
CHILDREN = 8
"""The edited networks of a round. Their parent has a short trial too, as the control."""
STUCK, HOPELESS = 10, 100
"""After so many rejections in a row, proposals are random, and then a config that was admitted before."""
log = logging.getLogger(__name__)


def geometric_budgets(low: int, high: int, eta: float) -> list[int]:
    """Whole epochs from `high` down by factors of `eta`, for as long as they are at least `low`."""
    if low > high:
        raise ConfigError(f"min_epochs is {low}, above max_epochs of {high}. Lower it.")
    exact = list(itertools.takewhile(lambda b: b >= low * (1 - 1e-9), (high / eta**i for i in range(MAX_RUNGS + 1))))
    if len(exact) > MAX_RUNGS:
        raise ConfigError(f"eta {eta:g} makes more than {MAX_RUNGS} budgets from {low} to {high} epochs. Raise it.")
    return sorted({round(budget) for budget in exact})


def bracket_plan(budgets: Sequence[int], bracket: int) -> dict[int, int]:
    """The number of trials at each budget of a bracket. Every rung of it costs about the same."""
    rungs = budgets[bracket % len(budgets) :]
    winners = len(budgets) // len(rungs)
    return {budget: winners * (rungs[-1] // budget) for budget in rungs}


@dataclass(frozen=True)
class Slot:
    """A free place. `parent` is the trial to promote into it, or None if it takes a new config."""

    bracket: int | None
    budget: int
    parent: Trial | None = None


class Hyperband:
    """Brackets of successive halving (Li et al., 2018)."""

    def __init__(self, problem: Problem) -> None:
        self._budgets, self._ranked = problem.budgets, problem.ranked
        self._rungs: dict[tuple[int, int], dict[int, Trial]] = defaultdict(dict)
        self._spent: set[int | None] = set()  # Trials that were promoted, or could not be.
        self._open: set[int] = set()
        self._next = 0

    @staticmethod
    def planned(budgets: Sequence[int]) -> Iterator[int]:
        """The endless budgets of trials that run one after another."""
        for bracket in itertools.count():
            for budget, count in bracket_plan(budgets, bracket).items():
                yield from itertools.repeat(budget, count)

    def tell(self, trial: Trial) -> None:
        self._spent.add(trial.parent)
        if trial.state is State.REJECTED or (bracket := trial.bracket) is None:
            return
        self._rungs[bracket, trial.budget][trial.id] = trial
        self._next = max(self._next, bracket + 1)
        self._open.add(bracket)
        if len(self._rungs[bracket, self._budgets[-1]]) >= bracket_plan(self._budgets, bracket)[self._budgets[-1]]:
            self._open.discard(bracket)

    def next_slot(self) -> Slot:
        """The first free place of the oldest bracket that has one. While all wait for results, a new one opens."""
        return next(filter(None, map(self._free_slot, [*sorted(self._open), self._next])))

    def _free_slot(self, bracket: int) -> Slot | None:
        below: list[Trial] = []
        for budget, count in bracket_plan(self._budgets, bracket).items():
            rung = list(self._rungs.get((bracket, budget), {}).values())
            if len(rung) < count:
                if any(trial.state is State.RUNNING for trial in below):
                    return None
                fit = (t for t in self._ranked(below) if t.state is State.DONE and t.id not in self._spent)
                return Slot(bracket, budget, next(fit, None))
            below = rung
        return None


class _Leaders:
    """The best trial of each budget, for one objective.

    A model can take one outstanding short result for noise, above all beside diverged ones, and never train it longer.
    """

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._best: dict[int, Trial] = {}
        self._longest: dict[str, float] = {}  # The largest budget that a config has had. Rejected ones get no more.

    def tell(self, trial: Trial) -> None:
        key = config_key(trial.config)
        self._longest[key] = max(self._longest.get(key, 0), math.inf if trial.state is State.REJECTED else trial.budget)
        if trial.state is State.DONE:
            rivals = self._best.get(trial.budget, trial), trial
            self._best[trial.budget] = min(rivals, key=lambda rival: (self._problem.losses(rival), rival.id))

    def waiting_for(self, budget: int) -> Trial | None:
        """Of the leaders of shorter budgets that have had no longer trial, the one of the longest."""
        leaders = (self._best[shorter] for shorter in sorted(self._best, reverse=True) if shorter < budget)
        return next((trial for trial in leaders if self._longest[config_key(trial.config)] == trial.budget), None)


class Tapering:
    """Short trials first, and ever fewer of them: they find a good region, but only long ones can rank within it.

    Before the k-th trial at the full budget, the shorter budgets share the epochs of 1.5 k ** (2/3) such trials.
    All given configs have a short trial before any has a longer one.
    A given config that no proposed one has beaten in a short trial takes the next full one. The model would put
    that off, since it expects to learn more elsewhere, and a short search could then end behind its own start.
    The leader of a budget is promoted too.
    """

    def __init__(self, problem: Problem) -> None:
        self._problem, self._budgets = problem, problem.budgets
        self._started: set[int] = set()
        self._counts: Counter[int] = Counter()
        self._proposed: list[Trial] = []
        self._unbeaten: list[Trial] = []
        self._is_starting = False
        self._leaders = _Leaders(problem) if len(problem.objectives) == 1 else None

    @staticmethod
    def _next(budgets: Sequence[int], counts: Counter[int]) -> int:
        *shorter, full = budgets
        if counts.total() < HANDFUL:
            return budgets[0]
        for budget in shorter:
            at_first = min(1.5 * full / budget / len(shorter), _MOST_SHORT_TRIALS)
            if counts[budget] + 1 <= at_first * (counts[full] + 1) ** (2 / 3):
                return budget
        return full

    @classmethod
    def planned(cls, budgets: Sequence[int]) -> Iterator[int]:
        counts: Counter[int] = Counter()
        while True:
            yield (budget := cls._next(budgets, counts))
            counts[budget] += 1

    def tell(self, trial: Trial) -> None:
        if self._leaders:
            self._leaders.tell(trial)
        if trial.state is not State.REJECTED and trial.id not in self._started:
            self._started.add(trial.id)
            self._counts[trial.budget] += 1
            self._is_starting = trial.source == "given"
        if trial.budget == self._budgets[-1]:
            self._unbeaten = [given for given in self._unbeaten if given.config != trial.config]
        elif trial.state is State.DONE and trial.source != "given":
            self._proposed.append(trial)
            self._unbeaten = [given for given in self._unbeaten if not self._beats(trial, given)]
        elif trial.state is State.DONE and not any(self._beats(other, trial) for other in self._proposed):
            self._unbeaten.append(trial)

    def _beats(self, one: Trial, other: Trial) -> bool:
        losses = np.array([self._problem.losses(one), self._problem.losses(other)], float)
        return one.budget == other.budget and not non_dominated(losses)[1]

    def next_slot(self) -> Slot:
        budget = self._budgets[0] if self._is_starting else self._next(self._budgets, self._counts)
        waiting = self._problem.ranked(self._unbeaten) if budget == self._budgets[-1] else []
        leader = self._leaders.waiting_for(budget) if self._leaders else None
        return Slot(None, budget, next(iter(waiting), leader))


class Rounds:
    @staticmethod
    def budgets(epochs: int) -> list[int]:
        if epochs < 2:
            raise ConfigError("morph needs 2 or more epochs, as it tries edits in a quarter of them. Raise --epochs.")
        return [max(1, epochs // 4), epochs]

    @staticmethod
    def planned(budgets: Sequence[int]) -> Iterator[int]:
        """The endless budgets of trials that run one after another."""
        short, full = budgets[0], budgets[-1]
        return itertools.chain([full] * STARTS, itertools.cycle([short] * (1 + CHILDREN) + [full]))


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
