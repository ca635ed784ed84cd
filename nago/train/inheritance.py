"""What a training takes over from an earlier one: its data, the user's choices, its scaling, and what it has seen."""

import functools
import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from nago import values
from nago.data import Dataset
from nago.errors import ConfigError
from nago.settings import FileSettings, Recipe
from nago.settings.recipe import MIRRORING, OF_THE_OPTIMIZER, optimizer_of
from nago.train import older_runs
from nago.train.provenance import Provenance
from nago.train.run import ARCHITECTURE, Run
from nago.train.seen import Seen
from nago.train.spec import DataSpec

_OF_THE_LENGTH = ("epochs", "warmup_epochs")
_OF_THE_DATA = ("cutout", "class_weights")


def parent_run(models: Iterable[object], given: Mapping[str, Any]) -> Run | None:
    """The run that a training starts from, or else the first whose network it trains again."""
    if "init_from" in given:
        return Run.existing(given["init_from"])
    paths = (values.path("architecture", model) for model in models if isinstance(model, str | os.PathLike))
    runs = (Run(path.parent if path.name == ARCHITECTURE else path) for path in paths)
    return next((run for run in runs if run.exists), None)


def with_data_of(parent: Run | None, given: Mapping[str, Any]) -> dict[str, Any]:
    """`given`, with the parent's data unless it names others. Its own are read, sized and split as they were."""
    if parent is None:
        return dict(given)
    source = parent.data_source(*map(given.get, ("dataset", "data_dir", "split")))
    if source["dataset"] is None:
        raise ConfigError(f"{parent.folder} was trained on arrays, or in a search, and names no data. Give --dataset.")
    if parent.is_own(source["dataset"], source["data_dir"]):
        source |= {"image_size": parent.image_size(), **parent.splits()}
    return {key: value for key, value in source.items() if value is not None} | dict(given)


def chosen_before(parent: Run | None, data: Dataset, given: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of the recipe that the parent's user chose, as far as they hold for this training.

    Rates hold for their optimizer. Flips, a cutout and class weights hold for data with the same classes.
    """
    if parent is None:
        return {}
    manifest = parent.manifest()
    chosen = Recipe.checked(manifest.chosen)
    dropped = [*_OF_THE_LENGTH]
    if manifest.class_names != data.class_names:
        dropped += [*_OF_THE_DATA, *data.kind.idle_settings, *(["augment"] * (chosen.get("augment") in MIRRORING))]
    if optimizer_of(chosen | Recipe.checked(given)) != manifest.settings.recipe.optimizer:
        dropped += OF_THE_OPTIMIZER
    return {key: value for key, value in chosen.items() if key not in dropped}


def descended_from(ancestors: Sequence[Provenance], data: DataSpec) -> DataSpec:
    """`data` for the weights of these trainings: scaled as the first did, and scored on nothing that they saw."""
    if not ancestors:
        return data
    settings = data.settings
    source = {"dataset": settings.dataset or "digits", "data_dir": settings.data_dir, "split": settings.split}
    recalled = [older_runs.recall(one, source | FileSettings.given(data.reading)) for one in ancestors]
    if (own := recalled[0].own) and data.version is None:
        data = replace(data, version=own.version)
    for ancestor, one in zip(ancestors, recalled, strict=True):
        if not one.seen and not one.own:
            older_runs.refuse_if_risky(ancestor, data.whole)
    seen = functools.reduce(operator.or_, (one.seen for one in recalled if one.seen), Seen())
    return data.changed(seen=seen, scaling=ancestors[0].scaling_for(data.whole))
