"""Train a round of `auto`'s candidates on the engine: each as an ordinary run, for the same time, on the same rows."""

import functools
import logging
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from nago.architecture.network import Architecture
from nago.architecture.trunk import Trunk
from nago.core import sizes, values
from nago.core.sizes import Size
from nago.data.folds import Fold
from nago.engines.base import Outcome
from nago.engines.dispatch import Dispatcher, EngineSetup
from nago.inference.latency import measure_latency
from nago.models.baselines import find_model
from nago.models.cut import PROBE_EPOCHS, CutModel
from nago.models.spec import ModelSpec, SampledModel
from nago.pipeline.conditions import MOST_EPOCHS
from nago.pipeline.fit_many import mark_as_several
from nago.pipeline.record import Record
from nago.settings import Execution, Recipe
from nago.settings.recipe import WITHOUT_REGULARIZERS, trunk_epochs
from nago.study.contenders import Contender
from nago.study.tasks import TrainingJob
from nago.train.fit import outputs_on, run_training
from nago.train.inheritance import WarmStart, descended_from
from nago.train.lesson import Lesson
from nago.train.run import CHECKPOINT, Provenance, Run
from nago.train.spec import DataSpec, RecipeChoices, TrainingSpec, resolve_recipe, tuning_recipe

MOST_TUNED_EPOCHS = 100
"""More would only wear away what the pretrained weights know."""
FROZEN_SPEEDUP = 4
"""Stages train about this much faster on cached maps than with their trunk."""
_FROZEN_SHARE = 0.3
_SIZES_HELD, _LOGGED_EPOCHS = 3, 5
log = logging.getLogger(__name__)


def model_record(model: Architecture | CutModel | str) -> dict[str, Any]:
    if isinstance(model, Architecture):
        return {"architecture": model.to_dict()}
    if isinstance(model, CutModel):
        return {"cut": model.cut.to_dict(), "is_frozen": bool(model.trunk)}
    return {"name": model}


def model_of(record: Mapping[str, Any], home: Path) -> ModelSpec:
    """From a `model_record`, or from the `run` in `home` that has trained it."""
    if "run" in record:
        return Run(home / record["run"]).model()
    if "architecture" in record:
        return SampledModel(Architecture.from_dict(record["architecture"]))
    return CutModel(Trunk.of(record["cut"]), record["is_frozen"]) if "cut" in record else find_model(record["name"])


def in_batches(count: int, is_tuned: bool) -> int:
    """The fewest of so many inputs that an epoch trains on. Those that do not fill a batch sit out."""
    return min(count - count % min(count, batch) for batch in ((32,) if is_tuned else (64, 96)))


def is_probe(model: ModelSpec) -> bool:
    return bool(model.trunk and model.cut)


@dataclass(frozen=True, kw_only=True)
class Entry:
    """One training, as it was planned. `run` and `init_from` are folders within that of `auto`.

    `image_seconds` is the guess that sized it. Without `seconds`, it takes as long as its epochs do. With `validates`,
    it holds a few inputs out to judge the tuning of its trunk.
    """

    name: str
    family: str
    run: str
    model: Mapping[str, Any]
    image_size: Size | None
    image_seconds: float
    epochs: int = 1
    tune_epochs: int = 0
    train_size: int | None = None
    seconds: float | None = None
    augment: str | None = None
    init_from: str | None = None
    validates: bool = False
    keeps_limits: bool = True
    is_searched: bool = False
    latency: float | None = None
    fold: Sequence[int] | None = None

    @classmethod
    def of(cls, record: Mapping[str, Any]) -> Self:
        return cls(**{**record, "image_size": record["image_size"] and sizes.checked("size", record["image_size"])})

    @classmethod
    def again(cls, contender: Contender, run: str) -> Self:
        """For the network of a contender, from the start."""
        kept = "name", "family", "image_size", "image_seconds", "keeps_limits", "is_searched"
        own = {key: getattr(contender, key) for key in kept}
        return cls(run=run, model={"run": contender.run}, **own)

    def filling(self, model: ModelSpec, seconds: float, count: int, tunes: bool = True) -> Self:
        """With the epochs on `count` inputs that fill the `seconds`, or as many as pay. Stages may stay frozen."""
        if is_probe(model):
            return replace(self, epochs=PROBE_EPOCHS, seconds=None)
        passes = seconds / self.image_seconds / in_batches(count, bool(model.pretrained))
        most = MOST_TUNED_EPOCHS if model.pretrained else MOST_EPOCHS
        if not model.trunk:
            return replace(self, epochs=min(most, math.ceil(passes)), seconds=seconds)
        frozen = min(trunk_epochs(count), math.ceil(FROZEN_SPEEDUP * passes * (_FROZEN_SHARE if tunes else 1)))
        tuned = min(most, max(1, math.ceil(passes - frozen / FROZEN_SPEEDUP))) if tunes else 0
        return replace(self, epochs=frozen, tune_epochs=tuned, seconds=seconds)

    def lasting(self, model: ModelSpec, epochs: int, count: int) -> Self:
        """With so many epochs in all, however long they take."""
        frozen = min(trunk_epochs(count), math.ceil(_FROZEN_SHARE * epochs)) if model.trunk else epochs
        frozen = epochs if is_probe(model) else frozen
        return replace(self, epochs=frozen, tune_epochs=epochs - frozen, seconds=None)


@dataclass(frozen=True)
class Rows:
    """The `val_size` inputs that the `seed` validates on, less those of `avoid_seed`; or a `fold` of such."""

    val_size: int
    seed: int
    avoid_seed: int | None = None
    fold: Fold | None = None


class RoundJob(TrainingJob):
    """Its value is the run's result, with a latency."""

    def outcome(self) -> Outcome:
        result = run_training(self.spec, self.on_epoch, self.on_step)
        return Outcome(result.metrics | {"latency": measure_latency(result.model, self.spec.execution.device)})


@dataclass(frozen=True)
class TeachingJob(TrainingJob):
    """It also writes the `lesson` that the trained network gives."""

    lesson: Lesson | None = None

    def outcome(self) -> Outcome:
        assert self.lesson
        result = run_training(self.spec, self.on_epoch, self.on_step)
        data = self.spec.data
        splits = [data.whole.train, *([self.lesson.unlabelled.split(data.chosen)] if self.lesson.unlabelled else [])]
        outputs = torch.cat([outputs_on(result.model, self.spec, split) for split in splits])
        self.lesson.write(np.concatenate([split.keys for split in splits]), data.whole.kind.taught(outputs).numpy())
        return Outcome(result.metrics | {"latency": measure_latency(result.model, self.spec.execution.device)})


def history_of(run: Run) -> dict[str, Any]:
    """The fields of a `Contender` that its epochs tell. The speed is that of any tuning, once it has warmed up."""
    history, settings = run.metrics().history, run.manifest().settings
    last = [epoch for epoch in history if epoch["epoch"] > settings.recipe.epochs] or history
    speeds = [epoch["images_per_second"] for epoch in last]
    return {
        "budget": len(history),
        "train_size": settings.train_size,
        "images": round(sum(epoch["images_per_second"] * epoch["seconds"] for epoch in history)),
        "seconds": sum(epoch["seconds"] for epoch in history),
        "image_seconds": 1 / statistics.median(speeds[1:] or speeds),
    }


def validation_in(metrics: Mapping[str, Any]) -> dict[str, float]:
    return {key: value for key, value in metrics.items() if key.startswith("val_") and not isinstance(value, bool)}


def _log_epoch(entry: Entry, metrics: Mapping[str, Any]) -> None:
    epochs = entry.epochs + entry.tune_epochs
    if metrics["epoch"] % math.ceil(epochs / _LOGGED_EPOCHS) == 0:
        log.debug("Epoch %d of %d: loss %.3f.", metrics["epoch"], epochs, metrics["train_loss"])


class Rounds:
    """`data` are the user's at their own size, with the test split. `recipe` has the settings that hold for all."""

    def __init__(
        self, record: Record, data: DataSpec, recipe: Mapping[str, Any], execution: Execution, engine: EngineSetup
    ) -> None:
        self._record = record
        self._data = data
        self._recipe = recipe
        self._execution = replace(execution, device=engine.device or "auto")
        self._engine = engine
        self._at = functools.lru_cache(_SIZES_HELD)(self._loaded)

    def _loaded(self, size: Size | None, for_search: bool) -> DataSpec:
        data = self._data
        if size not in (None, data.whole.image_size):
            return replace(data, settings=replace(data.settings, image_size=size), for_search=for_search)
        if for_search:
            values.settle(data := replace(data, for_search=True), whole=replace(self._data.whole, test=None))
        return data

    def untested(self, size: Size | None) -> DataSpec:
        """All training inputs, and no test split."""
        return self._at(size, True)

    def data(self, size: Size | None, rows: Rows | None, train_size: int | None = None) -> DataSpec:
        """With `rows` to validate on, they have no test split."""
        data = self._at(size, rows is not None)
        if not rows:
            return data
        settings = replace(data.settings, train_size=train_size, val_size=rows.val_size, avoid_seed=rows.avoid_seed)
        return data.changed(settings=settings, seed=rows.seed, validates=True, fold=rows.fold)

    def spec(self, entry: Entry, rows: Rows | None, lesson: Lesson | None) -> TrainingSpec:
        home = self._record.folder
        run = Run(home / entry.run)
        model = model_of(entry.model, home)
        rows = replace(rows, fold=Fold(*entry.fold)) if rows and entry.fold else rows
        data = self.data(entry.image_size or model.image_size, rows, entry.train_size)
        if entry.init_from:
            data = descended_from([Provenance.of_run(Run(home / entry.init_from))], data)
        data = (data.validating() if entry.validates else data).scaled_for(model)
        info = data.chosen.info
        model = model.with_outputs(info.classes)
        augment = None if is_probe(model) else entry.augment or self._recipe.get("augment")
        given = Recipe.checked({**self._recipe, **WITHOUT_REGULARIZERS, "epochs": entry.epochs, "augment": augment})
        stored = run.manifest().settings.recipe if run.exists else None
        choices = RecipeChoices(given, stored=stored, is_fine_tuning=bool(entry.init_from))
        recipe = resolve_recipe(choices, info, model.recipe_defaults(info))
        spent = sum(epoch["seconds"] for epoch in run.metrics().history)
        tuning = None
        if entry.tune_epochs and model.pretrained:
            whole = resolve_recipe(choices.giving(epochs=entry.epochs + entry.tune_epochs), info)
            tuning = tuning_recipe(whole, entry.tune_epochs, info, model.pretrained)
        return TrainingSpec(
            model,
            data,
            recipe,
            self._execution,
            data.seed,
            run.folder,
            warm_start=WarmStart.of(home / entry.init_from, data.whole, keeps_rows=True) if entry.init_from else None,
            chosen={key: value for key, value in given.items() if key in ("augment", "class_weights")},
            tuning=tuning,
            lesson=None if is_probe(model) else lesson,
            seconds=entry.seconds and min(entry.seconds, max(self._record.left + spent, entry.seconds / 10)),
        )

    def _contender(self, entry: Entry, spec: TrainingSpec, result: Mapping[str, Any]) -> Contender:
        own = history_of(Run(self._record.folder / entry.run))
        if spec.model.trunk and not spec.tuning:  # Its epochs say nothing of its trunk's speed.
            own["image_seconds"] = entry.image_seconds
        return Contender(
            **{key: getattr(entry, key) for key in ("name", "family", "run", "keeps_limits", "is_searched")},
            **{key: result[key] for key in ("params", "flops")},
            **own,
            val_size=len(spec.data.chosen.validation or ()),
            metrics=validation_in(result),
            latency=entry.latency or result["latency"],
            image_size=spec.data.whole.image_size,
            pretrained=result.get("pretrained"),
            is_tuned=bool(result.get("trunk_tuned")),
        )

    def run(
        self,
        name: str,
        entries: Sequence[Entry],
        rows: Rows | None,
        lesson: Lesson | None = None,
        teaches: bool = False,
        is_late: Callable[[], bool] = bool,
        on_end: Callable[[Contender], object] = id,
    ) -> list[Contender]:
        """Those that did not fail. They learn the `lesson`, or the one that `teaches` writes it.

        Once it `is_late`, those that are paced and have not begun are left out.
        """
        record = self._record
        folder = record.enter(name)
        if entries[0].run != name:
            mark_as_several(folder)
        waiting = list(enumerate(entries))
        specs: dict[int, TrainingSpec] = {}
        ended: dict[int, Contender] = {}
        with Dispatcher.open(folder, self._engine) as jobs:
            while waiting or jobs:
                while waiting and jobs.has_room:
                    id, entry = waiting.pop(0)
                    if ended and entry.seconds and is_late() and not Run(record.folder / entry.run).exists:
                        continue
                    spec = specs[id] = self.spec(entry, rows, None if teaches else lesson)
                    on_step = record.tick if self._engine.is_in_process else None
                    on_epoch = functools.partial(_log_epoch, entry) if on_step and not rows else None
                    job = TeachingJob(spec, None, on_step, lesson) if teaches else RoundJob(spec, on_epoch, on_step)
                    jobs.start(id, job, key=str(asdict(entry)))
                for id, outcome in jobs.outcomes() if jobs else ():
                    spec = specs.pop(id)
                    if outcome.error:
                        record.note(f"The training of {entries[id].name} failed: {outcome.error}")
                        continue
                    assert spec.folder and isinstance(outcome.value, dict)
                    (spec.folder / CHECKPOINT).unlink(missing_ok=True)
                    ended[id] = self._contender(entries[id], spec, outcome.value)
                    on_end(ended[id])
                record.tick()
        return [ended[id] for id in sorted(ended)]
