"""What `auto` stores of its steps, and how its contenders compare."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from nago.core import files
from nago.study.statistics import Figure, Gap, lead, noise_of_mean
from nago.targets import Target

VERSION = 1
RECORD = "auto.json"
TIMING, AUGMENTING, SEARCHING, CONFIRMING, FINAL = "timing", "augmenting", "search", "confirming", "final"
"""The steps that have a folder, in their order."""
MIRRORING = "mirroring"
CHOICE = "choice"
FOUND, RANDOM, BASELINE = "search", "random", "baseline"
"""Where a contender comes from."""


@dataclass(frozen=True, kw_only=True)
class Contender:
    """A network that trained once in the folder `run`, for `budget` epochs, and took `image_seconds` for an image.

    The one that is chosen has the `epochs` of its final training.
    """

    name: str
    kind: str
    run: str
    budget: int
    train_size: int
    val_size: int
    val_error: float
    val_loss: float
    val_rmse: float | None = None
    val_mean_ap: float | None = None
    params: int
    flops: int
    latency: float
    image_seconds: float
    keeps_limits: bool
    epochs: int = 0

    def to_dict(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if value is not None}

    def figure(self, target: Target) -> Figure:
        return Figure("val_error", self.val_error, self.val_size, target)


def errors_of(contenders: Sequence[Contender], kind: str) -> list[float]:
    return [one.val_error for one in contenders if one.kind == kind]


def _best_found(contenders: Sequence[Contender], target: Target) -> tuple[Figure, int]:
    """The figure of the search's best, and the number of networks that it is the best of."""
    best = min((one for one in contenders if one.kind == FOUND), key=lambda one: one.val_error)
    return best.figure(target), sum(one.kind != BASELINE for one in contenders)


def lead_over(baseline: Contender, contenders: Sequence[Contender], target: Target) -> Gap:
    """That of the search's best."""
    best, picked_from = _best_found(contenders, target)
    return lead(best, baseline.figure(target), picked_from)


def lead_over_random(contenders: Sequence[Contender], target: Target) -> Gap | None:
    """That of the search's best over the mean of the random samples. None if those are too few."""
    best, picked_from = _best_found(contenders, target)
    errors = errors_of(contenders, RANDOM)
    if not (spread := noise_of_mean(errors)):
        return None
    return Gap(statistics.fmean(errors) - best.value, best.noise + spread, picked_from)


@dataclass(frozen=True)
class StoredAuto:
    """The content of auto.json: its `settings`, the `seconds` that it has taken, and what its `steps` gave."""

    settings: Mapping[str, Any]
    seconds: float
    steps: Mapping[str, Any]

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / RECORD
        with files.intact(path):
            stored = files.unstamp(files.read_json(path), "auto", VERSION, path)
            return cls(dict(stored["settings"]), stored["seconds"], dict(stored["steps"]))

    def write(self, folder: Path) -> None:
        files.write_json(folder / RECORD, files.stamp("auto", VERSION) | vars(self))

    @property
    def confirmed(self) -> list[Contender]:
        return [Contender(**one) for one in self.steps.get(CONFIRMING, [])]

    @property
    def chosen(self) -> Contender:
        return Contender(**self.steps[CHOICE])


def latest_step(folder: Path) -> Path:
    """The study or run that a folder of `auto` has come to. Any other folder stands for itself."""
    if not (folder / RECORD).is_file():
        return folder
    steps = (folder / name for name in (FINAL, CONFIRMING, SEARCHING, AUGMENTING, TIMING))
    return next((step for step in steps if any(step.glob("*.json"))), folder)


def is_finished(folder: Path) -> bool:
    return (folder / RECORD).is_file() and FINAL in StoredAuto.read(folder).steps
