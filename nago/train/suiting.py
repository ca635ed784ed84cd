"""Resolve a training's recipe from the user's choices, the data and the model."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from nago import sizes
from nago.data import DataInfo
from nago.errors import ConfigError
from nago.settings import Recipe
from nago.settings.recipe import WITHOUT_REGULARIZERS

FINE_TUNING_RATE = 0.25
"""The share of the default learning rate that fine-tuning takes."""
_OF_COLOURS = ("photo", "strong")


@dataclass(frozen=True)
class RecipeChoices:
    """The settings that were `given` for this training, and those `inherited` from its parent run.

    Work that goes on keeps the name and the augmentation of its `stored` recipe, whatever the defaults are by then.
    """

    given: Mapping[str, Any]
    inherited: Mapping[str, Any] = field(default_factory=dict)
    stored: Recipe | None = None
    has_custom_loss: bool = False
    is_fine_tuning: bool = False

    def giving(self, **settings: Any) -> "RecipeChoices":
        return replace(self, given={**self.given, **settings})


def resolve_recipe(
    choices: RecipeChoices, info: DataInfo, model_defaults: Mapping[str, Any] = WITHOUT_REGULARIZERS
) -> Recipe:
    """The one place where a recipe is decided. Raises ConfigError for a setting that these data cannot take."""
    given = Recipe.checked(choices.given)
    chosen = {  # Each line overrules those above it.
        **choices.inherited,
        **model_defaults,
        **({"label_smoothing": 0.0} if choices.has_custom_loss else {}),
        **({"recipe": choices.stored.recipe, "augment": choices.stored.augment} if choices.stored else {}),
        **given,
    }
    target_defaults = info.kind.recipe_defaults(chosen.get("augment"))
    recipe = Recipe.suited(target_defaults | chosen, info.augment, info.image_size, info.train_images)
    if choices.is_fine_tuning and "learning_rate" not in given:
        recipe = replace(recipe, learning_rate=FINE_TUNING_RATE * recipe.learning_rate)
    _check_fit(recipe, info)
    recipe.check_loss(info.classes, choices.has_custom_loss)
    return recipe


def _check_fit(recipe: Recipe, info: DataInfo) -> None:
    is_signal = sizes.is_signal(info.image_size)
    if recipe.augment in ("mask", "warp") and not is_signal:
        raise ConfigError(f"augment is {recipe.augment}, which is for signals. For images, use shift or crop.")
    if recipe.augment in _OF_COLOURS and (is_signal or not info.is_eight_bit):
        raise ConfigError(f"augment is {recipe.augment}, which changes the colours of 8-bit images. Use shift or crop.")
    for name in info.kind.idle_settings:
        if getattr(recipe, name) not in (0, "none"):
            raise ConfigError(f"{name} has no effect on the target {info.target}. Leave it out.")


def augments_to_try(info: DataInfo) -> list[str]:
    """Those that may or may not suit data of an unknown kind, the mildest first. None of them mirrors."""
    if info.is_known or (info.is_files and info.kind.has_classes):
        return []
    if sizes.is_signal(info.image_size):
        return [*([] if info.kind.has_classes else ["none"]), "mask", "shift", "warp"]
    return ["none", "shift"]
