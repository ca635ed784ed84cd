"""nago status and nago cancel."""

import statistics
import time
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import RenderableType

import nago
from nago import files, values
from nago.cli import console
from nago.cli.command import Report
from nago.errors import printable
from nago.objectives import MAXIMIZE
from nago.trial import State, Trial, samples_of

if TYPE_CHECKING:
    from nago.searching.study import Study

_BEST_SHOWN, _FAILED_SHOWN = 10, 5
_WATCH_SECONDS = 2


def status(
    study: Annotated[str, typer.Argument(help="The --output of nago search.")],
    every: Annotated[bool, typer.Option("--all", help="List every trial, and not only the best.")] = False,
    watch: Annotated[bool, typer.Option("--watch", help="Keep it up to date until the search stops.")] = False,
) -> Report:
    """Show a study's progress and its best trials. It only reads, so the search may be running."""
    from nago.engines import board
    from nago.engines.detached import is_detached
    from nago.study.journal import without_collecting

    if not watch:
        with without_collecting():
            return report(nago.load_study(study), every)
    found, seen = nago.load_study(study), None
    while (files.is_held(found.folder) or is_detached(found.folder)) and not found.is_finished:
        now = [(trial.state, found.epochs_done(trial)) for trial in found.trials], board.read(found.folder)
        if now != seen:
            console.redraw(report(found, every).shown)
        time.sleep(_WATCH_SECONDS + len(now[0]) / 1000)
        found, seen = nago.load_study(study), now
    return report(nago.load_study(study), every)


def cancel(folder: Annotated[str, typer.Argument(help="The --output of nago search or nago train.")]) -> Report:
    """Stop a search or a training, and end its jobs. Running its command again goes on from the checkpoints."""
    from nago.study.manifest import MANIFEST

    ended = nago.cancel(folder)
    driver = "The driver is stopped." if ended["drivers"] else "No driver was running."
    line = f"{driver} Ended {ended['slurm_jobs']} Slurm jobs." if ended["slurm_jobs"] else driver
    is_study = (values.path("folder", folder) / MANIFEST).exists()
    return Report(ended, [line], console.call("status", folder) if is_study else console.call("train", "--help"))


def _figure(trial: Trial, name: str) -> str:
    """A metric; for several samples, their mean, standard deviation and count."""
    if not (found := [metrics[name] for metrics in samples_of(trial)]):
        return str(trial.state)
    spread = f" ± {statistics.stdev(found):.2g} (n={len(found)})" if len(set(found)) > 1 else ""
    return values.text(trial.metrics[name]) + spread


def result_of(study: "Study", trial: Trial) -> str:
    return ", ".join(f"{name} {_figure(trial, name)}" for name in study.objectives)


def _table(study: "Study", title: str, trials: list[Trial]) -> list[RenderableType]:
    rows = [
        {"trial": trial.id, "epochs": trial.budget}
        | {name: _figure(trial, name) for name in study.objectives}
        | {"source": trial.source, "config": trial.config}
        for trial in trials
    ]
    return ["", title, console.table(rows), ""] if rows else []


def _baselines(study: "Study", winners: list[Trial]) -> list[RenderableType]:
    if not (found := study.baselines()):
        return []
    names = list(dict.fromkeys([*study.objectives, "val_error", "params", "flops"]))
    rows = [
        {"network": f"the best, trial {trial.id}", "epochs": trial.budget}
        | {name: _figure(trial, name) for name in names}
        for trial in winners
    ]
    rows += [
        {"network": one["name"], "epochs": one["budget"]}
        | {name: values.text(one.get(name)) if one["state"] == State.DONE else one["state"] for name in names}
        for one in found
    ]
    failed = [f"The baseline {one['name']} failed: {one['error']}" for one in found if one["error"]]
    title = "Beside the baselines, which trained once each. Being the best of many flatters a trial:"
    return [title, console.table(rows), *failed, ""]


def _cluster(summary: dict[str, Any]) -> list[RenderableType]:
    lines = [f"The driver is detached. {summary['driver']}"] if summary["driver"] else []
    lines += [f"Waiting jobs: {count:,}. {reason}" for reason, count in summary["waiting"].items()]
    lines += [
        f"Jobs that Slurm held, and that were retried: {count:,} ({why})." for why, count in summary["held"].items()
    ]
    if summary["left_out"]:
        lines.append(f"Left out for an hour, as they keep losing trials: {', '.join(summary['left_out'])}.")
    return list(map(printable, lines))


def report(study: "Study", every: bool) -> Report:
    from nago.engines.detached import is_detached

    summary, ranking, several = study.summary(), study.ranking(), len(study.objectives) > 1
    states = "done", "failed", *(["pruned"] if summary["pruned"] else []), "running"
    counts = ", ".join(f"{summary[state]} {state}" for state in states)
    shown: list[RenderableType] = [
        f"{study.path}: {summary['method']} with budgets {values.text(study.budgets)}. Trials: {counts}.",
        f"{study.epochs:,} epochs took {console.duration(study.elapsed)}; "
        f"time left {console.duration(summary['seconds_left'])}.",
    ]
    if MAXIMIZE in study.directions:
        goals = zip(study.directions, study.objectives, strict=True)
        shown.append(f"Objectives: {', '.join(f'{direction} {name}' for direction, name in goals)}.")
    if limit := summary["ended_by"]:
        shown.append(f"It ended at its limit {limit}={values.text(summary['stop'][limit])}. Raise that to go on.")
    if study.rejections:
        shown.append(f"{len(study.rejections)} proposals were turned away before training.")
    shown += _cluster(summary)
    running = [
        {"trial": trial.id, "epochs": f"{study.epochs_done(trial)} of {trial.budget}", "config": trial.config}
        for trial in study.trials
        if trial.state is State.RUNNING
    ]
    shown += ["", "Running, or to be resumed:", console.table(running)] if running else []
    if every:
        shown += _table(study, "All trials:", study.trials)
    elif not several:
        title = "The best, allowing for noise:" if study.space.has_settings else "The best:"
        shown += _table(study, title, ranking[:_BEST_SHOWN])
    if several:
        shown += _table(study, "The Pareto front; nago sample --trial takes any of these:", study.pareto_front())
    shown += _baselines(study, ranking[:1])
    failed = [trial for trial in study.trials if trial.state is State.FAILED]
    shown += [f"Trial {trial.id} failed: {trial.error}" for trial in (failed if every else failed[-_FAILED_SHOWN:])]
    if ranking:
        shown.append(f"Best: trial {ranking[0].id}, {result_of(study, ranking[0])}.")
    shown += summary["warnings"] + summary["edges"]
    if "architecture" in summary:
        shown.append(f"Its network is in {summary['architecture']}.")
    following = {
        "status": console.call("status", study.path, "--all"),
        "sample": console.call("sample", study.path, output=study.path / "samples"),
        "train": console.call("train", study.path, output=f"{study.folder.resolve()}-final"),
    }
    if is_detached(study.folder):
        return Report(summary, shown, console.call("status", study.path, "--watch"))
    can_resume = not ranking and study.manifest.trains
    return Report(
        summary, shown, console.call("search", study.path) if can_resume else following[study.space.next_command]
    )
