"""The recipe: all that decides what a training run learns, apart from its network, its data and its seed."""

import math
from collections.abc import Mapping
from dataclasses import MISSING, dataclass
from typing import Any, Self

from nago.core import sizes, values
from nago.core.errors import ConfigError, show
from nago.core.sizes import Size
from nago.settings.schema import Group, epoch_count, non_negative, one_of, setting, whole

AUGMENTS = ("none", "flip", "light", "shift", "crop", "photo", "strong", "turn", "mask", "warp", "sound")
MIRRORING_AUGMENTS = ("flip", "light", "crop", "photo", "strong", "turn")
_DERIVED = MISSING
"""The default of a field that `Recipe.suited` fills in."""
FAST, PAPER, FINETUNE = "fast", "paper", "finetune"
FINETUNE_EPOCHS = 20
SHORT_RUN_IMAGES = 128_000
"""A run that sees fewer images than this gains more from more steps than from larger ones."""
_TRUNK_IMAGES = 30_000
OF_THE_OPTIMIZER = ("learning_rate", "momentum", "weight_decay")
"""The settings whose values mean something else to each optimizer."""


def _class_weights(name: str, value: object) -> str | tuple[float, ...]:
    listed = values.items(value.tolist() if hasattr(value, "tolist") else value)
    if len(listed) == 1:
        return str(values.choice(name, listed[0], ("none", "balanced"), "Or give a weight for each class."))
    return tuple(non_negative(f"Each of {name}", weight) for weight in listed)


@dataclass(frozen=True)
class Recipe(Group):
    """How a network is trained. `Recipe.suited` fills in what a user leaves out."""

    title = "Recipe (defaults suit the data and the run's length; see nago list recipes)"

    epochs: int = setting(
        epoch_count,
        "N",
        "The length of the run. Default: 600; 20 for digits or to fine-tune; 4 to 30 on a trunk.",
        _DERIVED,
    )
    batch_size: int = setting(whole(2), "N", "Images a step. Default: 96, and 64 in a short fast run.", _DERIVED)
    learning_rate: float = setting(values.positive, "X", "The peak learning rate.", _DERIVED)
    warmup_epochs: float = setting(non_negative, "X", "The length of the linear warm-up.", _DERIVED)
    momentum: float = setting(values.rate, "X", "The optimizer's momentum.", _DERIVED)
    weight_decay: float = setting(non_negative, "X", "The optimizer's weight decay.", _DERIVED)
    grad_clip: float = setting(non_negative, "X", "The largest norm of the gradient; 0 turns clipping off.", _DERIVED)
    augment: str = setting(one_of(AUGMENTS), "NAME", f"The augmentation: {', '.join(AUGMENTS)}.", _DERIVED)
    cutout: int = setting(
        whole(0, sizes.MAX_LENGTH),
        "N",
        "The side of the square, or the length of the stretch, that is cut out.",
        _DERIVED,
    )
    label_smoothing: float = setting(
        values.rate, "X", "The share of a label that is spread over all classes.", _DERIVED
    )
    drop_path: float = setting(values.rate, "X", "The rate that DropPath rises to.", _DERIVED)
    aux_weight: float = setting(non_negative, "X", "The weight of the auxiliary head's loss.", _DERIVED)
    recipe: str = setting(
        one_of((FAST, PAPER, FINETUNE)),
        "NAME",
        "The set of defaults: fast (the default), paper, or for pretrained weights finetune.",
        _DERIVED,
    )
    optimizer: str = setting(one_of(("sgd", "adamw", "muon")), "NAME", "sgd, adamw or muon.", _DERIVED)
    schedule: str = setting(one_of(("cosine", "linear")), "NAME", "How the rate decays: cosine or linear.", _DERIVED)
    average: float = setting(
        values.rate, "X", "Average the weights over about this last share of the run; 0 turns it off.", _DERIVED
    )
    mixup: float = setting(non_negative, "ALPHA", "Blend pairs of images; 0.2 is usual, and 0 turns it off.", 0.0)
    cutmix: float = setting(non_negative, "ALPHA", "Paste a box of another image; 1 is usual, and 0 turns it off.", 0.0)
    class_weights: str | tuple[float, ...] = setting(
        _class_weights, "balanced|X,X,...", "Weigh each class in the loss: by its rarity, or as given.", "none"
    )

    @classmethod
    def suited(cls, given: Mapping[str, Any], augment: str, image_size: Size, images: int) -> Self:
        """Fill in what is not given, to suit the run's length and data whose usual augmentation is `augment`.

        The defaults are those of the recipe that `given` names, or else of `fast`.
        """
        chosen = cls.checked(given)
        is_fast = chosen.setdefault("recipe", FAST) != PAPER
        is_finetune = chosen["recipe"] == FINETUNE
        epochs = chosen.setdefault("epochs", FINETUNE_EPOCHS if is_finetune else default_epochs(augment))
        usual_batch = 32 if is_finetune else 64 if is_fast and epochs * images < SHORT_RUN_IMAGES else 96
        batch_size = chosen["batch_size"] = min(chosen.get("batch_size", usual_batch), images)
        augment = chosen.setdefault("augment", _default_augment(augment, epochs, chosen["recipe"]))
        is_long = epochs >= 30
        optimizer = optimizer_of(chosen)
        defaults: dict[str, Any] = {
            "optimizer": optimizer,
            "warmup_epochs": 0.0 if is_long else 0.15 * epochs,
            "grad_clip": 5.0,
            "schedule": "cosine",
            "average": 0.0,
            "cutout": _default_cutout(augment, image_size, is_long=epochs >= (100 if is_fast else 30)),
            "label_smoothing": 0.1 if augment == "photo" and is_long else 0.0,
            "drop_path": 0.2 if epochs >= (300 if is_fast else 100) else 0.0,
            "aux_weight": 0.4 if epochs >= 100 else 0.0,
        }
        if is_fast:
            defaults |= {"schedule": "linear", "label_smoothing": 0.1, "average": 0.05}
        if is_finetune:
            defaults |= {"warmup_epochs": 0.1 * epochs, "average": 0.0, "drop_path": 0.0, "aux_weight": 0.0}
        if optimizer == "muon":
            steps = epochs * (images // batch_size)
            rate = 0.12 * min(1, math.sqrt(500 / steps))
            defaults |= {"learning_rate": rate, "momentum": 0.6, "weight_decay": 3e-4}
        elif optimizer == "adamw" and is_finetune:
            defaults |= {"learning_rate": 4e-4 * math.sqrt(batch_size / 32), "momentum": 0.9, "weight_decay": 0.02}
        elif optimizer == "adamw":
            rate = (0.002 if is_long else 0.01) * math.sqrt(batch_size / 96)
            defaults |= {"learning_rate": rate, "momentum": 0.9, "weight_decay": 0.05}
        else:
            rate = (0.025 if is_long else 0.15) * batch_size / 96
            defaults |= {"learning_rate": rate, "momentum": 0.9, "weight_decay": 3e-4}
        recipe = cls(**defaults | chosen)
        if recipe.warmup_epochs >= epochs:
            raise ConfigError(
                f"warmup_epochs is {recipe.warmup_epochs:g}, which leaves none of {epochs} epochs. Lower it."
            )
        return recipe

    def check_loss(self, classes: int, is_custom: bool) -> None:
        """Raise ConfigError unless the settings of the loss suit that many classes, or a loss of the user's own."""
        if is_custom and (self.class_weights != "none" or self.label_smoothing):
            raise ConfigError(
                "class_weights and label_smoothing have no effect on a loss of your own. Put them into it."
            )
        if isinstance(self.class_weights, tuple) and (
            len(self.class_weights) != classes or not any(self.class_weights)
        ):
            raise ConfigError(
                f"class_weights is {show(self.class_weights)}, but needs a weight for each of the {classes} classes, "
                "in the order of their names, and one above 0."
            )

    def rate_at(self, step: int, steps_per_epoch: int) -> float:
        """The learning rate: a linear warm-up, and then the decay to zero."""
        total = self.epochs * steps_per_epoch
        warmup = int(self.warmup_epochs * steps_per_epoch)
        if step < warmup:
            return self.learning_rate * (step + 1) / (warmup + 1)
        if self.schedule == "linear":
            return self.learning_rate * (total - step) / (total - warmup)
        return self.learning_rate * (1 + math.cos(math.pi * (step - warmup) / (total - warmup))) / 2


def _default_augment(usual: str, epochs: int, recipe: str) -> str:
    """A short run has no time to profit from the data's usual augmentation."""
    if usual in ("none", "sound"):
        return usual
    if usual in ("shift", "mask", "warp"):  # These inputs must not be flipped.
        return "none" if epochs < 10 else usual
    if recipe != PAPER and usual == "crop" and 5 <= epochs < 30:
        return "light"
    if recipe == FAST and usual == "photo" and 5 <= epochs <= 60:
        return "light"
    return "flip" if epochs < 10 else usual


def _default_cutout(augment: str, image_size: Size, is_long: bool) -> int:
    """Half an image's side in a long run. Any augmentation of a signal masks an eighth of it."""
    if sizes.is_signal(image_size):
        return 0 if augment == "none" else sizes.area(image_size) // 8
    return min(sizes.sides(image_size)) // 2 if augment == "crop" and is_long else 0


def mirroring(augment: str, image_size: Size) -> list[str]:
    """A sentence on whether that augmentation mirrors the inputs, which may change what they show."""
    if augment == "sound":
        return []
    if sizes.is_signal(image_size):
        return [f"Half of the training signals are reversed in time, by augment={augment}."] * (
            augment in MIRRORING_AUGMENTS
        )
    if augment == "turn":
        return ["Training images are mirrored, and turned by right angles, by augment=turn."]
    if augment in MIRRORING_AUGMENTS:
        return [f"Half of the training images are mirrored, by augment={augment}."]
    return [f"No image is mirrored, by augment={augment}. Where a mirror image has the same target, crop may gain."]


def optimizer_of(given: Mapping[str, Any]) -> str:
    """The optimizer that these checked settings name or imply."""
    return str(given.get("optimizer") or {PAPER: "sgd", FINETUNE: "adamw"}.get(given.get("recipe", FAST), "muon"))


def trunk_epochs(images: int) -> int:
    """The default length of a training on a frozen trunk, and of tuning it. Stages soon overfit its few views."""
    return min(30, max(4, round(_TRUNK_IMAGES / images)))


def default_epochs(augment: str) -> int:
    return 20 if augment == "none" else 600


WITHOUT_REGULARIZERS = {"drop_path": 0.0, "aux_weight": 0.0}
"""The defaults in a search, and for a module that NAGO did not build."""


SEARCHABLE = {one.name: one for one in Recipe.settings() if one.name != "epochs"}
"""The recipe's settings that a config may change."""
