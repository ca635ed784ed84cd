"""The sections on trained runs: their curves, their figures class by class, their mistakes and their settings."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from nago import sizes, values
from nago.errors import ConfigError
from nago.reporting import mistakes
from nago.reporting.commands import call
from nago.reporting.findings import listed
from nago.reporting.parts import GREY, Cell, Drawing, Example, Matrix, Plot, Section, Series
from nago.reporting.run_inputs import Tested
from nago.reporting.runs import Trained
from nago.reporting.units import Unit
from nago.study.estimates import is_finite_number

MOST_IN_DETAIL = 4
"""Of more runs, only so many have their classes, mistakes and networks shown."""
_MOST_CLASSES = 20
_COLUMNS = {
    "recall": Unit("recall", "share"),
    "precision": Unit("precision", "share"),
    "f1": Unit("F1", "share"),
    "average_precision": Unit("average precision", "share"),
    "rmse": Unit("RMSE"),
    "mae": Unit("MAE"),
    "r2": Unit("R²"),
}


def curves(runs: Sequence[Trained]) -> Section:
    about = (
        "Training figures are means over an epoch, with augmentation and label smoothing, so they can look worse than "
        "those of validation."
    )
    section = Section("training", "Training curves", about)
    plots: dict[Unit, list[Series]] = {}
    for trained in runs:
        for metric in "train_loss", "val_loss", "train_accuracy", f"val_{trained.target.figures[0]}":
            if epochs := [epoch for epoch in trained.history if is_finite_number(epoch.get(metric))]:
                x, y = ([epoch[key] for epoch in epochs] for key in ("epoch", metric))
                unit = trained.unit(metric)
                split, _, figure = unit.name.partition(" ")
                if len(runs) > 1:
                    plots.setdefault(unit, []).append(Series(trained.name, x, y, "line", trained.colour))
                else:
                    series = Series(split, x, y, "line", int(split == "validation"))
                    plots.setdefault(unit.named(figure), []).append(series)
    for unit, drawn in plots.items():
        is_alone = len(runs) == 1 and len(drawn) == 1
        section.plots.append(Plot("epoch", unit.named(f"{drawn[0].name} {unit.name}") if is_alone else unit, drawn))
    if plots and not any("val_error" in epoch for trained in runs for epoch in trained.history):
        section.about += " For a validation curve, train with --val-size."
    return section


def _matrix(title: str, names: Sequence[str], counts: Sequence[Sequence[int]]) -> Matrix:
    """Of many classes, those in the largest cells off the diagonal."""
    kept: Sequence[int] = range(len(names))
    if len(names) > _MOST_CLASSES:
        cells = sorted((true == taken, -counts[true][taken], true, taken) for true in kept for taken in kept)
        kept = sorted(list(dict.fromkeys(label for cell in cells for label in cell[2:]))[:_MOST_CLASSES])
        title += f": the {_MOST_CLASSES} of {len(names)} classes that are confused most"
    shown = [[counts[true][taken] for taken in kept] for true in kept]
    return Matrix(title, [names[label] for label in kept], shown, [sum(counts[label]) for label in kept])


def _calibration(title: str, name: str, groups: Sequence[Mapping[str, float]]) -> Plot:
    true, predicted = ([group[key] for group in groups] for key in ("true", "predicted"))
    series = [
        Series("perfect", [true[0], true[-1]], [true[0], true[-1]], "line", GREY),
        Series("mean, and 5% to 95%", true, predicted, intervals=[(group["low"], group["high"]) for group in groups]),
    ]
    return Plot(f"true {name}, in {len(groups)} groups", f"predicted {name}", series, title)


def _outputs(tested: Sequence[Tested], named: bool) -> Section:
    kinds = {one.trained.target.noun for one in tested}
    word = kinds.pop() if len(kinds) == 1 else "output"
    section = Section("classes", f"{word.capitalize()} by {word}", "On the test split. The table has the worst first.")
    for one in tested:
        trained = one.trained
        kind, key = trained.target.noun, trained.target.output_figure
        prefix = f"{trained.name}: " * named
        figures = one.result.get(f"test_per_{kind}", {})
        ranked = sorted(figures.items(), key=lambda entry: (entry[1][key] is None, entry[1][key] or 0))
        for name, found in ranked:
            cells = {column: Cell.of(found[column], unit) for column, unit in _COLUMNS.items() if column in found}
            counts = {f"{trained.inputs}s": found["images"]} if "images" in found else {}
            section.rows.append({"run": trained.name, kind: name} | counts | cells)
        if matrix := one.result.get("test_confusion_matrix"):
            section.matrices.append(_matrix(f"{prefix}Confusion matrix", trained.manifest.class_names, matrix))
        for name, groups in one.result.get("test_calibration", {}).items():
            section.plots.append(_calibration(f"{prefix}Predicted against true", name, groups))
        worst = {name: found[key] for name, found in ranked[:_MOST_CLASSES] if found[key] is not None}
        if worst and not one.result.keys() & {"test_confusion_matrix", "test_calibration"}:
            bars = Series(trained.name, list(worst.values()), list(worst), "bars", trained.colour)
            section.plots.append(Plot(_COLUMNS[key], "", [bars], f"{prefix}The hardest {trained.target.plural}"))
    return section


def _mistakes(tested: Sequence[Tested], named: bool, with_inputs: bool) -> Section:
    about = "The test inputs with the highest loss. Look for wrong labels among them, and for what they have in common."
    about += "" if with_inputs else " nago report --with-inputs shows them, and the page then holds those data."
    section = Section("mistakes", "The worst mistakes", about, shows_rows=False)
    for one in tested:
        trained = one.trained
        if (found := one.result.get("test_mistakes")) is None:
            reason = one.obstacle or f"{call('eval', trained.run.folder.resolve())} lists them."
            section.notes.append(f"{trained.name} is from a release that stored no mistakes. {reason}")
        elif not found:
            section.notes.append(f"{trained.name} makes no mistake on its test split.")
        else:
            if with_inputs and one.obstacle:
                section.notes.append(f"The {trained.inputs}s of {trained.name} are not shown. {one.obstacle}")
            names = one.file_names([mistake["row"] for mistake in found]) or [""] * len(found)
            for mistake, name in zip(found, names, strict=True):
                place = f"{trained.name}: " * named + (name or f"row {mistake['row']}")
                lines = [*mistakes.lines(mistake), place]
                section.examples.append(one.example(mistake["row"], lines) if with_inputs else Example(lines))
                section.rows.append({"run": trained.name, "file": name} | mistake)
    return section


def _networks(runs: Sequence[Trained]) -> Section:
    section = Section("network", "The network", "Its graphs, level by level.")
    for trained in runs:
        with contextlib.suppress(ConfigError):
            if trained.architecture:
                section.drawings.append(Drawing(trained.architecture, trained.name))
    return section


def _overview(runs: Sequence[Trained]) -> Section:
    section = Section("runs", "Runs", "What each run trained with.")
    for trained in runs:
        settings = trained.settings
        row: dict[str, Any] = {"run": trained.name, "state": trained.state}
        metrics = [trained.headline] if trained.result else []
        row |= {name: Cell.of(trained.result[name], trained.unit(name)) for name in metrics}
        row |= {name: Cell.of(cost, trained.unit(name)) for name, cost in trained.costs.items()}
        row |= {"data set": trained.manifest.dataset_name, "split": settings.split, "seed": str(settings.seed)}
        row["size"] = trained.image_size and sizes.text(trained.image_size)
        row[trained.target.plural] = listed(trained.manifest.class_names)
        row["recipe"] = values.text(asdict(settings.recipe))
        section.rows.append(row)
    return section


def sections(runs: Sequence[Trained], with_inputs: bool) -> list[Section]:
    tested = [Tested(one) for one in runs if one.is_tested]
    shown = tested[:MOST_IN_DETAIL]
    outputs = _outputs(shown, len(runs) > 1)
    if len(shown) < len(tested):
        outputs.notes.append(f"Only the first {len(shown)} of {len(tested)} runs are shown from here on.")
    worst = _mistakes(shown, len(runs) > 1, with_inputs)
    return [curves(runs), outputs, worst, _networks(runs[:MOST_IN_DETAIL]), _overview(runs)]
