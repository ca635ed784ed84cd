"""Networks as sparse vectors of whole numbers, whose distances are therefore exact in any order of summing."""

import functools
import json
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence

import numpy as np
from scipy import sparse

from nago.refinement.space import Graph, NetworkSpace
from nago.trial import Config

_REMEMBERED = 2**15
Vector = tuple[np.ndarray, np.ndarray]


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
