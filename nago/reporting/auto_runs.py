"""The report on a folder of `nago auto`: the final network's answer, then its run, and then the search."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from nago import files, values
from nago.reporting import contenders, run_answer, run_sections, units
from nago.reporting.parts import (
    BASELINES,
    CERTAINTY,
    COST,
    FOUND,
    GREY,
    RANDOM,
    Answer,
    Cell,
    Finding,
    Plot,
    Section,
    Series,
    opening,
)
from nago.reporting.runs import Trained
from nago.reporting.units import counted
from nago.study import contenders as kinds
from nago.study.contenders import AUGMENTING, BASELINE, FINAL, MIRRORING, RECORD, Contender, StoredAuto
from nago.study.noise import interval
from nago.train.run import Run


def _plot(rivals: list[Contender], chosen: Contender, final: Trained) -> Plot:
    def marks(name: str, group: list[Contender], style: Any, colour: int) -> Series:
        x, y = ([getattr(one, key) for one in group] for key in ("flops", "val_error"))
        ends = (interval(*one.figure(final.target)) for one in group)
        return Series(name, x, y, style, colour, [one.name for one in group], list(filter(None, ends)))

    def of_kind(kind: str) -> list[Contender]:
        return [one for one in rivals if one.kind == kind and one.name != chosen.name]

    series = [
        replace(marks("random", of_kind(kinds.RANDOM), "cloud", GREY), intervals=()),
        marks("searched", of_kind(kinds.FOUND), "points", 0),
        marks("baseline", of_kind(BASELINE), "diamonds", 2),
        marks("chosen", [chosen], "star", 1),
    ]
    title = f"The contenders after {counted(chosen.budget, 'epoch')}, with 95% intervals"
    return Plot(final.unit("flops"), final.unit("val_error"), [one for one in series if one.x], title)


def _answer(name: str, record: StoredAuto, final: Trained) -> Answer:
    steps = record.steps
    chosen = record.chosen
    rivals = record.confirmed
    seconds = steps.get("seconds", record.seconds)
    hours = record.settings["max_hours"]
    data = f"{counted(final.settings.train_size, final.inputs)} of {final.manifest.dataset_name}"
    found = [f"It trained for {counted(chosen.epochs, 'epoch')} on all {data}.", *run_answer.weaknesses(final)]
    headline = f"The final network reaches {run_answer.score(final)}."
    certainty = run_answer.certainty(final)
    comparisons = []
    if rivals:
        judged = contenders.Judged(rivals, chosen, final.target)
        augments = contenders.augment_verdict(steps.get(AUGMENTING, {}), final.target)
        found = [*judged.choice(), *found, *augments]
        unknown = "Unknown. The time did not allow for one, or it failed."
        comparisons = [
            Finding(BASELINES, " ".join(judged.best() + (judged.against(BASELINE) or [unknown]))),
            Finding(RANDOM, " ".join(judged.against(kinds.RANDOM)) or unknown),
        ]
        headline += f" {judged.in_short()}"
        certainty += (
            f" The comparisons rest on one training each, of {counted(chosen.budget, 'epoch')} on "
            f"{counted(chosen.train_size, final.inputs)}, and on {chosen.val_size:,} for validation."
        )
    else:
        headline += " There was no time for a search."
        found.insert(0, contenders.without_search(chosen, hours))
    cost = f"All of it took {units.duration(seconds)}, with max_hours={values.text(hours)}."
    cost += f" The final training took {units.duration(final.seconds)} on {final.result['device']}."
    found += contenders.mirror_verdict(
        steps.get(MIRRORING), final.settings.recipe.augment, final.image_size, final.target
    )
    findings = [Finding(FOUND, " ".join(found)), *comparisons, Finding(COST, cost), Finding(CERTAINTY, certainty)]
    figures = run_answer.figures(final) | {"time in all": units.duration(seconds)}
    return Answer(name, headline, figures, findings, _plot(rivals, chosen, final) if rivals else None)


def sections(folder: Path, name: str, with_inputs: bool) -> list[Section]:
    """Those of a finished folder, without the search's."""
    record = StoredAuto.read(folder)
    final = Trained(Run(folder / FINAL), FINAL)
    about = "Each was trained afresh, on one split with one recipe. Only the final network saw the test split."
    table = Section("contenders", "The contenders", about)
    with files.intact(folder / RECORD):
        answer = _answer(name, record, final)
        for one in sorted(record.confirmed, key=lambda one: one.val_error):
            shown = "val_error", "params", "flops", "latency"
            cells = {key: Cell.of(getattr(one, key), final.unit(key)) for key in shown}
            table.rows.append({"name": one.name, "budget": one.budget} | cells)
    return [opening([answer], units.ABOUT_COSTS, "run"), table, *run_sections.sections([final], with_inputs)]
