"""The report on trained runs: its opening, their curves, their figures class by class, and their mistakes."""

import contextlib
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from nago.core import sizes, values
from nago.core.errors import ConfigError
from nago.core.sizes import flag
from nago.core.values import command_line
from nago.methods.base import is_finite_number
from nago.models.baselines import SPEEDRUN
from nago.reporting import units
from nago.reporting.examples import Tested
from nago.reporting.findings import listed
from nago.reporting.parts import (
    AGAINST_BASELINES,
    CERTAINTY,
    COST,
    GREY,
    WHAT_WAS_FOUND,
    Answer,
    Cell,
    Drawing,
    Example,
    Finding,
    Matrix,
    Plot,
    Section,
    Series,
)
from nago.reporting.scores import test_doubt, tested_figure, worst_first
from nago.reporting.subjects import Trained
from nago.reporting.units import Unit, counted
from nago.settings.recipe import FINETUNE
from nago.study.statistics import Figure, Gap, lead
from nago.train.run import Run

_ALIKE = ("epochs", "recipe", "augment", "train_size", "val_size", "seed")
MOST_IN_DETAIL = 4
"""Of more runs, only so many have their classes, mistakes and networks shown."""
_MOST_CLASSES, _MOST_TIED = 20, 3
_COLUMNS = {
    "recall": Unit("recall", "share"),
    "precision": Unit("precision", "share"),
    "f1": Unit("F1", "share"),
    "average_precision": Unit("average precision", "share"),
    "rmse": Unit("RMSE"),
    "mae": Unit("MAE"),
    "r2": Unit("R²"),
}


def run_figures(trained: Trained) -> dict[str, str]:
    """The few that a page opens with."""
    found = {trained.headline: trained.result[trained.headline]} if trained.result else {}
    shown = {trained.unit(name).name: trained.unit(name).text(value) for name, value in (found | trained.costs).items()}
    return shown | {"training time": units.duration(trained.seconds)}


def run_score(trained: Trained) -> str:
    """What follows "It reaches"."""
    unit = trained.unit(trained.headline)
    value = unit.text(trained.result[trained.headline])
    return f"{value} {unit.name}" if unit.kind == "share" else f"a {unit.name} of {value}"


def weaknesses(trained: Trained) -> list[str]:
    matrix = trained.result.get("test_confusion_matrix", [])
    names = trained.manifest.class_names
    if found := units.confusions(names, matrix, most=1):
        return [f"Its commonest mistake is {found[0]}."]
    if found := units.confusions(names, matrix, most=_MOST_TIED):
        return [f"Its commonest mistakes are {'; '.join(found)}."]
    most = max(
        (count for true, row in enumerate(matrix) for taken, count in enumerate(row) if true != taken), default=0
    )
    return [f"No confusion stands out: several occur {'once' if most == 1 else f'{most:,} times'}."] * bool(most)


def _found(trained: Trained) -> Finding:
    settings = trained.settings
    result = trained.result
    data = f"{counted(settings.train_size, trained.inputs)} of {trained.manifest.dataset_name}"
    lines = [f"This is {trained.network} after {counted(len(trained.history), 'epoch')} on {data}."]
    if settings.init_from:
        lines.append("It began with the weights of another run.")
    if "best_epoch" in result:
        lines.append(f"The figures are of epoch {result['best_epoch']}, which validated best.")
    for name in (f"test_{figure}" for figure in trained.target.figures[1:] if figure != "top5_accuracy"):
        if name in result:
            lines.append(f"Its {trained.unit(name).name} is {trained.unit(name).text(result[name])}.")
    return Finding(WHAT_WAS_FOUND, " ".join(lines + weaknesses(trained)))


def _figure(trained: Trained) -> Figure:
    return tested_figure(trained.result)


def _lead(trained: Trained, other: Trained, picked_from: int = 1) -> Gap:
    return lead(_figure(trained), _figure(other), picked_from)


def _baseline_run(trained: Trained) -> Run:
    return Run(trained.run.folder.resolve() / "checks" / SPEEDRUN)


def _baseline(trained: Trained) -> Trained | None:
    """What `_baseline_command` has trained, if it was tested on the same images."""
    with contextlib.suppress(ConfigError):
        other = Trained(_baseline_run(trained), SPEEDRUN)
        if other.is_tested and trained.test_split in (None, other.test_split):
            return other
    return None


def _baseline_command(trained: Trained) -> str | None:
    """None without data that a command can name."""
    try:
        source = trained.run.data_source()
    except ConfigError:  # The data are gone.
        return None
    if source["dataset"] is None or not trained.image_size:
        return None
    options = {key: ",".join(value) if isinstance(value, list) else value for key, value in source.items()}
    stored = trained.settings.to_dict()
    options |= {"image_size": flag(trained.image_size)} | {key: stored[key] for key in _ALIKE} | trained.run.splits()
    if options["recipe"] == FINETUNE:  # It would hardly teach a new network.
        del options["recipe"]
    return command_line("train", SPEEDRUN, **options, output=_baseline_run(trained).folder)


def _against_baselines(trained: Trained) -> Finding:
    lines = list(filter(None, [trained.target.without_learning(trained.result)]))
    if trained.is_baseline:
        return Finding(AGAINST_BASELINES, " ".join(["This is itself a network made by hand.", *lines]))
    if other := _baseline(trained):
        lines.append(f"With the same data and epochs, {SPEEDRUN}, which is made by hand, reaches {run_score(other)}.")
        lines.append(f"It has {other.size}.")
        lines.append(f"This run is {units.gap_words(_lead(trained, other), trained.unit(trained.headline))}.")
        return Finding(AGAINST_BASELINES, " ".join(lines))
    command = _baseline_command(trained)
    lines.append("No network made by hand was trained beside it.")
    lines += ["This trains one with the same data and epochs, for the next report:"] if command else []
    return Finding(AGAINST_BASELINES, " ".join(lines), command)


def run_cost(trained: Trained) -> str:
    device = f" on {trained.result['device']}" if trained.result else ""
    return f"Its {counted(len(trained.history), 'epoch')} took {units.duration(trained.seconds)}{device}."


def run_certainty(trained: Trained) -> str:
    inputs = counted(trained.result["test_images"], f"test {trained.inputs}")
    return f"The figure rests on {inputs}. {test_doubt(trained.result)} That leaves out the luck of this one training."


def _answer(trained: Trained) -> Answer:
    findings = [_found(trained), Finding(COST, run_cost(trained))]
    if not trained.result:
        state = "is still training" if trained.state == "running" else "has stopped. Its command resumes it"
        done = f"{len(trained.history):,} of {counted(trained.settings.recipe.epochs, 'epoch')}"
        return Answer(trained.name, f"After {done}, the network {state}.", run_figures(trained), findings)
    headline = f"The network reaches {run_score(trained)}."
    if not trained.is_tested:
        return Answer(trained.name, f"{headline} A search tests none of its trials.", run_figures(trained), findings)
    if other := _baseline(trained):
        headline += f" It {units.gap_verdict(_lead(trained, other), f'the baseline {SPEEDRUN}')}."
    findings.insert(1, _against_baselines(trained))
    return Answer(trained.name, headline, run_figures(trained), [*findings, Finding(CERTAINTY, run_certainty(trained))])


def _together(runs: Sequence[Trained]) -> str | None:
    """Runs that were tested alike have a mean if they also trained alike, and else a leader."""
    tested = [one for one in runs if one.is_tested]
    if len(tested) < 2:
        return None
    if len({(one.manifest.dataset_name, one.headline, one.test_split) for one in tested}) > 1:
        return "These runs were not tested on the same data, so their figures cannot be compared."
    unit = tested[0].unit(tested[0].headline)
    found = [one.result[one.headline] for one in tested]
    if all(replace(one.settings, seed=0) == replace(tested[0].settings, seed=0) for one in tested):
        return (
            f"The {len(found):,} finished runs have a mean {unit.name} of {unit.text(statistics.mean(found))}, with a "
            f"standard deviation of {unit.gap(statistics.stdev(found))}."
        )
    first, second, *_ = sorted(tested, key=lambda one: -_lead(one, tested[0]).size)
    lead = _lead(first, second, len(tested) - 1)
    return f"In {unit.name}, {first.name} leads. Against {second.name} it is {units.gap_words(lead, unit)}."


def run_answers(runs: Sequence[Trained]) -> list[Answer]:
    overall = [Answer("All runs", headline)] if (headline := _together(runs)) else []
    return overall + list(map(_answer, runs))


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


def _groups(runs: Sequence[Trained]) -> Section:
    section = Section("groups", "Group by group", "The groups that were held out for the test, the worst first.")
    for trained in runs:
        unit = trained.unit(trained.headline)
        for name, found in worst_first(trained.result):
            cell = Cell.of(found[trained.target.figures[0]], unit)
            section.rows.append(
                {"run": trained.name, "group": name, f"{trained.inputs}s": found["images"], "score": cell}
            )
    return section


def _mistakes(tested: Sequence[Tested], named: bool, with_inputs: bool) -> Section:
    about = "The test inputs with the highest loss. Look for wrong labels among them, and for what they have in common."
    about += "" if with_inputs else " nago report --with-inputs shows them, and the page then holds those data."
    section = Section("mistakes", "The worst mistakes", about, shows_rows=False)
    for one in tested:
        trained = one.trained
        if (found := one.result.get("test_mistakes")) is None:
            reason = one.obstacle or f"{command_line('eval', trained.run.folder.resolve())} lists them."
            section.notes.append(f"{trained.name} is from a release that stored no mistakes. {reason}")
        elif not found:
            section.notes.append(f"{trained.name} makes no mistake on its test split.")
        else:
            if with_inputs and one.obstacle:
                section.notes.append(f"The {trained.inputs}s of {trained.name} are not shown. {one.obstacle}")
            names = one.file_names([mistake["row"] for mistake in found]) or [""] * len(found)
            for mistake, name in zip(found, names, strict=True):
                place = f"{trained.name}: " * named + (name or f"row {mistake['row']}")
                lines = [*units.mistake_lines(mistake), place]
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


def run_sections(runs: Sequence[Trained], with_inputs: bool) -> list[Section]:
    tested = [Tested(one) for one in runs if one.is_tested]
    shown = tested[:MOST_IN_DETAIL]
    outputs = _outputs(shown, len(runs) > 1)
    if len(shown) < len(tested):
        outputs.notes.append(f"Only the first {len(shown)} of {len(tested)} runs are shown from here on.")
    worst = _mistakes(shown, len(runs) > 1, with_inputs)
    return [curves(runs), _groups(runs), outputs, worst, _networks(runs[:MOST_IN_DETAIL]), _overview(runs)]
