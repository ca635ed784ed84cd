"""The named methods, each a schedule with a proposer. The number of objectives decides the ranking."""

import logging
import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nago.errors import NagoError
from nago.optimizers.base import Optimizer
from nago.optimizers.problem import Problem
from nago.optimizers.proposers import RandomProposer
from nago.optimizers.schedules import Hyperband, Tapering
from nago.trial import Proposal, Trial

MAX_OBJECTIVES = 3
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Method:
    """`proposer` names a class in this package, which is imported on first use.

    Without a `schedule`, all trials get the full budget. `for_several` names the method to take in place of one
    that minimises a single objective. `extra` is the optional package that it needs.

    A method that `refines` searches among single networks. Its `proposer` is a whole optimizer in `nago.refinement`,
    and `options` are its own settings with their defaults.
    """

    summary: str
    proposer: str
    schedule: type[Hyperband | Tapering] | None = None
    for_several: str | None = None
    extra: str | None = None
    refines: bool = False
    options: Mapping[str, Any] = field(default_factory=dict)

    def build(self, problem: Problem) -> Optimizer:
        if not self.refines:
            return Scheduled(problem, self)
        refiner: Optimizer = pkgutil.resolve_name(f"nago.refinement.{self.proposer}")(problem)
        return refiner


def _refining(summary: str, optimizer: str, **options: object) -> Method:
    return Method(f"to refine: {summary}", optimizer, refines=True, options=options)


_RANDOM, _DENSITY, _GP = "proposers:RandomProposer", "proposers:DensityProposer", "gp.proposer:GpProposer"
METHODS = {
    "bohb": Method("Hyperband, with new configs from a density model of the results", _DENSITY, Hyperband, "mo-bohb"),
    "mf-bo": Method("a Gaussian process that learns from all budgets; one or several objectives", _GP, Tapering),
    "mobo": Method("a Gaussian process and hypervolume improvement, at the full budget", _GP),
    "mo-bohb": Method("bohb that promotes and models by Pareto rank", _DENSITY, Hyperband),
    "bo": Method("a Gaussian process and expected improvement, at the full budget", _GP, None, "mobo"),
    "evolution": Method("regularised evolution; NSGA-II for several objectives", "proposers:EvolutionProposer"),
    "hyperband": Method("successive halving of random configs", _RANDOM, Hyperband),
    "random": Method("random configs at the full budget", _RANDOM),
    "hpbandster": Method(
        "bohb with HpBandSter's sampler, as in the paper",
        *("hpbandster_proposer:HpBandSterProposer", Hyperband, "mo-bohb", "hpbandster"),
    ),
    "delta-nas": _refining("edits chosen by a proxy and by results", "delta:Delta", proxy="naswot", pairs=64),
    "delta-nas-published": _refining("edits chosen by a proxy alone", "delta:PublishedDelta", proxy="zen", pairs=256),
    "arch2vec-bo": _refining("Bayesian optimisation on pre-trained embeddings", "arch2vec:Dngo", encoder=None),
    "arch2vec-rl": _refining("REINFORCE on pre-trained embeddings", "reinforce:Reinforce", encoder=None),
    "arch2vec-gd": _refining("gradient ascent on pre-trained embeddings", "arch2vec:Ascent", encoder=None),
    "supervised-bo": _refining("arch2vec-bo with embeddings learned from results", "arch2vec:SupervisedDngo"),
}


class Scheduled(Optimizer):
    def __init__(self, problem: Problem, method: Method) -> None:
        super().__init__(problem.space, problem.budgets, problem.objectives)
        self._schedule = (method.schedule or Hyperband)(problem)
        self._proposer: RandomProposer = pkgutil.resolve_name(f"{__package__}.{method.proposer}")(problem)
        self.keeps_limits = self._proposer.keeps_limits

    def tell(self, trial: Trial) -> None:
        super().tell(trial)
        self._schedule.tell(trial)
        self._proposer.tell(trial)

    def ask(self, rng: np.random.Generator) -> Proposal:
        slot = self._schedule.next_slot()
        if slot.parent:
            return Proposal(slot.parent.config, slot.budget, "promotion", slot.bracket, slot.parent.id)
        try:
            config, source = self._proposer.propose(rng, slot.budget)
        except NagoError:
            raise
        except (ArithmeticError, ValueError, RuntimeError) as error:
            log.warning("The model of results failed (%r), so this proposal is random.", error)
            config, source = self.space.sample(rng), "fallback"
        return Proposal(config, slot.budget, source, slot.bracket)
