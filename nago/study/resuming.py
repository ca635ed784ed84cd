"""Go on with a study from its folder alone."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from nago.core import values
from nago.core.errors import ConfigError
from nago.data.dataset import HELD_OUT, OFFICIAL
from nago.engines.dispatch import TLS_KEYS
from nago.methods.base import ENCODER
from nago.search_spaces.spaces import GeneratorSpace
from nago.settings import (
    SEARCH,
    SEARCHABLE,
    BudgetSettings,
    CommonSettings,
    DataSettings,
    EngineSettings,
    Execution,
    FileSettings,
    MethodSettings,
    SearchOptions,
    SearchSettings,
    SpaceSettings,
    StopSettings,
)
from nago.settings.search import MAX_TRIALS, merged_limits
from nago.study.comparison import random_folder
from nago.study.driver import OnTrial, run_search
from nago.study.latency import CUSTOM_FUNCTION
from nago.study.manifest import Manifest, load_plugins
from nago.study.results import Results
from nago.study.study import Study
from nago.study.tasks import OnStep
from nago.train.run import follow, older_splits

_CODE = ("method", "loss", "transform", "latency")
"""The settings that may be Python objects, which a study's folder cannot hold."""


def stored_options(folder: Path, manifest: Manifest) -> SearchOptions:
    """What a study of real training was last run with, apart from its method and any code of the user's."""
    stored = manifest.settings
    searched = manifest.search_space.domain.keys
    engine = {key: follow(value, folder) if key in TLS_KEYS else value for key, value in manifest.engine.items()}
    return SearchOptions(
        common=CommonSettings(output=folder, seed=stored.seed),
        data=DataSettings(
            dataset=follow(manifest.dataset, folder),
            data_dir=follow(manifest.data_dir, folder),  # type: ignore[arg-type]
            split=stored.split if stored.split in (OFFICIAL, HELD_OUT) else None,
            image_size=stored.shape["image_size"],
            train_size=stored.train_size,
            val_size=stored.val_size,
            avoid_seed=stored.avoid_seed,
            splits_of=older_splits(folder, stored.data_version).get("splits_of"),
        ),
        reading=FileSettings.among({"target": stored.target, **manifest.reading}),
        space=SpaceSettings(space=manifest.search_space),
        search=SearchSettings(
            objectives=tuple(stored.objectives),
            directions=tuple(stored.directions),
            limits=manifest.limits,
            repeats=stored.repeats,
            start_from=tuple(stored.start_from),
            signals=stored.signals,
            baselines=tuple(manifest.baselines),
            prune=manifest.execution.get("prune", False),
            latency=None if stored.latency == CUSTOM_FUNCTION else stored.latency,
            keep_checkpoints=manifest.execution.get("keep_checkpoints", False),
        ),
        budgets=BudgetSettings(budgets=stored.budgets),
        stop=StopSettings.among({} if manifest.stop_is_default else manifest.stop),
        method=replace(
            MethodSettings.among(stored.options), encoder=stored.options.get("encoder") and folder / ENCODER
        ),
        recipe={key: getattr(stored.recipe, key) for key in SEARCHABLE if key not in searched},
        execution=Execution.among(manifest.execution),
        engine=EngineSettings.among(engine),
    )


def options_to_resume(study: str | os.PathLike[str], **changes: Any) -> SearchOptions:
    """The options that resume a study of real training, with `changes` to those that may change."""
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
    options = stored_options(folder, manifest)
    if "engine" in changes and not values.find(changes["engine"], [manifest.engine.get("engine", "")]):
        options = replace(options, engine=EngineSettings())
    options = options.changed(changes)
    search = replace(
        options.search,
        method=options.search.method or manifest.method(folder).name,
        limits=merged_limits(manifest.limits, changes.get("limits")),
        baselines=tuple(dict.fromkeys([*manifest.baselines, *options.search.baselines])),
    )
    return replace(options, search=search, typed_output=study)


def resume(
    study: str | os.PathLike[str], *, on_trial: OnTrial | None = None, on_step: OnStep | None = None, **changes: Any
) -> Study:
    """Go on with a study from its folder alone, as it last ran. `changes` are settings of `search` that may change."""
    return run_search(options_to_resume(study, **changes), on_trial=on_trial, on_step=on_step)


def random_options(study: Results, count: object, changes: Mapping[str, Any]) -> SearchOptions:
    """Those of a search that trains `count` random configs as the study trains those of its largest budget."""
    trials = values.integer("random_samples", count, 1, MAX_TRIALS // 2)
    if "method" in changes:
        raise ConfigError("--random-samples draws at random, and takes no --method. Leave one out.")
    options = options_to_resume(study.folder, **changes, method="random")
    space = study.space
    if isinstance(space, GeneratorSpace):
        space = space.without_starts(space.seed)
    recipe = options.recipe
    if SEARCHABLE.keys() & space.domain.keys.keys():  # The defaults of the others follow what is searched.
        recipe = {key: recipe[key] for key in recipe if key == "recipe" or key in (study.manifest.chosen or SEARCHABLE)}
    plugins = *study.manifest.plugin_paths(study.folder), *options.common.plugins
    return replace(
        options,
        common=replace(options.common, output=random_folder(study), plugins=plugins),
        space=SpaceSettings(space=space),
        search=replace(options.search, start_from=(), repeats=1, baselines=(), prune=False, signals=None),
        budgets=BudgetSettings(budgets=study.budgets[-1:]),
        stop=StopSettings(trials=trials + len(space.starts())),
        method=MethodSettings(),
        recipe=recipe,
        typed_output=values.as_typed(random_folder(study), study.path),
    )
