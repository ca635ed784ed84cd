"""The steps of `auto`, sized from the time there is. Each is an ordinary study or run, and is recorded once done."""

import logging
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from nago.architecture.network import architecture_costs
from nago.architecture.plan import MAX_PARAMS
from nago.core import files, seeds, sizes, values
from nago.core.errors import SearchError
from nago.core.trial import State, Trial, config_key
from nago.data.dataset import DataInfo, Dataset, search_sizes
from nago.models.baselines import SPEEDRUN
from nago.pipeline import mirroring
from nago.pipeline.fit_many import fit_many
from nago.search_spaces.spaces import GeneratorSpace, breach
from nago.settings import FIT_MANY, SEARCH, AutoSettings, CommonSettings, Execution
from nago.settings.recipe import WITHOUT_REGULARIZERS
from nago.settings.search import MAX_TRIALS
from nago.study.contenders import (
    AUGMENTING,
    BASELINE,
    CONFIRMING,
    FINAL,
    FOUND,
    RANDOM,
    RECORD,
    SEARCHING,
    TIMING,
    Contender,
    StoredAuto,
)
from nago.study.driver import run_search
from nago.study.journal import holds_work
from nago.study.manifest import STUDY_FILE, baseline_folder
from nago.study.request import search_options
from nago.study.results import Results
from nago.study.resuming import options_to_resume
from nago.study.study import Study
from nago.train.run import ARCHITECTURE, SEEN, Run
from nago.train.spec import RecipeChoices, augments_to_try, resolve_recipe

_SAVE_SECONDS = 1
FINAL_SHARE = 0.35
"""Of the time, unless the user gives the final training's length."""
CONFIRMING_SHARE = 0.25
"""Of the time that the final training leaves."""
WANTED_EPOCHS, MOST_EPOCHS = 40, 600
"""Networks grow beyond the baseline only once their final training has the first number of epochs."""
_WANTED_IMAGES, _MOST_TRIAL_IMAGES = 200_000, 30_000
"""On a small data set, epochs have few steps. The final training and the trials then get more of them."""
_FULL_TRIALS, _FEWEST_IN_TURN = 24, 8
_FEWEST_TRIAL_EPOCHS, _USUAL_TRIAL_EPOCHS, _MOST_TRIAL_EPOCHS = 4, 12, 30
_USUAL_IMAGES, _FEWEST_IMAGES, _FEWEST_A_CLASS = 4_000, 500, 10
_SLOWEST_GAIN, _MOST_GROWTH, _SMALL_GROWTH = 0.25, 100, 4
_PARAMS_ROOM = 4
CONFIRMED = 2
"""How many of the search's best are trained again."""
_TIMED_IMAGES, _TIMED_VALIDATION = 512, 128
_MIRRORED_IMAGES = 4_000
_CLOSING_SECONDS = 2
"""For the ONNX file and the report."""
_SCORING_SHARE = 1 / 3
"""The time to score an image, over that to train on it."""
_CONTENDERS_METRICS = ("val_error", "val_loss", "val_rmse", "val_mean_ap", "params", "flops", "latency")
_OVERRUN = 0.05
_SECOND_TIMING_SHARE = 0.1
log = logging.getLogger(__name__)


class Record:
    """The content of auto.json, for the process that holds the folder. Time counts only while one runs.

    `started` is the `time.monotonic()` at which this call began.
    """

    def __init__(self, folder: Path, settings: Mapping[str, Any], started: float) -> None:
        self._folder = folder
        self._settings = dict(settings)
        self._steps: dict[str, Any] = {}
        self._origin = started
        if (folder / RECORD).exists() and (stored := StoredAuto.read(folder)).steps:
            files.refuse_changes(folder, stored.settings, self._settings)
            self._steps = dict(stored.steps)
            with files.intact(folder / RECORD):
                self._origin -= stored.seconds
        self._save()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._origin

    def _save(self) -> None:
        StoredAuto(self._settings, self.seconds, self._steps).write(self._folder)
        self._saved = time.monotonic()

    def note_time(self, *_: object) -> None:
        """A callback, so that a run which is killed is charged nearly all of its time."""
        if time.monotonic() > self._saved + _SAVE_SECONDS:
            self._save()

    def step(self, name: str, work: Callable[[], Any]) -> Any:
        """The JSON result of `work`, which is not called again once it has given one."""
        return self._steps[name] if name in self._steps else self.again(name, work)

    def contenders(self, name: str, work: Callable[[], list[Contender]]) -> list[Contender]:
        """`step`, for work that gives contenders."""
        stored = self.step(name, lambda: [one.to_dict() for one in work()])
        with files.intact(self._folder / RECORD):
            return [Contender(**one) for one in stored]

    def again(self, name: str, work: Callable[[], Any]) -> Any:
        """Like `step`, for work that keeps its own result, and knows when that is out of date."""
        try:
            self._steps[name] = work()
        finally:
            self._save()
        return self._steps[name]


@dataclass(frozen=True)
class Plan:
    """The settings of the search, and the seconds to leave for the final training and for confirming."""

    space: str
    max_params: int
    limits: dict[str, float]
    train_size: int
    budgets: list[int]
    final_seconds: float
    confirming_seconds: float


def plan_for(
    baseline: Contender,
    info: DataInfo,
    seconds: float,
    workers: int,
    limits: Mapping[str, float],
    epochs: int | None,
) -> Plan | None:
    """None if `seconds` are too few for a search."""
    epoch_seconds = info.train_images * baseline.image_seconds
    wanted = max(epochs or 0, WANTED_EPOCHS, min(MOST_EPOCHS, _WANTED_IMAGES // info.train_images))
    growth = min(_MOST_GROWTH, max(1.0, FINAL_SHARE * seconds / (wanted * epoch_seconds)))
    flops = min(growth * baseline.flops, limits.get("flops", float("inf")))
    slowdown = max(_SLOWEST_GAIN, flops / baseline.flops)  # A narrow network is not as quick as its FLOPs suggest.
    final = (epochs or MOST_EPOCHS) * epoch_seconds * slowdown
    final = final if epochs else min(final, FINAL_SHARE * seconds)

    spare = seconds - final
    available, _ = search_sizes(info.train_images, None, None, info.val_images)
    fewest = min(available // 2, max(_FEWEST_IMAGES, _FEWEST_A_CLASS * info.classes))
    spare_images = spare / (baseline.image_seconds * slowdown)
    # Where time is short, there are fewer trials, and not trials too small to tell anything.
    in_turn = max(_FEWEST_IN_TURN, min(_FULL_TRIALS / workers, spare_images // (fewest * _FEWEST_TRIAL_EPOCHS)))
    trial_images = int(spare_images / in_turn)
    budget = min(_USUAL_TRIAL_EPOCHS, max(_FEWEST_TRIAL_EPOCHS, trial_images // min(available, _USUAL_IMAGES)))
    most = max(_MOST_TRIAL_EPOCHS, _MOST_TRIAL_IMAGES // available)
    budget = min(epochs or MOST_EPOCHS, max(budget, min(most, trial_images // available)))
    train_size = min(available, trial_images // budget)
    if train_size < fewest:
        return None
    return Plan(
        space="hnag-plus-small" if slowdown < _SMALL_GROWTH else "hnag-plus",
        max_params=int(min(MAX_PARAMS, _PARAMS_ROOM * growth * baseline.params)),
        limits={**limits, "flops": flops},
        train_size=train_size,
        budgets=sorted({-(-budget // 3), budget}),
        final_seconds=final,
        confirming_seconds=CONFIRMING_SHARE * spare,
    )


@dataclass(frozen=True)
class Steps:
    """`shared` are the user's settings that every study takes, and `workers` is how many jobs run at once."""

    folder: Path
    asked: AutoSettings
    shared: Mapping[str, Any]
    info: DataInfo
    test_images: int
    workers: int
    record: Record

    @property
    def _seconds_left(self) -> float:
        return 3600 * self.asked.max_hours - self.record.seconds

    def _search(self, name: str, is_late: Callable[[Study], bool], **settings: Any) -> Study:
        def on_trial(study: Study, trial: Trial) -> None:
            self.record.note_time()
            if trial.state is State.DONE:
                error = values.text(trial.metrics["val_error"])
                log.info("%s, trial %d (budget %d): val_error %s.", name, trial.id, trial.budget, error)
            if trial.state is not State.RUNNING and is_late(study):
                study.end()

        folder = self.folder / name
        if (folder / STUDY_FILE).is_file() and holds_work(folder, retry_failed=True):
            changes = {key: x for key, x in self.shared.items() if SEARCH.settings[key].may_change}
            code = {"latency": self.shared["latency"]} if callable(self.shared.get("latency")) else {}
            options = options_to_resume(folder, **changes, **code)  # As it began, also in an older release.
        else:
            options = search_options({**self.shared, "output": folder, "objectives": ["val_error"], **settings})
        return run_search(options, on_trial=on_trial, on_step=self.record.note_time)

    def time(self, name: str = TIMING) -> list[Contender]:
        """Train the baseline and one sample within the limits for two short epochs, where the engine trains."""
        available, validating = search_sizes(self.info.train_images, None, None, self.info.val_images)
        counts = {"train_size": min(available, _TIMED_IMAGES), "val_size": min(validating, _TIMED_VALIDATION)}
        settings = {"space": "hnag-plus-small", "method": "random", "budgets": [2], "trials": 1}
        return self._contenders(self._search(name, lambda _: False, baselines=[SPEEDRUN], **settings, **counts))

    def plan(self, timed: list[Contender]) -> dict[str, Any] | None:
        if not (baseline := next((one for one in timed if one.kind == BASELINE), None)):
            raise SearchError(f"The baseline could not be trained. nago status {self.folder / TIMING} says why.")
        limits = Results(self.folder / TIMING).manifest.limits
        found = plan_for(baseline, self.info, self._seconds_left, self.workers, limits, self.asked.epochs)
        timing_seconds = sum(one.image_seconds * one.train_size * one.budget for one in timed)
        if not found and timing_seconds < _SECOND_TIMING_SHARE * self._seconds_left:
            # So short a timing may have met a busy moment, which must not cost the search.
            again = min([baseline, *self.time(f"{TIMING}-again")[:1]], key=lambda one: one.image_seconds)
            found = plan_for(again, self.info, self._seconds_left, self.workers, limits, self.asked.epochs)
        return asdict(found) if found else None

    def _val_size(self, plan: Plan) -> int:
        """Of a validation split of the user's, the search takes half, and leaves the rest for confirming."""
        info = self.info
        usual = search_sizes(info.train_images, plan.train_size, None, info.val_images)[1]
        return min(usual, max(1, info.val_images // 2)) if info.val_images else usual

    def try_augments(self, plan: Plan) -> dict[str, float]:
        """The validation error of one network with each augmentation that may suit the data, the best first."""
        if self.asked.augment or not (augments := augments_to_try(self.info)):
            return {}
        timed = Results(self.folder / TIMING)
        network = timed.space.domain.complete(timed.space.suggestions()[-1], seeds.stream(0, AUGMENTING))
        settings = {key: getattr(plan, key) for key in ("max_params", "limits", "train_size")}
        settings |= {"space": "hnag-plus-small", "method": "random", "budgets": plan.budgets[-1:]}
        settings |= {"val_size": self._val_size(plan)}
        settings |= {"ranges": {"augment": augments}, "start_from": [network | {"augment": name} for name in augments]}
        study = self._search(AUGMENTING, lambda _: False, trials=len(augments), **settings)
        done = sorted(filter(study.counts, study.trials), key=lambda one: (one.metrics["val_error"], one.id))
        return {trial.config["augment"]: trial.metrics["val_error"] for trial in done}

    def search(self, plan: Plan) -> list[dict[str, Any]]:
        """The configs to confirm."""

        def is_late(study: Study) -> bool:
            return self._seconds_left < self._reserve(plan, study) + plan.confirming_seconds

        settings = {key: getattr(plan, key) for key in ("space", "max_params", "limits", "train_size", "budgets")}
        settings |= {"val_size": self._val_size(plan)}
        # The clock of `is_late` ends it. A limit on hours makes its proposals weigh time.
        study = self._search(SEARCHING, is_late, method="mf-bo", max_hours=self.asked.max_hours, **settings)
        best = {config_key(trial.config): trial.config for trial in study.ranking()}
        return list(best.values())[:CONFIRMED]

    def confirm(self, plan: Plan, configs: list[dict[str, Any]]) -> list[Contender]:
        """Train the baseline, fresh samples of `configs` and then random ones, and validate them on other images."""
        found = Results(self.folder / SEARCHING)
        searched = found.space
        assert isinstance(searched, GeneratorSpace)
        seed = seeds.derive(CommonSettings.among(self.shared).seed, CONFIRMING) % values.MAX_SEED
        space = searched.without_starts(seed)

        def is_late(study: Study) -> bool:
            next_trial = study.seconds / len(study.trials)
            return len(study.trials) > len(configs) and self._seconds_left < self._reserve(plan, study) + next_trial

        settings = {"limits": plan.limits, "train_size": plan.train_size, "budgets": plan.budgets[-1:], "seed": seed}
        settings |= {"space": space, "method": "random", "start_from": configs, "baselines": [SPEEDRUN]}
        settings |= {"val_size": found.manifest.settings.val_size, "keep_checkpoints": self._may_mirror}
        if self.info.val_images != 1 and "splits_of" not in self.shared:
            settings["avoid_seed"] = found.manifest.settings.seed
        return self._contenders(self._search(CONFIRMING, is_late, trials=MAX_TRIALS, **settings))

    @property
    def _may_mirror(self) -> bool:
        return not (self.asked.augment or self.info.is_known or sizes.is_signal(self.info.image_size))

    def test_mirroring(self, contenders: list[Contender], data: Dataset, execution: Execution) -> dict[str, Any] | None:
        """With the contender that validated best."""
        runs = [Run(self.folder / one.run) for one in sorted(contenders, key=lambda one: one.val_error)]
        if not self._may_mirror or not (runs[0].folder / SEEN).is_file():
            return None
        most = min(_MIRRORED_IMAGES, max(contenders[0].train_size, contenders[0].val_size))
        return asdict(mirroring.mirror_test(runs[0].folder, data, most, execution))

    def _reserve(self, plan: Plan, study: Study) -> float:
        """The seconds to leave for the final training: if its length is given, those that the best so far needs."""
        if not self.asked.epochs or not (ranking := study.ranking()):
            return plan.final_seconds
        return self._final_seconds(_image_seconds(study.trial_folder(ranking[0].id)), self.asked.epochs)

    def _final_seconds(self, image_seconds: float, epochs: int) -> float:
        info = self.info
        recipe = resolve_recipe(RecipeChoices({"epochs": epochs}), info)
        images = (
            epochs * (info.train_images - info.train_images % recipe.batch_size) + _SCORING_SHARE * self.test_images
        )
        return images * image_seconds + _CLOSING_SECONDS

    def _contenders(self, study: Study) -> list[Contender]:
        found = [
            (row["name"], BASELINE, row, baseline_folder(study.folder, row["name"]))
            for row in study.baselines()
            if row["state"] == State.DONE
        ]
        for trial in filter(study.counts, study.trials):
            kind = FOUND if trial.source == "given" else RANDOM
            name = f"{'a network from the search' if kind == FOUND else 'a random sample'} (trial {trial.id})"
            costs = asdict(architecture_costs(study.architecture(trial.id)))
            found.append((name, kind, trial.metrics | costs, study.trial_folder(trial.id)))
        limits = Results(self.folder / TIMING).manifest.limits
        settings = study.manifest.settings
        return [
            Contender(
                name=name,
                kind=kind,
                run=run.relative_to(self.folder).as_posix(),
                budget=study.budgets[-1],
                train_size=settings.train_size or 0,
                val_size=settings.val_size or 0,
                image_seconds=_image_seconds(run),
                keeps_limits=not breach(metrics, limits),
                **{key: metrics[key] for key in _CONTENDERS_METRICS if key in metrics},
            )
            for name, kind, metrics, run in found
        ]

    def choose(self, contenders: list[Contender], has_searched: bool) -> Contender:
        """The contender to train, with its `epochs`. Without a search, it is the baseline if that keeps the limits."""
        fit = [one for one in contenders if one.keeps_limits]
        if has_searched:
            allowed = self._seconds_left + _OVERRUN * 3600 * self.asked.max_hours
            epochs = self.asked.epochs or fit[0].budget
            in_time = [one for one in fit if self._final_seconds(one.image_seconds, epochs) <= allowed]
            fit = sorted(in_time, key=lambda one: (one.val_error, one.val_loss)) or [
                min(fit, key=lambda one: one.image_seconds)
            ]
            fit = [self._longest_trained(fit)]
        return replace(fit[0], epochs=self._epochs(fit[0]))

    def _longest_trained(self, ranked: list[Contender]) -> Contender:
        """A lead of under one standard error does not make up for a short final training of half the length."""
        best = ranked[0]
        margin = 2**0.5 * best.figure(self.info.kind).noise.known
        near = [one for one in ranked if one.val_error <= best.val_error + margin]
        enough = min(WANTED_EPOCHS, max(map(self._epochs, near))) / 2
        return next(one for one in near if self._epochs(one) >= enough)

    def _epochs(self, contender: Contender) -> int:
        """Those of its final training."""
        lengths = [self.asked.epochs] if self.asked.epochs else range(1, MOST_EPOCHS + 1)
        left = self._seconds_left
        return min(lengths, key=lambda epochs: abs(self._final_seconds(contender.image_seconds, epochs) - left))

    def train(self, chosen: Contender, mirror_test: Mapping[str, Any] | None) -> dict[str, Any]:
        model = chosen.name if chosen.kind == BASELINE else self.folder / chosen.run / ARCHITECTURE
        settings: dict[str, Any] = {key: value for key, value in self.shared.items() if key in FIT_MANY.settings}
        settings |= WITHOUT_REGULARIZERS | {"epochs": chosen.epochs, "output": self.folder / FINAL}
        if mirror_test and mirror_test["outcome"] == mirroring.SAFE:
            choices = RecipeChoices({"epochs": chosen.epochs})
            shifted = resolve_recipe(choices, replace(self.info, augment="crop")).augment
            settings["augment"] = "flip" if settings.get("augment", self.info.augment) == "none" else shifted

        def on_epoch(metrics: dict[str, Any]) -> None:
            log.info("%s, epoch %d of %d: loss %.3f.", FINAL, metrics["epoch"], chosen.epochs, metrics["train_loss"])

        summary = fit_many([model], on_epoch=on_epoch, on_step=self.record.note_time, **settings)
        return dict(summary["runs"][0])


def _image_seconds(run: Path) -> float:
    """The seconds to train on one image, in the median epoch but the first, which warms up."""
    speeds = [epoch["images_per_second"] for epoch in Run(run).metrics().history]
    return 1 / float(statistics.median(speeds[1:] or speeds))
