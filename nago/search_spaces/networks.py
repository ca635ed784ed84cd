"""Domains whose configs are single networks: the interface, a generator's samples, and an architecture's variants."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import ConfigSpace as CS
import numpy as np

from nago.architecture.network import Architecture, checked_shape
from nago.architecture.plan import JUNCTION, MAX_STAGES, MEAN, MERGES, OPERATIONS, PAPER_OPERATIONS
from nago.core import seeds
from nago.core.trial import Config, config_key
from nago.generators.edits import (
    KINDS,
    Draft,
    Edit,
    apply_edits,
    offered_operations,
    op_name,
    parameter_limit,
    with_separable_forms,
)
from nago.generators.plugins import PluggedGenerator, generator_from_dict
from nago.search_spaces.domain import SearchSpace

if TYPE_CHECKING:
    from torch import nn

_CHUNK_NODES = 4_096
NEIGHBOURS = 48
"""Edits drawn for each network. One of 1,000 operations has about 20,000."""
MOST_EDITS = 32
_MERGES = ("none", *MERGES, MEAN)
_SAMPLE_WEIGHT = 4  # In the encoding, two samples lie as far apart as 16 changed operations.


class Graph(NamedTuple):
    """`labels` is (nodes, fields), with indices into the space's `fields`. `edges` is (edges, 2), low to high."""

    labels: np.ndarray
    edges: np.ndarray


class Batch(NamedTuple):
    """Several graphs as one, in their order. `sizes` has each one's number of nodes."""

    labels: np.ndarray
    edges: np.ndarray
    sizes: np.ndarray

    @classmethod
    def of(cls, graphs: Sequence[Graph]) -> Self:
        sizes = np.array([len(graph.labels) for graph in graphs])
        shifts = np.repeat(sizes.cumsum() - sizes, [len(graph.edges) for graph in graphs])
        labels, edges = map(np.concatenate, zip(*graphs, strict=True))
        return cls(labels, edges + shifts[:, None], sizes)


class NetworkSpace(SearchSpace, ABC):
    """arch2vec picks from a *pool* of `size` networks. Delta-NAS starts in it, and edits may lead beyond it.

    `fields` names the values of each label of a node. Spaces with the same fields can share an encoder.
    """

    fields: Mapping[str, tuple[str, ...]]
    structure = "single networks"
    default_method = "delta-nas"

    def __init__(self, configuration_space: CS.ConfigurationSpace, size: int) -> None:
        super().__init__(configuration_space)
        self.size = size
        self.embeddings: dict[str, np.ndarray] = {}
        """The pool's embeddings by the fingerprint of their encoder, which searches of one process share."""

    @abstractmethod
    def member(self, index: int) -> Config:
        """A network of the pool."""

    @abstractmethod
    def identity(self, config: Config) -> Hashable:
        """The same for configs that are one network: its index if it is in the pool."""

    @abstractmethod
    def graph(self, config: Config) -> Graph: ...

    @abstractmethod
    def encoding(self, config: Config) -> Mapping[str, int]:
        """A sparse vector, with an entry for each choice at each position. An edit changes one or two entries."""

    @abstractmethod
    def neighbours(self, config: Config) -> list[Config]:
        """Other networks that are one edit away. The same config always gives the same ones."""

    @abstractmethod
    def model(self, config: Config) -> tuple["nn.Module", tuple[int, ...]]:
        """The network to compute a proxy on, and the shape of one input."""

    @cached_property
    def distinct(self) -> np.ndarray:
        """Marks the members of the pool that repeat no earlier one."""
        return np.ones(self.size, bool)

    def member_graph(self, index: int) -> Graph:
        return self.graph(self.member(index))

    @cached_property
    def batches(self) -> list[Batch]:
        """The whole pool, in order."""
        step, indices = max(1, _CHUNK_NODES // len(self.member_graph(self.size - 1).labels)), range(self.size)
        return [Batch.of(list(map(self.member_graph, indices[start : start + step]))) for start in indices[::step]]

    def proxy(self, name: str, config: Config) -> float:
        """A zero-cost proxy's score. Higher is better."""
        from nago.models.proxies import score

        return score(name, lambda: self.model(config))

    def sample(self, rng: np.random.Generator) -> Config:
        return self.member(int(rng.integers(self.size)))

    def mutate(self, config: Config, rng: np.random.Generator) -> Config:
        found = self.neighbours(config)
        return found[int(rng.integers(len(found)))] if found else config


class GeneratedNetworks(NetworkSpace):
    """A config is `{"sample": 3, "edits": ["op 7 conv5x5"]}`. Its edits apply in their order.

    `record` has the `pool`'s size, a `seed` and `max_params`. With a `generator` and a `shape`, the pool is its
    samples. With an `architecture`, which is sample 0, the pool is that and variants with a few random edits.
    `operations` are those that edits may choose. A record without them has the paper's.
    """

    other_keys = ("edits",)
    can_inherit = True

    def __init__(self, record: Mapping[str, Any]) -> None:
        self.record = dict(record)
        self.operations = tuple(record.get("operations", PAPER_OPERATIONS))
        self._seed = record["seed"]
        self._ops = with_separable_forms(self.operations)
        labels = ("stem", JUNCTION, *self._ops, "sep_conv1x1")
        self.fields = {"op": labels, "merge": _MERGES, "stage": tuple(map(str, range(MAX_STAGES)))}
        samples = 1 if "architecture" in record else record["pool"]
        key = CS.Integer("sample", (0, samples - 1)) if samples > 1 else CS.Constant("sample", 0)
        space = CS.ConfigurationSpace()
        space.add(key)
        super().__init__(space, record["pool"])
        self.base = functools.lru_cache(256)(self._draw)
        """The unedited network of a sample."""
        self._variant = functools.cache(self._vary)

    @classmethod
    def new(cls, record: Mapping[str, Any], operations: Iterable[str] = ()) -> Self:
        """The space of a new refinement. Its record lists the paper's operations, the start's, and `operations`."""
        if "architecture" in record:
            used = {node["op"] for node in record["architecture"]["nodes"]}
        elif isinstance(generator := generator_from_dict(record["generator"]), PluggedGenerator):
            pool = (generator.nodes(seeds.derive(record["seed"], sample)) for sample in range(record["pool"]))
            used = {node.op for nodes in pool for node in nodes}
        else:
            used = set(generator.to_dict()["ops"])
        used.update(map(OPERATIONS.resolve, operations))
        return cls(dict(record) | {"operations": offered_operations(used)})

    @functools.cached_property
    def _given(self) -> Architecture | None:
        """Read on first use, since it may need a plug-in that reading a study's results does not."""
        return Architecture.from_dict(self.record["architecture"]) if "architecture" in self.record else None

    @property
    def shape(self) -> dict[str, Any]:
        source = self.record.get("architecture") or self.record["shape"]
        return checked_shape(source["image_size"], source["channels"], source["classes"])

    @property
    def starts(self) -> list[Config]:
        """The given architecture is trained first, so that the result can be compared with it."""
        return [self.member(0)] if self._given else []

    def _draw(self, sample: int) -> Architecture:
        if self._given:
            return self._given
        return generator_from_dict(self.record["generator"]).sample(seeds.derive(self._seed, sample), **self.shape)

    def _draft(self, config: Config) -> Draft:
        return Draft(self.base(config["sample"]), map(Edit.of, config["edits"]))

    def architecture(self, config: Config) -> Architecture:
        base = self.base(config["sample"])
        if not config["edits"] and base.params <= parameter_limit(base, self.record["max_params"]):
            return base
        return apply_edits(base, config["edits"], self.record["max_params"])

    def _net_change(self, sample: int, draft: Draft, touched: Iterable[int]) -> Config:
        """What sets the `touched` nodes of `draft` apart from those of the sample."""
        edits, nodes = [], self.base(sample).nodes
        for id in set(touched):
            old, new = nodes[draft.positions[id] - 1], draft.nodes[id]
            edits += [Edit("add", id, source) for source in new.inputs if source not in old.inputs]
            edits += [Edit("remove", id, source) for source in old.inputs if source not in new.inputs]
            edits += [Edit("op", id, op_name(new))] if op_name(new) != op_name(old) else []
            edits += [Edit("merge", id, new.merge)] if new.merge != old.merge and len(new.inputs) > 1 else []
        edits.sort(key=lambda edit: (KINDS.index(edit.kind), edit))
        return {"sample": sample, "edits": list(map(str, edits))}

    def _random_edit(self, draft: Draft, rng: np.random.Generator) -> Edit | None:
        """Each kind is tried equally often, at any node."""
        ids = list(draft.nodes)
        for _ in range(100):
            if options := draft.edits_at(ids[rng.integers(len(ids))], KINDS[rng.integers(len(KINDS))], self._ops):
                return options[int(rng.integers(len(options)))]
        return None

    def _vary(self, index: int) -> Config:
        draft, touched, rng = Draft(self.base(0)), [], seeds.stream(self._seed, "variant", index)
        most = min(max(4, len(draft.nodes) // 4), MOST_EDITS)
        for _ in range(rng.integers(1, most + 1) if index else 0):
            if edit := self._random_edit(draft, rng):
                draft.apply(edit)
                touched.append(edit.node)
        return self._net_change(0, draft, touched)

    def member(self, index: int) -> Config:
        return self._variant(index) if self._given else {"sample": index, "edits": []}

    @functools.cached_property
    def _indices(self) -> dict[str, int]:
        return {config_key(self.member(index)): index for index in reversed(range(self.size))}

    @functools.cached_property
    def distinct(self) -> np.ndarray:
        return np.isin(np.arange(self.size), list(self._indices.values()))

    def identity(self, config: Config) -> Hashable:
        return self._indices.get(key := config_key(config), key)

    def graph(self, config: Config) -> Graph:
        draft = self._draft(config)
        nodes = draft.nodes.values()
        at = draft.positions
        ops = self.fields["op"]
        labels = [
            (ops.index(op_name(node)), _MERGES.index(node.merge) if len(node.inputs) > 1 else 0, node.stage)
            for node in nodes
        ]
        edges = [(at[source], at[node.id]) for node in nodes for source in node.inputs]
        return Graph(np.array([(0, 0, 0), *labels]), np.array(edges))

    def encoding(self, config: Config) -> Mapping[str, int]:
        """Relative to the sample, so that its length follows the edits and not the network."""
        sample, nodes = config["sample"], {node.id: node for node in self.base(config["sample"]).nodes}
        entries = {f"{sample}": _SAMPLE_WEIGHT}
        for edit in map(Edit.of, config["edits"]):
            place = f"{sample} {edit.node}"
            entries[f"{place} {edit.value}"] = -1 if edit.kind == "remove" else 1
            if edit.kind in ("op", "merge"):
                entries[f"{place} {op_name(nodes[edit.node]) if edit.kind == 'op' else nodes[edit.node].merge}"] = -1
        return entries

    def neighbours(self, config: Config) -> list[Config]:
        draft, rng = self._draft(config), seeds.stream(self._seed, config_key(config))
        touched, found = [Edit.of(edit).node for edit in config["edits"]], []
        for edit in sorted(set(filter(None, (self._random_edit(draft, rng) for _ in range(NEIGHBOURS))))):
            with draft.trying(edit):
                found.append(self._net_change(config["sample"], draft, [*touched, edit.node]))
        return found

    def model(self, config: Config) -> tuple["nn.Module", tuple[int, ...]]:
        from nago.models.proxies import for_proxies

        return for_proxies(self.architecture(config))
