"""What a graph model is, how it declares its search ranges, and how it is found by name."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import MISSING, dataclass
from typing import Any, Protocol, TypeVar

import networkx as nx
import numpy as np

from nago import values
from nago.errors import ConfigError, PluginError, show
from nago.registry import Registry
from nago.registry import is_built_in as is_built_in

UNSEEDED = "gave two different graphs for one seed. Take all randomness from rng, and pass it to NetworkX as seed=rng."
_Class = TypeVar("_Class", bound=type)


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


def ranges(model: type) -> dict[str, Range]:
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


def name_of(model: type) -> str:
    """The registered name, or the class's own for a model that is only used from Python."""
    return str(vars(model).get("_nago_name", model.__qualname__))


def split_spec(level: str, spec: object) -> tuple[type, dict[str, Any]]:
    """The class and the given fields of `ws:n=8,k=5`, of `{"model": "ws", "n": 8}`, of a class or of an instance."""
    if isinstance(spec, type):
        return graph_model(name_of(spec)), {}
    if dataclasses.is_dataclass(spec):
        return graph_model(name_of(type(spec))), dataclasses.asdict(spec)  # type: ignore[arg-type]
    if isinstance(spec, Mapping) and "model" in spec:
        name, given = spec["model"], {key: value for key, value in spec.items() if key != "model"}
    elif isinstance(spec, str):
        name, _, text = spec.partition(":")
        given = values.pairs(level, text) if text.strip() else {}
    else:
        raise ConfigError(f"{level} must be a graph model such as ws:n=8,k=5,p=0.6, but is {show(spec)}.")
    model = graph_model(name)
    return model, read_fields(model, given, name_of(model), level)


def read_fields(model: type, given: Mapping[str, Any], name: str, prefix: str) -> dict[str, Any]:
    """`given` with the spellings and types of the fields of `model`. Messages call each `prefix_field`."""
    spelled = values.keywords(f"field of {name}", given, [field.name for field in dataclasses.fields(model)])
    return {key: read_field(model, key, value, f"{prefix}_{key}") for key, value in spelled.items()}


def read_field(model: type, field: str, value: object, label: str) -> Any:
    """`value`, which may be text, as the type that the field declares."""
    if span := ranges(model).get(field):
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
    name = name_of(model)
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
    return {"model": name_of(type(model))} | {key: _plain(value) for key, value in entries.items()}


def _plain(value: object) -> object:
    value = value.item() if isinstance(value, np.generic) else value
    return value if value is None or isinstance(value, str | int | float) else show(value)
