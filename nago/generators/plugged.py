"""Generators from plug-ins: a class draws one graph of operations, and NAGO makes a network of it."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import networkx as nx
import numpy as np

from nago import seeds, values
from nago.architecture import Architecture, Node
from nago.architecture import nodes as terms
from nago.architecture.frame import Frame
from nago.architecture.network import checked_shape
from nago.architecture.nodes import JUNCTION, MEAN, STEM
from nago.errors import ConfigError, PluginError, show
from nago.generators import registry
from nago.generators.dags import draw_graph
from nago.generators.generator import (
    Generator,
    checked_max_params,
    checked_ratios,
    default_max_params,
    generator_record,
)
from nago.generators.limits import LimitsLike, checked_limits, fit_to_limits
from nago.generators.plus import PlusGenerator
from nago.generators.registry import Range
from nago.generators.widths import Skeleton, head_width
from nago.operations.table import OPERATIONS, has_separable_form
from nago.registry import Registry
from nago.sizes import Size

_Class = TypeVar("_Class", bound=type)
GENERATORS: Registry[type] = Registry(
    "generator", "nago.generators", lambda new, _: registry.sampler_fault(new), reserved="none|[hr]nag(-.*)?"
)


def register_generator(name: str) -> Callable[[_Class], _Class]:
    """Make a frozen dataclass with `tunable` fields known as the generator `name`.

    Its `sample(rng)` returns an nx.DiGraph. Each node has an `op` and a `stage` from 0, and perhaps `merge`,
    `separable` and `residual`. NAGO adds the stem and the head, takes the mean of several sinks, and fits the widths.
    """
    return GENERATORS.register(name)


def generator_names() -> list[str]:
    """The generators that are registered, and those that installed packages offer."""
    return GENERATORS.names()


def generator_ranges(name: str) -> dict[str, Range]:
    """The searchable fields of a plugged-in generator."""
    return registry.ranges(GENERATORS.get(name))


def _read_node(label: object, attributes: Mapping[str, Any]) -> Node:
    """One node of a user's graph, still without its id, inputs and width."""
    try:
        if missing := [key for key in ("op", "stage") if key not in attributes]:
            raise ConfigError(f"It has no {missing[0]}. Write graph.add_node(label, op=..., stage=...).")
        op = OPERATIONS.resolve(attributes["op"])
        stage = values.integer("Its stage", attributes["stage"], 0, terms.MAX_STAGES - 1)
        merge = str(values.choice("merge", attributes.get("merge", "sum"), (*terms.MERGES, MEAN)))
        separable = values.boolean("separable", str(attributes.get("separable", False))) and has_separable_form(op)
        residual = values.boolean("residual", str(attributes.get("residual", False)))
    except ConfigError as error:
        raise ConfigError(f"returned an unusable node {show(label)}. {error}") from None
    return Node(0, op, (), 0, stage, merge=merge, separable=separable, residual=residual)


def _lay_out(graph: nx.Graph) -> list[Node]:
    """The nodes in running order: stage by stage, and otherwise by their labels. The last is the output."""
    if not graph.is_directed():
        raise ConfigError("returned an undirected graph. sample(rng) must return an nx.DiGraph.")
    read = {label: _read_node(label, attributes) for label, attributes in graph.nodes.items()}
    for source, target in graph.edges():
        if read[source].stage > read[target].stage:
            raise ConfigError(
                f"returned the edge {show(source)} -> {show(target)}, whose stage falls. It may only rise."
            )
    try:
        labels = sorted(graph)
    except TypeError:
        labels = list(graph)
    ranks = {label: (read[label].stage, rank) for rank, label in enumerate(labels)}
    ids = {label: id for id, label in enumerate(nx.lexicographical_topological_sort(graph, ranks.get), 1)}
    nodes = []
    for label, id in ids.items():
        inputs = tuple(sorted(ids[source] for source in graph.predecessors(label))) or (STEM,)
        merge = read[label].merge if len(inputs) > 1 else "sum"
        nodes.append(dataclasses.replace(read[label], id=id, inputs=inputs, merge=merge, cell=id, block=0))
    sinks = tuple(id for label, id in ids.items() if not graph.out_degree(label))
    if len(sinks) > 1:
        nodes.append(Node(len(nodes) + 1, JUNCTION, sinks, 0, nodes[-1].stage, merge=MEAN))
    return nodes


@dataclass(frozen=True)
class PluggedGenerator:
    """The generator that is registered as `name`, with values for its `fields`. It samples as a `Generator` does.

    The other arguments are as there. Ratios beyond a network's last stage are left out.
    """

    name: str
    fields: Mapping[str, Any] = dataclasses.field(hash=False)
    max_params: float | None = None
    channel_ratios: Sequence[float] = ()
    downsample: str = "pool"
    limits: LimitsLike = ()

    def __post_init__(self) -> None:
        name = GENERATORS.resolve(self.name)
        fields = registry.read_fields(GENERATORS.get(name), values.pairs("fields", self.fields), name, name)
        if not all(isinstance(value, str | int | float | None) for value in fields.values()):
            raise ConfigError(f"The fields of {name} take text, numbers and booleans, but are {show(fields)}.")
        values.settle(
            self,
            name=name,
            fields=fields,
            max_params=checked_max_params(self.max_params),
            channel_ratios=checked_ratios("channel_ratios", self.channel_ratios),
            downsample=values.choice("downsample", self.downsample, terms.DOWNSAMPLES),
            limits=checked_limits(self.limits),
        )
        self._instance()

    def _instance(self) -> registry.GraphModel:
        return registry.build_model(GENERATORS.get(self.name), self.fields, f"Generator {self.name!r}")

    def nodes(self, seed: int) -> list[Node]:
        """The nodes that `seed` gives, without widths. They are drawn twice, to see that the seed fixes them."""
        instance = self._instance()

        def draw(rng: np.random.Generator) -> list[Node]:
            return _lay_out(draw_graph(instance, rng))

        try:
            nodes = draw(seeds.stream(seed, "graph"))
            if nodes != draw(seeds.stream(seed, "graph")):
                raise ConfigError(registry.UNSEEDED)
        except ConfigError as error:
            raise PluginError(f"Generator {self.name!r}, as {show(instance)}, {error}") from error.__cause__
        return nodes

    def sample(
        self, seed: int = 0, image_size: Size = 32, channels: int = 3, classes: int = 10, *, limits: LimitsLike = None
    ) -> Architecture:
        """Draw one network, as wide as `max_params` and the limits allow."""
        if limits:
            limited = dataclasses.replace(self, limits=checked_limits(self.limits, limits))
            return limited.sample(seed, image_size, channels, classes)
        seed = values.seed(seed)
        shape = checked_shape(image_size, channels, classes)
        nodes = self.nodes(seed)
        stages = nodes[-1].stage + 1
        ratios = self.channel_ratios or [2.0**stage for stage in range(stages)]
        if len(ratios) < stages:
            raise ConfigError(
                f"{self.name} drew {stages} stages, but channel_ratios has {len(ratios)}. Give one a stage."
            )
        limit = int(self.max_params or default_max_params(shape["image_size"]))
        aux_input = next(node for node in nodes if node.stage == stages - 1).inputs[-1]
        frame = Frame(**shape, head_width=head_width(limit, shape["classes"]), downsample=self.downsample)
        skeleton = Skeleton(frame, nodes[-1].id, aux_input, nodes)
        widths = skeleton.widest(ratios[:stages], limit)
        arch = skeleton.architecture(widths, {"generator": self.to_dict(), "seed": seed})
        return fit_to_limits(arch, dict(checked_limits(self.limits)))

    def to_dict(self) -> dict[str, Any]:
        """The JSON form, which `from_dict` reads."""
        return generator_record(self) | {"fields": dict(self.fields)}

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> Self:
        return cls(**values.keywords("generator setting", record, [spec.name for spec in dataclasses.fields(cls)]))


AnyGenerator = Generator | PlusGenerator | PluggedGenerator


def generator_from_dict(record: Mapping[str, Any]) -> AnyGenerator:
    """The generator of any kind whose `to_dict` gave `record`."""
    if "name" in record:
        return PluggedGenerator.from_dict(record)
    return PlusGenerator.from_dict(record) if "stem" in record else Generator.from_dict(record)
