"""nago auto, search, refine, status and cancel."""

import logging
import statistics
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer
from rich.console import RenderableType

import nago
from nago.cli.command import Bar, Report, as_table, clock_time, load_plugins, progress_bars, redraw
from nago.cli.settings_file import read_settings
from nago.core import files, values
from nago.core.errors import ConfigError, printable
from nago.core.trial import MAXIMIZE, State, Trial, samples_of
from nago.reporting.units import COSTS, counted
from nago.settings import SEARCH, SearchOptions

if TYPE_CHECKING:
    from nago.study.study import Study

_BEST_SHOWN, _FAILED_SHOWN, _REASONS_SHOWN = 10, 5, 5
_WATCH_SECONDS, _ASK_SLURM_SECONDS = 2, 60
DryRun = Annotated[bool, typer.Option("--dry-run", help="Check the settings, show the plan, write nothing.")]
Estimate = Annotated[bool, typer.Option(help="In a dry run, time a few steps to estimate device-hours.")]

log = logging.getLogger(__name__)


def status(
    study: Annotated[str, typer.Argument(help="The --output of nago search, train or auto.")],
    every: Annotated[bool, typer.Option("--all", help="List every trial or epoch, and not only a few.")] = False,
    watch: Annotated[bool, typer.Option("--watch", help="Keep it up to date until the work stops.")] = False,
    **settings: Any,
) -> Report:
    """Show how far a search or a training has come, and its results. It only reads, so the work may be running."""
    from nago.engines.driver import is_detached, is_in_use, was_killed

    load_plugins(settings)
    folder = values.path("study", study)
    seen = None
    is_killed = False
    ask_slurm_at = 0.0
    while watch and (is_in_use(folder) or is_detached(folder)):
        if is_due := time.monotonic() >= ask_slurm_at:
            ask_slurm_at = time.monotonic() + _ASK_SLURM_SECONDS
        if is_killed := was_killed(folder, ask_slurm=is_due):
            break
        now = _status(folder, study, every, is_killed)
        if now.is_finished:
            break
        if now.progress != seen:
            redraw(now.report.shown)
        seen = now.progress
        time.sleep(_WATCH_SECONDS + len(seen) / 1000)
    return _status(folder, study, every, is_killed).report


@dataclass(frozen=True)
class _Status:
    """`progress` changes whenever there is something new to show."""

    report: Report
    progress: list[object]
    is_finished: bool = False


def _status(folder: Path, typed: str, every: bool, is_killed: bool) -> _Status:
    """Of a folder of `auto`, that of its latest step."""
    from nago.cli import run_status
    from nago.engines.driver import read_board
    from nago.reporting.subjects import Trained, check_folder, runs_in
    from nago.study.contenders import latest_step
    from nago.study.journal import without_collecting

    step = latest_step(folder)
    if step == folder and (folder / files.AUTO).is_file():
        following = values.command_line("status", typed, "--watch")
        return _Status(
            Report({"output": typed, "state": "starting"}, [f"{typed} has trained nothing yet."], following), []
        )
    check_folder(step)
    if runs := [Trained(run, run.folder.name) for run in runs_in(step)]:
        found = run_status.report(step, runs, typed, every)
        if step != folder:
            found = replace(found, next=values.command_line("report", typed))
        return _Status(found, [(one.state, len(one.history)) for one in runs])
    with without_collecting():
        study = nago.load_study(typed if step == folder else values.as_typed(step, typed))
        found = report(study, every, is_killed)
        trials = [(trial["state"], trial["epochs_done"]) for trial in cast(dict[str, Any], found.data)["trials"]]
        return _Status(found, [step, read_board(step), *trials], step == folder and study.is_finished)


def cancel(folder: Annotated[str, typer.Argument(help="The --output of nago search, train or auto.")]) -> Report:
    """Stop a search or a training, and end its jobs. Running its command again goes on from the checkpoints."""
    from nago.study.manifest import STUDY_FILE

    ended = nago.cancel(folder)
    driver = "The driver is stopped." if ended["drivers"] else "No driver was running."
    line = f"{driver} Ended {ended['slurm_jobs']} Slurm jobs." if ended["slurm_jobs"] else driver
    is_study = any((values.path("folder", folder) / name).exists() for name in (STUDY_FILE, files.AUTO))
    return Report(
        ended, [line], values.command_line("status", folder) if is_study else values.command_line("train", "--help")
    )


def _figure(trial: Trial, name: str) -> str:
    """A metric; for several samples, their mean, standard deviation and count."""
    if not (samples := samples_of(trial)):
        return str(trial.state)
    if not (found := [metrics[name] for metrics in samples if metrics.get(name) is not None]):
        return ""  # A limit that was added later may be on a cost that the trial lacks.
    spread = f" ± {statistics.stdev(found):.2g} (n={len(found)})" if len(set(found)) > 1 else ""
    return values.text(trial.metrics.get(name)) + spread


def result_of(study: "Study", trial: Trial) -> str:
    return ", ".join(f"{name} {_figure(trial, name)}" for name in study.objectives)


def _table(study: "Study", title: str, trials: list[Trial]) -> list[RenderableType]:
    rows = [
        {"trial": trial.id, "epochs" if study.manifest.trains else "budget": trial.budget}
        | {name: _figure(trial, name) for name in [*study.objectives, *study.manifest.limits]}
        | {"source": trial.source, "config": trial.config}
        for trial in trials
    ]
    return ["", title, as_table(rows), ""] if rows else []


def _so_far(study: "Study", trial: Trial) -> dict[str, object]:
    if study.manifest.trains:
        return {"epochs": f"{study.epochs_done(trial)} of {trial.budget}"}
    return {"budget": trial.budget}


def _baselines(study: "Study", winners: list[Trial]) -> list[RenderableType]:
    if not (found := study.baselines()):
        return []
    names = list(dict.fromkeys([*study.objectives, "val_error", "params", "flops", *study.manifest.limits]))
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
    over = [f"{one['name']} is over your limits: its {one['over_limits']}." for one in found if one["over_limits"]]
    title = "Beside the baselines, which trained once each. Being the best of many flatters a trial:"
    return [title, as_table(rows), *over, *failed, ""]


def _limits(study: "Study", summary: dict[str, Any]) -> list[RenderableType]:
    """The limits on cost, and whom they kept out."""
    lines = []
    if limits := study.manifest.limits:
        symbols = {name: unit.symbol for name, unit in COSTS.items() if study.space.costs}
        each = (f"{name} {values.text(limit)} {symbols.get(name, '')}".strip() for name, limit in limits.items())
        lines.append(f"Limits: {', '.join(each)}.")
        if study.space.has_settings and limits.keys() & set(study.space.costs):
            lines[-1] += " A generator's costs are means over its samples."
    if over := sum(trial.state is State.DONE and not study.counts(trial) for trial in study.trials):
        lines.append(f"Left out, as they are over the limits as these now stand: {counted(over, 'trial')}.")
    if study.rejections:
        lines.append(f"{len(study.rejections)} proposals were rejected before training:")
        reasons = summary["rejections"]
        lines += [f"  {one['count']:,} like this: {one['last']}" for one in reasons[:_REASONS_SHOWN]]
        lines += ["  and some for other reasons, which --json lists"] if reasons[_REASONS_SHOWN:] else []
    return list(lines)


def _cluster(summary: dict[str, Any]) -> list[RenderableType]:
    lines = [f"The driver is detached. {summary['driver']}"] if summary["driver"] else []
    lines += [f"Waiting jobs: {count:,}. {reason}" for reason, count in summary["waiting"].items()]
    lines += [
        f"Jobs that Slurm held, and that were retried: {count:,} ({why})." for why, count in summary["held"].items()
    ]
    if summary["left_out"]:
        lines.append(f"Left out for an hour, as they keep losing trials: {', '.join(summary['left_out'])}.")
    return list(map(printable, lines))


def report(study: "Study", every: bool, is_killed: bool = False) -> Report:
    """`is_killed` says that Slurm no longer knows the study's driver."""
    from nago.core.trial import FROM_A_PARENT
    from nago.engines.driver import is_detached, was_killed

    summary, ranking, several = study.summary(), study.ranking(), len(study.objectives) > 1
    if is_killed := (is_killed or was_killed(study.folder)) and not study.is_finished:
        summary["driver"] = "It was killed before the search's end."
    states = "done", "failed", *(["pruned"] if summary["pruned"] else []), "running"
    counts = ", ".join(f"{summary[state]} {state}" for state in states)
    effort = f"{study.epochs:,} epochs" if study.manifest.trains else "They"
    shown: list[RenderableType] = [
        f"{study.path}: {summary['method']} with budgets {values.text(study.budgets)}. Trials: {counts}.",
        f"{effort} took {clock_time(study.elapsed)}; time left {clock_time(summary['seconds_left'])}.",
    ]
    if summary["pretrained"]:
        shown.append(f"Its networks stand on the pretrained {', '.join(summary['pretrained'])}.")
    if MAXIMIZE in study.directions:
        goals = zip(study.directions, study.objectives, strict=True)
        shown.append(f"Objectives: {', '.join(f'{direction} {name}' for direction, name in goals)}.")
    if limit := summary["ended_by"]:
        shown.append(f"It ended at its limit {limit}={values.text(summary['stop'][limit])}. Raise that to go on.")
    shown += _limits(study, summary)
    if summary["sources"].keys() & set(FROM_A_PARENT):
        shown.append("Inherited and control trials begin with a parent's weights. Compare them only with each other.")
    shown += _cluster(summary)
    running = [
        {"trial": trial.id, **_so_far(study, trial), "config": trial.config}
        for trial in study.trials
        if trial.state is State.RUNNING
    ]
    shown += ["", "Running, or to be resumed:", as_table(running)] if running else []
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
        short = f", at a budget of only {ranking[0].budget} of {study.budgets[-1]}"
        is_short = ranking[0].budget < study.budgets[-1]
        shown.append(f"Best: trial {ranking[0].id}, {result_of(study, ranking[0])}{short * is_short}.")
    shown += summary["warnings"] + summary["edges"]
    if "architecture" in summary:
        shown.append(f"Its network is in {summary['architecture']}.")
    following = {
        "status": values.command_line("status", study.path, "--all"),
        "sample": values.command_line("sample", study.path, output=study.path / "samples"),
        "train": values.command_line("train", study.path, output=f"{study.folder.resolve()}-final"),
    }
    if is_killed:
        return Report(summary, shown, values.command_line("search", study.path, "--detach"))
    if is_detached(study.folder):
        return Report(summary, shown, values.command_line("status", study.path, "--watch"))
    can_resume = not ranking and study.manifest.trains
    return Report(
        summary, shown, values.command_line("search", study.path) if can_resume else following[study.space.next_command]
    )


def search(
    config: Annotated[
        str | None, typer.Argument(help="A YAML file of settings, which flags override, or a study to resume.")
    ] = None,
    dry_run: DryRun = False,
    estimate: Estimate = True,
    random_samples: Annotated[
        str | None,
        typer.Option(metavar="N", help="Beside the study, train N random configs for its report to compare with."),
    ] = None,
    **flags: Any,
) -> Report:
    """Search for a good generator, by default into runs/search. The same command again resumes."""
    from nago.study.resuming import random_options

    if random_samples is not None:
        if config is None:
            raise ConfigError("--random-samples compares a study with random configs. Name the study's folder.")
        result = _searched(random_options(nago.load_study(config), random_samples, flags), dry_run, estimate)
        return result if dry_run else replace(result, next=values.command_line("report", config))
    return _searched(_options(config, flags), dry_run, estimate)


def refine(
    start: Annotated[str, typer.Argument(help="A study, to start from samples of its winner, or an architecture.")],
    dry_run: DryRun = False,
    estimate: Estimate = True,
    **flags: Any,
) -> Report:
    """Search for a better single network, by default into runs/refine. The same command again resumes."""
    from nago.study.refining import refine_settings
    from nago.study.request import search_options

    return _searched(search_options(refine_settings(start, **{"output": "runs/refine"} | flags)), dry_run, estimate)


def _searched(options: SearchOptions, dry_run: bool, estimate: bool) -> Report:
    from nago.study.driver import run_search
    from nago.study.planning import plan_of

    if dry_run:
        plan = plan_of(options, estimate)
        rows = [{"setting": key, "value": value} for key, value in plan.items() if key != "ranges" and value]
        ranges = [{"key": key, "range": span} for key, span in plan["ranges"].items()]
        again = values.command_line(
            *(word for word in sys.argv[1:] if word not in ("--dry-run", "--estimate", "--no-estimate"))
        )
        return Report(plan, [as_table(rows), "", as_table(ranges) if ranges else ""], again)
    with progress_bars() as bars:
        display = _Display(Bar(bars, "search"))
        study = run_search(options, on_trial=display.on_trial, on_step=display.on_step)
    return report(study, every=False)


def _options(config: str | None, flags: dict[str, Any]) -> SearchOptions:
    from nago.study.request import search_options
    from nago.study.resuming import options_to_resume

    if config is not None and values.path("config", config).is_dir():
        return options_to_resume(config, **flags)
    written = {} if config is None else read_settings(config, SEARCH)
    for key in {"pins", "ranges", "limits"} & written.keys() & flags.keys():
        flags[key] = values.pairs(key, written[key]) | values.pairs(key, flags[key])
    return search_options({"output": "runs/search"} | written | flags)


class _Display:
    def __init__(self, bar: Bar) -> None:
        self._bar, self._best, self._due = bar, "", 0.0
        self._ended: tuple[float, float | None, float] = 0.0, None, time.monotonic()

    def on_trial(self, study: "Study", trial: Trial) -> None:
        objective, left = study.objectives[0], study.seconds_left()
        # Allowing for noise takes a moment in a large study, and the workers must not wait for it.
        started = time.monotonic()
        if (trial.state is State.DONE or not self._best) and started > self._due and (ranking := study.ranking()):
            self._due = started + 20 * (time.monotonic() - started)
            self._best = f"Best {objective} {values.text(ranking[0].metrics[objective])} (trial {ranking[0].id}), "
        self._ended = study.elapsed, left, time.monotonic()
        self._show(may_print=trial.state is not State.RUNNING)
        if trial.state is State.FAILED:
            log.warning("Trial %d failed: %s", trial.id, (trial.error or "").strip().rpartition("\n")[2])
        elif trial.state is not State.RUNNING:
            outcome = result_of(study, trial) if trial.state is State.DONE else f"pruned after {trial.epochs}"
            log.debug(
                "Trial %d (budget %d, %s, %.0f s): %s.", trial.id, trial.budget, trial.source, trial.cost, outcome
            )

    def on_step(self, *_: object) -> None:
        self._show(may_print=False)

    def _show(self, may_print: bool) -> None:
        elapsed, left, at = self._ended
        since = min(time.monotonic() - at, left or 0)
        note = f"{self._best}time left {clock_time(left and left - since)}"
        self._bar.update(elapsed + since, None if left is None else elapsed + left, note, may_print)


def auto(**settings: Any) -> Report:
    """Make the best model that --max-hours allow, and export it. The same command again resumes."""
    started = time.monotonic()  # Its imports count.
    from nago.pipeline.auto import run_auto

    with progress_bars() as bars:
        bar = Bar(bars, "auto")

        def on_progress(seconds: float, allowed: float, best: str) -> None:
            bar.update(seconds, allowed, f"{best}time left {clock_time(max(0, allowed - seconds))}")

        result = run_auto(settings, started, on_progress)
    metrics = result.metrics
    if "verdict" not in metrics:
        return Report(metrics, [result.verdict], values.command_line("status", metrics["output"], "--watch"))
    following = values.command_line("eval", metrics["output"], plugin=settings.get("plugins"))
    return Report(metrics, result.summary.splitlines(), following)
