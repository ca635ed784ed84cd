"""What a trial does: train a sampled network, or call a user's function."""

import copy
import functools
import gc
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, runtime_checkable

from nago.data import Dataset
from nago.engines.base import Job, Outcome, failure
from nago.study.jobs import SearchData, TrialJob
from nago.study.metrics import UnusableResult, plain_metrics
from nago.study.results import Results
from nago.train.run import Run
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


@dataclass(frozen=True)
class FunctionTask:
    """A bare number is the `objective`. On a `simulated` clock a call lasts its `train_seconds`, or else its budget."""

    function: Function
    objective: str
    simulated: bool

    def job(self, trial: Trial) -> Job:
        return functools.partial(self._call, copy.deepcopy(trial.config), trial.budget, trial.seed)

    def _call(self, config: Config, budget: int, seed: int) -> Outcome:
        metrics: dict[str, Any] = {}
        try:
            outcome = Outcome(metrics := plain_metrics(self.function(config, budget, seed), self.objective))
        except UnusableResult as error:
            outcome = Outcome(error=str(error))
        except Exception as error:
            log.debug("A trial failed.", exc_info=error)
            outcome = failure(error)
        if not self.simulated:
            return outcome
        seconds = metrics.get("train_seconds")
        return replace(
            outcome, seconds=seconds if isinstance(seconds, int | float) and 0 <= seconds < math.inf else budget
        )

    def tidy(self, trial: Trial) -> None:
        """A function leaves no files of ours."""


@dataclass(frozen=True)
class TrainingTask:
    """Each trial is a run in its own folder, so it resumes from its last epoch."""

    study: Results
    data: Dataset | SearchData
    settings: Mapping[str, Any]
    keep_checkpoints: bool
    on_step: Callable[[Trial, int, int], object] | None

    def job(self, trial: Trial) -> Job:
        run, arch = Run(self.study.trial_folder(trial.id).resolve()), self.study.architecture(trial.id)
        # The warm-up is set for the full budget, and takes the same share of a shorter one.
        warmup = self.settings["warmup_epochs"] * trial.budget / self.study.budgets[-1]
        settings = dict(self.settings) | {"epochs": trial.budget, "warmup_epochs": warmup, "seed": trial.seed}
        on_step = functools.partial(self.on_step, trial) if self.on_step else None
        return TrialJob(arch.to_dict(), run.folder, settings, self.data, on_step)

    def tidy(self, trial: Trial) -> None:
        if not self.keep_checkpoints:
            Run(self.study.trial_folder(trial.id)).drop_weights()
        if isinstance(self.data, Dataset):
            gc.collect()
