"""The further trainings that a report asks for. They lie within the study, where the next report finds them."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from nago import targets, values
from nago.errors import ConfigError
from nago.methods import REGISTRY
from nago.reporting.commands import call
from nago.reporting.units import COSTS
from nago.search_spaces import GeneratorSpace
from nago.settings import SEARCHABLE, MethodSettings, OwnCode
from nago.settings.search import MAX_TRIALS
from nago.study.results import Results
from nago.train.run import MANIFEST, Run, follow

RANDOM_SAMPLES, FRESH_SAMPLES = 8, 3
_CHECKS = "checks"
_ALIKE = (
    "dataset",
    "split",
    "seed",
    "shape",
    "train_size",
    "val_size",
    "avoid_seed",
    "objectives",
    "directions",
    "recipe",
)


def _random_folder(study: Results) -> Path:
    return study.folder.resolve() / _CHECKS / "random"


def _fresh_folder(study: Results, trial: int) -> Path:
    return study.folder.resolve() / _CHECKS / f"trial-{trial}"


def obstacle(study: Results) -> str | None:
    """Why no command can train as the study did, if none can."""
    from nago.searching.latency import OWN_FUNCTION

    manifest = study.manifest
    if not manifest.trains:
        return "its trials call a task of your own"
    if not manifest.dataset:
        return "it trained on arrays from Python"
    metrics = {*COSTS, *targets.named(manifest.settings.get("target")).validation_metrics}
    has_own_metrics = not metrics.issuperset([*study.objectives, *manifest.limits])
    has_own_timer = manifest.settings.get("latency") == OWN_FUNCTION
    if has_own_metrics or has_own_timer or manifest.settings.keys() & vars(OwnCode()).keys():
        return "it ran with a function of your own"
    places = (follow(reference, study.folder) for reference in (manifest.dataset, manifest.data_dir))
    if gone := [place for place in places if isinstance(place, Path) and not place.exists()]:
        return f"its data are no longer at {gone[0]}"
    return None


def resume_command(study: Results, **changes: object) -> str | None:
    """None for a study that only Python can resume."""
    has_method = study.manifest.plugins or study.manifest.settings["method"] in REGISTRY.names()
    return call("search", study.folder.resolve(), **changes) if has_method and not obstacle(study) else None


def random_command(study: Results) -> str | None:
    return None if obstacle(study) else call("search", study.folder.resolve(), random_samples=RANDOM_SAMPLES)


def fresh_command(study: Results, trial: int) -> str | None:
    if obstacle(study):
        return None
    like_trials = {"epochs": study.trial(trial).budget, "train_size": study.manifest.settings["train_size"]}
    words = "train", study.folder.resolve(), "--trial", trial, "-n", FRESH_SAMPLES
    return call(*words, **like_trials, output=_fresh_folder(study, trial))


def random_settings(study: Results, count: object, changes: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of a search that trains `count` random configs as the study trains those of its largest budget."""
    from nago.searching.launch import stored_settings

    trials = values.integer("random_samples", count, 1, MAX_TRIALS // 2)
    if "method" in changes:
        raise ConfigError("--random-samples draws at random, and takes no --method. Leave one out.")
    settings = stored_settings(study.folder, **changes, method="random")
    space = study.space
    if isinstance(space, GeneratorSpace):
        record = {**space.record, "generators": replace(space.blueprint, starts=()).to_dict()}
        space = GeneratorSpace(record, space.shape, space.seed)
    dropped = {"start_from", "repeats", "baselines", "prune", "total_epochs", "max_hours", *vars(MethodSettings())}
    if SEARCHABLE.keys() & space.domain.keys.keys():  # The defaults of the others follow what is searched.
        dropped |= SEARCHABLE.keys() - {"recipe", *(study.manifest.chosen or SEARCHABLE)}
    return {key: value for key, value in settings.items() if key not in dropped} | {
        "output": values.as_typed(_random_folder(study), study.path),
        "space": space,
        "budgets": study.budgets[-1:],
        "trials": trials + len(space.starts()),
        "plugins": [*study.manifest.plugin_paths(study.folder), *values.items(changes.get("plugins", ()))],
    }


def random_study(study: Results) -> Results | None:
    """What `random_command` has made, unless the study has begun afresh with other settings since."""
    with contextlib.suppress(ConfigError):
        found = Results(_random_folder(study))
        if all(found.manifest.settings.get(key) == study.manifest.settings.get(key) for key in _ALIKE):
            return found
    return None


def fresh_results(study: Results, trial: int) -> list[dict[str, Any]]:
    """The results of those runs of `fresh_command` that have finished."""
    with contextlib.suppress(ConfigError):
        runs = (Run(path.parent) for path in sorted(_fresh_folder(study, trial).glob(f"*/{MANIFEST}")))
        return [result for run in runs if (result := run.metrics()["result"])]
    return []
