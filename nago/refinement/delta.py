"""Delta-NAS (Sridhar and Chen, 2024): evolution in which each member steps to its best predicted neighbour."""

import functools
import json
import logging
from collections.abc import Hashable
from functools import cached_property

import numpy as np

from nago import files, seeds
from nago.optimizers.problem import PROXIES, Problem
from nago.refinement.predictor import ContextPredictor, DifferencePredictor, Labelled, Predictor
from nago.refinement.refiner import Refiner
from nago.refinement.space import NetworkSpace
from nago.trial import Config

VERSION = 1
ELITE, NEWCOMERS, GENERATIONS = 4, 1, 2
PUBLISHED_POPULATION, PUBLISHED_GENERATIONS = 4, 12
OPTIMISM = 1.0
"""Deviations that are added to a predicted level."""
log = logging.getLogger(__name__)


def label_pairs(space: NetworkSpace, proxy: str, count: int, seed: int = 0) -> list[Labelled]:
    """Random networks, each with a random neighbour, and their scores. An infinite one becomes the nearest finite."""
    rng = seeds.stream(seed, "pairs")
    pairs = [(parent := space.sample(rng), space.mutate(parent, rng)) for _ in range(count)]
    scores = np.array([[space.proxy(proxy, config) for config in pair] for pair in pairs])
    finite = scores[np.isfinite(scores)] if np.isfinite(scores).any() else np.zeros(1)
    scores = np.nan_to_num(scores, nan=finite.min(), neginf=finite.min(), posinf=finite.max())
    return [(*pair, before, after) for pair, (before, after) in zip(pairs, scores.tolist(), strict=True)]


class _Climbing(Refiner):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self._around = functools.lru_cache(1024)(self._neighbourhood)

    def _neighbourhood(self, key: str) -> dict[Hashable, Config]:
        return {self.space.identity(config): config for config in self.space.neighbours(json.loads(key))}

    @cached_property
    def pairs(self) -> list[Labelled]:
        """They are stored, so that a resumed study has the same labels on any machine."""
        path = self.problem.folder / PROXIES
        options = self.problem.options
        if not path.exists():
            log.info("Scoring %d pairs of networks by %s.", options["pairs"], options["proxy"])
            pairs = label_pairs(self.space, options["proxy"], options["pairs"], self.problem.seed)
            files.write_json(path, files.stamp("proxies", VERSION) | {"pairs": pairs})
        with files.intact(path):
            stored = files.unstamp(files.read_json(path), "proxies", VERSION, path)["pairs"]
            return [(dict(parent), dict(child), float(a), float(b)) for parent, child, a, b in stored]

    def climb(self, predictor: Predictor, population: list[Config], generations: int) -> tuple[Config, int] | None:
        """The best unseen network that the members meet, and the number of networks that were predicted."""
        met: dict[Hashable, tuple[float, Config]] = {}
        members = {self.space.identity(config): config for config in population}
        for _ in range(generations):
            arounds = {key: {key: config} | self._around(json.dumps(config)) for key, config in members.items()}
            if fresh := {
                key: config for around in arounds.values() for key, config in around.items() if key not in met
            }:
                mean, deviation = predictor.levels(list(fresh.values()))
                levels = (mean + OPTIMISM * deviation).round(9).tolist()
                met |= dict(zip(fresh, zip(levels, fresh.values(), strict=True), strict=True))
            steps = {key: max(around, key=lambda other: met[other][0]) for key, around in arounds.items()}
            members = {to: met[to][1] for key, to in steps.items() if to != key}
        unseen = [entry for key, entry in met.items() if key not in self.seen]
        return (max(unseen, key=lambda entry: entry[0])[1], len(met)) if unseen else None


class Delta(_Climbing):
    """The population is the best results and a newcomer from the pool. Until there are results, the proxy leads."""

    @cached_property
    def _predictor(self) -> ContextPredictor:
        return ContextPredictor(self.space, self.pairs)

    def choose(self, rng: np.random.Generator) -> tuple[Config, int] | None:
        population = [self.space.sample(rng) for _ in range(NEWCOMERS)]
        if not self.has_evidence:
            return self.climb(self._predictor, population, GENERATIONS)
        trials, scores = self.scored(self.ended)
        configs = [trial.config for trial in trials]
        return self.climb(self._predictor.corrected(configs, scores), configs[:ELITE] + population, GENERATIONS)


class PublishedDelta(_Climbing):
    """Results have no say: a random population climbs until it stands still."""

    @cached_property
    def _predictor(self) -> DifferencePredictor:
        return DifferencePredictor(self.space, self.pairs)

    def choose(self, rng: np.random.Generator) -> tuple[Config, int] | None:
        population = [self.space.sample(rng) for _ in range(PUBLISHED_POPULATION)]
        return self.climb(self._predictor, population, PUBLISHED_GENERATIONS)
