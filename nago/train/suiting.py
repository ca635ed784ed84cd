"""Suit a recipe to the data: to their target, and to what may be done to their inputs."""

from collections.abc import Mapping
from typing import Any

from nago import sizes
from nago.data import DataInfo
from nago.errors import ConfigError
from nago.settings import Recipe
from nago.targets import CLASS, NUMBER

_OF_COLOURS = ("photo", "strong")


def suited_recipe(given: Mapping[str, Any], info: DataInfo) -> Recipe:
    """Raises ConfigError for a setting that these data cannot take."""
    defaults: dict[str, Any] = {}
    if info.target != CLASS:  # What is cut out may be all that shows a label.
        defaults = {"label_smoothing": 0.0} | ({} if given.get("augment") == "mask" else {"cutout": 0})
    recipe = Recipe.suited(defaults | Recipe.checked(given), info.augment, info.image_size, info.train_images)
    is_signal = sizes.is_signal(info.image_size)
    if recipe.augment in ("mask", "warp") and not is_signal:
        raise ConfigError(f"augment is {recipe.augment}, which is for signals. For images, use shift or crop.")
    if recipe.augment in _OF_COLOURS and (is_signal or not info.is_eight_bit):
        raise ConfigError(f"augment is {recipe.augment}, which changes the colours of 8-bit images. Use shift or crop.")
    if info.target != CLASS and recipe.class_weights != "none":
        raise ConfigError(f"class_weights has no effect on the target {info.target}. Leave it out.")
    if info.target == NUMBER and recipe.label_smoothing:
        raise ConfigError("label_smoothing has no effect on numbers. Leave it out.")
    return recipe


def augments_to_try(info: DataInfo) -> list[str]:
    """Those that may or may not suit data of an unknown kind, the mildest first."""
    if info.is_known:
        return []
    if sizes.is_signal(info.image_size):
        return [*([] if info.target == CLASS else ["none"]), "mask", "shift", "warp"]
    return ["none", "shift", "crop", *(["strong"] if info.is_eight_bit else [])]
