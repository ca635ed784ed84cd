"""nago search."""

import sys
import time
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.progress import Progress

import nago
from nago import values
from nago.cli import console
from nago.cli.command import Report
from nago.cli.settings_file import read_settings
from nago.cli.watching import report, result_of
from nago.errors import ConfigError
from nago.settings import SEARCH
from nago.trial import State, Trial

if TYPE_CHECKING:
    from nago.searching.study import Study

DryRun = Annotated[bool, typer.Option("--dry-run", help="Check the settings, show the plan, write nothing.")]
Estimate = Annotated[bool, typer.Option(help="In a dry run, time a few steps to estimate device-hours.")]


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
    from nago.searching.resuming import random_settings

    if random_samples is not None:
        if config is None:
            raise ConfigError("--random-samples compares a study with random configs. Name the study's folder.")
        result = run_search(random_settings(nago.load_study(config), random_samples, flags), dry_run, estimate)
        return result if dry_run else replace(result, next=console.call("report", config))
    return run_search({"output": "runs/search"} | _settings(config, flags), dry_run, estimate)


def refine(
    start: Annotated[str, typer.Argument(help="A study, to start from samples of its winner, or an architecture.")],
    dry_run: DryRun = False,
    estimate: Estimate = True,
    **flags: Any,
) -> Report:
    """Search for a better single network, by default into runs/refine. The same command again resumes."""
    from nago.searching.refining import refine_settings

    return run_search(refine_settings(start, **{"output": "runs/refine"} | flags), dry_run, estimate)


def run_search(settings: dict[str, Any], dry_run: bool, estimate: bool) -> Report:
    if dry_run:
        plan = nago.plan_search(estimate=estimate, **settings)
        rows = [{"setting": key, "value": value} for key, value in plan.items() if key != "ranges" and value]
        ranges = [{"key": key, "range": span} for key, span in plan["ranges"].items()]
        again = console.call(
            *(word for word in sys.argv[1:] if word not in ("--dry-run", "--estimate", "--no-estimate"))
        )
        return Report(plan, [console.table(rows), "", console.table(ranges) if ranges else ""], again)
    with console.bars() as bars:
        display = _Display(bars)
        study = nago.search(**settings, on_trial=display.on_trial, on_step=display.on_step)
    return report(study, every=False)


def _settings(config: str | None, flags: dict[str, Any]) -> dict[str, Any]:
    from nago.searching.resuming import stored_settings

    if config is None:
        return flags
    if values.path("config", config).is_dir():
        return stored_settings(config, **flags)
    written = read_settings(config, SEARCH)
    for key in {"pins", "ranges", "limits"} & written.keys() & flags.keys():
        flags[key] = values.pairs(key, written[key]) | values.pairs(key, flags[key])
    return written | flags


class _Display:
    def __init__(self, bars: Progress) -> None:
        self._bars, self._best, self._due = bars, "", 0.0
        self._search, self._trial = (bars.add_task(name, total=None, note="") for name in ("search", "trial"))

    def on_trial(self, study: "Study", trial: Trial) -> None:
        objective, left = study.objectives[0], study.seconds_left()
        # Allowing for noise takes a moment in a large study, and the workers must not wait for it.
        started = time.monotonic()
        if (trial.state is State.DONE or not self._best) and started > self._due and (ranking := study.ranking()):
            self._due = started + 20 * (time.monotonic() - started)
            self._best = f"best {values.text(ranking[0].metrics[objective])} (trial {ranking[0].id}), "
        note = f"{self._best}time left {console.duration(left)}"
        total = None if left is None else study.elapsed + left
        self._bars.update(self._search, completed=study.elapsed, total=total, note=note)
        label = f"budget {trial.budget}, {trial.source}"
        if trial.state is State.RUNNING:
            self._bars.reset(self._trial, description=f"trial {trial.id}", note=label)
        else:
            outcome = result_of(study, trial) if trial.state is State.DONE else f"failed: {trial.error}"
            if trial.state is State.PRUNED:
                outcome = f"pruned after epoch {trial.epochs}"
            console.say(f"Trial {trial.id} ({label}, {trial.cost:.0f} s): {outcome}; {note}")

    def on_step(self, trial: Trial, done: int, total: int) -> None:
        self._bars.update(self._trial, completed=done, total=total)
