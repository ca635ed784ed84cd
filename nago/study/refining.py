"""Look for a better single network, from a study's winner or from an architecture."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from nago.architecture.network import Architecture
from nago.core import values
from nago.core.errors import ConfigError
from nago.generators.edits import parameter_limit
from nago.generators.plugins import generator_from_dict, load_plugin
from nago.methods.schedules import Rounds
from nago.search_spaces.networks import GeneratedNetworks
from nago.settings import REFINE, SEARCH, BudgetSettings, CommonSettings, MethodSettings, RefineSettings, SearchSettings
from nago.settings.search import USUAL_EPOCHS, merged_limits
from nago.study.driver import OnTrial, search
from nago.study.journal import holds_work
from nago.study.manifest import STUDY_FILE, Manifest
from nago.study.results import Results
from nago.study.study import Study
from nago.study.tasks import OnStep
from nago.train.inheritance import chosen_before, parent_run, with_data_of
from nago.train.run import ARCHITECTURE
from nago.train.spec import DataSpec

if TYPE_CHECKING:
    from nago.settings.keywords import RefineKeywords

Start = Architecture | Results | str | os.PathLike[str]


@REFINE.document
def refine(
    start: Start,
    *,
    on_trial: OnTrial | None = None,
    on_step: OnStep | None = None,
    **settings: Unpack["RefineKeywords"],
) -> Study:
    """Run a study whose trials are single networks, or resume the one in `output`. See `best_architecture`.

    From a study, the networks are a `pool` of samples of its best generator, or of that of `trial`. From an
    architecture, they are its edits. Each trial trains for `epochs`.
    """
    return search(on_trial=on_trial, on_step=on_step, **refine_settings(start, **settings))


def refine_settings(start: Start, **given: Any) -> dict[str, Any]:
    """The settings of `search` that `refine` stands for."""
    if foreign := [key for key in given if values.find(key, SEARCH.settings) and not values.find(key, REFINE.settings)]:
        raise ConfigError(f"{foreign[0]} has no effect, as it is no setting of a refinement. epochs sets the budget.")
    given = REFINE.named(given)
    own = RefineSettings.among(given)
    common = CommonSettings.among(given)
    settings = {key: value for key, value in given.items() if key not in vars(own)}
    max_params = settings.pop("max_params", None)
    for plugin in common.plugins:
        load_plugin(plugin)

    source: Any = _open(start)
    if isinstance(source, Results):
        if common.output and common.output.resolve() == source.folder.resolve():
            raise ConfigError(f"{source.folder} cannot hold its own refinement. Choose another --output.")
        settings = _inherited(source, own, settings)
        settings["plugins"] = [*source.manifest.plugin_paths(source.folder), *common.plugins]
        source.load_plugins()
        source = source.space.origin(source.picked(own.trial).config)
    elif own.trial is not None:
        raise ConfigError("trial can only choose a generator of a study. Leave it out, or give a study.")
    else:
        settings = _as_its_run(start, settings) | ({"max_epochs": own.epochs} if own.epochs else {})

    settings.setdefault("method", _default_method(settings, common.output))
    if values.find(settings["method"], ["morph"]):
        settings = _in_rounds(settings)

    record: dict[str, Any] = {"pool": own.pool, "seed": common.seed}
    if isinstance(source, Architecture):
        settings.setdefault("image_size", source.image_size)
        record |= {"architecture": source.to_dict(), "max_params": parameter_limit(source, max_params)}
    else:
        generator = generator_from_dict(source.to_dict() | ({"max_params": max_params} if max_params else {})).to_dict()
        shape = DataSpec.of(settings, common.seed).describe().shape
        record |= {"generator": generator, "shape": shape, "max_params": generator["max_params"]}
    return settings | {"space": GeneratedNetworks.new(record)}


def _as_its_run(start: Start, given: dict[str, Any]) -> dict[str, Any]:
    """For the network of a run: its data, and what was chosen for it. A refinement that has begun has its own."""
    output = CommonSettings.among(given).output
    if not (run := parent_run([start], {})):
        return given
    if output and (output / STUDY_FILE).is_file():
        begun = Results(output)
        return (begun.manifest.chosen or {}) | begun.data_settings(**given) | given
    settings = with_data_of(run, given)
    return chosen_before(run, DataSpec.of(settings, seed=0, for_search=True).whole, settings) | settings


def _default_method(settings: dict[str, Any], output: Path | None) -> str:
    """That of a refinement which has begun. Or else morph, unless a setting is one that only delta-nas takes."""
    if output and (output / STUDY_FILE).is_file() and holds_work(output, retry_failed=True):
        return Manifest.read(output).settings.method
    search = SearchSettings.among(settings)
    is_too_short = (BudgetSettings.among(settings).max_epochs or USUAL_EPOCHS) < 2
    return (
        "delta-nas"
        if MethodSettings.among(settings).given() or search.repeats > 1 or search.prune or is_too_short
        else "morph"
    )


def _in_rounds(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings of a refinement by morph, which has a short budget beside the full one."""
    if SearchSettings.among(settings).repeats > 1:
        raise ConfigError("repeats has no effect with morph, which pools the results of like edits. Remove it.")
    budgets = Rounds.budgets(BudgetSettings.among(settings).max_epochs or USUAL_EPOCHS)
    return {key: value for key, value in settings.items() if key != "max_epochs"} | {"budgets": budgets}


def _open(start: Start) -> Architecture | Results:
    if isinstance(start, Architecture | Results):
        return start
    path = values.path("The architecture or study", start)
    if (path / STUDY_FILE).is_file():
        return Results(path)
    if path.is_dir() and not (path / ARCHITECTURE).is_file():
        raise ConfigError(f"{path} is neither a study nor a run. Give one of those, or an architecture's .json file.")
    return Architecture.load(path / ARCHITECTURE if path.is_dir() else path)


def _inherited(study: Results, own: RefineSettings, given: dict[str, Any]) -> dict[str, Any]:
    """A refinement trains as the study did, within its limits. On the study's own data it keeps its subset too."""
    settings = study.training_settings(own.trial, epochs=own.epochs or study.budgets[-1], **given)
    settings["max_epochs"] = settings.pop("epochs")
    manifest = study.manifest
    kept = ["train_size", "val_size", *(["batch_size"] if manifest.chosen is None else [])]
    is_own = study.is_own_data({key: settings.get(key) for key in ("dataset", "data_dir")})
    limits = merged_limits(manifest.limits, settings.get("limits"))
    stored = manifest.settings.to_dict()
    return {key: stored[key] for key in kept if is_own} | settings | ({"limits": limits} if limits else {})
