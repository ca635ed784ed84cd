"""The opening of a report on trained runs."""

import contextlib
import statistics
from collections.abc import Sequence
from dataclasses import replace

from nago.baselines.names import SPEEDRUN
from nago.errors import ConfigError
from nago.reporting import mistakes, units
from nago.reporting.commands import call
from nago.reporting.parts import BASELINES, CERTAINTY, COST, FOUND, Answer, Finding
from nago.reporting.runs import Trained
from nago.reporting.units import counted
from nago.sizes import flag
from nago.study import noise
from nago.study.noise import Figure, Gap
from nago.train.run import Run

_ALIKE = ("epochs", "recipe", "augment", "train_size", "val_size", "seed")


def figures(trained: Trained) -> dict[str, str]:
    """The few that a page opens with."""
    found = {trained.headline: trained.result[trained.headline]} if trained.result else {}
    shown = {trained.unit(name).name: trained.unit(name).text(value) for name, value in (found | trained.costs).items()}
    return shown | {"training time": units.duration(trained.seconds)}


def score(trained: Trained) -> str:
    """What follows "It reaches"."""
    unit = trained.unit(trained.headline)
    value = unit.text(trained.result[trained.headline])
    return f"{value} {unit.name}" if unit.kind == "share" else f"a {unit.name} of {value}"


def weaknesses(trained: Trained) -> list[str]:
    matrix = trained.result.get("test_confusion_matrix", [])
    found = mistakes.confusions(trained.manifest.class_names, matrix, most=1)
    return [f"Its commonest mistake is {one}." for one in found]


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
    return Finding(FOUND, " ".join(lines + weaknesses(trained)))


def _figure(trained: Trained) -> Figure:
    return Figure(trained.headline, trained.result[trained.headline], trained.result["test_images"], trained.target)


def _lead(trained: Trained, other: Trained, picked_from: int = 1) -> Gap:
    return noise.lead(_figure(trained), _figure(other), picked_from)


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
    return call("train", SPEEDRUN, **options, output=_baseline_run(trained).folder)


def _against_baselines(trained: Trained) -> Finding:
    lines = list(filter(None, [trained.target.without_learning(trained.result)]))
    if trained.is_baseline:
        return Finding(BASELINES, " ".join(["This is itself a network made by hand.", *lines]))
    if other := _baseline(trained):
        lines.append(f"With the same data and epochs, {SPEEDRUN}, which is made by hand, reaches {score(other)}.")
        lines.append(f"It has {other.size}.")
        lines.append(f"This run is {units.gap_words(_lead(trained, other), trained.unit(trained.headline))}.")
        return Finding(BASELINES, " ".join(lines))
    command = _baseline_command(trained)
    lines.append("No network made by hand was trained beside it.")
    lines += ["This trains one with the same data and epochs, for the next report:"] if command else []
    return Finding(BASELINES, " ".join(lines), command)


def cost(trained: Trained) -> str:
    device = f" on {trained.result['device']}" if trained.result else ""
    return f"Its {counted(len(trained.history), 'epoch')} took {units.duration(trained.seconds)}{device}."


def certainty(trained: Trained) -> str:
    inputs = counted(trained.result["test_images"], f"test {trained.inputs}")
    low, high = map(trained.unit(trained.headline).text, noise.interval(*_figure(trained)) or ())
    return (
        f"The figure rests on {inputs}. Their number alone leaves a 95% interval of {low} to {high}. "
        "That leaves out the luck of this one training."
    )


def _answer(trained: Trained) -> Answer:
    findings = [_found(trained), Finding(COST, cost(trained))]
    if not trained.result:
        state = "is still training" if trained.state == "running" else "has stopped. Its command resumes it"
        done = f"{len(trained.history):,} of {counted(trained.settings.recipe.epochs, 'epoch')}"
        return Answer(trained.name, f"After {done}, the network {state}.", figures(trained), findings)
    headline = f"The network reaches {score(trained)}."
    if not trained.is_tested:
        return Answer(trained.name, f"{headline} A search tests none of its trials.", figures(trained), findings)
    if other := _baseline(trained):
        headline += f" It {units.gap_verdict(_lead(trained, other), f'the baseline {SPEEDRUN}')}."
    findings.insert(1, _against_baselines(trained))
    return Answer(trained.name, headline, figures(trained), [*findings, Finding(CERTAINTY, certainty(trained))])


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


def answers(runs: Sequence[Trained]) -> list[Answer]:
    overall = [Answer("All runs", headline)] if (headline := _together(runs)) else []
    return overall + list(map(_answer, runs))
