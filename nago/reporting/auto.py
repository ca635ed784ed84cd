"""What the search of `nago auto` gained, in sentences; and the report on its folder."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nago.core import files, sizes, values
from nago.core.errors import show
from nago.reporting import units
from nago.reporting.parts import (
    AGAINST_BASELINES,
    AGAINST_RANDOM,
    CERTAINTY,
    COST,
    GREY,
    WHAT_WAS_FOUND,
    Answer,
    Cell,
    Finding,
    Plot,
    Section,
    Series,
    opening,
)
from nago.reporting.runs import run_certainty, run_figures, run_score, run_sections, weaknesses
from nago.reporting.subjects import Trained
from nago.reporting.units import counted
from nago.settings.recipe import MIRRORING_AUGMENTS
from nago.study.contenders import (
    AUGMENTING,
    BASELINE,
    FINAL,
    FOUND,
    MIRRORING,
    RANDOM,
    RECORD,
    Contender,
    StoredAuto,
    errors_of,
    lead_over,
    lead_over_random,
)
from nago.study.statistics import FEWEST_RANDOM, Gap, interval
from nago.targets import CLASSES, Target
from nago.train.run import Run


def augment_verdict(errors: Mapping[str, float], target: Target) -> list[str]:
    """What the error is, and which augmentation was chosen. `errors` has that of each, the best first."""
    lines = [f"The error is: {target.error_meaning}."] if target.error_meaning else []
    if errors:
        unit = units.of_training("val_error", target)
        tried = ", ".join(f"{name} {unit.text(error)}" for name, error in errors.items())
        lines.append(f"Of the augmentations, {next(iter(errors))} validated best, in one trial each ({tried}).")
    return lines


def mirror_verdict(test: Mapping[str, Any] | None, augment: str, size: sizes.Size | None, target: Target) -> list[str]:
    """Whether the final training, with that `augment`, mirrors its images, and what the `test` of that found."""
    if sizes.is_signal(size or 0):
        return []
    done = "Training images are mirrored" if augment in MIRRORING_AUGMENTS else "No image is mirrored"
    if not test:
        return [f"{done}."]
    error, mirrored = map(units.of_training("val_error", target).text, (test["error"], test["mirrored_error"]))
    figures = f"on {test['images']:,} images, an error of {error} became {mirrored} in the mirror"
    if test["outcome"] == "harmful":
        worst = f", above all to {show(test['worst'])}" if test["worst"] else ""
        return [f"{done}, since a test showed that mirroring does harm{worst}: {figures}."]
    found = "showed that mirroring is safe" if test["outcome"] == "safe" else "could not rule out harm"
    return [f"{done}, since a test {found}: {figures}."]


def without_search(chosen: Contender, max_hours: float) -> str:
    network = f"the baseline {chosen.name}" if chosen.kind == BASELINE else "a sample within your limits"
    return f"max_hours={values.text(max_hours)} is too little for a search, so this is {network}."


@dataclass(frozen=True)
class Judged:
    """Sentences on contenders that were each trained once, and validated on the same images."""

    contenders: Sequence[Contender]
    chosen: Contender
    target: Target = CLASSES

    @property
    def _unit(self) -> units.Unit:
        return units.of_training("val_error", self.target)

    def _errors(self, kind: str) -> list[float]:
        return errors_of(self.contenders, kind)

    def _gaps(self, kind: str) -> dict[str, tuple[float, Gap | None]]:
        """The error of each baseline, or the mean of the random samples, with the lead of the search's best over it."""
        if not self._errors(FOUND) or not (errors := self._errors(kind)):
            return {}
        if kind == RANDOM:
            name = f"The mean of {units.counted(len(errors), 'random sample')}"
            return {name: (statistics.fmean(errors), lead_over_random(self.contenders, self.target))}
        over = {True: "", False: ", which is over your limits"}
        return {
            f"The baseline {one.name}{over[one.keeps_limits]}": (
                one.val_error,
                lead_over(one, self.contenders, self.target),
            )
            for one in self.contenders
            if one.kind == kind
        }

    def best(self) -> list[str]:
        if not (errors := self._errors(FOUND)):
            return []
        error = self._unit.text(min(errors))
        return [f"Trained from scratch, the best of {len(errors)} from the search has a validation error of {error}."]

    def against(self, kind: str) -> list[str]:
        lines = []
        for name, (error, gap) in self._gaps(kind).items():
            if not gap:
                outcome = f"A comparison takes {FEWEST_RANDOM}, so no gain is shown."
            elif gap.outcome == "level":
                outcome = f"That is within the noise of {self._unit.gap(gap.margin)}, so no gain is shown."
            else:
                outcome = f"The search {'gained' if gap.size > 0 else 'lost'} {self._unit.gap(abs(gap.size))}."
            lines.append(f"{name}: {self._unit.text(error)}. {outcome}")
        return lines

    def in_short(self) -> str:
        outcomes: dict[str, list[str]] = {}
        for kind, name in (BASELINE, "the baseline"), (RANDOM, "random samples"):
            for _, gap in self._gaps(kind).values():
                verb = {"better": "beat", "worse": "lost to"}.get(gap.outcome if gap else "", "showed no gain over")
                outcomes.setdefault(verb, []).append(name)
        parts = (verb + " " + (" or " if "no" in verb else " and ").join(names) for verb, names in outcomes.items())
        return f"The search {', and '.join(parts) or 'could not be compared with anything'}."

    def choice(self) -> list[str]:
        lines = [f"The final network is {self.chosen.name}."]
        if any(one.val_error < self.chosen.val_error and one.keeps_limits for one in self.contenders):
            lines.insert(0, "A network that validated better was too slow for its final training.")
        return lines


def verdict(contenders: Sequence[Contender], chosen: Contender, target: Target = CLASSES) -> list[str]:
    judged = Judged(contenders, chosen, target)
    return [*judged.best(), *judged.against(BASELINE), *judged.against(RANDOM), *judged.choice()]


def _plot(rivals: list[Contender], chosen: Contender, final: Trained) -> Plot:
    def marks(name: str, group: list[Contender], style: Any, colour: int) -> Series:
        x, y = ([getattr(one, key) for one in group] for key in ("flops", "val_error"))
        ends = (interval(*one.figure(final.target)) for one in group)
        return Series(name, x, y, style, colour, [one.name for one in group], list(filter(None, ends)))

    def of_kind(kind: str) -> list[Contender]:
        return [one for one in rivals if one.kind == kind and one.name != chosen.name]

    series = [
        replace(marks("random", of_kind(RANDOM), "cloud", GREY), intervals=()),
        marks("searched", of_kind(FOUND), "points", 0),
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
    found = [f"It trained for {counted(chosen.epochs, 'epoch')} on all {data}.", *weaknesses(final)]
    headline = f"The final network reaches {run_score(final)}."
    certainty = run_certainty(final)
    comparisons = []
    if rivals:
        judged = Judged(rivals, chosen, final.target)
        augments = augment_verdict(steps.get(AUGMENTING, {}), final.target)
        found = [*judged.choice(), *found, *augments]
        unknown = "Unknown. The time did not allow for one, or it failed."
        comparisons = [
            Finding(AGAINST_BASELINES, " ".join(judged.best() + (judged.against(BASELINE) or [unknown]))),
            Finding(AGAINST_RANDOM, " ".join(judged.against(RANDOM)) or unknown),
        ]
        headline += f" {judged.in_short()}"
        certainty += (
            f" The comparisons rest on one training each, of {counted(chosen.budget, 'epoch')} on "
            f"{counted(chosen.train_size, final.inputs)}, and on {chosen.val_size:,} for validation."
        )
    else:
        headline += " There was no time for a search."
        found.insert(0, without_search(chosen, hours))
    cost = f"All of it took {units.duration(seconds)}, with max_hours={values.text(hours)}."
    cost += f" The final training took {units.duration(final.seconds)} on {final.result['device']}."
    found += mirror_verdict(steps.get(MIRRORING), final.settings.recipe.augment, final.image_size, final.target)
    findings = [
        Finding(WHAT_WAS_FOUND, " ".join(found)),
        *comparisons,
        Finding(COST, cost),
        Finding(CERTAINTY, certainty),
    ]
    figures = run_figures(final) | {"time in all": units.duration(seconds)}
    return Answer(name, headline, figures, findings, _plot(rivals, chosen, final) if rivals else None)


def auto_sections(folder: Path, name: str, with_inputs: bool) -> list[Section]:
    """Those of a finished folder, without the search's."""
    record = StoredAuto.read(folder)
    final = Trained(Run(folder / FINAL), FINAL)
    about = "Each was trained from scratch, on one split with one recipe. Only the final network saw the test split."
    table = Section("contenders", "The contenders", about)
    with files.intact(folder / RECORD):
        answer = _answer(name, record, final)
        for one in sorted(record.confirmed, key=lambda one: one.val_error):
            shown = "val_error", "params", "flops", "latency"
            cells = {key: Cell.of(getattr(one, key), final.unit(key)) for key in shown}
            table.rows.append({"name": one.name, "budget": one.budget} | cells)
    return [opening([answer], units.ABOUT_COSTS, "run"), table, *run_sections([final], with_inputs)]
