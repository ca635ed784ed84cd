"""The sections on what a search found, on its Pareto front, on how it ran, and on the trials that failed."""

import contextlib
import datetime
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from nago.core import values
from nago.core.errors import ConfigError
from nago.core.trial import FROM_A_PARENT, Config, State, Trial, config_key
from nago.methods.base import is_finite_number, non_dominated
from nago.reporting import units
from nago.reporting.parts import Cell, Drawing, Plot, Section, Series
from nago.reporting.subjects import Subject, by_objective, label
from nago.reporting.units import Unit
from nago.search_spaces.spaces import COST_SAMPLES
from nago.train.run import RUN_FILE, Run

_CLASSES_SHOWN, _CURVES = 12, 6
_EPOCHS = Unit("epochs so far")
_TIME = Unit("time of all trials so far", "time")
_IDS_SHOWN, _CONFIGS_SHOWN, _TRAITS_SHOWN = 10, 3, 4
_FEWEST_FOR_A_RANGE = 4


def _classes(subject: Subject) -> str | None:
    runs = (Run(subject.study.trial_folder(trial.id)) for trial in subject.study.trials)
    if not (run := next((run for run in runs if (run.folder / RUN_FILE).exists()), None)):
        return None
    return listed(run.manifest().class_names)


def listed(names: Sequence[str]) -> str:
    return f"{len(names):,}: {', '.join(names[:_CLASSES_SHOWN])}{', …' * (len(names) > _CLASSES_SHOWN)}"


def overview(subjects: Sequence[Subject]) -> Section:
    section = Section("studies", "Studies", "Each objective has its direction. Budgets are in epochs.")
    for subject in subjects:
        study = subject.study
        states = Counter(trial.state for trial in study.trials)
        clock = str(datetime.timedelta(seconds=round(min(study.seconds, 1e12))))
        limits = [f"{name} {subject.unit(name).text(limit)}" for name, limit in study.manifest.limits.items()]
        section.rows.append(
            {
                "study": subject.name,
                "state": subject.state,
                "method": study.manifest.settings.method,
                "objectives": values.text(study.objectives),
                "directions": values.text(study.directions),
                "budgets": values.text(study.budgets),
                "limits": ", ".join(limits) or None,
                **{str(state): states[state] for state in (State.DONE, State.FAILED, State.RUNNING)},
                "pruned": states[State.PRUNED] or None,
                "epochs": study.epochs,
                "time of all trials": Cell(clock, units.duration(study.seconds)),
                "data set": study.manifest.dataset_name,
                "training images": study.manifest.settings.train_size,
                "validation images": study.manifest.settings.val_size,
                subject.target.plural: _classes(subject),
            }
        )
    return section


def winner(subjects: Sequence[Subject]) -> Section:
    about = (
        "The best config at the largest budget that has a result. Where results are noisy, like configs have a say, so "
        "this need not be the best figure. It is still partly luck: for a figure to publish, train fresh samples."
    )
    section = Section("winner", "The winner", about)
    for subject in subjects:
        if not subject.ranking:
            section.notes.append(f"{subject.name} has no finished trial yet.")
            continue
        best, study = subject.ranking[0], subject.study
        sizes = [name for name in ("params", "flops") if name in study.space.costs and name not in study.objectives]
        section.rows.append(subject.row(best, study.objectives + sizes))
        section.notes += [f"{subject.name}: {warning}" for warning in study.warnings() + study.edges()]
        with contextlib.suppress(ConfigError):  # The space has no networks, or this one needs a plug-in.
            caption = f"{subject.name}: the network of trial {best.id}"
            section.drawings.append(Drawing(study.architecture(best.id), caption))
    return section


def _winners_cell(subject: Subject, metric: str, value: float | None) -> Cell | None:
    """For a column that also holds single networks, so the cell itself says if it is a mean."""
    unit = subject.plain_unit(metric)
    if value is not None and subject.is_mean(metric):
        return Cell(value, f"mean {unit.text(value)}", unit.name)
    return Cell.of(value, unit)


def baselines(subjects: Sequence[Subject]) -> Section:
    about = (
        "Each baseline is a network made by hand, trained once on the study's data, with its recipe, for its largest "
        "budget. The winner is the best of many trials, which flatters it: to compare fairly, train both from scratch. "
        + units.ABOUT_COSTS
    )
    section = Section("baselines", "Beside networks made by hand", about)
    for subject in subjects:
        if not (found := subject.study.baselines()):
            continue
        names = list(dict.fromkeys([*subject.study.objectives, "val_error", "params", "flops", "train_seconds"]))
        for best in subject.ranking[:1]:
            row: dict[str, Any] = {"study": subject.name, "network": f"the winner, trial {best.id}"}
            row["budget"] = best.budget
            section.rows.append(row | {name: _winners_cell(subject, name, best.metrics.get(name)) for name in names})
        for one in found:
            if one["state"] == State.DONE:
                row = {"study": subject.name, "network": one["name"], "budget": one["budget"]}
                section.rows.append(row | {name: Cell.of(one.get(name), subject.plain_unit(name)) for name in names})
                if over := one["over_limits"]:
                    section.notes.append(f"In {subject.name}, {one['name']} is over your limits: its {over}.")
            else:
                reason = f"failed: {one['error']}" if one["error"] else "has not finished yet."
                section.notes.append(f"In {subject.name}, the baseline {one['name']} {reason}")
    return section


def progress(subjects: Sequence[Subject]) -> Section:
    about = (
        "Each dot is a trial at the largest budget that has a result, and the line is the best so far. The cost "
        "counts all trials, short and failed ones too, in the order in which they ended."
    )
    section = Section("progress", "Best result against cost", about)
    section.notes += [f"{one.name} has no finished trial yet." for one in subjects if not one.scores]
    for (objective, maximized), group in by_objective(subjects).items():
        series: dict[Unit, list[Series]] = defaultdict(list)
        for subject in group:
            ended = sorted((t for t in subject.study.trials if t.finished is not None), key=lambda t: t.finished or 0)
            budget = max(subject.scores)
            shown = [subject.study.counts(t) and t.budget == budget and t.source not in FROM_A_PARENT for t in ended]
            found = subject.values(trials := list(itertools.compress(ended, shown)))
            best = list(itertools.accumulate(found, max if maximized else min))
            costs = {_EPOCHS: [float(t.epochs) for t in ended], _TIME: [t.cost for t in ended]}
            for unit, cost in costs.items():
                spent = list(itertools.accumulate(cost))
                x = list(itertools.compress(spent, shown))
                series[unit].append(subject.series(x, found, "cloud", trials))
                series[unit].append(subject.series([*x, spent[-1]], [*best, best[-1]], "steps", [*trials, ended[-1]]))
        for unit, drawn in series.items():
            section.plots.append(Plot(unit, objective, drawn, zoomed=True, maximized=maximized))
    return section


def curves(subjects: Sequence[Subject]) -> Section:
    about = f"The training loss of the best {_CURVES} configs, and of up to {_CURVES} trials that have not ended."
    section = Section("curves", "Learning curves", about)
    for subject in subjects:
        running = [trial for trial in subject.study.trials if trial.state is State.RUNNING]
        series: list[Series] = []
        for trial in subject.ranking[:_CURVES] + running[:_CURVES]:
            if history := Run(subject.study.trial_folder(trial.id)).metrics().history:
                x, y = ([epoch[key] for epoch in history] for key in ("epoch", "train_loss"))
                name = f"trial {trial.id}{' (running)' * (trial in running)}"
                series.append(Series(name, x, y, "line", len(series)))
        if series:
            section.plots.append(Plot("epoch", "training loss", series, subject.name))
        else:
            section.notes.append(f"{subject.name} has no stored epochs.")
    return section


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
    """A study's front in the metrics `names`."""

    subject: Subject
    names: list[str]

    @cached_property
    def scores(self) -> list[Trial]:
        return self.subject.best_first(self.subject.scores[max(self.subject.scores)])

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
        "The configs that no other beats in every objective, at the largest budget that has a result. Point at one, "
        "or tap it, to find its row."
    ]
    if any(one.subject.searches_generators for one in fronts):
        lines.append(
            f"A generator's cost is the mean of {COST_SAMPLES} samples, so that of a fresh sample differs. The network "
            "that its trial trained has a column and a command of its own."
        )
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
            fronts.append(_Front(subject, names))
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


def _cause(trial: Trial) -> str:
    error = trial.error or ""
    if trial.state is State.REJECTED:
        return "rejected before training"
    if trial.lost:
        return "timed out" if "trial_timeout" in error else "lost with its worker"
    if re.search("out of memory|MemoryError", error, re.IGNORECASE):
        return "out of memory"
    if re.search("^Training diverged|is not a finite number", error):
        return "diverged"
    raised = re.findall(r"^([\w.]+): ", error, re.MULTILINE)  # The last is that of a traceback.
    return raised[-1] if raised else "other"


def _trait(key: str, failed: Sequence[Config], done: Sequence[Config]) -> tuple[int, str] | None:
    """A value that all `failed` have, or a bound that parts them from all `done`. It comes with its count in `done`."""
    found = [config[key] for config in failed]
    others = [config[key] for config in done if key in config]
    if len(set(map(repr, found))) == 1:
        return list(map(repr, others)).count(repr(found[0])), f"{key}={label(found[0])}"
    if min(len(found), len(others)) < _FEWEST_FOR_A_RANGE or not all(map(is_finite_number, found + others)):
        return None
    if min(found) > max(others):
        return 0, f"{key} of {values.text(min(found))} or more"
    return (0, f"{key} of {values.text(max(found))} or less") if max(found) < min(others) else None


def _in_common(failed: Sequence[Config], done: Sequence[Config]) -> str | None:
    """What several configs that failed share, and not all that finished. The rarest among those comes first."""
    if len(failed) < 2:
        return None
    keys = [key for key in failed[0] if all(key in config for config in failed)]
    traits = sorted(filter(None, (_trait(key, failed, done) for key in keys)))
    if not done:
        return "\n".join(text for _, text in traits[:_TRAITS_SHOWN]) or None
    rare = [(count, text) for count, text in traits if count < len(done)][:_TRAITS_SHOWN]
    return "\n".join(f"{text} (in {count:,} of {len(done):,} configs that finished)" for count, text in rare) or None


def _distinct(trials: Sequence[Trial]) -> list[Trial]:
    """One for each config."""
    return list({config_key(trial.config): trial for trial in trials}.values())


def _configs(trials: Sequence[Trial]) -> str:
    lines = [
        f"trial {trial.id}: " * (trial.state is State.FAILED) + values.text(trial.config)
        for trial in trials[-_CONFIGS_SHOWN:]
    ]
    hidden = len(trials) - len(lines)
    return "\n".join(lines + [f"and {hidden:,} more"] * bool(hidden))


def failures(subjects: Sequence[Subject]) -> Section:
    about = "A lost trial says nothing about its config. A proposal that is rejected is no trial, and costs nothing."
    section = Section("failures", "Failures by cause", about)
    for subject in subjects:
        trials = subject.study.trials
        causes: dict[str, list[Trial]] = defaultdict(list)
        for trial in [one for one in trials if one.state is State.FAILED] + subject.study.rejections:
            causes[_cause(trial)].append(trial)
        if not causes:
            section.notes.append(f"Nothing has failed in {subject.name}.")
            continue
        done = [one.config for one in _distinct([trial for trial in trials if trial.state is State.DONE])]
        for cause, failed in sorted(causes.items(), key=lambda entry: -len(entry[1])):
            ids = [str(trial.id) for trial in failed if trial.state is State.FAILED]
            blamed = _distinct([trial for trial in failed if not trial.lost or cause == "timed out"])
            row: dict[str, Any] = {"study": subject.name, "cause": cause, "count": len(failed)}
            row["trials"] = ", ".join(ids[:_IDS_SHOWN] + ["…"] * (len(ids) > _IDS_SHOWN))
            row["last message"] = failed[-1].error
            row["in common"] = _in_common([trial.config for trial in blamed], done)
            row["configs"] = _configs(blamed) or None
            section.rows.append(row)
    return section
