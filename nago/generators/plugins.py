"""Load users' plug-ins, and check them."""

import hashlib
import importlib
import importlib.machinery
import importlib.util
import inspect
import itertools
import math
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np

from nago import values
from nago.errors import PluginError
from nago.generators.dags import draw_dag
from nago.generators.plugged import GENERATORS, PluggedGenerator
from nago.generators.registry import GRAPH_MODELS, UNSEEDED, Range, build_model, graph_model, name_of, ranges
from nago.operations import OPERATIONS, operation

_CORNERS = 64
_SEEDS = 3
_POINTS = 50
_OPERATION_SIZES = ((8, 8, 8), (32, 16, 7), (13, 27, 2))
"""The inputs, outputs and side at which `check_loaded` tries an operation."""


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


def _pick(span: Range, rng: np.random.Generator) -> Any:
    if span.choices:
        return span.choices[rng.integers(len(span.choices))]
    if span.integer:
        return int(rng.integers(math.ceil(span.low), math.floor(span.high), endpoint=True))
    return float(rng.uniform(span.low, span.high))


def check_graph_model(model: type | str, *, points: int = _POINTS, fixed: Mapping[str, Any] | None = None) -> None:
    """Raise a PluginError unless a graph model is fit for a search.

    It is tried at the corners of its ranges and at `points` random places inside. It must give a usable graph
    everywhere, and the same one for the same `rng`. `fixed` gives values to fields that have no range.
    """
    kind = graph_model(model) if isinstance(model, str) else model
    if not hasattr(kind, "__dataclass_fields__") or not isinstance(kind, type):
        raise PluginError(f"check_graph_model takes a frozen dataclass or its registered name, but got {model!r}.")
    check_ranges(kind, ranges(kind), fixed or {}, points)


def _points(spans: Mapping[str, Range], count: int) -> Iterator[dict[str, Any]]:
    """The corners of the ranges, and `count` random points inside."""
    rng = np.random.default_rng(0)
    ends = [span.choices or [span.read(name, end) for end in (span.low, span.high)] for name, span in spans.items()]
    for corner in itertools.islice(itertools.product(*ends), _CORNERS):
        yield dict(zip(spans, corner, strict=True))
    for _ in range(count):
        yield {name: _pick(span, rng) for name, span in spans.items()}


def check_ranges(model: type, spans: Mapping[str, Range], fixed: Mapping[str, Any], points: int) -> None:
    """`check_graph_model` on the ranges that one search uses."""
    for point in _points(spans, points):
        instance = build_model(model, point | dict(fixed))
        for seed in range(_SEEDS):
            if draw_dag(instance, np.random.default_rng(seed)) != draw_dag(instance, np.random.default_rng(seed)):
                raise PluginError(f"Graph model {name_of(model)!r}, as {instance!r}, {UNSEEDED}")


def _check_operation(name: str) -> None:
    for inputs, outputs, side in _OPERATION_SIZES:
        for layer in operation(name).layers(inputs, outputs, False):
            layer.costs(outputs, (side, side))


def check_generator(name: str, spans: Mapping[str, Range], points: int) -> None:
    """Raise a PluginError unless a generator gives usable graphs at the corners of `spans` and at `points` inside.

    A pinned field is a Range with one choice.
    """
    for point in _points(spans, points):
        generator = PluggedGenerator(name, point)
        for seed in range(_SEEDS):
            generator.nodes(seed)


def check_loaded() -> list[dict[str, Any]]:
    """A row for each loaded graph model, operation and generator of the user's, once it has passed its check."""
    rows = []
    for registry in GRAPH_MODELS, OPERATIONS, GENERATORS:
        for name in registry.plugged_in():
            entry: Any = registry.get(name)
            spans = {} if registry is OPERATIONS else ranges(entry)
            if registry is OPERATIONS:
                _check_operation(name)
            elif registry is GENERATORS:
                check_generator(name, spans, _POINTS)
            else:
                check_graph_model(name)
            summary = inspect.cleandoc(entry.__doc__ or "").partition("\n")[0]
            shown = {key: str(span) for key, span in spans.items()}
            rows.append({"kind": registry.kind, "name": name, "ranges": shown, "summary": summary})
    return rows
