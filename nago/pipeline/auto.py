"""`auto`: time, search, confirm, train, export and report."""

import importlib.util
import logging
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from nago import targets
from nago.core import files, values
from nago.core.errors import ConfigError
from nago.data.dataset import held_out
from nago.inference.export import export
from nago.pipeline.steps import Plan, Record, Steps
from nago.reporting.auto import augment_verdict, mirror_verdict, verdict, without_search
from nago.reporting.report import report
from nago.settings import AUTO, AutoSettings
from nago.study.contenders import (
    AUGMENTING,
    BASELINE,
    CHOICE,
    CONFIRMING,
    FINAL,
    MIRRORING,
    RECORD,
    SEARCHING,
    TIMING,
    Contender,
)
from nago.study.request import Request, search_options
from nago.train.run import Run, older_splits
from nago.train.storage import load_model

if TYPE_CHECKING:
    from nago.settings.keywords import AutoKeywords

ONNX, REPORT = "model.onnx", "report.html"
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class AutoResult:
    """`metrics` are those of the final run, with `baselines`, `verdict`, `seconds`, `onnx` and `report`."""

    metrics: dict[str, Any] = field(repr=False)
    verdict: str
    output: Path

    @property
    def test_accuracy(self) -> float:
        return targets.accuracy_in(self.metrics)

    @property
    def model(self) -> Any:
        """The trained network, loaded anew."""
        return load_model(self.output / FINAL)


@AUTO.document
def auto(dataset: Any = "digits", **settings: Unpack["AutoKeywords"]) -> AutoResult:
    """Make the best model that `max_hours` allow, in `output`, by default runs/auto. The same call again resumes.

    It searches `hnag-plus`, and trains its best few again beside the baseline and random samples. The one that
    validates best is trained on all training images, and only that is tested. With too little time, it is the baseline.
    On arrays it first tries which augmentation suits them. It mirrors a user's images only if a test shows no harm.

    >>> nago.auto("cifar10", max_hours=1, limits={"flops": 5e7}).test_accuracy
    """
    started = time.monotonic()
    given = AUTO.read({**settings, "dataset": dataset})
    if "max_hours" not in given:
        raise ConfigError("auto needs to know how long it may take. Give --max-hours, such as 1 or 0.1.")
    asked = AutoSettings.among(given)
    folder = given.get("output") or Path("runs/auto").absolute()
    shared = {key: value for key, value in given.items() if key not in ("output", "max_hours", "epochs")}
    files.refuse_foreign(folder, RECORD)
    timing = search_options({**shared, "space": "hnag-plus-small", "output": folder / TIMING})
    request = Request(timing, trains=True, known=None, load=True)
    frozen = {key: getattr(request.manifest.settings, key) for key in ("dataset", "split", "shape", "seed", "latency")}
    frozen |= {"max_hours": asked.max_hours, "epochs": asked.epochs, "limits": request.manifest.limits}
    frozen |= {"augment": asked.augment} if asked.augment else {}
    shared |= older_splits(folder / TIMING, request.manifest.settings.data_version)
    data = replace(request.data, for_search=False).whole  # A fault in the test split must not wait for the end.
    held_out(data)
    can_export = importlib.util.find_spec("onnx") is not None
    if not can_export:
        log.warning("There will be no ONNX file, which needs NAGO's extra 'onnx'. nago export can write it later.")

    with files.writing_to(folder):
        record = Record(folder, frozen, started)
        steps = Steps(folder, asked, shared, data.info, len(data.test or ()), request.engine.parallel or 1, record)
        contenders = record.contenders(TIMING, steps.time)
        augments: dict[str, float] = {}
        mirror_test = None
        if planned := record.step("plan", lambda: steps.plan(contenders)):
            plan = Plan(**planned)
            if augments := record.step(AUGMENTING, lambda: steps.try_augments(plan)):
                steps = replace(steps, shared={**shared, "augment": next(iter(augments))})
            configs = record.step(SEARCHING, lambda: steps.search(plan))
            contenders = record.contenders(CONFIRMING, lambda: steps.confirm(plan, configs))
            scoring = (
                replace(request.execution, device="cpu", backend="auto")
                if request.engine.is_remote
                else request.execution
            )
            mirror_test = record.step(MIRRORING, lambda: steps.test_mirroring(contenders, request.data.whole, scoring))
        chosen = Contender(**record.step(CHOICE, lambda: steps.choose(contenders, bool(planned)).to_dict()))
        if planned:
            lines = augment_verdict(augments, data.kind) + verdict(contenders, chosen, data.kind)
        else:
            lines = [without_search(chosen, asked.max_hours)]
        log.info("%s", " ".join(lines))
        metrics = record.again(FINAL, lambda: steps.train(chosen, mirror_test))  # The test split may have changed.
        augment = Run(folder / FINAL).manifest().settings.recipe.augment
        lines += mirror_verdict(mirror_test, augment, data.image_size, data.kind)
        score = f"{data.kind.title} is {data.kind.text(metrics[data.kind.headline])}"
        lines.append(f"After {chosen.epochs} epochs on all training data, its test {score}.")
        if can_export:
            export(folder / FINAL, folder / ONNX)
        report(folder, folder / REPORT)
        seconds = record.step("seconds", lambda: record.seconds)

    typed = values.as_typed(folder, AUTO.named(settings).get("output", ""))
    shown = "name", "val_error", "params", "flops", "keeps_limits", "budget", "train_size", "val_rmse", "val_mean_ap"
    baselines = [one.to_dict() for one in contenders if one.kind == BASELINE]
    metrics = metrics | {
        "output": str(typed / FINAL),
        "onnx": str(typed / ONNX) if can_export else None,
        "report": str(typed / REPORT),
        "baselines": [{key: one[key] for key in shown if key in one} for one in baselines],
        "searched": bool(planned),
        "augment": augment,
        "mirror_test": mirror_test,
        "verdict": " ".join(lines),
        "seconds": seconds,
    }
    return AutoResult(metrics, metrics["verdict"], folder)
