"""Train networks made by hand beside a search: on its data, with its recipe, for its largest budget."""

import logging
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

from nago import values
from nago.baselines import find_model
from nago.data import Dataset
from nago.engines import Dispatcher, Outcome
from nago.models.spec import ModelSpec
from nago.search_spaces.base import breach
from nago.searching.latency import LATENCY, Timer
from nago.searching.tasks import TrainingTask, TrialJob
from nago.settings.search import MAX_TRIALS
from nago.study import baselines
from nago.train.run import Run

log = logging.getLogger(__name__)


class BaselineJob(TrialJob):
    def costs(self) -> dict[str, Any]:
        from nago.inference.latency import measure_latency
        from nago.models.costs import measure_costs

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
        ended = baselines.read(self._folder)
        names = [name for name in task.study.manifest.baselines if name not in ended or ended[name]["error"]]
        ids = {name: 2 * MAX_TRIALS + index for index, name in enumerate(task.study.manifest.baselines)}
        self._waiting = [(ids[name], name) for name in names]
        self.running: dict[int, str] = {}

    def start(self, jobs: Dispatcher) -> None:
        """Start as many as the engine has room for."""
        while self._waiting and jobs.has_room:
            id, name = self._waiting.pop(0)
            self.running[id] = name
            log.info("Training the baseline %s.", name)
            jobs.start(id, self._job(name, jobs.check_wanted), f"{name} {self._task.study.manifest.digest}")

    def _job(self, name: str, check_wanted: Callable[[], None]) -> BaselineJob:
        task = self._task
        recipe = replace(task.recipe({}), drop_path=0.0, aux_weight=0.0)
        seed = task.study.manifest.settings.seed
        spec = task.spec(find_model(name), recipe, seed, baselines.run_folder(self._folder, name))
        return BaselineJob(spec, on_step=(lambda *_: check_wanted()) if task.engine.is_in_process else None)

    def tell(self, id: int, outcome: Outcome) -> None:
        name = self.running.pop(id)
        metrics = outcome.value if isinstance(outcome.value, dict) else {}
        run = Run(baselines.run_folder(self._folder, name))
        if self._timer and not outcome.error:
            metrics[LATENCY] = self._timer.of_model(_untrained(find_model(name), self._task.data.chosen))
        baselines.write(self._folder, name, metrics, outcome.error)
        self._task.tidy_run(run)
        if outcome.error:
            log.warning("The baseline %s failed, and starts again when the study resumes. %s", name, outcome.error)
        else:
            over = breach(metrics, self._task.study.manifest.limits)
            log.info(
                "Baseline %s: val_error %s.%s", name, values.text(metrics["val_error"]), f" Its {over}." if over else ""
            )
