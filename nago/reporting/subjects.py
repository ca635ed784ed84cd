"""A study as a report speaks of it."""

import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from nago import values
from nago.errors import printable
from nago.reporting.estimators import deviation
from nago.reporting.parts import Series
from nago.study.results import Results
from nago.trial import Trial, samples_of


def label(value: object) -> str:
    """A config's value for people to read."""
    return printable(value) if value is None or isinstance(value, tuple | list) else values.text(value)


@dataclass(frozen=True)
class Subject:
    study: Results
    name: str
    colour: int

    @property
    def objective(self) -> str:
        return self.study.objectives[0]

    @property
    def maximized(self) -> bool:
        return self.study.goal.is_maximized(self.objective)

    @cached_property
    def scores(self) -> dict[int, list[Trial]]:
        return self.study.scores()

    @cached_property
    def ranking(self) -> list[Trial]:
        return self.study.ranking()

    def values(self, trials: Sequence[Trial], metric: str | None = None) -> list[float]:
        return [float(trial.metrics[metric or self.objective]) for trial in trials]

    def losses(self, trials: Sequence[Trial], metric: str | None = None) -> list[float]:
        """Like `values`, but lower is better."""
        sign = self.study.goal.sign(metric or self.objective)
        return [sign * value for value in self.values(trials, metric)]

    def samples(self, score: Trial) -> list[float]:
        return [float(sample[self.objective]) for sample in samples_of(score)]

    def best_first(self, trials: Sequence[Trial]) -> list[Trial]:
        return sorted(trials, key=lambda trial: trial.metrics[self.objective], reverse=self.maximized)

    def series(self, x: Sequence[Any], y: Sequence[Any], style: Any, trials: Sequence[Trial] = ()) -> Series:
        notes = [f"trial {trial.id}, budget {trial.budget}" for trial in trials]
        return Series(self.name, x, y, style, self.colour, notes)

    def row(self, score: Trial, metrics: Sequence[str]) -> dict[str, Any]:
        """A result with its spread, its config, and the command that gives its networks."""
        found = self.samples(score)
        row = {"study": self.name, "trial": score.id, "budget": score.budget, "samples": len(found)}
        row |= {name: score.metrics[name] for name in metrics}
        row["sd of the samples"] = deviation([found]) if len(found) > 1 else None
        row |= self.study.space.describe(score.config)
        if self.study.space.costs:
            place = f"./{self.study.path}" if str(self.study.path).startswith("-") else str(self.study.path)
            row["command"] = shlex.join(["nago", "sample", place, "--trial", str(score.id)])
        return row


def subjects_of(studies: Sequence[Results]) -> list[Subject]:
    """Each is named by as much of its path as tells it from the others."""
    paths = [os.path.abspath(study.folder) for study in studies]
    shared = os.path.commonpath([os.path.dirname(path) for path in paths])
    return [Subject(studies[i], os.path.relpath(path, shared), i) for i, path in enumerate(paths)]


def by_objective(subjects: Sequence[Subject]) -> dict[tuple[str, bool], list[Subject]]:
    """The studies that have a result, by their objective and whether it is maximised. Each group can share a plot."""
    groups: dict[tuple[str, bool], list[Subject]] = {}
    for subject in subjects:
        if subject.scores:
            groups.setdefault((subject.objective, subject.maximized), []).append(subject)
    return groups
