"""What a final training takes over from the recipe of a study."""

import logging
from collections.abc import Mapping
from typing import Any

from nago.errors import ConfigError
from nago.settings import Recipe
from nago.settings.recipe import OF_THE_OPTIMIZER, optimizer_of
from nago.study.manifest import Manifest

log = logging.getLogger(__name__)


def carried_choices(manifest: Manifest, given: Mapping[str, Any]) -> dict[str, Any]:
    """Those settings of the recipe that the user chose for a study, for a search that starts from it."""
    chosen = manifest.chosen or {}
    is_same = optimizer_of(chosen | Recipe.checked(given)) == manifest.recipe.optimizer
    return {key: value for key, value in chosen.items() if is_same or key not in OF_THE_OPTIMIZER}


def refuse_without_code(manifest: Manifest, given: Mapping[str, Any]) -> None:
    """A study cannot store the user's loss or transform, and a training without it would be another."""
    for key in manifest.settings.code:
        if key not in given:
            raise ConfigError(
                f"The study trained with a {key} of your own. Pass it as {key}= in Python. To train without it, train "
                "the files of nago sample."
            )


def carried_recipe(manifest: Manifest, searched: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """The recipe's name, and the settings that the user chose or the winner has `searched`.

    Rates hold only for the optimizer that they were chosen for, so they stay behind where `given` asks for another.
    """
    carried = dict(manifest.chosen or {}) | dict(searched)
    carried.setdefault("recipe", manifest.recipe.recipe)
    used = optimizer_of(carried)
    wanted = optimizer_of(carried | Recipe.checked(given))
    if wanted != used and (dropped := [key for key in OF_THE_OPTIMIZER if key in carried]):
        log.warning("The study's %s was for %s, and does not carry over to %s.", " and ".join(dropped), used, wanted)
        carried = {key: value for key, value in carried.items() if key not in dropped}
    return carried
