"""The sections on what a search found, and on how it ran."""

import contextlib
import datetime
import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from nago.core import values
from nago.core.errors import ConfigError
from nago.core.trial import FROM_A_PARENT, State
from nago.reporting import units
from nago.reporting.parts import Cell, Drawing, Plot, Section, Series
from nago.reporting.subjects import Subject, by_objective
from nago.reporting.units import Unit
from nago.train.run import RUN_FILE, Run

_CLASSES_SHOWN, _CURVES = 12, 6
_EPOCHS = Unit("epochs so far")
_BUDGETS = Unit("sum of budgets so far")
_TIME = Unit("time of all trials so far", "time")


def _classes(subject: Subject) -> str | None:
    runs = (Run(subject.study.trial_folder(trial.id)) for trial in subject.study.trials)
    if not (run := next((run for run in runs if (run.folder / RUN_FILE).exists()), None)):
        return None
    return listed(run.manifest().class_names)


def listed(names: Sequence[str]) -> str:
    return f"{len(names):,}: {', '.join(names[:_CLASSES_SHOWN])}{', …' * (len(names) > _CLASSES_SHOWN)}"


def overview(subjects: Sequence[Subject]) -> Section:
    section = Section("studies", "Studies", "Each objective has its direction.")
    section.about += " Budgets are in epochs." * any(one.trains for one in subjects)
    spent = "epochs" if all(one.trains for one in subjects) else "sum of budgets"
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
                spent: study.epochs,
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
        "this need not be the best figure. It is still partly luck."
    )
    about += " For a figure to publish, train fresh samples." * any(one.trains for one in subjects)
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
            costs = {
                _EPOCHS if subject.trains else _BUDGETS: [float(t.epochs) for t in ended],
                _TIME: [t.cost for t in ended],
            }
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
    for subject in (one for one in subjects if one.trains):
        running = [trial for trial in subject.study.trials if trial.state is State.RUNNING]
        series: list[Series] = []
        for trial in subject.ranking[:_CURVES] + running[:_CURVES]:
            if history := Run(subject.study.trial_folder(trial.id)).metrics().history:
                x, y = ([epoch[key] for epoch in history] for key in ("epoch", "train_loss"))
                name = f"trial {trial.id}{' (running)' * (trial in running)}"
                series.append(
                    Series(subject.named(name), x, y, "line", subject.colour if subject.has_rivals else len(series))
                )
        if series:
            section.plots.append(Plot("epoch", "training loss", series, subject.name))
        else:
            section.notes.append(f"{subject.name} has no stored epochs.")
    return section
