"""The sampler of HpBandSter, which the paper used. It runs without its Pyro server.

It is not the default, since:

- its dependency netifaces has no wheel for Python 3.11, so installing it takes a C compiler;
- its categorical kernel can turn negative, and it knows nothing of running trials;
- it turns any error during a proposal, even Ctrl-C, into a random pick;
- it needs about 35 random configs before its first model of `hnag`.
"""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import ConfigSpace as CS
import numpy as np
from hpbandster.optimizers.config_generators.bohb import BOHB

from nago.core import seeds
from nago.core.trial import Config, State, Trial
from nago.methods.base import Problem, RandomProposer
from nago.search_spaces.domain import Dimension

_TRIES = 100


def _stand_in(dimension: Dimension) -> Any:
    """HpBandSter refuses ordinals, so every choice goes by its index."""
    name, low, high = dimension.name, dimension.low, dimension.high
    if not dimension.ordered:
        return CS.Categorical(name, range(dimension.levels))
    if dimension.levels:
        return CS.Integer(name, (int(low), int(high)), log=dimension.log)
    return CS.Float(name, (low, high), log=dimension.log)


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """It draws from NumPy's global state, and calls what ConfigSpace has deprecated."""
    state = np.random.get_state()
    np.random.seed(seed)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        np.random.set_state(state)


class HpBandSterProposer(RandomProposer):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self._free = [dimension for dimension in self.space.dimensions if dimension.levels != 1]
        self._proxy, self._unheard = CS.ConfigurationSpace(), list[Trial]()
        self._proxy.add(list(map(_stand_in, self._free)))
        log = logging.Logger("hpbandster", logging.ERROR)  # It warns at length of each failed sample.
        with _seeded(0):
            self._sampler = BOHB(self._proxy, logger=log)

    def tell(self, trial: Trial) -> None:
        if trial.state in (State.DONE, State.FAILED) and not trial.lost and self._free:
            self._unheard.append(trial)

    def _catch_up(self) -> None:
        """It would fit its densities after every result, which makes resuming a long study slow."""
        last = {trial.budget: trial for trial in self._unheard}
        for trial in self._unheard:
            rng = seeds.stream(trial.seed, "inactive")  # HpBandSter, too, fills inactive keys by chance.
            config = {dim.name: dim.number_at(rng.random()) for dim in self._free}
            known = {dim.name: dim.number(trial.config[dim.name]) for dim in self._free if dim.name in trial.config}
            config |= {key: number for key, number in known.items() if not np.isnan(number)}
            job = SimpleNamespace(id=trial.id, kwargs={"config": config, "budget": trial.budget}, exception=None)
            job.result = {"loss": self.problem.losses(trial)[0]}
            with _seeded(trial.seed):
                self._sampler.new_result(job, update_model=trial is last[trial.budget])
        self._unheard = []

    def propose(self, rng: np.random.Generator, budget: int) -> tuple[Config, str]:
        self._catch_up()
        for seed in rng.integers(2**31, size=_TRIES if self._free else 0).tolist():
            self._proxy.seed(seed)
            with _seeded(seed):
                drawn, info = self._sampler.get_config(budget)
            point = [dim.unit(drawn[dim.name]) if dim.levels != 1 else 0.5 for dim in self.space.dimensions]
            if config := self.space.decode(np.array(point)):
                return config, "model" if info["model_based_pick"] else "random"
        return super().propose(rng, budget)
