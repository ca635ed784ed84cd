"""What a trial does: train a sampled network, or call a user's function."""

import copy
import gc
import logging
import math
import numbers
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol, runtime_checkable

from nago.data import Dataset
from nago.engines import Job, Outcome
from nago.study.results import Results
from nago.train.run import ARCHITECTURE, Run
from nago.trial import Config, Trial

Function = Callable[[Config, int, int], object]
TRAINING_METRICS = ("val_error", "val_loss", "train_seconds", "latency")
log = logging.getLogger(__name__)


class Task(Protocol):
    def job(self, trial: Trial) -> Job: ...

    def tidy(self, trial: Trial) -> None:
        """Called once the trial's result is safe in the journal."""


@runtime_checkable
class TableTask(Protocol):
    """A function that brings its own space and known costs, as a `Table` does."""

    space: Any
    known: Callable[[Config], Mapping[str, Any]] | None

    def check(self, budgets: Sequence[int]) -> None: ...


def _failure(error: BaseException) -> Outcome:
    log.debug("A trial failed.", exc_info=error)
    place = traceback.extract_tb(error.__traceback__)[-1]
    return Outcome(error=f"{type(error).__name__}: {str(error)[:2000]} (in {place.name}, line {place.lineno})")


class FunctionTask:
    """On a `simulated` clock a call lasts its metric `train_seconds`, or else a second for each epoch."""

    def __init__(self, function: Function, simulated: bool) -> None:
        self._function, self._simulated = function, simulated

    def job(self, trial: Trial) -> Job:
        def run() -> Outcome:
            try:
                outcome = Outcome(self._function(copy.deepcopy(trial.config), trial.budget, trial.seed))
            except Exception as error:
                outcome = _failure(error)
            if not self._simulated:
                return outcome
            seconds: Any = outcome.value.get("train_seconds") if isinstance(outcome.value, Mapping) else None
            usable = isinstance(seconds, numbers.Real) and 0 <= float(seconds) < math.inf
            return replace(outcome, seconds=float(seconds if usable else trial.budget))

        return run

    def tidy(self, trial: Trial) -> None:
        """A function leaves no files of ours."""


class TrainingTask:
    """Each trial is a run in its own folder, so it resumes from its last epoch. `data.test` is for validation."""

    def __init__(
        self,
        study: Results,
        data: Dataset,
        settings: Mapping[str, Any],
        keep_checkpoints: bool,
        on_step: Callable[[Trial, int, int], object] | None,
    ) -> None:
        self._study, self._data, self._settings = study, data, settings
        self._keep, self._on_step = keep_checkpoints, on_step

    def job(self, trial: Trial) -> Job:
        from nago.train.fitting import fit
        from nago.train.latency import measure_latency

        run, manifest = Run(self._study.trial_folder(trial.id)), self._study.manifest
        assert manifest.blueprint is not None
        if (run.folder / ARCHITECTURE).exists():
            arch = run.architecture()
        else:
            arch = manifest.blueprint.generator(trial.config).sample(trial.seed, **manifest.settings["shape"])
        # The warm-up is set for the full budget, and takes the same share of a shorter one.
        warmup = self._settings["warmup_epochs"] * trial.budget / self._study.budgets[-1]
        settings: dict[str, Any] = dict(self._settings) | {"epochs": trial.budget, "warmup_epochs": warmup}

        def on_step(done: int, total: int) -> None:
            if self._on_step:
                self._on_step(trial, done, total)

        def train() -> Outcome:
            earlier = run.metrics()
            try:  # A full disk or a damaged file is no fault of the config, so it ends the search and not the trial.
                result = (
                    earlier["result"]
                    or fit(arch, self._data, seed=trial.seed, output=run.folder, on_step=on_step, **settings).metrics
                )
                latency = measure_latency(arch, settings["device"])
            except (RuntimeError, MemoryError) as error:
                return _failure(error)
            metrics = {"val_error": 1 - result["test_accuracy"], "val_loss": result["test_loss"], "latency": latency}
            metrics |= {key: result[key] for key in ("train_seconds", "batch_splits")}
            return Outcome(metrics, seconds=result["train_seconds"] if earlier["history"] else None)

        return train

    def tidy(self, trial: Trial) -> None:
        if not self._keep:
            Run(self._study.trial_folder(trial.id)).drop_weights()
        gc.collect()
