"""Load users' graph models, and check them."""

import hashlib
import importlib
import importlib.machinery
import importlib.util
import itertools
import math
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from nago import values
from nago.errors import PluginError
from nago.generators.dags import draw_dag
from nago.generators.registry import Range, build_model, graph_model, name_of, ranges

_CORNERS = 64
_SEEDS = 3


def plugin_file(plugin: str | os.PathLike[str]) -> Path | None:
    """The file that `plugin` names, or None if it names an installed module."""
    path = values.path("plugin", plugin)
    if path.suffix == ".py" or os.sep in str(plugin):
        return path
    # A console script does not have the current folder on its import path, as `python` has.
    nearby = Path(f"{str(plugin).replace('.', os.sep)}.py").absolute()
    return nearby if nearby.is_file() else None


def load_plugin(plugin: str | os.PathLike[str]) -> None:
    """Run a Python file, or import a module, so that the graph models in it register themselves."""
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
        exec(compile(path.read_bytes(), path, "exec"), vars(module))  # Unlike an import, this writes no __pycache__.
    except Exception as error:
        raise PluginError(f"The plug-in {plugin} failed to load: {type(error).__name__}: {error}") from error


def _pick(span: Range, rng: np.random.Generator) -> Any:
    if span.choices:
        return span.choices[rng.integers(len(span.choices))]
    if span.integer:
        return int(rng.integers(math.ceil(span.low), math.floor(span.high), endpoint=True))
    return float(rng.uniform(span.low, span.high))


def check_graph_model(model: type | str, *, points: int = 50, fixed: Mapping[str, Any] | None = None) -> None:
    """Raise a PluginError unless a graph model is fit for a search.

    It is tried at the corners of its ranges and at `points` random places inside. It must give a usable graph
    everywhere, and the same one for the same `rng`. `fixed` gives values to fields that have no range.
    """
    kind = graph_model(model) if isinstance(model, str) else model
    if not hasattr(kind, "__dataclass_fields__") or not isinstance(kind, type):
        raise PluginError(f"check_graph_model takes a frozen dataclass or its registered name, but got {model!r}.")
    check_ranges(kind, ranges(kind), fixed or {}, points)


def check_ranges(model: type, spans: Mapping[str, Range], fixed: Mapping[str, Any], points: int) -> None:
    """`check_graph_model` on the ranges that one search uses."""
    rng = np.random.default_rng(0)
    ends = [span.choices or [span.read(name, end) for end in (span.low, span.high)] for name, span in spans.items()]
    corners = itertools.islice(itertools.product(*ends), _CORNERS)
    inside = ([_pick(span, rng) for span in spans.values()] for _ in range(points))
    for point in itertools.chain(corners, inside):
        instance = build_model(model, dict(zip(spans, point, strict=True)) | dict(fixed))
        for seed in range(_SEEDS):
            if draw_dag(instance, np.random.default_rng(seed)) != draw_dag(instance, np.random.default_rng(seed)):
                raise PluginError(
                    f"Graph model {name_of(model)!r}, as {instance!r}, gave two different graphs for one seed. "
                    "Take all chance from rng, and pass it to NetworkX as seed=rng."
                )
