"""Load and check plug-ins. A generator among them draws one graph of operations, and NAGO makes a network of it."""

import dataclasses
import hashlib
import importlib
import importlib.machinery
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeVar

import cloudpickle
import networkx as nx
import numpy as np

from nago.architecture.network import Architecture, checked_shape
from nago.architecture.plan import (
    DOWNSAMPLES,
    JUNCTION,
    MAX_STAGES,
    MEAN,
    MERGES,
    OPERATIONS,
    STEM,
    Frame,
    Node,
    has_separable_form,
    operation,
)
from nago.core import seeds, values
from nago.core.errors import ConfigError, PluginError, show
from nago.core.registry import Registry
from nago.core.sizes import Size
from nago.generators.generator import (
    Generator,
    LimitsLike,
    Skeleton,
    checked_limits,
    checked_max_params,
    checked_ratios,
    default_max_params,
    fit_to_limits,
    generator_record,
    head_width,
)
from nago.generators.graphs import (
    CHECKED_POINTS,
    CHECKED_SEEDS,
    GRAPH_MODELS,
    UNSEEDED,
    GraphModel,
    Range,
    build_model,
    check_graph_model,
    declared_ranges,
    draw_graph,
    points_to_check,
    read_fields,
    sampler_fault,
)
from nago.generators.on_trunk import TrunkGenerator
from nago.generators.plus import PlusGenerator

_Class = TypeVar("_Class", bound=type)
GENERATORS: Registry[type] = Registry(
    "generator", "nago.generators", lambda new, _: sampler_fault(new), reserved="none|[hr]nag(-.*)?"
)
_OPERATION_SIZES = ((8, 8, 8), (32, 16, 7), (13, 27, 2))
"""The inputs, outputs and side at which `check_loaded` tries an operation."""


def register_generator(name: str) -> Callable[[_Class], _Class]:
    """Make a frozen dataclass with `tunable` fields known as the generator `name`.

    Its `sample(rng)` returns an nx.DiGraph. Each node has an `op` and a `stage` from 0, and perhaps `merge`,
    `separable` and `residual`. NAGO adds the stem and the head, takes the mean of several sinks, and fits the widths.
    """
    return GENERATORS.register(name)


def generator_ranges(name: str) -> dict[str, Range]:
    """The searchable fields of a plugged-in generator."""
    return declared_ranges(GENERATORS.get(name))


def _read_node(label: object, attributes: Mapping[str, Any]) -> Node:
    """One node of a user's graph, still without its id, inputs and width."""
    try:
        if missing := [key for key in ("op", "stage") if key not in attributes]:
            raise ConfigError(f"It has no {missing[0]}. Write graph.add_node(label, op=..., stage=...).")
        op = OPERATIONS.resolve(attributes["op"])
        stage = values.integer("Its stage", attributes["stage"], 0, MAX_STAGES - 1)
        merge = str(values.choice("merge", attributes.get("merge", "sum"), (*MERGES, MEAN)))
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
        fields = read_fields(GENERATORS.get(name), values.pairs("fields", self.fields), name, name)
        if not all(isinstance(value, str | int | float | None) for value in fields.values()):
            raise ConfigError(f"The fields of {name} take text, numbers and booleans, but are {show(fields)}.")
        values.settle(
            self,
            name=name,
            fields=fields,
            max_params=checked_max_params(self.max_params),
            channel_ratios=checked_ratios("channel_ratios", self.channel_ratios),
            downsample=values.choice("downsample", self.downsample, DOWNSAMPLES),
            limits=checked_limits(self.limits),
        )
        self._instance()

    def _instance(self) -> GraphModel:
        return build_model(GENERATORS.get(self.name), self.fields, f"Generator {self.name!r}")

    def nodes(self, seed: int) -> list[Node]:
        """The nodes that `seed` gives, without widths. They are drawn twice, to see that the seed fixes them."""
        instance = self._instance()

        def draw(rng: np.random.Generator) -> list[Node]:
            return _lay_out(draw_graph(instance, rng))

        try:
            nodes = draw(seeds.stream(seed, "graph"))
            if nodes != draw(seeds.stream(seed, "graph")):
                raise ConfigError(UNSEEDED)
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


AnyGenerator = Generator | PlusGenerator | TrunkGenerator | PluggedGenerator


def generator_from_dict(record: Mapping[str, Any]) -> AnyGenerator:
    """The generator of any kind whose `to_dict` gave `record`."""
    if "trunk" in record:
        return TrunkGenerator.from_dict(record)
    if "name" in record:
        return PluggedGenerator.from_dict(record)
    return PlusGenerator.from_dict(record) if "stem" in record else Generator.from_dict(record)


def plugin_file(plugin: str | os.PathLike[str]) -> Path | None:
    """The file that `plugin` names, or None if it names an installed module."""
    path = values.path("plugin", plugin)
    if path.suffix == ".py" or os.sep in str(plugin):
        return path
    # A console script does not have the current folder on its import path, as `python` has.
    nearby = Path(f"{str(plugin).replace('.', os.sep)}.py").absolute()
    return nearby if nearby.is_file() else None


def load_plugin(plugin: str | os.PathLike[str]) -> None:
    """Run a Python file, or import a module, so that the classes in it register themselves."""
    path = plugin_file(plugin)
    if path and not (path.is_file() and path.suffix == ".py"):
        raise PluginError(f"The plug-in {path} is not an existing .py file. Check the path.")
    try:
        if path is None:
            importlib.import_module(str(plugin))
            return
        name = f"nago_plugin_{hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:12]}"
        module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, None))
        module.__file__ = str(path)
        sys.modules[name] = module  # Dataclasses look their module up.
        cloudpickle.register_pickle_by_value(module)  # A worker cannot import it.
        exec(compile(path.read_bytes(), path, "exec"), vars(module))  # Unlike an import, this writes no __pycache__.
    except Exception as error:
        raise PluginError(f"The plug-in {plugin} failed to load: {type(error).__name__}: {error}") from error


def _check_operation(name: str) -> None:
    for inputs, outputs, side in _OPERATION_SIZES:
        for layer in operation(name).layers(inputs, outputs, False):
            layer.costs(outputs, (side, side))


def check_generator(name: str, spans: Mapping[str, Range], points: int) -> None:
    """Raise a PluginError unless a generator gives usable graphs at the corners of `spans` and at `points` inside.

    A pinned field is a Range with one choice.
    """
    for point in points_to_check(spans, points):
        generator = PluggedGenerator(name, point)
        for seed in range(CHECKED_SEEDS):
            generator.nodes(seed)


def check_loaded() -> list[dict[str, Any]]:
    """A row for each loaded graph model, operation and generator of the user's, once it has passed its check."""
    rows = []
    for registry in GRAPH_MODELS, OPERATIONS, GENERATORS:
        for name in registry.plugged_in():
            entry: Any = registry.get(name)
            spans = {} if registry is OPERATIONS else declared_ranges(entry)
            if registry is OPERATIONS:
                _check_operation(name)
            elif registry is GENERATORS:
                check_generator(name, spans, CHECKED_POINTS)
            else:
                check_graph_model(name)
            summary = inspect.cleandoc(entry.__doc__ or "").partition("\n")[0]
            shown = {key: str(span) for key, span in spans.items()}
            rows.append({"kind": registry.kind, "name": name, "ranges": shown, "summary": summary})
    return rows
