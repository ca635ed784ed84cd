"""Go on with a study from its folder alone."""

import os
from collections.abc import Mapping
from typing import Any

from nago.core import values
from nago.core.errors import ConfigError
from nago.data.dataset import HELD_OUT, OFFICIAL
from nago.engines.dispatch import TLS_KEYS
from nago.methods.base import ENCODER
from nago.search_spaces.spaces import GeneratorSpace
from nago.settings import SEARCH, SEARCHABLE, CommonSettings, MethodSettings
from nago.settings.search import MAX_TRIALS, merged_limits
from nago.study.comparison import random_folder
from nago.study.driver import OnTrial, search
from nago.study.latency import CUSTOM_FUNCTION
from nago.study.manifest import Manifest, load_plugins
from nago.study.results import Results
from nago.study.study import Study
from nago.study.tasks import OnStep
from nago.train.run import follow, older_splits

_CODE = ("method", "loss", "transform", "latency")
"""The settings that may be Python objects, which a study's folder cannot hold."""


def settings_to_resume(study: str | os.PathLike[str], **changes: Any) -> dict[str, Any]:
    """The settings that resume a study of real training, with `changes` to those that may change."""
    folder = values.path("study", study)
    changes = SEARCH.named(changes)
    manifest = Manifest.read(folder)
    if fixed := [key for key in changes if not SEARCH.settings[key].may_change and key not in _CODE]:
        raise ConfigError(f"{fixed[0]} cannot change when {folder} resumes. Leave it out, or start a new study.")
    if not manifest.trains or not (manifest.dataset or "dataset" in changes):
        raise ConfigError(f"{folder} was started from Python on a task or arrays of your own. Run that program again.")
    if missing := [key for key in manifest.settings.code if key not in changes]:
        raise ConfigError(f"{folder} was started with a {missing[0]} of your own. Pass it to nago.resume.")
    if manifest.settings.latency == CUSTOM_FUNCTION and "latency" not in changes:
        raise ConfigError(f"{folder} was started with a latency function of your own. Pass it to nago.resume.")
    load_plugins(CommonSettings.among(changes).plugins, manifest, folder)
    searched = SEARCHABLE.keys() & manifest.search_space.domain.keys.keys()
    derived = "task", "shape", "data_version", *searched
    stored = {key: value for key, value in manifest.settings.to_dict().items() if key not in derived}
    stored |= manifest.reading | manifest.execution | older_splits(folder, manifest.settings.data_version)
    stored |= {
        "output": study,
        "space": manifest.search_space,
        "method": changes.get("method") or manifest.method(folder).name,
        "dataset": follow(manifest.dataset, folder),
        "data_dir": follow(manifest.data_dir, folder),
        "image_size": manifest.settings.shape["image_size"],
        "split": stored["split"] if stored["split"] in (OFFICIAL, HELD_OUT) else None,
        "encoder": folder / ENCODER if stored.get("encoder") else None,
    }
    if values.find(changes.get("engine", manifest.engine.get("engine")), [manifest.engine.get("engine", "")]):
        stored |= {key: follow(value, folder) if key in TLS_KEYS else value for key, value in manifest.engine.items()}
    stored |= {} if manifest.stop_is_default else manifest.stop
    cumulative = {
        "limits": merged_limits(manifest.limits, changes.get("limits")),
        "baselines": [*manifest.baselines, *values.items(changes.get("baselines", ()))],
    }
    return stored | changes | cumulative


def resume(
    study: str | os.PathLike[str], *, on_trial: OnTrial | None = None, on_step: OnStep | None = None, **changes: Any
) -> Study:
    """Go on with a study from its folder alone, as it last ran. `changes` are settings of `search` that may change."""
    return search(on_trial=on_trial, on_step=on_step, **settings_to_resume(study, **changes))


def random_settings(study: Results, count: object, changes: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of a search that trains `count` random configs as the study trains those of its largest budget."""
    trials = values.integer("random_samples", count, 1, MAX_TRIALS // 2)
    if "method" in changes:
        raise ConfigError("--random-samples draws at random, and takes no --method. Leave one out.")
    settings = settings_to_resume(study.folder, **changes, method="random")
    space = study.space
    if isinstance(space, GeneratorSpace):
        space = space.without_starts(space.seed)
    dropped = {"start_from", "repeats", "baselines", "prune", "total_epochs", "max_hours", *vars(MethodSettings())}
    if SEARCHABLE.keys() & space.domain.keys.keys():  # The defaults of the others follow what is searched.
        dropped |= SEARCHABLE.keys() - {"recipe", *(study.manifest.chosen or SEARCHABLE)}
    return {key: value for key, value in settings.items() if key not in dropped} | {
        "output": values.as_typed(random_folder(study), study.path),
        "space": space,
        "budgets": study.budgets[-1:],
        "trials": trials + len(space.starts()),
        "plugins": [*study.manifest.plugin_paths(study.folder), *values.items(changes.get("plugins", ()))],
    }
