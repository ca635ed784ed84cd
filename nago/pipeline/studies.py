"""The ordinary studies within `auto`: the timing, and the search of the leading family."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from nago.architecture.limits import breach
from nago.architecture.network import counted_costs
from nago.core import values
from nago.core.errors import SearchError
from nago.core.trial import State, Trial
from nago.data.dataset import DataInfo, search_sizes
from nago.models.baselines import SPEEDRUN
from nago.pipeline.conditions import SMALL_SIDE, at_side
from nago.pipeline.record import Record
from nago.pipeline.rounds import history_of, validation_in
from nago.settings import SEARCH
from nago.settings.search import MAX_TRIALS
from nago.study.contenders import BASELINE, SCRATCH, TIMING, Contender
from nago.study.driver import run_search
from nago.study.journal import holds_work
from nago.study.manifest import STUDY_FILE, baseline_folder
from nago.study.request import search_options
from nago.study.resuming import options_to_resume
from nago.study.study import Study
from nago.train.run import Run

_TIMED_IMAGES, _TIMED_VALIDATION = 512, 128
log = logging.getLogger(__name__)


def timing_settings(shared: Mapping[str, Any], info: DataInfo) -> dict[str, Any]:
    """For the baseline and one sample within the limits, at a small size, with two short epochs each."""
    available, validating = search_sizes(info.train_images, None, None, info.val_images)
    return {
        "image_size": at_side(info, SMALL_SIDE),
        **shared,
        "train_size": min(available, max(_TIMED_IMAGES, info.classes)),
        "val_size": min(validating, _TIMED_VALIDATION),
        "space": "hnag-plus-small",
        "method": "random",
        "budgets": [2],
        "trials": 1,
        "baselines": [SPEEDRUN],
        "keep_checkpoints": True,
    }


@dataclass(frozen=True)
class Studies:
    """`shared` are the user's settings that every study takes. A search optimises `objective`."""

    record: Record
    shared: Mapping[str, Any]
    info: DataInfo
    objective: str

    def _run(
        self, name: str, settings: Callable[[], Mapping[str, Any] | None], on_end: Callable[[Study, Trial], object]
    ) -> Study | None:
        def on_trial(study: Study, trial: Trial) -> None:
            self.record.tick()
            if trial.state is not State.RUNNING:
                on_end(study, trial)

        folder = self.record.enter(name)
        if (folder / STUDY_FILE).is_file() and holds_work(folder, retry_failed=True):
            changes = {key: x for key, x in self.shared.items() if SEARCH.settings[key].may_change}
            code = {"latency": self.shared["latency"]} if callable(self.shared.get("latency")) else {}
            options = options_to_resume(folder, **changes, **code)
        elif own := settings():
            options = search_options({**self.shared, "output": folder, "objectives": [self.objective], **own})
        else:
            return None
        return run_search(options, on_trial=on_trial, on_step=self.record.tick, is_quiet=True)

    def time(self) -> list[Contender]:
        """Where the engine trains. The baseline comes first."""
        study = self._run(TIMING, lambda: timing_settings(self.shared, self.info), lambda *_: None)
        assert study
        [baseline] = study.baselines()
        if baseline["state"] != State.DONE:
            raise SearchError(f"The baseline could not be trained. nago status {study.folder} says why.")
        found = [(SPEEDRUN, BASELINE, baseline, baseline_folder(study.folder, SPEEDRUN))]
        for trial in filter(study.counts, study.trials):
            costs = counted_costs(study.architecture(trial.id))
            found.append(("a sample within your limits", SCRATCH, trial.metrics | costs, study.trial_folder(trial.id)))
        return [
            Contender(
                name=name,
                family=family,
                run=run.relative_to(self.record.folder).as_posix(),
                val_size=study.manifest.settings.val_size or 0,
                metrics=validation_in(metrics),
                keeps_limits=not breach(metrics, study.manifest.limits),
                image_size=Run(run).image_size(),
                **{key: metrics[key] for key in ("params", "flops", "latency")},
                **history_of(Run(run)),
            )
            for name, family, metrics, run in found
        ]

    def search(
        self, name: str, settings: Callable[[], Mapping[str, Any] | None], seconds_left: Callable[[], float]
    ) -> Study | None:
        """None if it has no result. It ends once half of a further trial would not fit."""

        def on_end(study: Study, trial: Trial) -> None:
            if trial.state is State.DONE:
                [objective] = study.objectives
                log.debug("Trial %d (budget %d): %s %s.", trial.id, trial.budget, objective, trial.metrics[objective])
            if seconds_left() < study.seconds / len(study.trials) / 2:
                study.end()

        def with_method() -> dict[str, Any] | None:
            return {"method": "mf-bo", "trials": MAX_TRIALS, **own} if (own := settings()) else None

        log.info("Searching, for %s s.", values.text(round(max(0, seconds_left()))))
        study = self._run(name, with_method, on_end)
        return study if study and study.ranking() else None
