"""Start or resume a search: set its folder up, and hand its baselines and trials to an engine."""

import contextlib
import functools
import inspect
import logging
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from nago.architecture.limits import FILE_COSTS, LATENCY, breach, with_file_costs
from nago.core import files, values
from nago.core.errors import ConfigError, SearchError, announce, show
from nago.core.trial import State, Trial
from nago.data.dataset import Dataset
from nago.engines.base import Outcome, check_platform, pack
from nago.engines.dispatch import Dispatcher
from nago.engines.driver import LOG, detach
from nago.methods.base import ENCODER, PROXIES
from nago.models.baselines import find_model
from nago.models.spec import ModelSpec
from nago.settings import SEARCH, SearchOptions
from nago.settings.recipe import WITHOUT_REGULARIZERS
from nago.settings.search import MAX_TRIALS
from nago.study import journal
from nago.study.functions import Function, FunctionTask, TableTask
from nago.study.journal import holds_work
from nago.study.latency import Timer
from nago.study.manifest import (
    BASELINES,
    STUDY_FILE,
    Manifest,
    baseline_folder,
    keep_plugins,
    read_baselines,
    write_baseline,
)
from nago.study.request import Request, search_options, stored_manifest
from nago.study.results import TRIALS, planned
from nago.study.study import Known, Study
from nago.study.tasks import OnStep, Task, TrainingTask, TrialJob
from nago.train.run import ARCHITECTURE, Run, refer
from nago.train.spec import RecipeChoices, TrainingSpec, resolve_recipe

if TYPE_CHECKING:
    from nago.settings.keywords import SearchKeywords

log = logging.getLogger(__name__)
OnTrial = Callable[[Study, Trial], object]
FIRST_FAILURES = 8
LATER_FAILURES = 25
"""How many trials may fail in a row before the first success, and after it. No more start after that."""


def open_study(request: Request) -> Study:
    """Take the folder's lock and store the settings. A study that holds no work starts from scratch."""
    folder = request.common.output or _dated_folder()
    manifest = replace(
        request.manifest,
        dataset=refer(request.data.source if request.trains else None, folder),
        data_dir=refer(request.data.settings.data_dir, folder),
        reading=request.data.reading.given(),
        engine=request.engine.to_dict(lambda path: refer(path, folder)),
        execution=asdict(request.execution)
        | {key: getattr(request.search, key) for key in ("keep_checkpoints", "prune")},
    )
    files.refuse_foreign(folder, STUDY_FILE)
    with contextlib.ExitStack() as lock:
        lock.enter_context(files.writing_to(folder))
        stored = Manifest.read(folder) if (folder / STUDY_FILE).exists() else None
        if stored is None:
            manifest.write(folder)  # First, since it marks the folder as a study.
        elif holds_work(folder, request.retry_failed):
            files.refuse_changes(folder, stored.frozen(), manifest.frozen())
            manifest = replace(manifest, chosen=stored.chosen)
        else:
            is_changed = bool(files.changes(stored.frozen(), manifest.frozen()))
            manifest = manifest if is_changed else replace(manifest, chosen=stored.chosen)
            _start_again(folder, is_changed)
        if encoder := request.method_options.get("encoder"):
            encoder.save(folder / ENCODER)
        replace(manifest, plugins=keep_plugins(folder, request.common.plugins, stored)).write(folder)
        return Study(
            request.options.typed_output or folder,
            request.known,
            request.method.optimizer,
            request.space.domain,
            request.timer,
        ).open(lock.pop_all())


def _dated_folder() -> Path:
    Path("runs").mkdir(exist_ok=True)
    return Path(tempfile.mkdtemp(prefix=time.strftime("search-%Y%m%d-%H%M%S-"), dir="runs")).absolute()


def _start_again(folder: Path, is_changed: bool) -> None:
    """Move away what would mislead the new start: failed trials, and all that was made under other settings."""
    has_failed = holds_work(folder, retry_failed=False)
    names = [journal.JOURNAL] if has_failed or is_changed else []
    names += [TRIALS, BASELINES, ENCODER, PROXIES, ARCHITECTURE] if is_changed else []
    if aside := files.set_aside(folder, *(folder / name for name in names)):
        reason = "All its trials had failed" if has_failed else "It has no trials, and the settings are new"
        log.warning("%s starts from scratch. %s. Its earlier files are in %s.", folder, reason, aside)


class BaselineJob(TrialJob):
    def costs(self) -> dict[str, Any]:
        from nago.inference.latency import measure_latency
        from nago.models.modules import measure_costs

        model = _untrained(self.spec.model, self.spec.data.chosen)
        latency = measure_latency(model, self.spec.execution.device)
        return asdict(measure_costs(model, model.input_shape)) | {LATENCY: latency}


def _untrained(spec: ModelSpec, data: Dataset) -> Any:
    """With its `input_shape`."""
    model: Any = spec.untrained(data.shape, len(data.class_names))
    model.input_shape = data.shape
    return model


class Baselines:
    """Those of a study's baselines that have no result yet. Their jobs have ids that no trial can have."""

    def __init__(self, task: TrainingTask, timer: Timer | None) -> None:
        self._timer = timer
        self._task = task
        self._folder = task.study.folder
        ended = read_baselines(self._folder)
        names = [name for name in task.study.manifest.baselines if name not in ended or ended[name]["error"]]
        ids = {name: 2 * MAX_TRIALS + index for index, name in enumerate(task.study.manifest.baselines)}
        self._waiting = [(ids[name], name) for name in names]
        self.running: dict[int, tuple[str, TrainingSpec]] = {}

    def start(self, jobs: Dispatcher) -> None:
        """Start as many as the engine has room for."""
        while self._waiting and jobs.has_room:
            id, name = self._waiting.pop(0)
            spec = self._spec(name)
            self.running[id] = name, spec
            log.debug("Training the baseline %s.", name)
            on_step = (lambda *_: jobs.check_wanted()) if self._task.engine.is_in_process else None
            jobs.start(id, BaselineJob(spec, on_step=on_step), f"{name} {self._task.study.manifest.digest}")

    def _spec(self, name: str) -> TrainingSpec:
        """As the trials train, unless the model has a size, a scaling or a recipe of its own."""
        task = self._task
        model = find_model(name)
        recipe = replace(task.recipe({}), drop_path=0.0, aux_weight=0.0)
        if (defaults := model.recipe_defaults(task.data.chosen.info)) != WITHOUT_REGULARIZERS:
            shared = {key: getattr(recipe, key) for key in ("epochs", "augment", "class_weights")}
            choices = RecipeChoices(shared, has_custom_loss=task.code.loss is not None)
            recipe = resolve_recipe(choices, task.data.chosen.info, defaults)
        seed = task.study.manifest.settings.seed
        return task.spec(model, recipe, seed, baseline_folder(self._folder, name))

    def tell(self, id: int, outcome: Outcome) -> None:
        name, spec = self.running.pop(id)
        metrics = outcome.value if isinstance(outcome.value, dict) else {}
        run = Run(baseline_folder(self._folder, name))
        if self._timer and not outcome.error:
            metrics[LATENCY] = self._timer.of_model(_untrained(spec.model, spec.data.chosen))
        if (limited := self._task.study.manifest.limits.keys() & FILE_COSTS) and not outcome.error:
            metrics |= {cost: with_file_costs(metrics, spec.data.chosen.info.classes)[cost] for cost in limited}
        write_baseline(self._folder, name, metrics, outcome.error)
        self._task.tidy_run(run)
        if outcome.error:
            log.warning("The baseline %s failed, and starts again when the study resumes. %s", name, outcome.error)
        else:
            over = breach(metrics, self._task.study.manifest.limits)
            log.debug(
                "Baseline %s: val_error %s.%s", name, values.text(metrics["val_error"]), f" Its {over}." if over else ""
            )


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
    return run_search(search_options({**settings, "dataset": dataset}), task, known, on_trial, on_step)


def run_search(
    options: SearchOptions,
    task: Function | None = None,
    known: Known | None = None,
    on_trial: OnTrial | None = None,
    on_step: OnStep | None = None,
    is_quiet: bool = False,
) -> Study:
    """A search that is a step of other work `is_quiet` about its settings and its results."""
    request, checked_task = checked_request(task, known, options, load=task is None)
    if checked_task and not request.engine.is_in_process:
        pack(checked_task)  # Refuses one that cannot be sent.
    if request.search.detach:
        return _detached(request, task)
    with open_study(request) as study:
        clock = max((trial.finished or 0 for trial in study.trials), default=0)
        with Dispatcher.open(study.folder, request.engine, clock) as jobs:
            work: Task
            baselines = None
            if checked_task:
                work = FunctionTask(checked_task, study.objectives, simulated=request.engine.name == "simulated")
            else:
                work = TrainingTask(
                    study,
                    request.data,
                    request.execution,
                    request.device,
                    request.engine,
                    jobs,
                    on_step,
                    request.options.code,
                )
                baselines = Baselines(work, request.timer)
            if not is_quiet:
                announce([*work.describe(), *([f"Latency: {request.timer}."] if request.timer else [])])
                _warn_if_too_short(study)
            _drive(study, work, baselines, jobs, on_trial or (lambda study, trial: None))
        study.write_winner()
    if is_quiet:
        return study
    if limit := study.ended_by:
        log.info("The search has reached its limit %s=%s.", limit, values.text(study.manifest.stop[limit]))
    for warning in study.warnings():
        log.warning("%s", warning)
    return study


def _warn_if_too_short(study: Study) -> None:
    full = study.budgets[-1]
    if (plan := planned(study.manifest)) and max(plan) < full and not any(one.budget == full for one in study.trials):
        log.warning(
            f"Within its limits, no trial of this search will get beyond a budget of {max(plan)}, of the {full} that "
            f"you asked for. Allow more trials, or give --budgets {full}."
        )


def _detached(request: Request, task: Function | None) -> Study:
    """Set the study up here, where a mistake is seen at once, and have a driver elsewhere run the same search."""
    check_platform("detach", request.common.output or Path.cwd(), is_remote=False)
    pack((request.options, task, request.known))  # Refuses what cannot be sent.
    with open_study(request) as study:
        again = request.options.changed({"output": study.folder, "detach": False})
        driver = request.engine.driver(
            study.folder, functools.partial(run_search, again, task, request.known, _log_trial)
        )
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
    return study.tell(
        id,
        outcome.value if isinstance(outcome.value, dict) else {},
        error=outcome.error,
        cost=outcome.seconds,
        finished=outcome.finished,
        lost=bool(outcome.fault),
        curve=outcome.curve,
        pruned=outcome.pruned,
    )


@SEARCH.document
def create_study(*, dataset: Any = None, known: Known | None = None, **settings: Unpack["SearchKeywords"]) -> Study:
    """Start or resume a study for a loop of your own around `ask` and `tell`. Close it, or use it in a `with`."""
    _check_callable("known", known, "config")
    request = Request(search_options({**settings, "dataset": dataset}), trains=False, known=known, retry_failed=False)
    if request.search.detach:
        raise ConfigError("detach has no effect in a loop of your own. Give nago.search a task.")
    if request.search.prune:
        raise ConfigError("prune has no effect in a loop of your own. Give nago.search a generator as task.")
    _warn_of_shape(request)
    return open_study(request)


def checked_request(task: Any, known: Known | None, options: SearchOptions, load: bool) -> tuple[Request, Any]:
    """The request of `search`, and its task."""
    _check_callable("task", task, "config, budget, seed")
    _check_callable("known", known, "config")
    if isinstance(task, TableTask):
        stored = stored_manifest(options)
        if stored and stored.chosen is None and hasattr(task, "as_in_version_1"):
            task = task.as_in_version_1()
        if "space" not in options.space.given():
            options = options.changed({"space": task.space})
        request = Request(options, trains=False, known=known or task.known)
        task.check(request.manifest.settings.budgets)
    else:
        request = Request(options, trains=task is None, known=known, load=load)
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
