"""Predict what an edit gains.

A predictor gives each network a level, and the gain of an edit is the difference of two levels. So gains add up along a
path and cancel around a cycle.
"""

import copy
from collections.abc import Sequence
from typing import Self

import numpy as np
from scipy import linalg, sparse

from nago.refinement.evidence import fit_noise
from nago.refinement.features import Features, products, squared_distances
from nago.refinement.refiner import normal_scores
from nago.refinement.space import NetworkSpace
from nago.trial import Config

Labelled = tuple[Config, Config, float, float]
"""A parent, a child one edit away, and the score of each. Higher is better."""
LENGTHS, NOISES = (2.0, 8.0), np.geomspace(1e-3, 1, 7)
_RIDGE = 0.1
TRUST, DOUBT = 0.5, 0.3
"""The prior mean and variance of what a standard deviation of the proxy is worth in results."""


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
