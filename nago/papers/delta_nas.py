"""Delta-NAS (Sridhar and Chen, 2024): evolution in which each member takes the edit with the best predicted gain.

A network's encoding has an entry for each choice at each position, so an edit is a sparse difference. A `proxy` scores
as many random `pairs` as you ask, each one edit apart. For each proposal, a population steps to its best predicted
neighbours, and the best new network that it met is trained. On a network of your own, a neighbourhood is 48 random
edits.

- The published form predicts Zen-Score's difference from the sparse difference alone. So it learns one mean effect for
  each edit, and every climb ends in the same place. We could read neither the paper's predictor nor its code: ours is a
  ridge regression, and four members climb for each proposal.
- The default is a Gaussian process that sees both networks: their encodings, and their counts of short paths of
  operations. It learns from NASWOT. A second process learns how real results depart from that, and how far to trust the
  proxy. Its population is the four best results and a newcomer, and it adds one deviation to each prediction.
"""

import copy
import functools
import json
import logging
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from typing import Self

import numpy as np
from scipy import linalg, sparse

from nago.core import files, seeds
from nago.core.trial import Config
from nago.methods.base import PROXIES, Problem
from nago.methods.refiner import Refiner, fit_noise, normal_scores
from nago.search_spaces.networks import Graph, NetworkSpace

_REMEMBERED = 2**15
Vector = tuple[np.ndarray, np.ndarray]
Labelled = tuple[Config, Config, float, float]
"""A parent, a child one edit away, and the score of each. Higher is better."""
LENGTHS, NOISES = (2.0, 8.0), np.geomspace(1e-3, 1, 7)
_RIDGE = 0.1
TRUST, DOUBT = 0.5, 0.3
"""The prior mean and variance of what a standard deviation of the proxy is worth in results."""
VERSION = 1
ELITE, NEWCOMERS, GENERATIONS = 4, 1, 2
PUBLISHED_POPULATION, PUBLISHED_GENERATIONS = 4, 12
OPTIMISM = 1.0
"""Deviations that are added to a predicted level."""
log = logging.getLogger(__name__)


def motifs(graph: Graph) -> Counter[Hashable]:
    """How often each label, each pair of operations along an edge, and each triple along two edges occurs."""
    labels, sources = list(map(tuple, graph.labels.tolist())), defaultdict(list)
    found = Counter[Hashable]((field, node[0], value) for node in labels for field, value in enumerate(node))
    for source, target in sorted(graph.edges.tolist()):
        sources[target].append(labels[source][0])
        found["edge", labels[source][0], labels[target][0]] += 1
        found.update(("path", first, labels[source][0], labels[target][0]) for first in sources[source])
    return found


class Features:
    """`positions` are a space's encoding. `motifs` do not depend on positions, so they carry over between samples."""

    def __init__(self, space: NetworkSpace) -> None:
        self._space, self._columns = space, dict[Hashable, int]()
        self._vectors = functools.lru_cache(_REMEMBERED)(self._describe)

    def _vector(self, entries: Mapping[Hashable, int] | Mapping[str, int]) -> Vector:
        columns = [self._columns.setdefault(name, len(self._columns)) for name in entries]
        return np.array(columns, np.int32), np.array(list(entries.values()), float)

    def _describe(self, key: str) -> tuple[Vector, Vector]:
        config = json.loads(key)
        return self._vector(self._space.encoding(config)), self._vector(motifs(self._space.graph(config)))

    def __call__(self, configs: Sequence[Config]) -> list[sparse.csr_array]:
        """The positions and the motifs, each with a row for each config."""
        described, matrices = [self._vectors(json.dumps(config)) for config in configs], []
        for vectors in zip(*described, strict=True):
            columns, entries = map(np.concatenate, zip(*vectors, strict=True))
            starts = np.cumsum([0, *(len(found) for found, _ in vectors)])
            matrices.append(sparse.csr_array((entries, columns, starts), (len(configs), len(self._columns))))
        return matrices


def products(first: sparse.csr_array, second: sparse.csr_array) -> np.ndarray:
    """All inner products of rows. The matrix that was made earlier may lack the newest columns."""
    for matrix in first, second:
        matrix.resize(matrix.shape[0], max(first.shape[1], second.shape[1]))
    return np.asarray((first @ second.T).toarray())


def squared_distances(first: sparse.csr_array, second: sparse.csr_array) -> np.ndarray:
    return np.asarray(first.power(2).sum(1)[:, None] + second.power(2).sum(1) - 2 * products(first, second))


# Predict what an edit gains.
#
# A predictor gives each network a level, and the gain of an edit is the difference of two levels. So gains add up along
# a path and cancel around a cycle.


class Predictor:
    def levels(self, configs: Sequence[Config]) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the deviation of each network's level. Higher is better."""
        raise NotImplementedError

    def gains(self, parent: Config, children: Sequence[Config]) -> np.ndarray:
        levels, _ = self.levels([parent, *children])
        return np.asarray(levels[1:] - levels[0])


class DifferencePredictor(Predictor):
    """The published form: ridge regression from the sparse difference of two encodings to that of their scores.

    It cannot see the parent, so it learns one mean effect for each edit.
    """

    def __init__(self, space: NetworkSpace, pairs: Sequence[Labelled]) -> None:
        self._features = Features(space)
        parents, children, before, after = zip(*pairs, strict=True)
        positions, _ = self._features(parents + children)
        self._differences = positions[len(pairs) :] - positions[: len(pairs)]
        gram = products(self._differences, self._differences) + _RIDGE * np.eye(len(pairs))
        self._weights = np.linalg.solve(gram, np.subtract(after, before))

    def levels(self, configs: Sequence[Config]) -> tuple[np.ndarray, np.ndarray]:
        return products(self._features(configs)[0], self._differences) @ self._weights, np.zeros(len(configs))


class _Process:
    """A Gaussian process over networks, with the lengths and noise that explain `y` best.

    `extra` is one more number for each network, whose linear effect has the variance DOUBT.
    """

    def __init__(self, x: list[sparse.csr_array], units: list[float], y: np.ndarray, extra: np.ndarray) -> None:
        self._x, self._units, self._extra, fits = x, units, extra, []
        distances = self._distances(x)
        for length in LENGTHS:
            spectrum, axes = linalg.eigh(self._kernel(distances, extra, length), driver="evd")
            fits.append((fit_noise(spectrum, axes.T @ y, NOISES, 1e-9), length, spectrum, axes))
        (_, self._scale, noise), self._length, spectrum, axes = min(fits, key=lambda found: found[0].cost)
        self._whiten = axes / np.sqrt(spectrum.clip(0) + noise)
        self._along = y @ self._whiten

    def _distances(self, x: list[sparse.csr_array]) -> list[np.ndarray]:
        return [squared_distances(*pair) / unit for *pair, unit in zip(x, self._x, self._units, strict=True)]

    def _kernel(self, distances: list[np.ndarray], extra: np.ndarray, length: float) -> np.ndarray:
        near = sum(np.exp(-found / length) for found in distances)
        return np.asarray(length * near + DOUBT * np.outer(extra, self._extra))

    def __call__(self, x: list[sparse.csr_array], extra: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        explained = self._kernel(self._distances(x), extra, self._length) @ self._whiten
        variance = self._length * len(x) + DOUBT * extra**2 - np.square(explained).sum(1)
        return explained @ self._along, np.sqrt(self._scale * variance.clip(1e-12))


class ContextPredictor(Predictor):
    """The default: a Gaussian process over both networks' encodings and motifs, so a gain depends on the parent.

    It learns from the ranks of the pairs' scores. `corrected` adds real results.
    """

    def __init__(self, space: NetworkSpace, pairs: Sequence[Labelled]) -> None:
        self._features = Features(space)
        parents, children, before, after = zip(*pairs, strict=True)
        x = self._features(parents + children)
        self._units = [float(squared_distances(part, part).mean()) or 1.0 for part in x]
        self._proxy = _Process(x, self._units, normal_scores(np.array(before + after)), np.zeros(2 * len(pairs)))
        self._residual: _Process | None = None
        self._centre = 0.0

    def corrected(self, configs: Sequence[Config], scores: np.ndarray) -> Self:
        """A predictor of results like these standardised `scores`. They decide how far it trusts the proxy."""
        x, result = self._features(configs), copy.copy(self)
        proxy, _ = self._proxy(x, np.zeros(len(configs)))
        result._centre = proxy.mean()
        result._residual = _Process(x, self._units, scores - TRUST * (proxy - proxy.mean()), proxy - proxy.mean())
        return result

    def levels(self, configs: Sequence[Config]) -> tuple[np.ndarray, np.ndarray]:
        x = self._features(configs)
        proxy, _ = self._proxy(x, np.zeros(len(configs)))
        if not self._residual:
            return proxy, np.zeros(len(configs))
        mean, deviation = self._residual(x, proxy - self._centre)
        return TRUST * (proxy - self._centre) + mean, deviation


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
