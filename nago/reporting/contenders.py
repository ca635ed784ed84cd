"""Say what the search of `nago auto` gained."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from nago import sizes, values
from nago.errors import show
from nago.reporting import units
from nago.settings.recipe import MIRRORING
from nago.study.contenders import BASELINE, FOUND, RANDOM, Contender, errors_of, lead_over, lead_over_random
from nago.study.noise import FEWEST_RANDOM, Gap
from nago.targets import CLASSES, Target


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
    done = "Training images are mirrored" if augment in MIRRORING else "No image is mirrored"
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
        return [f"Trained afresh, the best of {len(errors)} from the search has a validation error of {error}."]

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
