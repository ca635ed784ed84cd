"""Regularised evolution with shortest-edit-path crossover (Qiu and Miikkulainen, 2023), Delta-NAS's baseline."""

import numpy as np

from nago.refinement.crossover import cross
from nago.refinement.refiner import Refiner
from nago.trial import Config, Trial

POPULATION = 50
TOURNAMENT = 10
TRIES = 50


class SepEvolution(Refiner):
    """The population is the latest results, and starts at random. Crossover and mutation take turns.

    Mutation also stands in where two parents have no new child, as when they are one edit apart.
    """

    def _winner(self, population: list[Trial], rng: np.random.Generator) -> Trial:
        drawn = rng.choice(len(population), min(TOURNAMENT, len(population)), replace=False)
        entrants: list[Trial] = [population[index] for index in drawn]
        return min(entrants, key=lambda trial: (self.loss(trial), trial.id))

    def _is_new(self, child: Config | None) -> bool:
        return child is not None and self.space.identity(child) not in self.seen

    def choose(self, rng: np.random.Generator) -> tuple[Config, int] | None:
        if len(self.ended) < POPULATION or not self.done:
            return None
        population = self.ended[-POPULATION:]
        if len(self.seen) % 2 == 0:
            first = self._winner(population, rng)
            second = self._winner([trial for trial in population if trial is not first], rng)
            for _ in range(TRIES):
                child = cross(self.space, first.config, second.config, rng)
                if child and self._is_new(child):
                    return child, 0
        for _ in range(TRIES):
            child = self.space.mutate(self._winner(population, rng).config, rng)
            if self._is_new(child):
                return child, 0
        return None
