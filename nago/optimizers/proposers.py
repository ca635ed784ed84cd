"""What to try: by chance, by BOHB's ratio of two kernel densities, or by evolution."""

import math
from collections import defaultdict, deque
from collections.abc import Iterable

import numpy as np

from nago.optimizers.density import Density
from nago.optimizers.problem import Problem
from nago.optimizers.time_model import TimeModel
from nago.trial import Config, State, Trial, config_key

RANDOM_SHARE = 1 / 3
GOOD_SHARE = 0.15
CANDIDATES = 64
POPULATION, TOURNAMENT = 10, 3
MOST_RESULTS = 500
"""Beyond these, a budget's model keeps the best and the latest, so that a proposal's cost stays the same."""
_TRIES = 20


class RandomProposer:
    keeps_limits = False
    """Whether the proposals of its model already allow for the limits on costs."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.space = problem, problem.space

    def tell(self, trial: Trial) -> None:
        """Chance learns nothing."""

    def propose(self, rng: np.random.Generator, budget: int) -> tuple[Config, str]:
        """A config to train for `budget` epochs, and its `Proposal.source`."""
        return self.space.sample(rng), "random"


class DensityProposer(RandomProposer):
    """Models the largest budget that has d + 2 results, for d keys that can vary (Falkner, Klein and Hutter, 2018).

    The best 15% of them, and at least two, are good. All others are bad, and so are failed, running and rejected
    configs, which keeps proposals away from them.
    """

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self._needed = sum(dimension.levels != 1 for dimension in self.space.dimensions) + 2
        self._results: dict[int, dict[int, Trial]] = defaultdict(dict)
        self._points: dict[int, np.ndarray] = {}
        self._running: set[int] = set()
        self._rejected: deque[np.ndarray] = deque(maxlen=MOST_RESULTS)
        self._seen: set[bytes] = set()
        self._times = TimeModel(problem)

    def tell(self, trial: Trial) -> None:
        self._times.tell(trial)
        is_new = trial.state is State.REJECTED or trial.id not in self._points
        point = self.space.encode(trial.config) if is_new else self._points[trial.id]
        self._seen.add(point.tobytes())
        if trial.state is State.REJECTED:
            self._rejected.append(point)
            return
        self._points[trial.id] = point
        if trial.state is State.RUNNING:
            self._running.add(trial.id)
        else:
            self._running.discard(trial.id)
            if not trial.lost:
                self._results[trial.budget][trial.id] = trial
                thin(self._results[trial.budget], self.problem)

    def propose(self, rng: np.random.Generator, budget: int) -> tuple[Config, str]:
        ready = [key for key, found in self._results.items() if len(found) >= self._needed and _done(found.values())]
        if not ready or rng.random() < RANDOM_SHARE:
            return super().propose(rng, budget)
        ranked = self.problem.ranked(self._results[max(ready)].values())
        count = min(max(2, math.ceil(GOOD_SHARE * len(ranked))), len(_done(ranked)))
        points = [self._points[id] for id in [trial.id for trial in ranked] + sorted(self._running)]
        points += self._rejected
        good, bad = Density(self.space.dimensions, points[:count]), Density(self.space.dimensions, points[count:])

        candidates = self.space.snap(good.sample(CANDIDATES, rng))
        scores = good.log_density(candidates) - bad.log_density(candidates) + self._times.log_discount(candidates)
        best = max(range(len(candidates)), key=lambda i: (candidates[i].tobytes() not in self._seen, scores[i]))
        return self.space.config_at(candidates[best]), "model"


class EvolutionProposer(RandomProposer):
    """Mutates the winner of a tournament.

    With one objective the oldest die, as in regularised evolution (Real et al., 2019). With several, the best by
    Pareto front and crowding survive and two winners are crossed first, as in NSGA-II.
    """

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self._ended: dict[int, Trial] = {}
        self._seen: set[str] = set()

    def tell(self, trial: Trial) -> None:
        self._seen.add(config_key(trial.config))
        if trial.state in (State.DONE, State.FAILED) and not trial.lost:
            self._ended[trial.id] = trial
            thin(self._ended, self.problem)

    def propose(self, rng: np.random.Generator, budget: int) -> tuple[Config, str]:
        ended, several = list(self._ended.values()), len(self.problem.objectives) > 1
        ranked = self.problem.ranked(ended)[: 2 * POPULATION] if several else self.problem.ranked(ended[-POPULATION:])
        if len(ended) < POPULATION or not _done(ranked):
            return super().propose(rng, budget)

        def winner() -> Config:
            return ranked[int(rng.choice(len(ranked), TOURNAMENT, replace=False).min())].config

        for _ in range(_TRIES):
            parent = winner()
            if several:
                first, second = self.space.encode(parent), self.space.encode(winner())
                parent = self.space.decode(np.where(rng.random(len(first)) < 0.5, first, second)) or parent
            if config_key(child := self.space.mutate(parent, rng)) not in self._seen:
                break
        return child, "model"


def thin(results: dict[int, Trial], problem: Problem) -> list[int]:
    """Cut `results`, in the order of their ends, down to MOST_RESULTS once they are a fifth more. Gives the ids cut."""
    if len(results) <= 1.2 * MOST_RESULTS:
        return []
    best = {trial.id for trial in problem.ranked(results.values())[: math.ceil(GOOD_SHARE * MOST_RESULTS)]}
    cut = [id for id in results if id not in best][: len(results) - MOST_RESULTS]
    for id in cut:
        del results[id]
    return cut


def _done(trials: Iterable[Trial]) -> list[Trial]:
    return [trial for trial in trials if trial.state is State.DONE]
