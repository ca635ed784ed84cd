"""Start or resume a search."""

import contextlib
import inspect
import os
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from nago import files, values
from nago.data import Dataset, load_dataset, locate
from nago.data.dataset import HELD_OUT, OFFICIAL
from nago.engines import Dispatcher
from nago.engines.settings import TLS_KEYS
from nago.engines.tickets import pack
from nago.errors import ConfigError, show
from nago.optimizers.problem import ENCODER, PROXIES
from nago.study import journal
from nago.study.candidates import Known
from nago.study.driver import drive
from nago.study.jobs import SearchData, portable
from nago.study.manifest import MANIFEST, Manifest, keep_plugins
from nago.study.request import CHANGEABLE_KEYS, Request, search_keywords
from nago.study.study import Study
from nago.study.tasks import Function, FunctionTask, TableTask, Task, TrainingTask
from nago.train.run import follow, refer
from nago.train.settings import RECIPE_KEYS
from nago.trial import Trial

OnTrial = Callable[[Study, Trial], object]
OnStep = Callable[[Trial, int, int], object]


def search(
    dataset: Any = None,
    *,
    task: Function | None = None,
    known: Known | None = None,
    on_trial: OnTrial | None = None,
    on_step: OnStep | None = None,
    **settings: Any,
) -> Study:
    """Run a search to its end, or resume the one in `output`. `settings` are the flags of `nago search`.

    `task(config, budget, seed)` stands in for training, and returns a number or a dict of metrics; objectives are
    minimised. With it, `space` may be any ConfigurationSpace, and a `Table` brings its own. `known(config)` gives
    metrics that need no training. `on_trial(study, trial)` hears of each start and end, and with the inline engine
    `on_step(trial, done, total)` of each training step. Without `output`, the study goes into a new folder in `runs/`.
    """
    request, known = checked_request(task, known, settings | {"dataset": dataset})
    if task and not request.engine.is_in_process:
        pack(task)  # Refuses one that cannot be sent.
    data = None if task else _load(request)
    with _open(request, data, known) as study:
        clock = max((trial.finished or 0 for trial in study.trials), default=0)
        with Dispatcher.open(study.folder, request.engine, clock) as jobs:
            work: Task
            if task:
                work = FunctionTask(task, request.objectives, simulated=request.engine.name == "simulated")
            else:
                assert data is not None
                work = _training_task(request, study, data, jobs, on_step)
            drive(study, work, jobs, on_trial)
        study.write_winner()
    return study


def create_study(*, known: Known | None = None, **settings: Any) -> Study:
    """Start or resume a study for a loop of your own around `ask` and `tell`. Close it, or use it in a `with`."""
    _check_callable("known", known, "config")
    return _open(Request(settings, training=False, has_known=known is not None), None, known)


def stored_settings(study: str | os.PathLike[str], **changes: Any) -> dict[str, Any]:
    """The settings that resume a study of real training, with `changes` to those that may change."""
    folder, changes = values.path("study", study), search_keywords(changes)
    manifest = Manifest.read(folder)
    if fixed := [key for key in changes if key not in (*CHANGEABLE_KEYS, "dataset")]:
        raise ConfigError(f"{fixed[0]} cannot change when {folder} resumes. Leave it out, or start a new study.")
    if manifest.settings["task"] != "training" or not (manifest.dataset or "dataset" in changes):
        raise ConfigError(f"{folder} was started from Python on a task or arrays of your own. Run that program again.")
    stored = {key: value for key, value in manifest.settings.items() if key not in ("task", "shape", "dataset")}
    stored |= {"dataset": follow(manifest.dataset, folder), "data_dir": follow(manifest.data_dir, folder)}
    stored |= {"image_size": manifest.settings["shape"]["image_size"], "output": folder}
    stored["space"] = manifest.blueprint or manifest.networks
    if stored.get("encoder"):
        stored["encoder"] = folder / ENCODER
    stored["split"] = stored["split"] if stored["split"] in (OFFICIAL, HELD_OUT) else None
    if values.find(changes.get("engine", manifest.engine.get("engine")), [manifest.engine.get("engine", "")]):
        stored |= {key: follow(value, folder) if key in TLS_KEYS else value for key, value in manifest.engine.items()}
    return stored | changes


def resume(
    study: str | os.PathLike[str], *, on_trial: OnTrial | None = None, on_step: OnStep | None = None, **changes: Any
) -> Study:
    """Go on with a study from its folder alone, on its last engine. `changes` are settings that may change."""
    return search(on_trial=on_trial, on_step=on_step, **stored_settings(study, **changes))


def checked_request(task: Any, known: Known | None, settings: dict[str, Any]) -> tuple[Request, Known | None]:
    _check_callable("task", task, "config, budget, seed")
    _check_callable("known", known, "config")
    if not isinstance(task, TableTask):
        return Request(settings, training=task is None, has_known=known is not None), known
    known = known or task.known
    request = Request({"space": task.space} | settings, training=False, has_known=known is not None)
    task.check(request.budgets)
    return request, known


def _check_callable(name: str, function: Any, arguments: str) -> None:
    try:
        with contextlib.suppress(ValueError):  # Some built-in functions have no signature.
            if function is not None:
                inspect.signature(function).bind(*arguments.split())
    except TypeError:
        raise ConfigError(f"{name} must be a function of ({arguments}), but is {show(function)}.") from None


def _load(request: Request) -> Dataset:
    """The training split alone."""
    given = request.given
    if not request.engine.is_remote:
        from nago.train.device import pick_device

        pick_device(request.execution.device)
    dataset = given.get("dataset", "digits")
    if request.folder:
        files.refuse_foreign(request.folder, MANIFEST)
    if not isinstance(dataset, Dataset) and locate(dataset) in ("cifar10", "cifar100"):
        request.manifest(request.describe())  # Refuses bad settings before a download.
    return load_dataset(dataset, image_size=given.get("image_size"), test=False, **request.where)


def _training_task(request: Request, study: Study, data: Dataset, jobs: Dispatcher, on_step: OnStep | None) -> Task:
    settings = study.manifest.settings
    sizes = settings["train_size"], settings["val_size"], request.seed
    training = {key: value for key, value in settings.items() if key in RECIPE_KEYS}
    training |= asdict(request.execution) | {"device": request.engine.device}
    if not request.engine.is_in_process:
        source = {"dataset": request.given.get("dataset", "digits"), "image_size": data.image_size} | request.where
        recipe = SearchData(portable(source), sizes, data.fingerprint)
        return TrainingTask(study, recipe, training, request.keep_checkpoints, None)

    def step(trial: Trial, done: int, total: int) -> None:
        jobs.check_wanted()
        if on_step:
            on_step(trial, done, total)

    return TrainingTask(study, data.for_search(*sizes), training, request.keep_checkpoints, step)


def _open(request: Request, data: Dataset | None, known: Known | None) -> Study:
    manifest, given = request.manifest(data.info if data else request.describe()), request.given
    if not (folder := request.folder):
        Path("runs").mkdir(exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix=time.strftime("search-%Y%m%d-%H%M%S-"), dir="runs"))
    files.refuse_foreign(folder, MANIFEST)
    if data:
        dataset = given.get("dataset", "digits")
        manifest = replace(
            manifest,
            settings=manifest.settings | {"dataset": data.fingerprint, "split": data.split},
            dataset_name=data.name,
            dataset=refer(None if isinstance(dataset, Dataset) else locate(dataset), folder),
            data_dir=refer(values.path("data_dir", given["data_dir"]) if "data_dir" in given else None, folder),
        )
    with contextlib.ExitStack() as lock:
        lock.enter_context(files.writing_to(folder))
        stored = Manifest.read(folder) if (folder / MANIFEST).exists() else None
        if stored and journal.has_trials(folder):
            files.refuse_changes(folder, stored.frozen(), manifest.frozen())
        elif not stored or stored.frozen() != manifest.frozen():  # No work is lost if a study starts afresh.
            for name in journal.JOURNAL, ENCODER, PROXIES:
                (folder / name).unlink(missing_ok=True)
        if not stored:
            manifest.write(folder)  # First, since it marks the folder as a study.
        if request.options.encoder:
            request.options.encoder.save(folder / ENCODER)
        plugins = keep_plugins(folder, request.plugins) or (stored.plugins if stored else [])
        engine = {
            key: refer(value, folder) if key in TLS_KEYS else value for key, value in request.engine.to_dict().items()
        }
        replace(manifest, plugins=plugins, engine=engine).write(folder)
        space = None if request.of_generators else request.own_space()
        return Study(folder, known, request.optimizer, space).open(lock.pop_all())
