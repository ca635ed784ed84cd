"""Graph models: how one declares its search ranges, the built-in ones, and how a draw becomes a connected DAG.

The declared ranges bound a search. By hand, any valid value may be given.
"""

import dataclasses
import itertools
import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import MISSING, dataclass
from typing import Any, Protocol, TypeVar

import networkx as nx
import numpy as np

from nago.core import values
from nago.core.errors import ConfigError, PluginError, show
from nago.core.registry import Registry

UNSEEDED = "gave two different graphs for one seed. Take all randomness from rng, and pass it to NetworkX as seed=rng."
_Class = TypeVar("_Class", bound=type)
MAX_GRAPH_NODES = 1_000
DRAWS = 10
"""How often a disconnected graph is drawn before its components are joined."""
_CORNERS = 64
CHECKED_SEEDS = 3
CHECKED_POINTS = 50


class GraphModel(Protocol):
    """A frozen dataclass that draws graphs. All of its randomness comes from `rng`."""

    def sample(self, rng: np.random.Generator) -> nx.Graph: ...


@dataclass(frozen=True)
class Range:
    """The values that a search may give one setting: `choices`, or else `low` to `high` inclusive."""

    low: float = 0
    high: float = 0
    integer: bool = False
    log: bool = False
    choices: tuple[Any, ...] = ()

    def __str__(self) -> str:
        return ",".join(map(str, self.choices)) or f"{self.low:g}..{self.high:g}"

    def read(self, name: str, value: object) -> Any:
        """`value`, which may be text, as this kind of setting. A number may lie outside the range."""
        if not self.choices:
            return (values.integer if self.integer else values.number)(name, value)
        names = {str(choice): choice for choice in self.choices}
        return names[values.choice(name, str(value) if isinstance(value, int | float) else value, names)]


def tunable(
    low: float | None = None,
    high: float | None = None,
    *,
    log: bool = False,
    choices: Sequence[Any] = (),
    default: Any = MISSING,
) -> Any:
    """Declare a field of a graph model or generator as searchable, from `low` to `high` inclusive or among `choices`.

    The field's annotation, `int` or `float`, decides whether the numbers are whole.
    """
    if choices and low is None and high is None:
        if not all(isinstance(choice, str | int | float) for choice in choices):
            raise PluginError(f"tunable takes text, numbers and booleans as choices, but got {show(choices)}.")
        span = Range(choices=tuple(choices))
    elif choices or low is None or high is None or not low <= high or (log and low <= 0):
        raise PluginError(
            f"tunable needs either choices or low <= high, with low above 0 for log=True, but got {low} and {high}."
        )
    else:
        span = Range(low, high, isinstance(low, int) and isinstance(high, int), log)
    return dataclasses.field(default=default, metadata={"range": span})


def _annotation(spec: dataclasses.Field[Any]) -> str:
    return getattr(spec.type, "__name__", str(spec.type))


def declared_ranges(model: type) -> dict[str, Range]:
    """The searchable fields of a graph model."""
    return {
        spec.name: dataclasses.replace(span, integer={"int": True, "float": False}.get(_annotation(spec), span.integer))
        for spec in dataclasses.fields(model)
        if (span := spec.metadata.get("range"))
    }


def sampler_fault(new: type) -> str | None:
    """What keeps a class from being a graph model or a generator."""
    if "__dataclass_fields__" not in vars(new) or not vars(new)["__dataclass_params__"].frozen:
        return "must be frozen. Put @dataclass(frozen=True) directly above the class."
    if not callable(getattr(new, "sample", None)):
        return "needs a method sample(self, rng) that returns a networkx graph."
    return None


def _admit(model: type, name: str) -> str | None:
    if fault := sampler_fault(model):
        return fault
    if any(spec.name in ("model", "merge") for spec in dataclasses.fields(model)):
        return "may not have a field called 'model' or 'merge'. Rename it."
    model._nago_name = name  # type: ignore[attr-defined]
    return None


GRAPH_MODELS: Registry[type] = Registry("graph model", "nago.graph_models", _admit)


graph_model = GRAPH_MODELS.get


graph_model_names = GRAPH_MODELS.names


plugged_in = GRAPH_MODELS.plugged_in


def register_graph_model(name: str) -> Callable[[_Class], _Class]:
    """Make a graph model known as `name` to flags, YAML files and search spaces."""
    return GRAPH_MODELS.register(name)


def graph_model_name(model: type) -> str:
    """The registered name, or the class's own for a model that is only used from Python."""
    return str(vars(model).get("_nago_name", model.__qualname__))


def split_spec(level: str, spec: object) -> tuple[type, dict[str, Any]]:
    """The class and the given fields of `ws:n=8,k=5`, of `{"model": "ws", "n": 8}`, of a class or of an instance."""
    if isinstance(spec, type):
        return graph_model(graph_model_name(spec)), {}
    if dataclasses.is_dataclass(spec):
        return graph_model(graph_model_name(type(spec))), dataclasses.asdict(spec)  # type: ignore[arg-type]
    if isinstance(spec, Mapping) and "model" in spec:
        name, given = spec["model"], {key: value for key, value in spec.items() if key != "model"}
    elif isinstance(spec, str):
        name, _, text = spec.partition(":")
        given = values.pairs(level, text) if text.strip() else {}
    else:
        raise ConfigError(f"{level} must be a graph model such as ws:n=8,k=5,p=0.6, but is {show(spec)}.")
    model = graph_model(name)
    return model, read_fields(model, given, graph_model_name(model), level)


def read_fields(model: type, given: Mapping[str, Any], name: str, prefix: str) -> dict[str, Any]:
    """`given` with the spellings and types of the fields of `model`. Messages call each `prefix_field`."""
    spelled = values.keywords(f"field of {name}", given, [field.name for field in dataclasses.fields(model)])
    return {key: read_field(model, key, value, f"{prefix}_{key}") for key, value in spelled.items()}


def read_field(model: type, field: str, value: object, label: str) -> Any:
    """`value`, which may be text, as the type that the field declares."""
    if span := declared_ranges(model).get(field):
        return span.read(label, value)
    readers: dict[str, Callable[[str, object], object]] = {
        "int": values.integer,
        "float": values.number,
        "bool": values.boolean,
    }
    reader = readers.get(next(_annotation(spec) for spec in dataclasses.fields(model) if spec.name == field))
    return reader(label, value) if reader else value


def required(model: type) -> list[str]:
    """The fields that have no default."""
    specs = dataclasses.fields(model)
    return [spec.name for spec in specs if spec.init and spec.default is MISSING and spec.default_factory is MISSING]


def build_model(model: type, given: Mapping[str, Any], label: str = "") -> GraphModel:
    """An instance of a graph model, or of the generator that `label` names in messages."""
    name = graph_model_name(model)
    form = "" if label else f"{name}:"
    label = label or f"Graph model {name!r}"
    if missing := [field for field in required(model) if field not in given]:
        raise ConfigError(f"{label} lacks {', '.join(missing)}. Write {form}{missing[0]}=VALUE.")
    try:
        built: GraphModel = model(**given)
    except ConfigError:
        raise
    except Exception as error:
        raise PluginError(f"{label} refused {show(dict(given))}: {error!r}.") from error
    return built


def describe_model(model: GraphModel) -> dict[str, Any]:
    """The JSON form that `split_spec` reads. A field that JSON cannot hold is noted as text."""
    given: Sequence[Any] = dataclasses.fields(model) if dataclasses.is_dataclass(model) else []
    entries = {spec.name: getattr(model, spec.name) for spec in given if spec.init}
    return {"model": graph_model_name(type(model))} | {key: _plain(value) for key, value in entries.items()}


def _plain(value: object) -> object:
    value = value.item() if isinstance(value, np.generic) else value
    return value if value is None or isinstance(value, str | int | float) else show(value)


def _size(name: str, n: object) -> int:
    return values.integer(f"n of {name}", n, 1, MAX_GRAPH_NODES)


def _seed(rng: np.random.Generator) -> random.Random:
    """NetworkX is several times faster on Python's generator than on NumPy's."""
    return random.Random(int(rng.integers(2**63)))


@register_graph_model("ws")
@dataclass(frozen=True)
class WS:
    """Watts-Strogatz: a ring of `n` nodes, each joined to its `k` nearest, with edges rewired with chance `p`.

    `k` is clamped to `n - 1`, and an odd `k` acts as `k - 1`, as in NetworkX.
    """

    n: int = tunable(3, 10)
    k: int = tunable(2, 5)
    p: float = tunable(0.1, 0.9)

    def __post_init__(self) -> None:
        k, p = values.integer("k of ws", self.k, 0), values.number("p of ws", self.p, 0, 1)
        values.settle(self, n=_size("ws", self.n), k=k, p=p)

    def sample(self, rng: np.random.Generator) -> nx.Graph:
        return nx.watts_strogatz_graph(self.n, min(self.k, self.n - 1), self.p, seed=_seed(rng))


@register_graph_model("er")
@dataclass(frozen=True)
class ER:
    """Erdős-Rényi: each pair of `n` nodes is joined with chance `p`."""

    n: int = tunable(1, 10)
    p: float = tunable(0.1, 0.9)

    def __post_init__(self) -> None:
        values.settle(self, n=_size("er", self.n), p=values.number("p of er", self.p, 0, 1))

    def sample(self, rng: np.random.Generator) -> nx.Graph:
        return nx.gnp_random_graph(self.n, self.p, seed=_seed(rng))


@register_graph_model("ba")
@dataclass(frozen=True)
class BA:
    """Barabási-Albert: each of `n` nodes joins `m` earlier ones, and prefers those with many edges.

    `m` is clamped to `n - 1`.
    """

    n: int = tunable(3, 10)
    m: int = tunable(1, 4)

    def __post_init__(self) -> None:
        values.settle(self, n=_size("ba", self.n), m=values.integer("m of ba", self.m, 1))

    def sample(self, rng: np.random.Generator) -> nx.Graph:
        if self.n == 1:
            return nx.empty_graph(1)
        return nx.barabasi_albert_graph(self.n, min(self.m, self.n - 1), seed=_seed(rng))


@register_graph_model("chain")
@dataclass(frozen=True)
class Chain:
    """A row of `n` nodes."""

    n: int = tunable(1, 10)

    def __post_init__(self) -> None:
        values.settle(self, n=_size("chain", self.n))

    def sample(self, rng: np.random.Generator) -> nx.Graph:
        return nx.path_graph(self.n)


@register_graph_model("complete")
@dataclass(frozen=True)
class Complete:
    """Each of `n` nodes feeds every later one."""

    n: int = tunable(1, 10)

    def __post_init__(self) -> None:
        values.settle(self, n=_size("complete", self.n))

    def sample(self, rng: np.random.Generator) -> nx.Graph:
        return nx.complete_graph(self.n)


def draw_graph(model: GraphModel, rng: np.random.Generator) -> nx.Graph:
    """What a graph model or generator draws. A ConfigError holds the rest of a sentence about it."""
    try:
        graph = model.sample(rng)
    except Exception as error:
        raise ConfigError(f"raised {error!r} in sample(rng).") from error
    if not isinstance(graph, nx.Graph):
        raise ConfigError(f"returned {show(graph)}. sample(rng) must return a networkx graph.")
    if not 1 <= len(graph) <= MAX_GRAPH_NODES:
        raise ConfigError(f"returned {len(graph):,} nodes. A graph needs 1 to {MAX_GRAPH_NODES:,}.")
    if nx.number_of_selfloops(graph):
        node = show(next(nx.nodes_with_selfloops(graph)))
        raise ConfigError(f"returned a self-loop, a cycle of one edge, at node {node}. Remove it.")
    if graph.is_directed() and not nx.is_directed_acyclic_graph(graph):
        cycle = [edge[0] for edge in nx.find_cycle(graph)]
        raise ConfigError(f"returned a directed graph with a cycle through {show(cycle)}. Remove an edge of it.")
    return graph


def _draw(model: GraphModel, rng: np.random.Generator) -> nx.Graph:
    def fault(text: object) -> PluginError:
        return PluginError(f"Graph model {graph_model_name(type(model))!r}, as {show(model)}, {text}")

    try:
        graph = draw_graph(model, rng)
    except ConfigError as error:
        raise fault(error) from error.__cause__
    try:
        labels = sorted(graph)
    except TypeError:
        raise fault(f"returned nodes that cannot be sorted: {show(list(graph))}. Number them from 0.") from None
    if graph.is_directed():
        labels = list(nx.lexicographical_topological_sort(graph))
    elif labels == list(range(len(labels))):
        return graph
    return nx.relabel_nodes(nx.Graph(graph), {label: index for index, label in enumerate(labels)})


def draw_dag(model: GraphModel, rng: np.random.Generator) -> list[list[int]]:
    """The predecessors of each node. Edges point from the lower index to the higher."""
    for _ in range(DRAWS):
        graph = _draw(model, rng)
        parts = sorted(map(sorted, nx.connected_components(graph)))
        if len(parts) == 1:
            break
    sources = [{int(other) for other in graph[node] if other < node} for node in range(len(graph))]
    joined, *rest = [parts[index] for index in rng.permutation(len(parts))]
    for part in rest:
        low, high = sorted((int(rng.choice(joined)), int(rng.choice(part))))
        sources[high].add(low)
        joined += part
    return [sorted(found) for found in sources]


def _pick(span: Range, rng: np.random.Generator) -> Any:
    if span.choices:
        return span.choices[rng.integers(len(span.choices))]
    if span.integer:
        return int(rng.integers(math.ceil(span.low), math.floor(span.high), endpoint=True))
    return float(rng.uniform(span.low, span.high))


def check_graph_model(
    model: type | str, *, points: int = CHECKED_POINTS, fixed: Mapping[str, Any] | None = None
) -> None:
    """Raise a PluginError unless a graph model is fit for a search.

    It is tried at the corners of its ranges and at `points` random places inside. It must give a usable graph
    everywhere, and the same one for the same `rng`. `fixed` gives values to fields that have no range.
    """
    kind = graph_model(model) if isinstance(model, str) else model
    if not hasattr(kind, "__dataclass_fields__") or not isinstance(kind, type):
        raise PluginError(f"check_graph_model takes a frozen dataclass or its registered name, but got {model!r}.")
    check_ranges(kind, declared_ranges(kind), fixed or {}, points)


def points_to_check(spans: Mapping[str, Range], count: int) -> Iterator[dict[str, Any]]:
    """The corners of the ranges, and `count` random points inside."""
    rng = np.random.default_rng(0)
    ends = [span.choices or [span.read(name, end) for end in (span.low, span.high)] for name, span in spans.items()]
    for corner in itertools.islice(itertools.product(*ends), _CORNERS):
        yield dict(zip(spans, corner, strict=True))
    for _ in range(count):
        yield {name: _pick(span, rng) for name, span in spans.items()}


def check_ranges(model: type, spans: Mapping[str, Range], fixed: Mapping[str, Any], points: int) -> None:
    """`check_graph_model` on the ranges that one search uses."""
    for point in points_to_check(spans, points):
        instance = build_model(model, point | dict(fixed))
        for seed in range(CHECKED_SEEDS):
            if draw_dag(instance, np.random.default_rng(seed)) != draw_dag(instance, np.random.default_rng(seed)):
                raise PluginError(f"Graph model {graph_model_name(model)!r}, as {instance!r}, {UNSEEDED}")
