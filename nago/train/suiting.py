"""Suit a recipe to the data: to their target, and to what may be done to their inputs."""

from collections.abc import Mapping
from typing import Any

from nago import sizes
from nago.data import DataInfo
from nago.errors import ConfigError
from nago.settings import Recipe

_OF_COLOURS = ("photo", "strong")


def suited_recipe(given: Mapping[str, Any], info: DataInfo) -> Recipe:
    """Raises ConfigError for a setting that these data cannot take."""
    defaults = info.kind.recipe_defaults(given.get("augment"))
    recipe = Recipe.suited(defaults | Recipe.checked(given), info.augment, info.image_size, info.train_images)
    is_signal = sizes.is_signal(info.image_size)
    if recipe.augment in ("mask", "warp") and not is_signal:
        raise ConfigError(f"augment is {recipe.augment}, which is for signals. For images, use shift or crop.")
    if recipe.augment in _OF_COLOURS and (is_signal or not info.is_eight_bit):
        raise ConfigError(f"augment is {recipe.augment}, which changes the colours of 8-bit images. Use shift or crop.")
    for name in info.kind.idle_settings:
        if getattr(recipe, name) not in (0, "none"):
            raise ConfigError(f"{name} has no effect on the target {info.target}. Leave it out.")
    return recipe


def augments_to_try(info: DataInfo) -> list[str]:
    """Those that may or may not suit data of an unknown kind, the mildest first. None of them mirrors."""
    if info.is_known or (info.is_files and info.kind.has_classes):
        return []
    if sizes.is_signal(info.image_size):
        return [*([] if info.kind.has_classes else ["none"]), "mask", "shift", "warp"]
    return ["none", "shift"]
