"""How long to train: Hyperband's brackets of successive halving. With one budget, every trial gets it in full."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from nago.errors import ConfigError
from nago.trial import State, Trial

MAX_RUNGS = 32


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


def planned_budgets(budgets: Sequence[int]) -> Iterator[int]:
    """The endless budgets of trials that run one after another."""
    for bracket in itertools.count():
        for budget, count in bracket_plan(budgets, bracket).items():
            yield from itertools.repeat(budget, count)


@dataclass(frozen=True)
class Slot:
    """A free place. `parent` is the trial to promote into it, or None if it takes a new config."""

    bracket: int
    budget: int
    parent: Trial | None = None


class Hyperband:
    def __init__(self, budgets: Sequence[int], loss: Callable[[Trial], float]) -> None:
        self._budgets, self._loss = budgets, loss
        self._rungs: dict[tuple[int, int], dict[int, Trial]] = defaultdict(dict)
        self._spent: set[int | None] = set()  # Trials that were promoted, or could not be.
        self._open: set[int] = set()
        self._next = 0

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
                fit = [trial for trial in below if trial.state is State.DONE and trial.id not in self._spent]
                return Slot(bracket, budget, min(fit, key=lambda trial: (self._loss(trial), trial.id), default=None))
            below = rung
        return None
