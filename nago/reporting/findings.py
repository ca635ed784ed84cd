"""The sections on what a search found, and on how it ran."""

import contextlib
import datetime
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from nago import files, targets, values
from nago.errors import ConfigError
from nago.optimizers.rankings import non_dominated
from nago.reporting.parts import Drawing, Plot, Section, Series
from nago.reporting.subjects import Subject, by_objective
from nago.targets import CLASS
from nago.train.run import MANIFEST, Run
from nago.trial import State, Trial

_CLASSES_SHOWN, _CURVES, _IDS_SHOWN = 12, 6, 10


def _classes(subject: Subject) -> str | None:
    runs = (Run(subject.study.trial_folder(trial.id)) for trial in subject.study.trials)
    if not (run := next((run for run in runs if (run.folder / MANIFEST).exists()), None)):
        return None
    names = run.manifest()["class_names"]
    return f"{len(names):,}: {', '.join(names[:_CLASSES_SHOWN])}{', …' * (len(names) > _CLASSES_SHOWN)}"


def overview(subjects: Sequence[Subject]) -> Section:
    section = Section("studies", "Studies", "Each objective has its direction. Budgets are in epochs.")
    for subject in subjects:
        study, states = subject.study, Counter(trial.state for trial in subject.study.trials)
        section.rows.append(
            {
                "study": subject.name,
                "state": "finished" if study.is_finished else "running" if files.is_held(study.folder) else "stopped",
                "method": study.manifest.settings["method"],
                "objectives": values.text(study.objectives),
                "directions": values.text(study.directions),
                "budgets": values.text(study.budgets),
                **{str(state): states[state] for state in (State.DONE, State.FAILED, State.RUNNING)},
                "pruned": states[State.PRUNED] or None,
                "epochs": study.epochs,
                "time of all trials": str(datetime.timedelta(seconds=round(min(study.seconds, 1e12)))),
                "data set": study.manifest.dataset_name,
                "training images": study.manifest.settings.get("train_size"),
                "validation images": study.manifest.settings.get("val_size"),
                targets.PLURALS[study.manifest.settings.get("target", CLASS)]: _classes(subject),
            }
        )
    if len({(one.study.manifest.settings.get("dataset"), one.study.budgets[-1]) for one in subjects}) > 1:
        section.notes.append("These studies differ in their data or their largest budget, so their results do too.")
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
        section.rows.append(subject.row(best, study.objectives))
        section.notes += [f"{subject.name}: {warning}" for warning in study.warnings() + study.edges()]
        with contextlib.suppress(ConfigError):  # The space has no networks, or this one needs a plug-in.
            caption = f"{subject.name}: the network of trial {best.id}"
            section.drawings.append(Drawing(study.architecture(best.id), caption))
    return section


def baselines(subjects: Sequence[Subject]) -> Section:
    about = (
        "Each baseline is a network made by hand, trained once on the study's data, with its recipe, for its largest "
        "budget. The winner is the best of many trials, which flatters it: to compare fairly, train both afresh."
    )
    section = Section("baselines", "Beside networks made by hand", about)
    for subject in subjects:
        if not (found := subject.study.baselines()):
            continue
        names = list(dict.fromkeys([*subject.study.objectives, "val_error", "params", "flops", "train_seconds"]))
        winners = [(f"the winner, trial {best.id}", best.budget, best.metrics) for best in subject.ranking[:1]]
        done = [(one["name"], one["budget"], one) for one in found if one["state"] == State.DONE]
        for network, budget, metrics in winners + done:
            row = {"study": subject.name, "network": network, "budget": budget}
            section.rows.append(row | {name: metrics.get(name) for name in names})
        for one in found:
            if one["state"] != State.DONE:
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
        series: dict[str, list[Series]] = defaultdict(list)
        for subject in group:
            ended = sorted((t for t in subject.study.trials if t.finished is not None), key=lambda t: t.finished or 0)
            shown = [subject.study.counts(trial) and trial.budget == max(subject.scores) for trial in ended]
            found = subject.values(trials := list(itertools.compress(ended, shown)))
            best = list(itertools.accumulate(found, max if maximized else min))
            costs = {"epochs": [float(t.epochs) for t in ended], "hours of trials": [t.cost / 3600 for t in ended]}
            for unit, cost in costs.items():
                spent = list(itertools.accumulate(cost))
                x = list(itertools.compress(spent, shown))
                series[unit].append(subject.series(x, found, "cloud", trials))
                series[unit].append(subject.series([*x, spent[-1]], [*best, best[-1]], "steps"))
        for unit, drawn in series.items():
            section.plots.append(Plot(f"{unit} so far", objective, drawn, zoomed=True, maximized=maximized))
    return section


def front(subjects: Sequence[Subject]) -> Section:
    about = (
        "The configs that no other beats in every objective, at the largest budget that has a result. A search of "
        "networks with one objective is shown against memory, in MiB for each image, which it did not minimise."
    )
    section = Section("front", "Pareto front", about)
    series: dict[tuple[str, str, bool, bool], list[Series]] = defaultdict(list)
    for subject in subjects:
        names = subject.study.objectives
        names += ["memory"] if names != ["memory"] and len(names) == 1 and "memory" in subject.study.space.costs else []
        if len(names) == 1 or not subject.scores:
            section.notes.append(f"{subject.name} has {'one objective' if subject.scores else 'no result yet'}.")
            continue
        scores = subject.best_first(subject.scores[max(subject.scores)])
        losses = np.array([subject.losses(scores, name) for name in names], float).T
        best = list(itertools.compress(scores, non_dominated(losses)))
        section.rows += [subject.row(score, names) for score in best]
        is_maximized = subject.study.goal.is_maximized
        for y, x in itertools.combinations(names, 2):
            layers = [(scores, "cloud"), (best, "points")] + [(best[::-1], "steps")] * (len(names) == 2)
            series[x, y, is_maximized(x), is_maximized(y)] += [
                subject.series(subject.values(trials, x), subject.values(trials, y), style, trials)
                for trials, style in layers
            ]
    for (x, y, _, maximized), drawn in series.items():
        section.plots.append(Plot(x, y, drawn, zoomed=True, maximized=maximized))
    return section


def curves(subjects: Sequence[Subject]) -> Section:
    about = f"The training loss of the best {_CURVES} configs, and of up to {_CURVES} trials that have not ended."
    section = Section("curves", "Learning curves", about)
    for subject in subjects:
        running = [trial for trial in subject.study.trials if trial.state is State.RUNNING]
        series: list[Series] = []
        for trial in subject.ranking[:_CURVES] + running[:_CURVES]:
            if history := Run(subject.study.trial_folder(trial.id)).metrics()["history"]:
                x, y = ([epoch[key] for epoch in history] for key in ("epoch", "train_loss"))
                name = f"trial {trial.id}{' (running)' * (trial in running)}"
                series.append(Series(name, x, y, "line", len(series)))
        if series:
            section.plots.append(Plot("epoch", "training loss", series, subject.name))
        else:
            section.notes.append(f"{subject.name} has no stored epochs.")
    return section


def _cause(trial: Trial) -> str:
    error = trial.error or ""
    if trial.state is State.REJECTED:
        return "turned away before training"
    if trial.lost:
        return "timed out" if "trial_timeout" in error else "lost with its worker"
    if re.search("out of memory|MemoryError", error, re.IGNORECASE):
        return "out of memory"
    if re.search("^Training diverged|is not a finite number", error):
        return "diverged"
    raised = re.findall(r"^([\w.]+): ", error, re.MULTILINE)  # The last is that of a traceback.
    return raised[-1] if raised else "other"


def failures(subjects: Sequence[Subject]) -> Section:
    about = "A lost trial says nothing about its config. A proposal that is turned away is no trial, and costs nothing."
    section = Section("failures", "Failures by cause", about)
    for subject in subjects:
        causes: dict[str, list[Trial]] = defaultdict(list)
        for trial in [t for t in subject.study.trials if t.state is State.FAILED] + subject.study.rejections:
            causes[_cause(trial)].append(trial)
        for cause, trials in sorted(causes.items(), key=lambda entry: -len(entry[1])):
            ids = [str(trial.id) for trial in trials if trial.state is State.FAILED]
            row: dict[str, Any] = {"study": subject.name, "cause": cause, "count": len(trials)}
            row["trials"] = ", ".join(ids[:_IDS_SHOWN] + ["…"] * (len(ids) > _IDS_SHOWN))
            section.rows.append(row | {"last message": trials[-1].error})
        section.notes += [] if causes else [f"Nothing has failed in {subject.name}."]
    return section
