"""What a training run does, and how it is executed."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, Self

from nago import values
from nago.errors import ConfigError, show

AUGMENTS = ("none", "flip", "crop", "photo")
PRECISIONS = ("auto", "float32", "bfloat16", "float16")
MAX_EPOCHS = 1_000_000

_READERS: dict[str, Callable[[str, Any], Any]] = {
    "epochs": partial(values.integer, low=1, high=MAX_EPOCHS),
    "batch_size": partial(values.integer, low=2),
    "learning_rate": values.positive,
    "warmup_epochs": partial(values.number, low=0),
    "momentum": values.rate,
    "weight_decay": partial(values.number, low=0),
    "grad_clip": partial(values.number, low=0),
    "augment": partial(values.choice, names=AUGMENTS),
    "cutout": partial(values.integer, low=0, high=4096),
    "label_smoothing": values.rate,
    "drop_path": values.rate,
    "aux_weight": partial(values.number, low=0),
}
RECIPE_KEYS = tuple(_READERS)


def checked_recipe(given: Mapping[str, Any]) -> dict[str, Any]:
    """The recipe's settings that are among `given` and not None, each checked."""
    return {key: read(key, given[key]) for key, read in _READERS.items() if given.get(key) is not None}


@dataclass(frozen=True)
class Recipe:
    """SGD with a linear warm-up and cosine decay. `cutout` is in pixels; it and `grad_clip` are off at 0."""

    epochs: int
    batch_size: int
    learning_rate: float
    warmup_epochs: float
    momentum: float
    weight_decay: float
    grad_clip: float
    augment: str
    cutout: int
    label_smoothing: float
    drop_path: float
    aux_weight: float

    @classmethod
    def suited(cls, given: Mapping[str, Any], augment: str, image_size: int, images: int) -> Self:
        """Fill in what is not given, to suit the run's length and data whose strongest augmentation is `augment`."""
        chosen = checked_recipe(given)
        epochs = chosen.setdefault("epochs", 20 if augment == "none" else 600)
        batch_size = chosen["batch_size"] = min(chosen.get("batch_size", 96), images)
        short = epochs < 30
        augment = chosen.setdefault("augment", "flip" if epochs < 10 and augment != "none" else augment)
        defaults: dict[str, Any] = {
            "learning_rate": (0.15 if short else 0.025) * batch_size / 96,
            "warmup_epochs": 0.15 * epochs if short else 0.0,
            "momentum": 0.9,
            "weight_decay": 3e-4,
            "grad_clip": 5.0,
            "cutout": image_size // 2 if augment == "crop" and not short else 0,
            "label_smoothing": 0.1 if augment == "photo" and not short else 0.0,
            "drop_path": 0.2 if epochs >= 100 else 0.0,
            "aux_weight": 0.4 if epochs >= 100 else 0.0,
        }
        recipe = cls(**defaults | chosen)
        if recipe.warmup_epochs >= epochs:
            raise ConfigError(
                f"warmup_epochs is {recipe.warmup_epochs:g}, which leaves none of {epochs} epochs. Lower it."
            )
        return recipe

    def rate_at(self, step: int, steps_per_epoch: int) -> float:
        total, warmup = self.epochs * steps_per_epoch, int(self.warmup_epochs * steps_per_epoch)
        if step < warmup:
            return self.learning_rate * (step + 1) / (warmup + 1)
        return self.learning_rate * (1 + math.cos(math.pi * (step - warmup) / (total - warmup))) / 2


@dataclass(frozen=True)
class Execution:
    """How a run uses its device. These may change when a run is resumed.

    `tuned=False` is the plain float32 reference. `compile=None` compiles where the run is long enough to repay it.
    `workers` threads decode photographs, by default one for each core.
    """

    device: str = "auto"
    precision: str = "auto"
    tuned: bool = True
    compile: bool | None = None
    low_memory: bool = False
    workers: int | None = None

    def __post_init__(self) -> None:
        device = str(self.device).strip().lower()
        if not re.fullmatch(r"auto|cpu|cuda(:\d{1,3})?", device):
            raise ConfigError(f"device must be auto, cpu, cuda or cuda:N, but is {show(self.device)}.")
        values.settle(
            self,
            device=device,
            precision=values.choice("precision", self.precision, PRECISIONS),
            tuned=values.boolean("tuned", self.tuned),
            compile=None if str(self.compile) in ("None", "auto") else values.boolean("compile", self.compile),
            low_memory=values.boolean("low_memory", self.low_memory),
            workers=None if self.workers is None else values.integer("workers", self.workers, 1, 1024),
        )

    @classmethod
    def among(cls, given: Mapping[str, Any]) -> Self:
        return cls(**{key: given[key] for key in EXECUTION_KEYS if given.get(key) is not None})


EXECUTION_KEYS = tuple(spec.name for spec in fields(Execution))
