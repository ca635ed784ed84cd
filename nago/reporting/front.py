"""The section on the Pareto front."""

import contextlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from nago.core.errors import ConfigError
from nago.core.trial import FROM_A_PARENT, Trial
from nago.methods.base import best_first, is_finite_number, non_dominated
from nago.reporting import units
from nago.reporting.parts import Plot, Section, Series
from nago.reporting.subjects import Subject
from nago.reporting.units import Unit
from nago.search_spaces.spaces import COST_SAMPLES

MOST_NETWORKS = 500
"""Each is read from its trial's folder. Of more, those are shown whose generators are nearest to the front."""


@dataclass(frozen=True)
class _Axis:
    metric: str
    unit: Unit
    maximized: bool

    @classmethod
    def of(cls, subject: Subject, metric: str) -> "_Axis":
        return cls(metric, subject.plain_unit(metric), subject.study.goal.is_maximized(metric))


@dataclass(frozen=True)
class _Front:
    """A study's front in the metrics `names`, among its `scores`."""

    subject: Subject
    names: list[str]
    scores: list[Trial]

    @classmethod
    def of(cls, subject: Subject, names: list[str]) -> "_Front":
        """Of the networks that were trained, each at its own cost, where a generator's is only a mean."""
        budget = max(subject.scores)
        if subject.trains and subject.searches_generators:
            counted = filter(subject.study.counts, subject.study.trials)
            trials = [one for one in counted if one.budget == budget and one.source not in FROM_A_PARENT]
            order = best_first(np.array([subject.losses(trials, name) for name in names], float).T)[:MOST_NETWORKS]
            with contextlib.suppress(ConfigError):  # They need a plug-in.
                own = [replace(trials[at], metrics=trials[at].metrics | subject.own_costs(trials[at])) for at in order]
                return cls(replace(subject, at_own_cost=True), names, subject.best_first(own))
        return cls(subject, names, subject.best_first(subject.scores[budget]))

    @cached_property
    def best(self) -> list[Trial]:
        return self._unbeaten(self.scores, self.names)

    def _unbeaten(self, scores: list[Trial], names: Sequence[str]) -> list[Trial]:
        losses = np.array([self.subject.losses(scores, name) for name in names], float).T
        return list(itertools.compress(scores, non_dominated(losses)))

    def anchor(self, score: Trial) -> str:
        return f"front-{self.subject.colour}-{score.id}"

    def fits(self, axes: Sequence[_Axis]) -> bool:
        """Whether it has these metrics with the same units and directions, and optimised one of them."""
        names = [axis.metric for axis in axes]
        is_alike = all(axis == _Axis.of(self.subject, axis.metric) for axis in axes)
        has_all = all(is_finite_number(score.metrics.get(name)) for score in self.scores for name in names)
        return is_alike and has_all and bool(set(names) & set(self.subject.study.objectives))

    def series(self, x: str, y: str) -> list[Series]:
        """The beaten configs, the staircase, and on top the front's points."""
        subject = self.subject

        def layer(trials: Sequence[Trial], style: str) -> Series:
            return subject.series(subject.values(trials, x), subject.values(trials, y), style, trials)

        ids = {score.id for score in self.best}
        beaten = [score for score in self.scores if score.id not in ids]
        stairs = sorted(self._unbeaten(self.best, [x, y]), key=lambda score: subject.losses([score], x))
        layers = [layer(beaten, "cloud")] if beaten else []
        layers += [layer(stairs, "steps")] if len(self.names) == 2 else []
        return [*layers, replace(layer(self.best, "points"), rows=list(map(self.anchor, self.best)))]


def _names(subject: Subject, subjects: Sequence[Subject]) -> list[str]:
    """Its objectives. One alone is set against a cost: one that another study optimised, or else memory."""
    names = subject.study.objectives
    wanted = [name for other in subjects for name in other.study.objectives[1:]]
    costs = [name for name in [*wanted, "memory"] if name in subject.study.space.costs and name not in names]
    return names + costs[:1] if len(names) == 1 else names


def _about(fronts: Sequence[_Front]) -> str:
    lines = [
        "Those that no other beats in every objective, at the largest budget that has a result. Click one for its row."
    ]
    if any(one.subject.at_own_cost for one in fronts):
        lines.append("Each point is one trained network, at its own cost. A fresh sample of its generator differs.")
    if any(one.subject.searches_generators and not one.subject.at_own_cost for one in fronts):
        lines.append(f"A generator's cost is the mean of {COST_SAMPLES} samples, so that of a fresh sample differs.")
    if any(one.subject.study.space.costs for one in fronts):
        lines.append(units.ABOUT_COSTS)
    return " ".join(lines)


def front(subjects: Sequence[Subject]) -> Section:
    notes = []
    fronts = []
    for subject in subjects:
        names = _names(subject, subjects)
        if len(names) == 1 or not subject.scores:
            notes.append(f"{subject.name} has {'one objective' if subject.scores else 'no result yet'}.")
        else:
            fronts.append(_Front.of(subject, names))
    section = Section("front", "Pareto front", _about(fronts), notes)

    planes: dict[frozenset[_Axis], tuple[_Axis, _Axis]] = {}
    for one in fronts:
        for y, x in itertools.combinations([_Axis.of(one.subject, name) for name in one.names], 2):
            planes.setdefault(frozenset([x, y]), (x, y))
    shown = {one.subject.name: list(one.names) for one in fronts}
    for x, y in planes.values():
        members = [one for one in fronts if one.fits([x, y])]
        for one in members:
            shown[one.subject.name] += [axis.metric for axis in (y, x) if axis.metric not in shown[one.subject.name]]
        x_unit, y_unit = (
            next((one.subject.unit(axis.metric) for one in members if one.subject.is_mean(axis.metric)), axis.unit)
            for axis in (x, y)
        )
        series = [layer for one in members for layer in one.series(x.metric, y.metric)]
        series.sort(key=lambda layer: bool(layer.rows))
        section.plots.append(Plot(x_unit, y_unit, series, zoomed=True, maximized=y.maximized))

    for one in fronts:
        subject = one.subject
        names = shown[subject.name]
        section.rows += [subject.row(score, names) for score in one.best]
        section.anchors += map(one.anchor, one.best)
        if idle := [subject.plain_unit(name).name for name in names if name not in subject.study.objectives]:
            own = " and ".join(subject.plain_unit(name).name for name in subject.study.objectives)
            section.notes.append(f"{subject.name} optimised {own}. It is also shown against {' and '.join(idle)}.")
    return section
