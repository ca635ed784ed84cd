"""Say what the search of `nago auto` gained."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from nago import values
from nago.reporting import units
from nago.targets import CLASS, LABELS, NUMBER

FOUND, RANDOM, BASELINE = "search", "random", "baseline"
"""Where a contender comes from."""
Contender = Mapping[str, Any]
_ERRORS = {LABELS: "1 minus the mean average precision", NUMBER: "the RMSE over the targets' deviation"}


def augment_verdict(errors: Mapping[str, float], target: str) -> list[str]:
    """What the error is, and which augmentation was chosen. `errors` has that of each, the best first."""
    lines = [f"The error is {_ERRORS[target]}."] if target in _ERRORS else []
    if errors:
        unit = units.of_training("val_error", target)
        tried = ", ".join(f"{name} {unit.text(error)}" for name, error in errors.items())
        lines.append(f"The augmentation is {next(iter(errors))}, which validated best in one trial each ({tried}).")
    return lines


def without_search(chosen: Contender, max_hours: float) -> str:
    network = f"the baseline {chosen['name']}" if chosen["kind"] == BASELINE else "a sample within your limits"
    return f"max_hours={values.text(max_hours)} is too little for a search, so this is {network}."


def standard_error(error: float, images: int, target: str) -> float:
    """That of a difference of two errors of about this size. It leaves out the noise of training.

    An RMSE's is that of normal errors. A mean average precision is treated as a rate, which is rough.
    """
    rate = max(error, 1 / images)
    variance = error**2 / 2 if target == NUMBER else rate * (1 - rate)
    return math.sqrt(2 * variance / images)


@dataclass(frozen=True)
class Judged:
    """Sentences on contenders that were each trained once, and validated on the same `val_size` images."""

    contenders: Sequence[Contender]
    chosen: Contender
    val_size: int
    target: str = CLASS

    @property
    def _unit(self) -> units.Unit:
        return units.of_training("val_error", self.target)

    def _errors(self, kind: str) -> list[float]:
        return [one["val_error"] for one in self.contenders if one["kind"] == kind]

    def _rivals(self, kind: str) -> dict[str, float]:
        """The error of each baseline, or the mean of the random samples. Without a search's network there are none."""
        if not self._errors(FOUND) or not (errors := self._errors(kind)):
            return {}
        if kind == RANDOM:
            return {f"The mean of {units.counted(len(errors), 'random sample')}": statistics.fmean(errors)}
        baselines = (one for one in self.contenders if one["kind"] == kind)
        over = {True: "", False: ", which is over your limits"}
        return {f"The baseline {one['name']}{over[one['keeps_limits']]}": one["val_error"] for one in baselines}

    def _gain(self, error: float) -> tuple[float, float]:
        """That of the search's best, and its noise."""
        best = min(self._errors(FOUND))
        return error - best, 2 * standard_error((error + best) / 2, self.val_size, self.target)

    def best(self) -> list[str]:
        if not (errors := self._errors(FOUND)):
            return []
        error = self._unit.text(min(errors))
        return [f"Trained afresh, the best of {len(errors)} from the search has a validation error of {error}."]

    def against(self, kind: str) -> list[str]:
        lines = []
        for name, error in self._rivals(kind).items():
            gain, noise = self._gain(error)
            outcome = f"The search {'gained' if gain > 0 else 'lost'} {self._unit.gap(abs(gain))}."
            if abs(gain) <= noise:
                outcome = f"That is within the noise of {self._unit.gap(noise)}, so no gain is shown."
            lines.append(f"{name}: {self._unit.text(error)}. {outcome}")
        return lines

    def in_short(self) -> str:
        outcomes: dict[str, list[str]] = {}
        for kind, name in (BASELINE, "the baseline"), (RANDOM, "random samples"):
            for gain, noise in map(self._gain, self._rivals(kind).values()):
                verb = "showed no gain over" if abs(gain) <= noise else "beat" if gain > 0 else "lost to"
                outcomes.setdefault(verb, []).append(name)
        parts = (verb + " " + (" or " if "no" in verb else " and ").join(names) for verb, names in outcomes.items())
        return f"The search {', and '.join(parts) or 'could not be compared with anything'}."

    def choice(self) -> list[str]:
        lines = [f"The final network is {self.chosen['name']}."]
        if any(one["val_error"] < self.chosen["val_error"] and one["keeps_limits"] for one in self.contenders):
            lines.insert(0, "A network that validated better was too slow for its final training.")
        return lines


def verdict(contenders: Sequence[Contender], chosen: Contender, val_size: int, target: str = CLASS) -> list[str]:
    judged = Judged(contenders, chosen, val_size, target)
    return [*judged.best(), *judged.against(BASELINE), *judged.against(RANDOM), *judged.choice()]
