"""The pool and the acquisition function of `mobo`, with Bayesian networks as surrogates and local penalisation."""

from collections.abc import Callable

import numpy as np

from nago.optimizers.bnn.penalty import exclusion_radii, log_penalty
from nago.optimizers.bnn.surrogate import BnnSurrogate
from nago.optimizers.gp.proposer import GpProposer
from nago.optimizers.problem import Problem
from nago.optimizers.time_model import TimeModel


class BnnProposer(GpProposer):
    """Each objective that needs training gets a network. Costs that need none are counted, as for `mobo`."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self._networks = {name: BnnSurrogate(self.space.feature_keys) for name in problem.objectives}
        self.surrogates = self._networks  # type: ignore[assignment]  # They answer the same calls.
        self._times = _PenalisedDiscount(problem, self._log_penalty)

    def _log_penalty(self, points: np.ndarray) -> np.ndarray:
        """For encoded candidates, once this proposal's networks are fitted. The smallest radius of any counts."""
        learned = [network for name, network in self._networks.items() if name not in self.known.names]
        posteriors = [network.fitted for network in learned if network.fitted]
        if not self.running or not posteriors:
            return np.zeros(len(points))
        running = self.space.features(np.array([self.points[id] for id in self.running]))
        seeks_minimum = len(self.problem.objectives) == 1
        radii = np.min([exclusion_radii(posterior, running, seeks_minimum) for posterior in posteriors], axis=0)
        return log_penalty(self.space.features(points), running, radii)


class _PenalisedDiscount(TimeModel):
    """The factor on each candidate's score: that for its training time, times the local penalty."""

    def __init__(self, problem: Problem, penalty: Callable[[np.ndarray], np.ndarray]) -> None:
        super().__init__(problem)
        self._penalty = penalty

    def log_discount(self, points: np.ndarray) -> np.ndarray:
        return np.asarray(super().log_discount(points) + self._penalty(points))
