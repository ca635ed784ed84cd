"""The recipe: all that decides what a training run learns, apart from its network, its data and its seed."""

import math
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, fields
from typing import Any, Self

from nago import values
from nago.errors import ConfigError
from nago.settings import checks
from nago.settings.checks import non_negative, one_of, whole
from nago.settings.schema import Group, setting

AUGMENTS = ("none", "flip", "crop", "photo")
SUITED = MISSING
"""The default of a field that `Recipe.suited` fills in."""


@dataclass(frozen=True)
class Recipe(Group):
    """How a network is trained. `Recipe.suited` fills in what a user leaves out.

    A new field needs a default that does what earlier releases did, since their stored runs lack it.
    """

    title = "Recipe (defaults suit the data and the run's length; see nago list recipes)"

    epochs: int = setting(checks.epochs, "N", "The length of the run. Default: 600, and 20 for digits.", SUITED)
    batch_size: int = setting(whole(2), "N", "Images a step. Default: 96.", SUITED)
    learning_rate: float = setting(values.positive, "X", "The peak learning rate.", SUITED)
    warmup_epochs: float = setting(non_negative, "X", "The length of the linear warm-up.", SUITED)
    momentum: float = setting(values.rate, "X", "The optimizer's momentum.", SUITED)
    weight_decay: float = setting(non_negative, "X", "The optimizer's weight decay.", SUITED)
    grad_clip: float = setting(non_negative, "X", "The largest norm of the gradient; 0 turns clipping off.", SUITED)
    augment: str = setting(one_of(AUGMENTS), "NAME", f"The augmentation: {', '.join(AUGMENTS)}.", SUITED)
    cutout: int = setting(whole(0, 4096), "N", "The side of the square that is cut out, in pixels.", SUITED)
    label_smoothing: float = setting(values.rate, "X", "The share of a label that is spread over all classes.", SUITED)
    drop_path: float = setting(values.rate, "X", "The rate that DropPath rises to.", SUITED)
    aux_weight: float = setting(non_negative, "X", "The weight of the auxiliary head's loss.", SUITED)

    @classmethod
    def suited(cls, given: Mapping[str, Any], augment: str, image_size: int, images: int) -> Self:
        """Fill in what is not given, to suit the run's length and data whose strongest augmentation is `augment`."""
        chosen = cls.checked(given)
        epochs = chosen.setdefault("epochs", default_epochs(augment))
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

    @classmethod
    def completed(cls, stored: Mapping[str, Any]) -> dict[str, Any]:
        """Stored settings, with the defaults of the fields that their release did not have."""
        return {spec.name: spec.default for spec in fields(cls) if spec.default is not SUITED} | dict(stored)

    def rate_at(self, step: int, steps_per_epoch: int) -> float:
        """The learning rate: a linear warm-up, and then cosine decay."""
        total = self.epochs * steps_per_epoch
        warmup = int(self.warmup_epochs * steps_per_epoch)
        if step < warmup:
            return self.learning_rate * (step + 1) / (warmup + 1)
        return self.learning_rate * (1 + math.cos(math.pi * (step - warmup) / (total - warmup))) / 2


def default_epochs(augment: str) -> int:
    return 20 if augment == "none" else 600


WITHOUT_REGULARIZERS = {"drop_path": 0.0, "aux_weight": 0.0}
"""The defaults in a search, and for a module that NAGO did not build."""
SEARCHABLE = {one.name: one for one in Recipe.settings() if one.name != "epochs"}
"""The recipe's settings that a config may change."""
