"""What a trial does: train a sampled network, or call a user's function."""

import contextlib
import copy
import functools
import gc
import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Protocol, runtime_checkable

from nago import files, values
from nago.data import DataInfo
from nago.engines import Dispatcher, EngineSetup
from nago.engines.base import Job, Outcome, failure
from nago.jobs.training import TrainingJob
from nago.settings import SEARCHABLE, Execution, Recipe
from nago.settings.recipe import WITHOUT_REGULARIZERS
from nago.study.metrics import UnusableResult, plain_metrics
from nago.study.results import Results
from nago.train.run import Run, lasting
from nago.train.spec import DataSpec, SampledModel, TrainingSpec
from nago.trial import Config, Trial

Function = Callable[[Config, int, int], object]
OnStep = Callable[[Trial, int, int], object]
TRAINING_METRICS = ("val_error", "val_accuracy", "val_loss", "train_seconds", "latency")
log = logging.getLogger(__name__)


class Task(Protocol):
    def describe(self) -> list[str]:
        """What was understood, for the user to see before the first trial."""

    def job(self, trial: Trial) -> Job: ...

    def tidy(self, trial: Trial) -> None:
        """Called once the trial's result is safe in the journal."""


@runtime_checkable
class TableTask(Protocol):
    """A function that brings its own space and known costs, as a `Table` does."""

    space: Any
    known: Callable[[Config], Mapping[str, Any]] | None

    def check(self, budgets: Sequence[int]) -> None: ...


class _Sweeper:
    """Frees what a function left in reference cycles, such as a model on the GPU, as soon as it has returned.

    A full collection takes about 0.1 s. So it runs only after a call that was busy enough for its objects to reach the
    oldest generation, or once calls have taken 20 times as long as a collection.
    """

    def __init__(self) -> None:
        self._seconds_left = 2.0

    @contextlib.contextmanager
    def after(self) -> Iterator[None]:
        promotions = gc.get_stats()[1:]
        started = time.monotonic()
        yield
        ended = time.monotonic()
        self._seconds_left -= ended - started
        if gc.get_stats()[1:] == promotions and self._seconds_left > 0:
            gc.collect(1)
        else:
            gc.collect()
            self._seconds_left = 20 * (time.monotonic() - ended)


@dataclass(frozen=True)
class FunctionTask:
    """A user's function as the task. On a `simulated` clock a call lasts its `train_seconds`, or else its budget."""

    function: Function
    objectives: Sequence[str]
    simulated: bool
    sweeper: _Sweeper = field(default_factory=_Sweeper)

    def describe(self) -> list[str]:
        return []

    def job(self, trial: Trial) -> Job:
        return functools.partial(self._run, copy.deepcopy(trial))

    def _run(self, trial: Trial) -> Outcome:
        with self.sweeper.after():
            return self._call(trial)

    def _call(self, trial: Trial) -> Outcome:
        metrics: dict[str, Any] = {}
        try:
            result = self.function(trial.config, trial.budget, trial.seed)
            metrics = plain_metrics(result, self.objectives, trial.metrics)
            outcome = Outcome(metrics)
        except UnusableResult as error:
            outcome = Outcome(error=str(error))
        except Exception as error:
            log.debug("A trial failed.", exc_info=error)
            outcome = failure(error)
        if not self.simulated:
            return outcome
        seconds = metrics.get("train_seconds")
        return replace(
            outcome, seconds=seconds if isinstance(seconds, int | float) and 0 <= seconds < math.inf else trial.budget
        )

    def tidy(self, trial: Trial) -> None:
        """A function leaves no files of ours."""


def trial_recipe(given: Mapping[str, Any], epochs: int, info: DataInfo) -> Recipe:
    """The recipe of a trial at the largest budget. Shorter trials get it too, so that they rank as long ones do."""
    given = {**WITHOUT_REGULARIZERS, **given, "epochs": epochs}
    return Recipe.suited(given, info.augment, info.image_size, info.train_images)


class TrialJob(TrainingJob):
    """The training of a trial. Its value is the trial's metrics."""

    def outcome(self) -> Outcome:
        from nago.inference.latency import measure_latency

        earlier = self.run.metrics()
        result = earlier["result"] or self.train()
        prefix = "val" if "val_accuracy" in result else "test"  # Version 1 stored validation scores as the latter.
        metrics = {
            "val_error": 1 - result[f"{prefix}_accuracy"],
            "val_accuracy": result[f"{prefix}_accuracy"],
            "val_loss": result[f"{prefix}_loss"],
            "latency": measure_latency(self.run.architecture(), self.spec.execution.device),
            "train_seconds": result["train_seconds"],
            "batch_splits": result["batch_splits"],
        }
        return Outcome(metrics, seconds=result["train_seconds"] if earlier["history"] else None)


@dataclass(frozen=True)
class TrainingTask:
    """Real training as the task. Each trial is a run in its own folder, so it resumes from its last epoch."""

    study: Results
    data: DataSpec
    execution: Execution
    device: str
    engine: EngineSetup
    jobs: Dispatcher
    on_step: OnStep | None

    def _recipe(self, changes: Mapping[str, Any]) -> Recipe:
        manifest, epochs = self.study.manifest, self.study.budgets[-1]
        if not changes:
            return Recipe.among(manifest.settings | {"epochs": epochs})
        given = {**lasting(manifest.settings), **(manifest.chosen or {}), **changes}
        return trial_recipe(given, epochs, self.data.chosen.info)

    def describe(self) -> list[str]:
        recipe = asdict(self._recipe({})) | dict.fromkeys(SEARCHABLE.keys() & self.study.space.domain.keys, "searched")
        return [
            *self.data.chosen.describe(),
            f"Device: {self.device}.",
            f"Recipe at the largest of the budgets {values.text(self.study.budgets)}: {values.text(recipe)}.",
        ]

    def job(self, trial: Trial) -> Job:
        candidate = self.study.space.candidate(trial.config, trial.seed)
        full = self._recipe(candidate.recipe)
        recipe = replace(full, epochs=trial.budget, warmup_epochs=full.warmup_epochs * trial.budget / full.epochs)
        run = Run(self.study.trial_folder(trial.id))
        if run.holds_other(candidate.architecture, asdict(recipe) | {"seed": trial.seed}):
            aside = files.set_aside(self.study.folder, run.folder)
            log.warning("%s held another training than trial %d. That is now in %s.", run.folder, trial.id, aside)
        execution = replace(self.execution, device=self.engine.device or "auto")
        spec = TrainingSpec(SampledModel(candidate.architecture), self.data, recipe, execution, trial.seed, run.folder)
        return TrialJob(spec, on_step=functools.partial(self._step, trial) if self.engine.is_in_process else None)

    def _step(self, trial: Trial, done: int, total: int) -> None:
        self.jobs.check_wanted()
        if self.on_step:
            self.on_step(trial, done, total)

    def tidy(self, trial: Trial) -> None:
        if not self.study.manifest.execution["keep_checkpoints"]:
            Run(self.study.trial_folder(trial.id)).drop_weights()
        if self.engine.is_in_process:
            gc.collect()
