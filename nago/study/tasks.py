"""What a trial does, and the built-in task: train a sampled network as a job."""

import functools
import gc
import logging
from collections.abc import Callable, Hashable, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Protocol

from nago.core import files, seeds, values
from nago.core.errors import ConfigError, SearchError, TrainingError
from nago.core.trial import FROM_A_PARENT, Trial
from nago.engines.base import Job, Outcome, failure
from nago.engines.dispatch import Dispatcher, EngineSetup
from nago.models.spec import ModelSpec, SampledModel
from nago.settings import SEARCHABLE, CustomCode, Execution, Recipe
from nago.settings.recipe import mirroring
from nago.study.results import Results
from nago.study.study import Bars
from nago.train.inheritance import Inheritance
from nago.train.run import CHECKPOINT, WEIGHTS, Run
from nago.train.spec import DataSpec, RecipeChoices, TrainingSpec, resolve_recipe

_MOST_STEPS = 2**40
"""More than any epoch has."""
OnStep = Callable[[Trial, int, int], object]
TIMED_METRICS = ("train_seconds", "latency")
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingJob:
    """Runs `spec`, which has a folder. Its value is the run's result. Callbacks are for the driver's own process."""

    spec: TrainingSpec
    on_epoch: Callable[[dict[str, Any]], object] | None = None
    on_step: Callable[[int, int], object] | None = None
    imports: ClassVar = ("nago.train.fit",)

    @property
    def run(self) -> Run:
        assert self.spec.folder
        return Run(self.spec.folder)

    def progress(self) -> int:
        stored = self.run.metrics()
        return len(stored.history) * _MOST_STEPS + stored.steps

    def __call__(self) -> Outcome:
        try:  # A full disk or a damaged file is no fault of the network, so that passes.
            return self.outcome()
        except SearchError:
            raise
        except TrainingError as error:
            return Outcome(error=str(error))
        except (RuntimeError, MemoryError) as error:
            return failure(error)

    def outcome(self) -> Outcome:
        return Outcome(self.train())

    def train(self) -> dict[str, Any]:
        from nago.train.fit import run_training

        return run_training(self.spec, self.on_epoch, self.on_step).metrics


def describe_device(execution: Execution, engine: EngineSetup) -> str:
    """Where jobs will train. Raises ConfigError if that is a device which this machine should have, and lacks."""
    if engine.is_remote:
        return f"{execution.device}, on the workers of the {engine.name} engine"
    from nago.train.device import describe_execution, training_device

    training_device(execution.device)
    return f"{describe_execution(execution)}; engine: {engine.name}"


class Task(Protocol):
    def describe(self) -> list[str]:
        """What was understood, for the user to see before the first trial."""

    def job(self, trial: Trial, bars: Bars | None) -> Job:
        """With `bars`, the job reports its learning curve, and stops where that misses one."""

    def tidy(self, trial: Trial) -> None:
        """Called once the trial's result is safe in the journal."""


class _Pruned(Exception):
    """Ends a training between two epochs."""


@dataclass(frozen=True)
class TrialJob(TrainingJob):
    """The training of a trial. Its value is the trial's metrics. Unless the driver `is_timing`, they have a latency."""

    bars: Bars | None = None
    is_timing: bool = False

    def outcome(self) -> Outcome:
        if not (bars := self.bars):
            return self._scored()

        def check(*_: object) -> None:
            if bars.stops(self.run.metrics().history):
                raise _Pruned

        was_begun = bool(self.progress())
        try:
            check()  # An earlier job may have been lost just after it was pruned.
            outcome = replace(self, on_epoch=check)._scored()
        except _Pruned:
            outcome = Outcome({}, pruned=True)
        history = self.run.metrics().history
        seconds = sum(epoch["seconds"] for epoch in history) if was_begun else None
        return replace(outcome, curve=bars.curve(history), seconds=seconds)

    def _scored(self) -> Outcome:
        earlier = self.run.metrics()
        result = earlier.result or self.train()
        metrics = {
            **{key: value for key, value in result.items() if key.startswith("val_")},
            **self.costs(),
            "train_seconds": result["train_seconds"],
            "batch_splits": result["batch_splits"],
        }
        return Outcome(metrics, seconds=result["train_seconds"] if earlier.history or earlier.steps else None)

    def costs(self) -> dict[str, Any]:
        """Those that were not counted before the training."""
        from nago.inference.latency import measure_latency

        if self.is_timing:
            return {}
        return {"latency": measure_latency(self.run.architecture(), self.spec.execution.device)}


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
    code: CustomCode
    _loaded: dict[Hashable, tuple[DataSpec, str]] = field(default_factory=dict)

    def _data_for(self, model: ModelSpec) -> tuple[DataSpec, str]:
        """The study's inputs as the model takes them, and their identity."""
        key = model.size_for(self.data.settings.dataset), model.normalisation_for(self.data.whole.info)
        if key not in self._loaded:
            data = self.data.for_model(model)
            self._loaded[key] = data, data.chosen.identity()
        return self._loaded[key]

    def recipe(self, changes: Mapping[str, Any]) -> Recipe:
        """That of the largest budget, with a config's `changes`. Shorter trials get it too, so that they rank alike."""
        manifest = self.study.manifest
        if not changes:
            return manifest.recipe
        given = {**(manifest.chosen or {}), **changes, "epochs": manifest.recipe.epochs}
        choices = RecipeChoices(given, stored=manifest.recipe, has_custom_loss=self.code.loss is not None)
        return resolve_recipe(choices, self.data.chosen.info)

    def describe(self) -> list[str]:
        recipe = asdict(self.recipe({})) | self.code.record()
        recipe |= dict.fromkeys(SEARCHABLE.keys() & self.study.space.domain.keys, "searched")
        data = self.data.chosen
        return [
            *data.describe(),
            *([] if recipe["augment"] == "searched" else mirroring(recipe["augment"], data.image_size)),
            *([f"Trunks: {'; '.join(map(str, trunks))}."] if (trunks := self.study.space.pretrained()) else []),
            f"Device: {self.device}.",
            f"Recipe at the largest of the budgets {values.text(self.study.budgets)}: {values.text(recipe)}.",
        ]

    def job(self, trial: Trial, bars: Bars | None) -> Job:
        candidate = self.study.space.candidate(trial.config, trial.seed)
        model = SampledModel(candidate.architecture)
        data, identity = self._data_for(model)
        full = self.recipe(candidate.recipe)
        recipe = replace(full, epochs=trial.budget, warmup_epochs=full.warmup_epochs * trial.budget / full.epochs)
        seed = trial.seed
        start = None
        if trial.source in FROM_A_PARENT and trial.parent is not None:
            start = self._inheritance(trial.parent, data)
            seed = seeds.derive(self.study.trial(trial.parent).seed, "children")  # All see the same batches.
        run = Run(self.study.trial_folder(trial.id))
        keyed_by = asdict(recipe) | self.code.record() | {"seed": seed, "dataset": identity}
        if run.holds_other(candidate.architecture, keyed_by):
            aside = files.set_aside(self.study.folder, run.folder)
            log.warning("%s held another training than trial %d. That is now in %s.", run.folder, trial.id, aside)
        spec = self.spec(model, recipe, seed, run.folder)
        spec = replace(spec, has_curve=bool(bars), warm_start=start)
        on_step = functools.partial(self._step, trial) if self.engine.is_in_process else None
        return TrialJob(spec, on_step=on_step, bars=bars, is_timing="latency" in trial.metrics)

    def _inheritance(self, parent: int, data: DataSpec) -> Inheritance:
        folder = self.study.trial_folder(parent)
        if not Run(folder).is_finished:
            raise ConfigError(
                f"{folder / WEIGHTS} is missing, and the next trials start from it. Restore it, or go on from the "
                f"best network so far: nago refine {self.study.path} --output NEW_FOLDER."
            )
        return Inheritance.of(folder, data.chosen)

    def spec(self, model: ModelSpec, recipe: Recipe, seed: int, folder: Path) -> TrainingSpec:
        execution = replace(self.execution, device=self.engine.device or "auto")
        chosen = self.study.manifest.chosen or {}
        data, _ = self._data_for(model)
        return TrainingSpec(model, data, recipe, execution, seed, folder, code=self.code, chosen=chosen)

    def _step(self, trial: Trial, done: int, total: int) -> None:
        self.jobs.check_wanted()
        if self.on_step:
            self.on_step(trial, done, total)

    def tidy(self, trial: Trial) -> None:
        may_be_parent = self.study.manifest.settings.method == "morph" and trial.source not in FROM_A_PARENT
        self.tidy_run(Run(self.study.trial_folder(trial.id)), keeps_weights=may_be_parent)

    def tidy_run(self, run: Run, keeps_weights: bool = False) -> None:
        if not self.study.manifest.execution["keep_checkpoints"]:
            if keeps_weights:
                (run.folder / CHECKPOINT).unlink(missing_ok=True)
            else:
                run.drop_weights()
        if self.engine.is_in_process:
            gc.collect()
