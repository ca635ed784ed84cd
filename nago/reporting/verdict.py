"""What the race of `nago auto` found, in sentences."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nago.core import files, values
from nago.core.errors import listed, show
from nago.inference.export import NOT_QUANTISED, described, script_of
from nago.reporting import units
from nago.reporting.runs import run_certainty, run_score
from nago.reporting.scores import test_doubt, tested_figure
from nago.reporting.subjects import Trained
from nago.reporting.units import counted, duration
from nago.settings.recipe import MIRRORING_AUGMENTS
from nago.study.contenders import (
    AUGMENTING,
    BASELINE,
    CHOSEN,
    COMPARING,
    EXPORTING,
    FINALISTS,
    HEATS,
    MIRRORING,
    SEARCHING,
    TEACHER,
    Contender,
    Judge,
    StoredAuto,
)
from nago.study.statistics import lead
from nago.targets import Target

_CHEAPER = 0.75
"""A model costs less if it has at most this share of the FLOPs."""
_PRETRAINING = {"in1k": "ImageNet-1k", "lvd142m": "LVD-142M"}
"""By the last word of a tag of timm's."""


def pretraining(weights: str) -> str:
    data = _PRETRAINING.get(weights.replace(".", "_").rpartition("_")[2])
    return f"{weights}, pretrained on {data}" if data else f"the pretrained {weights}"


@dataclass(frozen=True)
class Verdict:
    """Sentences on a finished race. `final` is the run in final/."""

    stored: StoredAuto
    final: Trained

    @property
    def judge(self) -> Judge:
        return self.stored.judge(self.final.target)

    @property
    def unit(self) -> units.Unit:
        return self.final.unit(self.judge.metric)

    @property
    def best(self) -> Contender:
        return Contender.of(self.stored.best or {})

    @property
    def rounds(self) -> dict[str, list[Contender]]:
        """Those that ran, the last first."""
        return {name: found for name in (FINALISTS, HEATS) if (found := self.stored.contenders(name))}

    def _figure(self, contender: Contender) -> str:
        return self.unit.text(self.judge.value(contender))

    def _leader(self, contenders: Sequence[Contender]) -> Contender:
        """The final network, if it took part."""
        ranked = self.judge.ranked(contenders)
        within = [one for one in ranked if one.keeps_limits] or ranked
        return next((one for one in within if one.name == self.best.name), within[0])

    def score(self) -> str:
        """What follows "It reaches". Where rare classes count as much as common ones, the balanced figure leads."""
        if self.judge.metric != "val_balanced_error":
            return run_score(self.final)
        balanced = self.final.unit("test_balanced_accuracy")
        return f"{balanced.text(self.final.result['test_balanced_accuracy'])} {balanced.name} ({run_score(self.final)})"

    def network(self) -> list[str]:
        final, best = self.final, self.best
        name = f"the baseline {best.name}" if best.family == BASELINE else best.name
        data = counted(final.settings.train_size, f"training {final.inputs}")
        lines = [f"The final network is {name}, after {counted(len(final.history), 'epoch')} on {data}."]
        if final.settings.init_from:
            lines.append("Those went on from its earlier training.")
        if best.pretrained:
            lines.append(f"It began with the weights of {pretraining(best.pretrained)}.")
        if not self.rounds and COMPARING not in self.stored.steps:
            hours = values.text(self.stored.settings["max_hours"])
            lines.insert(0, f"max_hours={hours} is too little for a search, so this is {name}.")
        return lines + self.stored.notes

    def comparison(self) -> list[str]:
        """With the old network of `start_from`."""
        if not (found := self.stored.steps.get(COMPARING)):
            return ["The old network has other outputs, and is not compared."] * (COMPARING in self.stored.steps)
        old, new = (tested_figure(found[key]) for key in ("old", "new"))
        unit = self.final.unit(new.metric)
        inputs = counted(found["new"]["test_images"], f"test {self.final.inputs}")
        added = found["new_classes"]
        return [
            f"On the {inputs} that neither has seen{', of the classes that both know,' if added else ','} the old "
            f"network has {unit.text(old.value)} and the new one {unit.text(new.value)}.",
            f"The new one is {units.gap_words(lead(new, old), unit)}.",
            *[f"The new classes are {listed(added)}."] * bool(added),
        ]

    def file(self) -> list[str]:
        if not (found := self.stored.steps.get(EXPORTING)):
            return []
        return [NOT_QUANTISED] * self.lacks_int8 + described(found)

    @property
    def lacks_int8(self) -> bool:
        return "int8" in self.stored.settings and not self.stored.steps.get(EXPORTING, {}).get("int8")

    def limits(self) -> list[str]:
        asked = self.stored.steps.get(CHOSEN, self.stored.settings)["limits"]
        each = [f"{self.final.unit(cost).text(limit)} {self.final.unit(cost).name}" for cost, limit in asked.items()]
        return [f"The limits were {', '.join(each)}."] * bool(each)

    def rivals(self) -> list[str]:
        """Each family's best in the heats, in a few words."""
        ranked = self.judge.ranked(self.rounds.get(HEATS, ()))
        firsts = {one.family: one for one in reversed(ranked)}.values()
        each = [
            f"{one.name if one.family == BASELINE else one.family} {self._figure(one)}"
            + ("" if one.keeps_limits else " (over your limits)")
            for one in ranked
            if one in firsts
        ]
        return [f"After short trainings, the {self.unit.name} was: {', '.join(each)}."] * bool(each)

    def teacher(self) -> list[str]:
        taught = self.stored.result(TEACHER)
        if not taught or "teacher" not in self.final.result:
            has_unlabelled = "unlabelled" in self.stored.settings
            return ["The unlabelled inputs were not used, since no teacher validated clearly better."] * has_unlabelled
        teacher = Contender.of(taught["teacher"])
        more = f", and labelled {taught['unlabelled']:,} more inputs" if taught["unlabelled"] else ""
        name = pretraining(self.final.result["teacher"])
        return [f"Its teacher was a probe on {name}, which had a {self.unit.name} of {self._figure(teacher)}{more}."]

    def race(self) -> list[str]:
        """Each family's best, in the heats."""
        lines = [f"The error is: {meaning}."] if (meaning := self.final.target.error_meaning) and self.rounds else []
        for name, contenders in reversed(self.rounds.items()):
            ranked = self.judge.ranked(contenders)
            firsts = {one.family: one for one in reversed(ranked)}.values()
            shown = [
                f"{self._figure(one)} for {one.name}{'' if one.keeps_limits else ', which is over your limits'}"
                for one in ranked
                if one in firsts or name == FINALISTS
            ]
            where = "In the heats" if name == HEATS else "Among the finalists"
            inputs = f"{ranked[0].val_size:,} inputs"
            if groups := ranked[0].metrics.get("val_group_count"):
                inputs += f" of {counted(round(groups), 'group')}"
            inputs += f", in {ranked[0].folds} folds," * (ranked[0].folds > 1)
            lines.append(f"{where}, the {self.unit.name} on {inputs} was {'; '.join(shown)}.")
        return lines

    def search(self) -> list[str]:
        if not (searched := self.stored.result(SEARCHING)):
            return (
                ["There was no search: no generator was near the lead, or the time was short."] if self.rounds else []
            )
        trials = f" in {counted(searched['trials'], 'trial')}" if searched["trials"] else ""
        said = f"The family {searched['family']} was searched{trials}"
        finalists = self.stored.contenders(FINALISTS)
        found = [one for one in finalists if one.is_searched]
        if not found or not (others := [one for one in finalists if not one.is_searched]):
            return [f"{said}."]
        rival = self.judge.ranked(others)[0]
        gap = self.judge.lead(self.judge.ranked(found)[0], rival, len(found))
        return [f"{said}. Against {rival.name}, its best is {units.gap_words(gap, self.unit)}."]

    def baselines(self) -> list[str]:
        """Each in the last round that it took part in."""
        lines: dict[str, str] = {}
        for contenders in self.rounds.values():
            leader = self._leader(contenders)
            for one in contenders:
                if one.family == BASELINE and one.name not in (self.best.name, leader.name):
                    gap = self.judge.lead(leader, one, len(contenders) - 1)
                    lengths = f"after {duration(max(one.seconds, leader.seconds))} of training"
                    words = units.gap_words(gap, self.unit)
                    lines.setdefault(
                        one.name, f"Against the baseline {one.name}, {leader.name} was {words}, {lengths}."
                    )
        if self.rounds and self.best.is_final:
            length = duration(self.final.seconds)
            lines[""] = (
                f"None of this compares them at the final training's length of {length}, where gaps may be smaller."
            )
        return list(lines.values())

    def cheaper(self) -> list[str]:
        close: dict[str, str] = {}
        for contenders in self.rounds.values():
            leader = self._leader(contenders)
            for one in contenders:
                is_cheaper = one.keeps_limits and one.flops <= _CHEAPER * self.best.flops
                if is_cheaper and self.judge.lead(leader, one).outcome not in ("better", "ahead"):
                    figures = f"{self._figure(one)} against {self._figure(leader)}"
                    close.setdefault(one.name, f"{one.name} ({units.count(one.flops)} FLOPs, {figures})")
        return [f"At lower cost, within the noise: {'; '.join(close.values())}."] if close else []

    def augmentation(self) -> list[str]:
        lines = []
        if tried := self.stored.result(AUGMENTING):
            each = ", ".join(f"{name} {self.unit.text(figure)}" for name, figure in tried.items())
            lines.append(f"Of the augmentations, {next(iter(tried))} validated best, in one trial each ({each}).")
        if self.final.inputs != "image":
            return lines
        return [*lines, self._mirroring(self.stored.result(MIRRORING))]

    def _mirroring(self, test: Mapping[str, Any] | None) -> str:
        is_mirrored = self.final.settings.recipe.augment in MIRRORING_AUGMENTS
        done = "Training images are mirrored" if is_mirrored else "No image is mirrored"
        done += " and turned" * (self.final.settings.recipe.augment == "turn")
        if not test or (test["outcome"] == "safe" and not is_mirrored):
            return f"{done}."
        error, mirrored = map(self.final.unit("val_error").text, (test["error"], test["mirrored_error"]))
        figures = f"on {test['images']:,} images, an error of {error} became {mirrored} in the mirror"
        if test["outcome"] == "harmful":
            worst = f", above all to {show(test['worst'])}" if test["worst"] else ""
            return f"{done}, since a test showed that mirroring does harm{worst}: {figures}."
        found = "showed that mirroring is safe" if test["outcome"] == "safe" else "could not rule out harm"
        return f"{done}, since a test {found}: {figures}."


def verdict(stored: StoredAuto, final: Trained) -> list[str]:
    """Paragraphs: what the user got, how the race went, and how the inputs were augmented."""
    said = Verdict(stored, final)
    paragraphs = [
        [f"It reaches {said.score()}. {run_certainty(final)}", *said.network(), *said.teacher()],
        said.comparison(),
        said.file(),
        said.race(),
        [*said.search(), *said.baselines(), *said.cheaper()],
        said.augmentation(),
    ]
    return [" ".join(lines) for lines in paragraphs if lines]


def best_so_far(stored: StoredAuto, target: Target) -> str:
    """Words for a progress bar. The network of `start_from` has no validation figure."""
    if not stored.best or "goal" not in stored.steps:
        return ""
    judge = stored.judge(target)
    best, unit = Contender.of(stored.best), units.of_training(judge.metric, target)
    return f"Best {unit.name} {unit.text(judge.value(best))}, " if judge.metric in best.metrics else ""


def summary(stored: StoredAuto, final: Trained, folder: Path) -> str:
    """What the user got, how good it is against what, what it costs, and how to use it. `folder` is as typed."""
    said = Verdict(stored, final)
    inputs = counted(final.result["test_images"], f"test {final.inputs}")
    use = values.command_line("predict", folder, "FILE")
    if EXPORTING in stored.steps:
        use = values.shell_line("python", script_of(folder / files.ONNX), "FILE")
    parts = {
        "Model": [*said.network(), *said.teacher(), *said.augmentation()[-1:]],
        "Score": [f"It reaches {said.score()} on {inputs}.", test_doubt(final.result), *said.comparison()],
        "Rivals": said.rivals(),
        "Cost": [
            f"It has {final.size}.",
            *said.limits(),
            *said.file()[: 1 + said.lacks_int8],
            f"All this took {duration(stored.seconds)}.",
        ],
        "Use": [use],
        "Report": [str(folder / files.REPORT)],
    }
    return "\n".join(f"{f'{name}:':8}{' '.join(lines)}" for name, lines in parts.items() if lines)
