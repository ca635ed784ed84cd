"""`auto`: check what the user gave, race the families, and say what came of it."""

import functools
import hashlib
import json
import logging
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from nago import targets
from nago.architecture.limits import BYTES, COSTS, INT8_BYTES, LATENCY
from nago.core import files, migrations, values
from nago.core.errors import ConfigError, announce, need
from nago.data.dataset import Dataset, held_out
from nago.data.unlabelled import Unlabelled
from nago.engines.base import check_platform, pack
from nago.engines.dispatch import driving
from nago.engines.driver import LOG, detach
from nago.generators.plugins import load_plugin
from nago.models.kernels import native
from nago.pipeline import best
from nago.pipeline.lap import CLOSING_SECONDS, Lap, Setup
from nago.pipeline.race import run_lap
from nago.pipeline.record import Record, check_settings
from nago.pipeline.rounds import Rounds
from nago.pipeline.start import CARRIED, Start
from nago.pipeline.studies import Studies, timing_settings
from nago.reporting.report import report
from nago.reporting.subjects import Trained
from nago.reporting.verdict import best_so_far, summary, verdict
from nago.settings import AUTO, SEARCH, AutoSettings, CommonSettings, Execution
from nago.settings.search import RUNTIMES
from nago.study.contenders import (
    BASELINE,
    CHOICE,
    CHOSEN,
    COMPARING,
    EXPORTING,
    FINALISTS,
    HEATS,
    MIRRORING,
    SEARCHING,
    TIMING,
    Contender,
    StoredAuto,
    in_lap,
)
from nago.study.manifest import STUDY_FILE
from nago.study.request import Request, search_options
from nago.study.tasks import describe_device
from nago.train.run import FINAL, Run, older_splits
from nago.train.spec import DataSpec
from nago.train.storage import load_model

if TYPE_CHECKING:
    from nago.settings.keywords import AutoKeywords

_NOT_SHARED = ("output", "max_hours", "detach", "start_from")
_RARE = 0.25
"""A class is rare if it has less than this much of an even share."""
_TIMING_SECONDS, _OVERRUN = 4, 1.1
_COMPILING_SECONDS = 120
"""A shorter run does not repay building the kernels."""
OnProgress = Callable[[float, float, str], object]
"""It hears the seconds used and allowed, and words for the best network so far."""
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class AutoResult:
    """`metrics` are those of the final run, with `family`, `pretrained`, `baselines`, `verdict`, `seconds`, `onnx`,
    that file's figures as `export`, and `report`. After `detach`, they have only `output`.

    `summary` is what the command prints, and `verdict` says more of the race.
    """

    metrics: dict[str, Any] = field(repr=False)
    verdict: str
    output: Path
    summary: str = field(default="", repr=False)

    @property
    def test_accuracy(self) -> float:
        return targets.accuracy_in(self.metrics)

    @property
    def model(self) -> Any:
        """The trained network, loaded anew."""
        return load_model(self.output / FINAL)


@AUTO.document
def auto(dataset: Any = None, **settings: Unpack["AutoKeywords"]) -> AutoResult:
    """Make the best model that `max_hours` allow, in `output`, by default runs/auto. The same call again resumes.

    It races pretrained networks that are cut and tuned, generated stages on their trunks, a probe on a large network,
    generated networks from scratch, and the baselines. It searches the leading family, trains the winner on all
    training inputs, and tests only that. `final/` always holds the best network so far. With more hours, it goes on.
    `dataset` is by default that of `start_from`, or else the digits.

    >>> nago.auto("cifar10", max_hours=1, limits={"flops": 5e7}).test_accuracy
    """
    return run_auto({**settings, "dataset": dataset}, time.monotonic())


def _has_rare_class(data: Dataset) -> bool:
    counts = np.bincount(data.train.strata)
    return data.kind.has_classes and bool(counts[counts > 0].min() < _RARE * counts.mean())


def _goal(asked: AutoSettings, data: Dataset) -> dict[str, Any]:
    """The `metric` that judges, and any `class_weights`. A rare class counts as much as a common one, unless asked."""
    metric = asked.objective and values.choice("objective", asked.objective, data.kind.validation_metrics)
    is_balanced = metric == "val_balanced_error" or asked.class_weights == "balanced"
    is_balanced |= not metric and not asked.class_weights and _has_rare_class(data)
    return {
        "metric": metric or ("val_balanced_error" if is_balanced and data.kind.has_classes else "val_error"),
        "class_weights": asked.class_weights or ("balanced" if is_balanced else None),
    }


def _frozen(setup: Setup) -> dict[str, Any]:
    """What a folder is started with. All but the hours must stay."""
    asked, whole = setup.asked, setup.data.whole
    found = {
        "dataset": whole.identity(validation=True),
        "split": whole.split,
        "shape": whole.info.shape,
        "seed": setup.data.seed,
        "latency": setup.timer and setup.timer.name,
        "max_hours": asked.max_hours,
        "epochs": asked.epochs,
        "limits": setup.limits,
    }
    own = {
        key: x
        for key, x in asked.given().items()
        if key in ("augment", "objective", "class_weights", "pretrained", "int8")
    }
    if setup.unlabelled:
        own["unlabelled"] = hashlib.sha256(setup.unlabelled.keys.tobytes()).hexdigest()[:16]
    if setup.start:
        own["start_from"] = setup.start.check(setup.data)
    return found | own


def _limits(
    given: Mapping[str, Any], asked: AutoSettings, data: DataSpec, folder: Path
) -> tuple[best.Shipping, dict[str, Any]]:
    """What holds for model.onnx, and the settings by which the race keeps to that."""
    named = values.keywords("counted cost", given.get("limits", {}), [*COSTS, BYTES, LATENCY])
    limits = {cost: limit for cost, limit in named.items() if limit < math.inf}
    if asked.int8 or BYTES in limits:
        for module in "onnx", "onnxruntime":
            need(module, "int8" if asked.int8 else "A limit on bytes", extra="onnx")
    stored = StoredAuto.read(folder) if (folder / files.AUTO).is_file() else None
    earlier = stored.settings.get("latency") if stored and stored.steps else None
    timer = given.get("latency") or (earlier in RUNTIMES and earlier) or (best.can_export() and "onnx")
    of_file = {cost: limits[cost] for cost in (BYTES, *[LATENCY] * (timer in ("onnx", "cpu"))) if cost in limits}
    settings: dict[str, Any] = {"latency": timer} if LATENCY in limits and timer else {}
    if BYTES in limits:
        names = 0 if data.is_downloaded else len(json.dumps(data.whole.class_names))
        limits[INT8_BYTES if asked.int8 else BYTES] = max(1, limits.pop(BYTES) - names)
        settings["limits"] = limits
    return best.Shipping(asked.int8, of_file), settings


def _chosen(given: Mapping[str, Any]) -> dict[str, Any]:
    found = {key: given[key] for key in CARRIED if key in given and not callable(given[key])}
    return found | {"limits": {cost: x for cost, x in given.get("limits", {}).items() if x < math.inf}}


def _checked(given: Mapping[str, Any], folder: Path) -> tuple[Setup, dict[str, Any]]:
    """The setup, and the settings that its studies take. Nothing is written."""
    if "max_hours" not in given:
        raise ConfigError("auto needs to know how long it may take. Give --max-hours, such as 1 or 0.1.")
    for plugin in given.get("plugins", ()):
        load_plugin(plugin)
    start = Start.at(given["start_from"], folder) if "start_from" in given else None
    given = start.settings(given) if start else given
    asked, common = AutoSettings.among(given), CommonSettings.among(given)
    if asked.unlabelled and not asked.pretrained:
        raise ConfigError("unlabelled needs a pretrained teacher to label them. Leave it or --no-pretrained out.")
    files.refuse_foreign(folder, files.AUTO)
    shared = {key: x for key, x in given.items() if key in SEARCH.settings and key not in _NOT_SHARED}
    shared |= start.run.splits() if start else {}
    if (folder / TIMING / STUDY_FILE).is_file() and StoredAuto.read(folder).steps:
        shared |= older_splits(folder / TIMING, migrations.data_version(folder / TIMING))
    data = DataSpec.of(shared, common.seed)
    info = data.describe() if data.is_downloaded else data.whole.info  # Bad settings must not wait for a download.
    shipping, of_race = _limits(given, asked, data, folder)
    shared |= of_race
    request = Request(search_options(timing_settings(shared, info)), trains=True, known=None)
    held_out(data.whole)
    device = describe_device(request.execution, request.engine)
    execution = request.execution
    here = replace(execution, device="cpu", backend="auto") if request.engine.is_remote else execution
    column = data.reading.path_column
    unlabelled = Unlabelled.beside(asked.unlabelled, data.whole, common.seed, column) if asked.unlabelled else None
    setup = Setup(
        asked,
        data,
        request.manifest.limits,
        request.timer,
        unlabelled,
        request.engine,
        here,
        shipping,
        start,
        _chosen(given),
    )
    _goal(asked, data.whole)
    check_settings(folder, _frozen(setup))
    more = [f"Unlabelled: {len(unlabelled):,}, less {unlabelled.known:,} that it has already."] if unlabelled else []
    announce([*data.whole.describe(), *more, f"Device: {device}."])
    return setup, shared


def run_auto(settings: Mapping[str, Any], started: float, on_progress: OnProgress | None = None) -> AutoResult:
    """`started` is the `time.monotonic()` from which its hours count."""
    given = AUTO.read(settings)
    folder = given.get("output") or Path("runs/auto").absolute()
    typed = values.as_typed(folder, AUTO.named(settings).get("output", ""))
    setup, shared = _checked(given, folder)
    if not best.can_export():
        log.warning("There will be no ONNX file, which needs NAGO's extra 'onnx'. nago export can write it later.")
    if given.get("detach"):
        return _detached(given | {"output": folder, "detach": False}, setup, typed)
    with files.writing_to(folder), driving(folder) as check_wanted:
        record = Record(folder, _frozen(setup), started, check_wanted)
        if on_progress and not record.stored.is_finished:
            kind = setup.data.whole.kind
            record.on_save = lambda: on_progress(record.seconds, record.allowed, best_so_far(record.stored, kind))
        best.repair(folder)
        try:
            _race(setup, shared, record, Execution.among(given))
        except KeyboardInterrupt:
            if record.stored.best:
                log.info("The best network so far is in %s.", typed / FINAL)
            raise
    return _result(record.stored, folder, typed)


def _resumed(given: Mapping[str, Any]) -> None:
    run_auto(given, time.monotonic())


def _detached(given: Mapping[str, Any], setup: Setup, typed: Path) -> AutoResult:
    folder = given["output"]
    check_platform("detach", folder, is_remote=False)
    pack(given)  # Refuses what cannot be sent.
    with files.writing_to(folder):
        Record(folder, _frozen(setup), time.monotonic(), lambda: None)
    detach(setup.engine.driver(folder, functools.partial(_resumed, given)))
    return AutoResult({"output": str(typed)}, f"It is detached. Its log is {typed / files.JOBS / LOG}.", folder)


def _warn_if_short(record: Record) -> None:
    needed = record.seconds + (_TIMING_SECONDS + CLOSING_SECONDS) * record.slowness
    if needed > _OVERRUN * record.allowed:
        log.warning(
            f"max_hours gives {record.allowed:.3g} s, but even the shortest training, with its export and its report, "
            f"needs about {needed:.0f} s. It goes on with that. Give --max-hours {4 * needed / 3600:.2g} or more."
        )


def _race(setup: Setup, shared: dict[str, Any], record: Record, execution: Execution) -> None:
    stored, whole = record.stored, setup.data.whole
    was_finished = stored.is_finished
    if not stored.steps:
        _warn_if_short(record)
    if execution.compile is None and record.allowed < _COMPILING_SECONDS and not native.is_built():
        execution, shared = replace(execution, compile=False), shared | {"compile": False}
    goal = stored.steps.get("goal") or _goal(setup.asked, whole)
    recipe = {"augment": setup.asked.augment, "class_weights": goal["class_weights"]}
    studies = Studies(record, shared | recipe, whole.info, goal["metric"])
    rounds = Rounds(record, setup.data, recipe, execution, setup.engine)
    timed = record.contenders(TIMING, studies.time)
    record.step("goal", lambda: goal)
    record.step(CHOSEN, lambda: setup.chosen)
    while True:
        if not stored.is_finished:
            was_finished = False
            run_lap(Lap(setup, record, rounds, studies, timed))
        if stored.steps[in_lap(CHOICE, stored.lap)]["hours"] >= setup.asked.max_hours:
            break
        stored.lap += 1
    final = Run(record.folder / FINAL)
    best.score_on_test(final, data := rounds.data(final.image_size(), None), setup.here)
    is_current = stored.steps.get(EXPORTING, {}).get("scored_on") == final.tested_on()
    if best.can_export() and not (is_current and (record.folder / files.ONNX).exists()):
        stored.steps[EXPORTING] = setup.shipping.write(record.folder, final, data)
        record.save()
    if setup.start and (not is_current or not was_finished):
        stored.steps[COMPARING] = setup.start.compare(final, rounds)
        record.save()
    if not was_finished:
        record.finish()
    report(record.folder, record.folder / files.REPORT)
    if not was_finished:
        record.finish()


def _result(stored: StoredAuto, folder: Path, typed: Path) -> AutoResult:
    final = Trained(Run(folder / FINAL), FINAL)
    assert stored.best
    raced = stored.contenders(FINALISTS) + stored.contenders(HEATS) + stored.contenders(TIMING)
    baselines = {one.name: one for one in reversed(raced) if one.family == BASELINE}

    def shown(one: Contender) -> dict[str, Any]:
        own = {key: getattr(one, key) for key in ("name", "params", "flops", "keeps_limits", "budget", "train_size")}
        return own | dict(one.metrics)

    metrics: dict[str, Any] = final.result | {
        "output": str(typed / FINAL),
        "onnx": str(typed / files.ONNX) if best.can_export() else None,
        "export": {key: x for key, x in stored.steps.get(EXPORTING, {}).items() if key != "scored_on"} or None,
        "report": str(typed / files.REPORT),
        "family": stored.best["family"],
        "pretrained": final.result.get("pretrained"),
        "baselines": list(map(shown, baselines.values())),
        "comparison": stored.steps.get(COMPARING),
        "searched": bool(stored.result(SEARCHING)),
        "augment": final.settings.recipe.augment,
        "mirror_test": stored.result(MIRRORING),
        "verdict": "\n".join(verdict(stored, final)),
        "seconds": stored.seconds,
    }
    return AutoResult(metrics, metrics["verdict"], folder, summary(stored, final, typed))
