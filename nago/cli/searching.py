"""nago search and nago status."""

import statistics
import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import RenderableType
from rich.progress import Progress

import nago
from nago import values
from nago.cli import console
from nago.cli.command import Report
from nago.cli.settings_file import read_settings
from nago.errors import ConfigError
from nago.trial import State, Trial, samples_of

if TYPE_CHECKING:
    from nago.study import Study

_BEST_SHOWN, _FAILED_SHOWN = 10, 5


def search(
    config: Annotated[str | None, typer.Argument(help="A YAML file of settings, or a study to resume.")] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check the settings, show the plan, write nothing.")
    ] = False,
    **flags: Any,
) -> Report:
    """Search for a good generator. The same command again resumes. Flags override the YAML file."""
    settings = _settings(config, flags)
    settings.setdefault("output", "runs/search")
    if dry_run:
        plan = nago.plan_search(**settings)
        rows = [{"setting": key, "value": value} for key, value in plan.items() if key != "ranges" and value]
        ranges = [{"key": key, "range": span} for key, span in plan["ranges"].items()]
        again = console.call(*(word for word in sys.argv[1:] if word != "--dry-run"))
        return Report(plan, [console.table(rows), "", console.table(ranges)], again)
    with console.bars() as bars:
        display = _Display(bars)
        study = nago.search(**settings, on_trial=display.on_trial, on_step=display.on_step)
    return _report(study, every=False)


def _settings(config: str | None, flags: dict[str, Any]) -> dict[str, Any]:
    from nago.study.launch import stored_settings
    from nago.study.request import search_keywords

    flags = search_keywords(flags)
    if config is None:
        return flags
    if (path := values.path("config", config)).is_dir():
        return stored_settings(path, **flags)
    written = read_settings(path)
    try:
        written = search_keywords(written)
        for key in {"pins", "ranges", "limits"} & written.keys() & flags.keys():
            flags[key] = values.pairs(key, written[key]) | values.pairs(key, flags[key])
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None
    return written | flags


class _Display:
    def __init__(self, bars: Progress) -> None:
        self._bars, self._best = bars, ""
        self._search, self._trial = (bars.add_task(name, total=None, note="") for name in ("search", "trial"))

    def on_trial(self, study: "Study", trial: Trial) -> None:
        objective, left = study.objectives[0], study.seconds_left()
        if (trial.state is State.DONE or not self._best) and (ranking := study.ranking()):
            self._best = f"best {console.text(ranking[0].metrics[objective])} (trial {ranking[0].id}), "
        note = f"{self._best}time left {console.duration(left)}"
        total = None if left is None else study.elapsed + left
        self._bars.update(self._search, completed=study.elapsed, total=total, note=note)
        label = f"{trial.budget} epochs, {trial.source}"
        if trial.state is State.RUNNING:
            self._bars.reset(self._trial, description=f"trial {trial.id}", note=label)
        else:
            outcome = _result(study, trial) if trial.state is State.DONE else f"failed: {trial.error}"
            console.say(f"Trial {trial.id} ({label}, {trial.cost:.0f} s): {outcome}; {note}")

    def on_step(self, trial: Trial, done: int, total: int) -> None:
        self._bars.update(self._trial, completed=done, total=total)


def status(
    study: Annotated[str, typer.Argument(help="The --output of nago search.")],
    every: Annotated[bool, typer.Option("--all", help="List every trial, and not only the best.")] = False,
) -> Report:
    """Show a study's progress and its best trials, also while it runs."""
    return _report(nago.load_study(study), every)


def _figure(trial: Trial, name: str) -> str:
    """A metric; for several samples, their mean, standard deviation and count."""
    if not (found := [metrics[name] for metrics in samples_of(trial)]):
        return str(trial.state)
    spread = f" ± {statistics.stdev(found):.2g} (n={len(found)})" if len(set(found)) > 1 else ""
    return console.text(trial.metrics[name]) + spread


def _result(study: "Study", trial: Trial) -> str:
    return ", ".join(f"{name} {_figure(trial, name)}" for name in study.objectives)


def _table(study: "Study", title: str, trials: list[Trial]) -> list[RenderableType]:
    rows = [
        {"trial": trial.id, "epochs": trial.budget}
        | {name: _figure(trial, name) for name in study.objectives}
        | {"source": trial.source, "config": trial.config}
        for trial in trials
    ]
    return ["", title, console.table(rows), ""] if rows else []


def _report(study: "Study", every: bool) -> Report:
    summary, ranking, several = study.summary(), study.ranking(), len(study.objectives) > 1
    counts = ", ".join(f"{summary[state]} {state}" for state in ("done", "failed", "running"))
    shown: list[RenderableType] = [
        f"{study.folder}: {summary['method']} with budgets {console.text(study.budgets)}. Trials: {counts}.",
        f"{study.epochs:,} epochs took {console.duration(study.elapsed)}; "
        f"time left {console.duration(summary['seconds_left'])}.",
    ]
    if study.rejections:
        shown.append(f"{len(study.rejections)} proposals were turned away before training.")
    if every:
        shown += _table(study, "All trials:", study.trials)
    elif not several:
        shown += _table(study, "The best, allowing for noise:", ranking[:_BEST_SHOWN])
    if several:
        shown += _table(study, "The Pareto front; nago sample --trial takes any of these:", study.pareto_front())
    failed = [trial for trial in study.trials if trial.state is State.FAILED]
    shown += [f"Trial {trial.id} failed: {trial.error}" for trial in (failed if every else failed[-_FAILED_SHOWN:])]
    if ranking:
        shown.append(f"Best: trial {ranking[0].id}, {_result(study, ranking[0])}.")
    if not study.manifest.blueprint:
        return Report(summary, shown, console.call("status", study.folder, "--all"))
    if not ranking:
        return Report(summary, shown, console.call("search", study.folder))
    return Report(summary, shown, console.call("sample", study.folder, output=study.folder / "samples"))
