"""nago list, check-plugin, data check and doctor."""

import inspect
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import RenderableType

import nago
from nago import targets
from nago.cli.command import Report, as_table, load_plugins, progress_bars, say
from nago.core import sizes, values
from nago.core.errors import ConfigError, PluginError, printable

Rows = list[dict[str, Any]]
_MOST_COLUMNS = 10
_OF_A_TRAINING = ("train_size", "val_size", "avoid_seed", "seed", "folds")


def _graph(name: str) -> dict[str, Any]:
    from nago.generators.graphs import declared_ranges, graph_model

    try:
        model = graph_model(name)
    except PluginError as error:  # One broken package must not hide the other models.
        return {"name": name, "ranges": {}, "summary": str(error)}
    ranges = {key: str(span) for key, span in declared_ranges(model).items()}
    return {"name": name, "ranges": ranges, "summary": (inspect.getdoc(model) or "").partition("\n")[0]}


def _graphs() -> Rows:
    from nago.generators.graphs import graph_model_names

    return list(map(_graph, graph_model_names()))


def _spaces() -> Rows:
    from nago.generators.plugins import GENERATORS
    from nago.search_spaces.blueprints import SPACES

    spaces = SPACES | dict.fromkeys(GENERATORS.names(), "a generator from a plug-in")
    return [{"name": name, "summary": summary} for name, summary in spaces.items()]


def _methods() -> Rows:
    from nago.methods.registry import REGISTRY, find_method

    return [{"name": name, "summary": find_method(name).summary} for name in REGISTRY.names()]


def _operations() -> Rows:
    from nago.architecture.plan import OPERATIONS

    return [{"name": name} for name in OPERATIONS.names()]


def _datasets() -> Rows:
    from nago.data.formats.published import BUILT_IN

    keys = "image_size", "channels", "classes", "train_images", "augment", "val_images"
    return [{"name": name} | {key: getattr(info, key) for key in keys} for name, info in BUILT_IN.items()]


def _baselines() -> Rows:
    from nago.models.baselines import list_baselines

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
        return [as_table(rows)]
    differing = [{key: value for key, value in row.items() if key not in shared} for row in rows]
    return [as_table(differing), f"All have {values.text(shared)}."]


def listing(what: Annotated[str, typer.Argument(help=f"One of: {', '.join(_LISTS)}.")], **settings: Any) -> Report:
    """List the graph models, operations, spaces, methods, data sets, published generators, recipes or baselines."""
    load_plugins(settings)
    rows = _LISTS[values.choice("list", what, _LISTS)]()
    return Report(rows, _table(rows), values.command_line("search", "--dry-run", space="hnag-small"))


def check_plugin(plugin: Annotated[str, typer.Argument(help="A Python file or module.")]) -> Report:
    """List what a plug-in registers, and try its graph models, operations, generators and methods."""
    from nago.data.loader import FORMATS
    from nago.generators.plugins import check_loaded
    from nago.methods.registry import REGISTRY, check_method, find_method
    from nago.models.baselines import MODEL_SOURCES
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
    return Report(
        rows, [as_table(rows), "All of these are fit for a search."], values.command_line("search", **options)
    )


def check(
    data: Annotated[str | None, typer.Argument(help="A data set's name, folder or file.")] = None, **settings: Any
) -> Report:
    """Read every input, and show the classes and groups of each split, the copies, and what is left out."""
    from nago.core.errors import NAMED, listed
    from nago.data.images import CONVERT

    load_plugins(settings)
    if (data is None) == ("dataset" not in settings):
        raise ConfigError("Name one data set: nago data check DATA.")
    dataset = data or settings.pop("dataset")
    drawn = {key: settings.pop(key) for key in _OF_A_TRAINING if key in settings}
    with progress_bars() as bars:
        bar = bars.add_task("check", total=None, note="")
        found = nago.check_dataset(
            dataset, on_image=lambda done, total: bars.update(bar, completed=done, total=total), **settings
        )
    rows = [
        {"label": label, "class": name} | {part: counts[name] for part, counts in found["counts"].items()}
        for label, name in enumerate(found["classes"])
    ] + [{"class": "all"} | found["images"]]
    if "numbers" in found:
        rows = [{"number": name} | figures | found["images"] for name, figures in found["numbers"].items()]
    outputs = targets.named(found["target"]).counted(len(found["classes"]))
    lines = [
        "",
        f"{found['dataset']}: {outputs}, split: {found['split']}. It trains at {sizes.text(found['image_size'])}. "
        f"Channels: {found['channels']:,}.",
        f"Skipped files: {values.text(found['skipped']) or 'none'}. Broken files: {len(found['broken']) or 'none'}.",
        *(f"  {path}: {reason}" for path, reason in found["broken"].items()),
    ]
    lines += [f"Groups in {part}: {listed(names)}." for part, names in found["groups"].items()]
    if found["refused"]:
        lines += ["Training refuses these files:", *(f"  {path}: {why}" for path, why in found["refused"].items())]
    if found["other_images"]:
        lines += [f"These images cannot be read. {CONVERT}", *(f"  {path}" for path in found["other_images"])]
    if found["unused"]:
        lines.append(f"Unused folders: {listed(found['unused'])}.")
    across = f", of which {found['copies_across_splits']:,} repeat an image of another split" if found["copies"] else ""
    lines.append(f"Copies: {values.text(found['copies'] or 'none')}{across}.")
    if found["copies_left_out"]:
        lines[-1] += f" So {found['copies_left_out']:,} are left out of training and validation."
    lines += [f"  {listed(group)}" for group in found["copy_groups"][:NAMED]]
    if len(found["copy_groups"]) > NAMED:
        lines.append("  and more, which --json lists")
    if found["near_copies"]:
        lines.append(
            f"Near copies: {found['near_copies']:,} training images have one. Drawn splits keep them together."
        )
    is_usable = found["images"]["train"] > 1 and not found["refused"]
    if drawn and is_usable:
        found["chosen"] = _chosen(settings | drawn | {"dataset": dataset})
        lines += found["chosen"]
    shown: list[RenderableType] = [as_table(rows), *map(printable, lines)]
    following = values.command_line("search", "--dry-run", dataset=dataset, **settings)
    return Report(found, shown, following, status=0 if is_usable else 1)


def _chosen(given: dict[str, Any]) -> list[str]:
    """The inputs that a training with these settings would use."""
    from nago.data.folds import Fold
    from nago.settings import FoldSettings
    from nago.train.spec import DataSpec

    data = DataSpec.of(given, values.seed(given.get("seed", 0)))
    if not (count := FoldSettings.among(given).folds):
        return ["", "With these settings:", *data.chosen.describe()[1:]]
    lines = [""]
    for number in range(1, count + 1):
        data = data.in_fold(Fold(number, count))
        lines += [line for line in data.chosen.describe() if line.startswith("Test")]
    return lines


def doctor(
    folder: Annotated[Path, typer.Argument(help="Where studies and runs will lie, to try its file locks.")] = Path(),
    **settings: Any,
) -> Report:
    """Check this machine, and time each back end. Paste the result into a bug report."""
    say("Checking. This takes up to five minutes.")
    result = nago.doctor(folder, **settings)
    lines = [f"{'ok' if check['ok'] else 'FAILED':6} {check['name']}: {check['detail']}" for check in result["checks"]]
    return Report(result, lines, values.command_line("bench"), status=0 if result["ok"] else 1)
