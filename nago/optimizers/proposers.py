"""What to try: by chance, or by BOHB's ratio of two kernel densities (Falkner, Klein and Hutter, 2018)."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from nago.optimizers.density import Density
from nago.trial import Config, State, Trial

if TYPE_CHECKING:
    from nago.search_spaces.space import SearchSpace

RANDOM_SHARE = 1 / 3
GOOD_SHARE = 0.15
CANDIDATES = 64


class RandomProposer:
    def __init__(self, space: "SearchSpace", loss: Callable[[Trial], float]) -> None:
        self.space, self.loss = space, loss

    def tell(self, trial: Trial) -> None:
        """Chance learns nothing."""

    def propose(self, rng: np.random.Generator) -> tuple[Config, str]:
        """A config, and its `Proposal.source`."""
        return self.space.sample(rng), "random"


class DensityProposer(RandomProposer):
    """Models the largest budget that has d + 2 results, d being the number of keys that can vary.

    The best 15% of them, and at least two, are good. All others are bad, and so are failed, running and rejected
    configs, which keeps proposals away from them.
    """

    def __init__(self, space: "SearchSpace", loss: Callable[[Trial], float]) -> None:
        super().__init__(space, loss)
        self._needed = sum(dimension.levels != 1 for dimension in space.dimensions) + 2
        self._results: dict[int, dict[int, tuple[float, np.ndarray]]] = defaultdict(dict)
        self._running: dict[int, np.ndarray] = {}
        self._rejected: list[np.ndarray] = []
        self._seen: set[bytes] = set()

    def tell(self, trial: Trial) -> None:
        point = self.space.encode(trial.config)
        self._seen.add(point.tobytes())
        if trial.state is State.REJECTED:
            self._rejected.append(point)
        elif trial.state is State.RUNNING:
            self._running[trial.id] = point
        else:
            self._running.pop(trial.id, None)
            self._results[trial.budget][trial.id] = self.loss(trial), point

    def propose(self, rng: np.random.Generator) -> tuple[Config, str]:
        ready = [
            budget
            for budget, results in self._results.items()
            if len(results) >= self._needed and any(loss < math.inf for loss, _ in results.values())
        ]
        if not ready or rng.random() < RANDOM_SHARE:
            return super().propose(rng)
        results = self._results[max(ready)]
        ranked = [results[id] for id in sorted(results, key=lambda id: (results[id][0], id))]
        count = min(max(2, math.ceil(GOOD_SHARE * len(ranked))), sum(loss < math.inf for loss, _ in ranked))
        points = [point for _, point in ranked] + [self._running[id] for id in sorted(self._running)] + self._rejected
        good, bad = Density(self.space.dimensions, points[:count]), Density(self.space.dimensions, points[count:])

        configs = [config for config in map(self.space.decode, good.sample(CANDIDATES, rng)) if config is not None]
        if not configs:
            return self.space.sample(rng), "fallback"
        candidates = np.array([self.space.encode(config) for config in configs])
        scores = good.log_density(candidates) - bad.log_density(candidates)
        best = max(range(len(configs)), key=lambda i: (candidates[i].tobytes() not in self._seen, scores[i]))
        return configs[best], "model"
