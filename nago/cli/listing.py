"""nago list and nago check-plugin."""

import inspect
from dataclasses import asdict
from typing import Annotated, Any

import typer
from rich.console import RenderableType

import nago
from nago import values
from nago.cli import console
from nago.cli.command import Report, load_plugins
from nago.errors import PluginError

Rows = list[dict[str, Any]]
_MOST_COLUMNS = 10


def _graph(name: str) -> dict[str, Any]:
    from nago.generators import registry

    try:
        model = registry.graph_model(name)
    except PluginError as error:  # One broken package must not hide the other models.
        return {"name": name, "ranges": {}, "summary": str(error)}
    ranges = {key: str(span) for key, span in registry.ranges(model).items()}
    return {"name": name, "ranges": ranges, "summary": (inspect.getdoc(model) or "").partition("\n")[0]}


def _graphs() -> Rows:
    from nago.generators.registry import graph_model_names

    return list(map(_graph, graph_model_names()))


def _spaces() -> Rows:
    from nago.generators import generator_names
    from nago.search_spaces import SPACES

    spaces = SPACES | dict.fromkeys(generator_names(), "a generator from a plug-in")
    return [{"name": name, "summary": summary} for name, summary in spaces.items()]


def _methods() -> Rows:
    from nago.methods import REGISTRY, find_method

    return [{"name": name, "summary": find_method(name).summary} for name in REGISTRY.names()]


def _operations() -> Rows:
    from nago.operations import OPERATIONS

    return [{"name": name} for name in OPERATIONS.names()]


def _datasets() -> Rows:
    from nago.data import BUILT_IN

    keys = "image_size", "channels", "classes", "train_images", "augment", "val_images"
    return [{"name": name} | {key: getattr(info, key) for key in keys} for name, info in BUILT_IN.items()]


def _baselines() -> Rows:
    from nago.baselines import list_baselines

    return list(list_baselines())


def _presets() -> Rows:
    levels = {name: generator.to_dict() for name, generator in nago.PRESETS.items()}
    return [{"name": name} | {key: found[key] for key in ("top", "mid", "bottom")} for name, found in levels.items()]


def _recipes() -> Rows:
    """The defaults that training takes for each kind of data and length of run, with 50,000 images."""
    cases = {
        "digits": ("none", 8, None),
        "32 px": ("crop", 32, None),
        "32 px, under 100 epochs": ("crop", 32, 50),
        "32 px, under 30 epochs": ("crop", 32, 20),
        "32 px, under 10 epochs": ("crop", 32, 5),
        "photos": ("photo", 224, None),
    }
    return [
        {"name": name} | asdict(nago.Recipe.suited({"recipe": recipe, "epochs": epochs}, augment, size, images=50_000))
        for recipe in ("paper", "fast")
        for name, (augment, size, epochs) in cases.items()
    ]


_LISTS = {
    "graphs": _graphs,
    "operations": _operations,
    "spaces": _spaces,
    "methods": _methods,
    "datasets": _datasets,
    "presets": _presets,
    "recipes": _recipes,
    "baselines": _baselines,
}


def _table(rows: Rows) -> list[RenderableType]:
    """What all rows of a wide table share is said once, below it."""
    shared = {key: value for key, value in rows[0].items() if all(row[key] == value for row in rows)}
    if len(rows[0]) <= _MOST_COLUMNS or not shared:
        return [console.table(rows)]
    differing = [{key: value for key, value in row.items() if key not in shared} for row in rows]
    return [console.table(differing), f"All have {values.text(shared)}."]


def listing(what: Annotated[str, typer.Argument(help=f"One of: {', '.join(_LISTS)}.")], **settings: Any) -> Report:
    """List the graph models, operations, spaces, methods, data sets, published generators, recipes or baselines."""
    load_plugins(settings)
    rows = _LISTS[values.choice("list", what, _LISTS)]()
    return Report(rows, _table(rows), console.call("search", "--dry-run", space="hnag-small"))


def check_plugin(plugin: Annotated[str, typer.Argument(help="A Python file or module.")]) -> Report:
    """List what a plug-in registers, and try its graph models, operations, generators and methods."""
    from nago.baselines import MODEL_SOURCES
    from nago.data.sources import FORMATS
    from nago.generators.plugins import check_loaded
    from nago.methods import REGISTRY, check_method, find_method
    from nago.targets import TARGETS

    nago.load_plugin(plugin)
    rows = check_loaded()
    for name in REGISTRY.plugged_in():
        check_method(name)
        rows.append({"kind": REGISTRY.kind, "name": name, "ranges": {}, "summary": find_method(name).summary})
    for registry in FORMATS, MODEL_SOURCES, TARGETS:
        for name, kind in registry.custom().items():
            summary = inspect.cleandoc(kind.__doc__ or "").partition("\n")[0]
            rows.append({"kind": registry.kind, "name": name, "ranges": {}, "summary": summary})
    if not rows:
        raise PluginError(
            f"{plugin} registers no graph model, operation, generator, method, format, model or target. Put a "
            'decorator such as @nago.register_graph_model("name") above the class.'
        )
    flags = {"graph model": "bottom", "operation": "ops", "generator": "space", "method": "method"}
    chosen = {flags[rows[0]["kind"]]: rows[0]["name"]} if rows[0]["kind"] in flags else {}
    options = {"plugin": plugin, "space": "hnag-small", **chosen, "max_epochs": 4, "trials": 12}
    return Report(rows, [console.table(rows), "All of these are fit for a search."], console.call("search", **options))
