"""nago list and nago check-plugin."""

import inspect
from dataclasses import asdict
from typing import Annotated, Any

import typer

import nago
from nago import values
from nago.cli import console
from nago.cli.command import Report
from nago.errors import PluginError

Rows = list[dict[str, Any]]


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
    from nago.search_spaces import SPACES

    return [{"name": name, "summary": summary} for name, summary in SPACES.items()]


def _methods() -> Rows:
    from nago.optimizers import METHODS

    return [{"name": name, "summary": method.summary} for name, method in METHODS.items()]


def _datasets() -> Rows:
    from nago.data import BUILT_IN

    return [{"name": name} | asdict(info) for name, info in BUILT_IN.items()]


def _presets() -> Rows:
    levels = {name: generator.to_dict() for name, generator in nago.PRESETS.items()}
    return [{"name": name} | {key: found[key] for key in ("top", "mid", "bottom")} for name, found in levels.items()]


def _recipes() -> Rows:
    """The defaults that training takes for each kind of data and length of run."""
    cases = {
        "digits": ("none", 8, None),
        "32 px": ("crop", 32, None),
        "32 px, under 100 epochs": ("crop", 32, 50),
        "32 px, under 30 epochs": ("crop", 32, 20),
        "32 px, under 10 epochs": ("crop", 32, 5),
        "photos": ("photo", 224, None),
    }
    return [
        {"name": name} | asdict(nago.Recipe.suited({"epochs": epochs}, augment, size, images=50_000))
        for name, (augment, size, epochs) in cases.items()
    ]


_LISTS = {
    "graphs": _graphs,
    "spaces": _spaces,
    "methods": _methods,
    "datasets": _datasets,
    "presets": _presets,
    "recipes": _recipes,
}


def listing(
    what: Annotated[str, typer.Argument(help=f"One of: {', '.join(_LISTS)}.")],
    plugin: Annotated[list[str] | None, typer.Option(metavar="FILE|MODULE", help="Load graph models first.")] = None,
) -> Report:
    """List the graph models, spaces, methods, data sets, published generators or default recipes."""
    for name in plugin or []:
        nago.load_plugin(name)
    rows = _LISTS[values.choice("list", what, _LISTS)]()
    return Report(rows, [console.table(rows)], console.call("search", "--dry-run", space="hnag-small"))


def check_plugin(
    plugin: Annotated[str, typer.Argument(help="A Python file or module that registers graph models.")],
) -> Report:
    """Try a plug-in's graph models all over their ranges, as a search would."""
    from nago.generators import registry

    nago.load_plugin(plugin)
    names = registry.plugged_in()
    if not names:
        raise PluginError(f'{plugin} registers no graph model. Put @nago.register_graph_model("name") above the class.')
    for name in names:
        nago.check_graph_model(name)
    rows = list(map(_graph, names))
    following = console.call("search", plugin=plugin, bottom=names[0], space="hnag-small", max_epochs=4, trials=12)
    return Report(rows, [console.table(rows), "All of these are fit for a search."], following)
