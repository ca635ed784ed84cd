"""What the methods that search among single networks share."""

import logging
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
from scipy import stats

from nago.core.errors import ConfigError, NagoError
from nago.core.trial import Config, Proposal, State, Trial
from nago.methods.base import Optimizer, Problem
from nago.methods.schedules import HANDFUL
from nago.search_spaces.networks import NetworkSpace

MOST_RESULTS = 512
"""A model rests on the best half of this many, and the latest of the others."""
log = logging.getLogger(__name__)


class NoiseFit(NamedTuple):
    """Results have the covariance `scale` * (kernel + `noise`).

    `cost` is minus twice the log evidence, less a constant.
    """

    cost: float
    scale: float
    noise: float


def fit_noise(spectrum: np.ndarray, along: np.ndarray, noises: np.ndarray, least_scale: float) -> NoiseFit:
    """The best of `noises`, for a kernel with these eigenvalues, and results that lie so far `along` its axes."""
    totals = spectrum.clip(0) + np.reshape(noises, (-1, 1))
    scales = (along**2 / totals).mean(1) + least_scale
    costs = len(along) * np.log(scales) + np.log(totals).sum(1)
    best = costs.argmin()
    return NoiseFit(costs[best], scales[best], noises[best])


def normal_scores(values: np.ndarray) -> np.ndarray:
    """Ranks on the scale of a standard normal, so that no outlier dominates a fit."""
    return np.asarray(stats.norm.ppf(stats.rankdata(values) / (len(values) + 1)))


class Refiner(Optimizer):
    """Proposes networks at the full budget, each once for as long as there are new ones."""

    keeps_limits = True
    space: NetworkSpace

    def __init__(self, problem: Problem) -> None:
        if not isinstance(problem.space, NetworkSpace):
            raise ConfigError("This study searches the cells of a table. Run its program again to go on.")
        super().__init__(problem.space, problem.budgets, problem.objectives)
        self.problem = problem
        self.seen: set[Hashable] = set()
        self.ended: list[Trial] = []

    def tell(self, trial: Trial) -> None:
        super().tell(trial)
        self.seen.add(self.space.identity(trial.config))
        if trial.state in (State.DONE, State.FAILED) and not trial.lost:
            self.ended.append(trial)

    def scored(self, trials: list[Trial]) -> tuple[list[Trial], np.ndarray]:
        """At most MOST_RESULTS of `trials`, the best first, with standardised scores in which higher is better.

        A score is the logarithm of the distance from a floor below the best loss, which gives the best the most room.
        """
        ranked, half = sorted(trials, key=lambda trial: (self.loss(trial), trial.id)), MOST_RESULTS // 2
        latest = {trial.id for trial in sorted(ranked[half:], key=lambda trial: trial.id)[-half:]}
        ranked = ranked[:half] + [trial for trial in ranked[half:] if trial.id in latest]
        losses = np.array(list(map(self.loss, ranked)))
        gaps = losses - losses[0] if np.isfinite(losses[0]) else np.zeros(len(losses))
        unit = np.median(found) if len(found := gaps[(gaps > 0) & np.isfinite(gaps)]) else 1.0
        scores = -np.log1p(np.minimum(gaps / unit, 10))
        return ranked, (scores - scores.mean()) / (scores.std() or 1)

    @property
    def has_evidence(self) -> bool:
        return len(self.ended) >= HANDFUL and len(self.done) > 1

    def choose(self, rng: np.random.Generator) -> tuple[Config, int] | None:
        """A new network, and how many predictions that took. None leaves it to chance."""
        raise NotImplementedError

    def ask(self, rng: np.random.Generator) -> Proposal:
        source = "random"
        try:
            if chosen := self.choose(rng):
                return Proposal(chosen[0], self.max_budget, "model", predictions=chosen[1])
        except NagoError:
            raise
        except (ArithmeticError, ValueError, RuntimeError) as error:
            log.warning("The model of results failed (%r), so this proposal is random.", error)
            source = "fallback"
        for index in rng.choice(self.space.size, min(self.space.size, 2 * len(self.seen) + 1), replace=False).tolist():
            if self.space.identity(config := self.space.member(index)) not in self.seen:
                break
        return Proposal(config, self.max_budget, source)
