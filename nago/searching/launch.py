"""Start or resume a search, and hand its trials to an engine."""

import contextlib
import functools
import inspect
import logging
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from nago import files, values
from nago.data.dataset import HELD_OUT, OFFICIAL
from nago.engines import Dispatcher, Outcome
from nago.engines.detached import LOG, detach
from nago.engines.platforms import check_platform
from nago.engines.setup import TLS_KEYS
from nago.engines.tickets import pack
from nago.errors import ConfigError, SearchError, announce, show
from nago.optimizers.problem import ENCODER
from nago.optimizers.schedules import PROMOTES_LEADERS
from nago.searching.admission import Known
from nago.searching.baselines import Baselines
from nago.searching.folder import open_study
from nago.searching.functions import Function, FunctionTask, TableTask
from nago.searching.latency import OWN_FUNCTION
from nago.searching.pruning import CURVE, PRUNED
from nago.searching.request import Request, stored_manifest
from nago.searching.study import Study
from nago.searching.tasks import OnStep, Task, TrainingTask
from nago.settings import SEARCH, SEARCHABLE, CommonSettings, OwnCode
from nago.settings.search import merged_limits
from nago.study.manifest import Manifest, load_plugins
from nago.train.run import follow
from nago.trial import State, Trial

if TYPE_CHECKING:
    from nago.settings.keywords import SearchKeywords

OnTrial = Callable[[Study, Trial], object]
FIRST_FAILURES = 8
LATER_FAILURES = 25
"""How many trials may fail in a row before the first success, and after it. No more start after that."""
_CODE = ("method", "loss", "transform", "latency")
"""The settings that may be Python objects, which a study's folder cannot hold."""
log = logging.getLogger(__name__)


@SEARCH.document
def search(
    dataset: Any = None,
    *,
    task: Function | None = None,
    known: Known | None = None,
    on_trial: OnTrial | None = None,
    on_step: OnStep | None = None,
    **settings: Unpack["SearchKeywords"],
) -> Study:
    """Run a search to its end, or resume the one in `output`, by default a new folder in `runs/`.

    `task(config, budget, seed)` stands in for training, and returns a number, one for each objective, or a dict of
    metrics. A generator yields those after each epoch, and can be pruned. With a task, `space` may be any
    ConfigurationSpace, and a `Table` brings its own. `known(config)` gives metrics that need no training.
    `on_trial(study, trial)` hears of each start and end, and with the inline engine `on_step(trial, done, total)` of
    each training step. With `detach` neither is called, and the study is returned as it stands.

    >>> nago.search("digits", space="hnag-small", max_epochs=4, trials=12).best_generator()
    """
    request, task = checked_request(task, known, {**settings, "dataset": dataset}, load=task is None)
    if task and not request.engine.is_in_process:
        pack(task)  # Refuses one that cannot be sent.
    if request.search.detach:
        return _detached(request, {**SEARCH.named(settings), "dataset": dataset, "task": task, "known": known})
    with open_study(request) as study:
        clock = max((trial.finished or 0 for trial in study.trials), default=0)
        with Dispatcher.open(study.folder, request.engine, clock) as jobs:
            work: Task
            baselines = None
            if task:
                work = FunctionTask(task, study.objectives, simulated=request.engine.name == "simulated")
            else:
                work = TrainingTask(
                    study, request.data, request.execution, request.device, request.engine, jobs, on_step, request.own
                )
                baselines = Baselines(work, request.timer)
            announce([*work.describe(), *([f"Latency: {request.timer}."] if request.timer else [])])
            _drive(study, work, baselines, jobs, on_trial or (lambda study, trial: None))
        study.write_winner()
    if limit := study.ended_by:
        log.info("The search has reached its limit %s=%s.", limit, values.text(study.manifest.stop[limit]))
    for warning in study.warnings():
        log.warning("%s", warning)
    return study


def _detached(request: Request, given: dict[str, Any]) -> Study:
    """Set the study up here, where a mistake is seen at once, and have a driver elsewhere run the same search."""
    check_platform("detach", request.common.output or Path.cwd(), is_remote=False)
    pack(given)  # Refuses what cannot be sent.
    with open_study(request) as study:
        again = {**given, "output": study.folder, "detach": False, "on_trial": _log_trial}
        driver = request.engine.driver(study.folder, functools.partial(search, **again))
    detach(driver)
    log.info("The search is detached. Its log is %s.", study.path / files.JOBS / LOG)
    return study


def _log_trial(study: Study, trial: Trial) -> None:
    if trial.state is not State.RUNNING:
        found = {name: trial.metrics[name] for name in study.objectives if name in trial.metrics}
        log.info("Trial %d (budget %d) %s: %s", trial.id, trial.budget, trial.state, trial.error or values.text(found))


def _drive(study: Study, task: Task, baselines: Baselines | None, jobs: Dispatcher, on_trial: OnTrial) -> None:
    """Run the baselines, and trials until the study's limits are reached, or too many have failed in a row."""
    resumed = {trial.id for trial in study.trials}
    succeeded = any(trial.state is State.DONE for trial in study.trials)
    failures = 0
    has_more = True  # After a no, only a new result can change the answer.
    while True:
        is_failing = failures >= (LATER_FAILURES if succeeded else FIRST_FAILURES)
        if baselines:
            baselines.start(jobs)
        while has_more and not is_failing and jobs.has_room:
            if trial := study.next_trial():
                jobs.start(trial.id, task.job(trial, study.bars(trial)), study.manifest.key(trial), trial.id in resumed)
                on_trial(study, trial)
            has_more = trial is not None
        if not jobs:
            break
        for id, outcome in jobs.outcomes():
            if baselines and id in baselines.running:
                baselines.tell(id, outcome)
                continue
            ended = _tell(study, id, outcome)
            task.tidy(ended)
            has_more = True
            succeeded |= ended.state is State.DONE
            failures = failures + 1 if ended.state is State.FAILED else 0
            on_trial(study, ended)
    if is_failing or (study.trials and not succeeded):
        last = [trial for trial in study.trials if trial.state is State.FAILED][-1]
        count = f"The last {failures}" if succeeded else f"All {len(study.trials)}"
        raise SearchError(f"{count} trials failed, so the search stopped. Trial {last.id}: {last.error}")


def _tell(study: Study, id: int, outcome: Outcome) -> Trial:
    metrics = dict(outcome.value) if isinstance(outcome.value, dict) else {}
    curve = metrics.pop(CURVE, ())
    pruned = metrics.pop(PRUNED, False)
    return study.tell(
        id,
        metrics,
        error=outcome.error,
        cost=outcome.seconds,
        finished=outcome.finished,
        lost=bool(outcome.fault),
        curve=curve,
        pruned=pruned,
    )


@SEARCH.document
def create_study(*, dataset: Any = None, known: Known | None = None, **settings: Unpack["SearchKeywords"]) -> Study:
    """Start or resume a study for a loop of your own around `ask` and `tell`. Close it, or use it in a `with`."""
    _check_callable("known", known, "config")
    request = Request({**settings, "dataset": dataset}, trains=False, known=known, retry_failed=False)
    if request.search.detach:
        raise ConfigError("detach has no effect in a loop of your own. Give nago.search a task.")
    if request.search.prune:
        raise ConfigError("prune has no effect in a loop of your own. Give nago.search a generator as task.")
    _warn_of_shape(request)
    return open_study(request)


def checked_request(task: Any, known: Known | None, settings: Mapping[str, Any], load: bool) -> tuple[Request, Any]:
    """The request of `search`, and its task."""
    _check_callable("task", task, "config, budget, seed")
    _check_callable("known", known, "config")
    if isinstance(task, TableTask):
        stored = stored_manifest(settings)
        if stored and stored.chosen is None and hasattr(task, "as_in_version_1"):
            task = task.as_in_version_1()
        request = Request({"space": task.space, **settings}, trains=False, known=known or task.known)
        task.check(request.manifest.settings["budgets"])
    else:
        request = Request(settings, trains=task is None, known=known, load=load)
    _warn_of_shape(request)
    if task and request.search.prune and not any(map(inspect.isgeneratorfunction, (task, type(task).__call__))):
        log.warning("Only a task that yields its metrics after each epoch can be pruned.")
    return request, task


def _warn_of_shape(request: Request) -> None:
    if request.assumes_shape and request.space.costs:
        log.warning(
            "No dataset is given, so networks and their costs are for 3x32x32 images and 10 classes, as in CIFAR-10."
        )


def _check_callable(name: str, function: Any, arguments: str) -> None:
    try:
        with contextlib.suppress(ValueError):  # Some built-in functions have no signature.
            if function is not None:
                inspect.signature(function).bind(*arguments.split())
    except TypeError:
        raise ConfigError(f"{name} must be a function of ({arguments}), but is {show(function)}.") from None


def stored_settings(study: str | os.PathLike[str], **changes: Any) -> dict[str, Any]:
    """The settings that resume a study of real training, with `changes` to those that may change."""
    folder = values.path("study", study)
    changes = SEARCH.named(changes)
    manifest = Manifest.read(folder)
    if fixed := [key for key in changes if not SEARCH.settings[key].may_change and key not in _CODE]:
        raise ConfigError(f"{fixed[0]} cannot change when {folder} resumes. Leave it out, or start a new study.")
    if not manifest.trains or not (manifest.dataset or "dataset" in changes):
        raise ConfigError(f"{folder} was started from Python on a task or arrays of your own. Run that program again.")
    if missing := [key for key in vars(OwnCode()) if key in manifest.settings and key not in changes]:
        raise ConfigError(f"{folder} was started with a {missing[0]} of your own. Pass it to nago.resume.")
    if manifest.settings.get("latency") == OWN_FUNCTION and "latency" not in changes:
        raise ConfigError(f"{folder} was started with a latency function of your own. Pass it to nago.resume.")
    load_plugins(CommonSettings.among(changes).plugins, manifest, folder)
    searched = SEARCHABLE.keys() & manifest.search_space.domain.keys.keys()
    derived = "task", "shape", PROMOTES_LEADERS, *searched
    stored = {key: value for key, value in manifest.settings.items() if key not in derived}
    stored |= manifest.reading | manifest.execution
    stored |= {
        "output": study,
        "space": manifest.search_space,
        "method": changes.get("method") or manifest.method(folder).name,
        "dataset": follow(manifest.dataset, folder),
        "data_dir": follow(manifest.data_dir, folder),
        "image_size": manifest.settings["shape"]["image_size"],
        "split": stored["split"] if stored["split"] in (OFFICIAL, HELD_OUT) else None,
        "encoder": folder / ENCODER if stored.get("encoder") else None,
    }
    if changes.keys() & {"backend", "tuned"}:  # Either can say plain, so a new one replaces both.
        stored |= {"backend": None, "tuned": None}
    if values.find(changes.get("engine", manifest.engine.get("engine")), [manifest.engine.get("engine", "")]):
        stored |= {key: follow(value, folder) if key in TLS_KEYS else value for key, value in manifest.engine.items()}
    stored |= {} if manifest.stop_is_default else manifest.stop
    lasting = {
        "limits": merged_limits(manifest.limits, changes.get("limits")),
        "baselines": [*manifest.baselines, *values.items(changes.get("baselines", ()))],
    }
    return stored | changes | lasting


def resume(
    study: str | os.PathLike[str], *, on_trial: OnTrial | None = None, on_step: OnStep | None = None, **changes: Any
) -> Study:
    """Go on with a study from its folder alone, as it last ran. `changes` are settings of `search` that may change."""
    return search(on_trial=on_trial, on_step=on_step, **stored_settings(study, **changes))
