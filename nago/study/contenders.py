"""What `auto` stores of its race, and how its contenders compare."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from nago.core import files, migrations, sizes
from nago.study.statistics import Figure, Gap
from nago.targets import Target
from nago.targets.groups import effective_count, inputs_counted
from nago.train.run import FINAL

VERSION = 2
_GROUPS, _EFFECTIVE = "val_group_count", "val_effective_images"
TIMING, HEATS, AUGMENTING, SEARCHING = "timing", "heats", "augmenting", "search"
TEACHER, FINALISTS, TRAINING = "teacher", "finalists", "training"
"""The steps that have a folder, in their order."""
PROBING, MIRRORING, CHOICE = "probing", "mirroring", "choice"
EXPORTING, OVER_LIMITS = "export", "over the limits"
"""The figures of model.onnx, and the names of the contenders whose files broke a limit."""
CHOSEN, COMPARING = "chosen", "comparison"
"""The settings that the user gave, and the test figures of the old and the new network after `start_from`."""
BASELINE, SCRATCH = "baseline", "scratch"
"""The families that every race has."""


@dataclass(frozen=True, kw_only=True)
class Contender:
    """A network of a `family` that trained in the folder `run`, on `images` inputs in `budget` epochs and `seconds`.

    `image_seconds` are those to train all of it on one input. `metrics` are its figures on `val_size` inputs.
    """

    name: str
    family: str
    run: str
    budget: int
    train_size: int
    val_size: int
    metrics: Mapping[str, float]
    params: int
    flops: int
    latency: float
    images: int
    seconds: float
    image_seconds: float
    keeps_limits: bool
    image_size: sizes.Size | None = None
    pretrained: str | None = None
    is_searched: bool = False
    folds: int = 1
    is_tuned: bool = False
    """Whether it stands on a trunk that gained from being tuned."""

    @property
    def step(self) -> str:
        """The one that it trained in, whatever the lap."""
        return self.run.partition("/")[0].partition("-")[0]

    @property
    def is_final(self) -> bool:
        """Whether it has had a final training. Version 1 did that in final/ itself."""
        return self.step in (TRAINING, FINAL)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def of(cls, record: Mapping[str, Any]) -> Self:
        return cls(**{**record, "image_size": record.get("image_size") and sizes.checked("size", record["image_size"])})


def over_folds(folds: Sequence[Contender], target: Target) -> Contender:
    """The first, with the figures of all. Where a fold has too few groups for an interval, the folds count."""
    counts = np.array([one.val_size for one in folds])
    metrics = {key: float(np.average([one.metrics[key] for one in folds], weights=counts)) for key in folds[0].metrics}
    if _GROUPS in metrics:
        each = [one.metrics[_EFFECTIVE] for one in folds]
        errors, mean = np.array([one.metrics["val_error"] for one in folds]), metrics["val_error"]
        by_folds = effective_count(counts, counts * errors, mean * (1 - mean) * target.has_classes)
        metrics |= {
            _GROUPS: sum(one.metrics[_GROUPS] for one in folds),
            _EFFECTIVE: sum(each) if all(each) else by_folds,
        }
    return replace(folds[0], metrics=metrics, val_size=int(counts.sum()), folds=len(folds))


@dataclass(frozen=True)
class Judge:
    """Compares contenders by a validation `metric` of the `target`."""

    metric: str
    target: Target

    def value(self, contender: Contender) -> float:
        return contender.metrics[self.metric]

    def error(self, contender: Contender) -> float:
        """Lower is better. What is maximised is at most 1."""
        return 1 - self.value(contender) if self.metric in self.target.maximized else self.value(contender)

    def score(self, contender: Contender) -> float:
        """The error, kept above 0 so that two can be compared by their ratio."""
        return self.error(contender) + 1 / max(1, contender.val_size)

    def ranked(self, contenders: Iterable[Contender]) -> list[Contender]:
        """The loss only breaks ties, since families differ in how sure of themselves they are."""
        found = list(contenders)
        return sorted(found, key=lambda one: (self.score(one), one.metrics["val_loss"])) if found[1:] else found

    def figure(self, contender: Contender) -> Figure:
        counted = inputs_counted(contender.metrics, "val", contender.val_size)
        return Figure(self.metric, self.value(contender), counted, self.target)

    def lead(self, first: Contender, second: Contender, picked_from: int = 1) -> Gap:
        noise = self.figure(first).noise + self.figure(second).noise
        return Gap(self.error(second) - self.error(first), noise if noise.known else None, picked_from)


def in_lap(step: str, lap: int) -> str:
    """The name of a step, and of its folder. More hours for a finished folder make a further lap."""
    return step if lap == 1 else f"{step}-{lap}"


@dataclass
class StoredAuto:
    """The content of auto.json: its `settings`, the `seconds` that it has taken, and what its `steps` gave.

    `best` is the contender whose network is in final/, and `current` is the folder that is being worked on. `notes` say
    what was left out, and why.
    """

    settings: dict[str, Any]
    seconds: float = 0.0
    steps: dict[str, Any] = field(default_factory=dict)
    lap: int = 1
    best: dict[str, Any] | None = None
    current: str = TIMING
    notes: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / files.AUTO
        with files.intact(path):
            stored = files.read_json(path)
            record = files.unstamp(stored, "auto", VERSION, path)
            return cls(**(migrations.auto(record) if stored["version"] == 1 else record))

    def write(self, folder: Path) -> None:
        files.write_json(folder / files.AUTO, files.stamp("auto", VERSION) | vars(self))

    @property
    def is_finished(self) -> bool:
        return self.current == FINAL and in_lap(TRAINING, self.lap) in self.steps

    @property
    def raced_lap(self) -> int:
        """The last lap that had heats. One with little time only trains the best network further."""
        return next((lap for lap in range(self.lap, 0, -1) if self.steps.get(in_lap(HEATS, lap))), 1)

    def result(self, step: str) -> Any:
        """What that step gave in the last race, if it ran."""
        return self.steps.get(in_lap(step, self.raced_lap))

    def contenders(self, step: str) -> list[Contender]:
        return list(map(Contender.of, self.result(step) or ()))

    def judge(self, target: Target) -> Judge:
        return Judge(self.steps["goal"]["metric"], target)


def latest_step(folder: Path) -> Path:
    """The study or runs that a folder of `auto` has come to. Any other folder stands for itself."""
    if not (folder / files.AUTO).is_file():
        return folder
    steps = (folder / name for name in (StoredAuto.read(folder).current, FINAL, TIMING))
    return next((step for step in steps if any(step.glob("run.json")) or _has_begun(step)), folder)


def _has_begun(folder: Path) -> bool:
    return (folder / "study.json").is_file() or any(folder.glob("*/run.json"))


def is_finished(folder: Path) -> bool:
    return (folder / files.AUTO).is_file() and StoredAuto.read(folder).is_finished
