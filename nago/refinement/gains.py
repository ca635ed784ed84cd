"""Estimate what edits gain from noisy trials, by Bayesian linear regression on the traits of networks.

One trial says little about one edit. But edits share traits, so that each trial says something about many.
"""

import math
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence

import numpy as np
from scipy import linalg

from nago.architecture import Architecture
from nago.architecture.nodes import JUNCTION, STEM
from nago.refinement.edits import WIDTH_FACTOR, op_name
from nago.refinement.evidence import fit_noise
from nago.refinement.moves import NODES_PER_EDIT

Traits = Mapping[Hashable, float]
"""Each is scaled so that its weight has the variance 1 before any result."""
NOISES = np.geomspace(1, 30, 6)
"""The variances of a result that are tried, in the same unit."""
LEVEL = 30.0
"""The value of a trait that stands for a free constant."""
TO_LEARN = "operations to learn from scratch"
"""Each slows a training down. A trial that starts from its parent's weights does not feel that."""


def traits_of(arch: Architecture) -> dict[Hashable, float]:
    """Counts of operations, merges and edges; the lengths of paths; and the logarithms of the widths."""
    counts = Counter[Hashable]()
    longest, shortest = {STEM: 0}, {STEM: 0}
    for node in arch.nodes:
        is_operation = node.op != JUNCTION
        longest[node.id] = is_operation + max(longest[id] for id in node.inputs)
        shortest[node.id] = is_operation + min(shortest[id] for id in node.inputs)
        if is_operation:
            counts.update([("op", op_name(node)), ("op", op_name(node), node.stage), ("operations", node.stage)])
            counts.update({"separable": int(node.separable), TO_LEARN: 1})
        if len(node.inputs) > 1:
            counts["merge", node.merge] += 1
            counts["edges"] += len(node.inputs) - 1
    counts.update({"longest path": longest[arch.output], "shortest path": shortest[arch.output]})
    found: dict[Hashable, float] = {name: float(count) for name, count in counts.items()}
    return found | {("width", stage): math.log(width, WIDTH_FACTOR) for stage, width in enumerate(arch.widths)}


def relative(traits: Traits, base: Architecture) -> dict[Hashable, float]:
    """Counts in units of a move of `base`, which in a large network has many edits."""
    edits = max(1, len(base.nodes) // NODES_PER_EDIT)
    return {name: x if isinstance(name, tuple) and name[0] == "width" else x / edits for name, x in traits.items()}


def difference(first: Traits, second: Traits) -> dict[Hashable, float]:
    return {name: first.get(name, 0) - second.get(name, 0) for name in {**first, **second}}


class Regression:
    """Of `scores` on `rows`, with the noise that explains them best. `prior` has the weights' means that are not 0."""

    def __init__(self, rows: Sequence[Traits], scores: Sequence[float], prior: Traits) -> None:
        self._prior = prior
        self._columns = {name: index for index, name in enumerate({name: 0 for row in rows for name in row})}
        self._x = self._matrix(rows)
        spectrum, axes = linalg.eigh(self._x @ self._x.T, driver="evd")
        along = axes.T @ (np.asarray(scores, float) - self._expected(rows))
        _, self._scale, noise = fit_noise(spectrum, along, NOISES, 1e-18)
        total = spectrum.clip(0) + noise
        self._whiten = axes / np.sqrt(total)
        self._along = along / np.sqrt(total)

    def _expected(self, rows: Sequence[Traits]) -> np.ndarray:
        return np.array([sum(row.get(name, 0) * weight for name, weight in self._prior.items()) for row in rows])

    def _matrix(self, rows: Sequence[Traits]) -> np.ndarray:
        matrix = np.zeros((len(rows), len(self._columns)))
        for index, row in enumerate(rows):
            for name in row.keys() & self._columns.keys():
                matrix[index, self._columns[name]] = row[name]
        return matrix

    def __call__(self, rows: Sequence[Traits]) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the deviation of each row's score, without the noise."""
        explained = self._matrix(rows) @ self._x.T @ self._whiten
        variance = np.array([sum(x**2 for x in row.values()) for row in rows]) - np.square(explained).sum(1)
        return self._expected(rows) + explained @ self._along, np.sqrt(self._scale * variance.clip(0))
