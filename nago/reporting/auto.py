"""The report on a folder of `nago auto`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from nago.architecture.limits import with_file_costs
from nago.core import files, values
from nago.reporting import units
from nago.reporting.parts import (
    AGAINST_BASELINES,
    BLACK,
    CERTAINTY,
    COST,
    WHAT_WAS_FOUND,
    Answer,
    Cell,
    Finding,
    Plot,
    Section,
    Series,
    opening,
)
from nago.reporting.runs import run_certainty, run_figures, run_sections, weaknesses
from nago.reporting.subjects import Trained
from nago.reporting.units import duration
from nago.reporting.usage import uses
from nago.reporting.verdict import Verdict
from nago.study.contenders import (
    BASELINE,
    COMPARING,
    EXPORTING,
    FINALISTS,
    Contender,
    StoredAuto,
)
from nago.study.statistics import interval
from nago.train.run import FINAL, Run

_PLOTTED = ("flops", "params", "latency", "bytes", "int8_bytes")
_WIDE = 5
"""Costs that differ by more than this factor get a logarithmic axis."""


def _plots(said: Verdict) -> list[Plot]:
    """Of the round with the most families: against each cost that has a limit, or else against FLOPs."""
    if not said.rounds:
        return []
    name, contenders = max(
        said.rounds.items(), key=lambda found: (len({one.family for one in found[1]}), len(found[1]))
    )
    limits = said.stored.settings["limits"]
    is_error = said.judge.metric == "val_error" and said.final.target.has_classes
    y_unit = said.final.unit("val_accuracy") if is_error else said.unit

    def series(title: str, own: Sequence[Contender], cost: str, style: Any, colour: int) -> Series:
        x = [float(with_file_costs(vars(one), len(said.final.manifest.class_names))[cost]) for one in own]
        y = list(map(said.judge.value, own))
        ends = [found for one in own if (found := interval(*said.judge.figure(one)))]
        if is_error:
            y, ends = [1 - error for error in y], [(1 - high, 1 - low) for low, high in ends]
        return Series(title, x, y, style, colour, [one.name for one in own], ends if len(ends) == len(own) else [])

    plots = []
    for cost in [cost for cost in _PLOTTED if cost in limits] or ["flops"]:
        drawn = []
        for colour, family in enumerate(dict.fromkeys(one.family for one in contenders)):
            own = [one for one in contenders if one.family == family]
            drawn.append(series(family, own, cost, "diamonds" if family == BASELINE else "points", colour))
        title = f"The {name}: each family after a short training, with 95% intervals"
        if winners := [one for one in [*contenders, *said.rounds.get(FINALISTS, ())] if one.name == said.best.name]:
            drawn.append(replace(series("winner", winners[:1], cost, "star", BLACK), intervals=()))
            title += ". The winner is shown as a finalist" * (winners[0] not in contenders)
        spread = [x for one in drawn for x in one.x]
        is_wide = 0 < _WIDE * min(spread) < max(spread)
        plots.append(Plot(said.final.unit(cost), y_unit, drawn, title, limit=limits.get(cost), is_logarithmic=is_wide))
    return plots


def _answer(name: str, said: Verdict, folder: Path) -> Answer:
    stored, final = said.stored, said.final
    found = [*weaknesses(final), *said.augmentation()]
    cost = f"All of it took {duration(stored.seconds)}, with max_hours={values.text(stored.settings['max_hours'])}."
    cost += f" The final network's training took {duration(final.seconds)} on {final.result['device']}."
    findings = [
        Finding(WHAT_WAS_FOUND, " ".join(found)),
        Finding(AGAINST_BASELINES, " ".join([*said.comparison(), *said.race(), *said.search(), *said.baselines()])),
        Finding(COST, " ".join([*said.limits(), *said.file(), cost, *said.cheaper()])),
        Finding(CERTAINTY, run_certainty(final) + " The comparisons rest on one training each." * bool(said.rounds)),
    ]
    is_short = not said.rounds and COMPARING not in stored.steps
    headline = f"The final network reaches {said.score()}." + " There was no time for a search." * is_short
    figures = run_figures(final)
    del figures["training time"]
    if file := stored.steps.get(EXPORTING):
        figures[f"{files.ONNX}, in {'int8' if file['int8'] else 'float32'}"] = f"{units.count(file['bytes'])}B"
        figures["latency, on one thread"] = f"{file['latency']:.3g} ms"
    figures["time in all"] = duration(stored.seconds)
    first = [Finding("The model", " ".join([*said.network(), *said.teacher()])), *uses(final, folder / files.ONNX)]
    return Answer(name, headline, figures, [one for one in findings if one.text], next(iter(_plots(said)), None), first)


def auto_sections(folder: Path, name: str, with_inputs: bool) -> list[Section]:
    """Those of a finished folder, without the search's."""
    final = Trained(Run(folder / FINAL), FINAL)
    said = Verdict(StoredAuto.read(folder), final)
    about = "Within a round, all had the same time and validation inputs. Only the final network saw the test split."
    table = Section("contenders", "The contenders", about)
    with files.intact(folder / files.AUTO):
        answer = _answer(name, said, folder)
        table.plots += _plots(said)[1:]
        for round, contenders in said.rounds.items():
            for one in said.judge.ranked(contenders):
                figures = {said.judge.metric: said.judge.value(one), "train_seconds": one.seconds}
                figures |= {key: getattr(one, key) for key in ("params", "flops", "latency")}
                cells = {key: Cell.of(value, final.unit(key)) for key, value in figures.items()}
                table.rows.append(
                    {"name": one.name, "family": one.family, "round": round, "budget": one.budget} | cells
                )
    return [opening([answer], units.ABOUT_COSTS, "run"), table, *run_sections([final], with_inputs)]
