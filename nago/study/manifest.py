"""A study's stored settings and baselines, and what further work takes over from them.

Baselines' results lie apart from the journal, so no search method hears of them.
"""

import hashlib
import logging
import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from nago.core import files, migrations
from nago.core.errors import ConfigError
from nago.core.trial import Config, Objectives, Trial, config_key, from_json, to_json
from nago.generators.plugins import load_plugin, plugin_file
from nago.methods.registry import REGISTRY, Method, find_method
from nago.search_spaces.on_trunk import TrunkSpace
from nago.search_spaces.spaces import CustomSpace, GeneratorSpace, SingleNetworks, Space
from nago.settings import SEARCHABLE, CustomCode, MethodSettings, Recipe
from nago.settings.recipe import OF_THE_OPTIMIZER, optimizer_of

VERSION = 3
STUDY_FILE = "study.json"
TRAINING, CUSTOM_TASK = "training", "your own"
DEFAULT_STOP: dict[str, float] = {"trials": 100}
_PLUGINS = "plugins"
_SPACES = (TrunkSpace, GeneratorSpace, SingleNetworks, CustomSpace)
log = logging.getLogger(__name__)
BASELINES_VERSION = 1
BASELINES = "baselines"
_RESULTS = "results.json"


@dataclass(frozen=True, kw_only=True)
class StudySettings:
    """All that decides a study's results, apart from its space. The fields from `train_size` on are for training.

    `options` are the method's own settings. `recipe` is that of a trial at the largest budget, `code` names the user's
    loss and transform, and `dataset` is a hash of the inputs. A `target` of None is a class.
    """

    method: str
    objectives: list[str]
    directions: list[str]
    budgets: list[int]
    seed: int
    task: str
    shape: dict[str, Any]
    target: str | None = None
    repeats: int
    start_from: list[Config]
    options: dict[str, Any] = field(default_factory=dict)
    latency: str | None = None
    signals: str | None = None
    train_size: int | None = None
    val_size: int | None = None
    avoid_seed: int | None = None
    recipe: Recipe | None = None
    code: dict[str, str] = field(default_factory=dict)
    dataset: str | None = None
    split: str | None = None
    data_version: int | None = None

    def to_dict(self) -> dict[str, Any]:
        """Flat, under the names that users know, and without what is not set."""
        recipe = {key: getattr(self.recipe, key) for key in SEARCHABLE} if self.recipe else {}
        groups: dict[str, dict[str, Any]] = {"options": self.options, "recipe": recipe, "code": self.code}
        record: dict[str, Any] = {}
        for key, value in vars(self).items():
            record |= groups.get(key, {} if value is None else {key: value})
        return record

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> Self:
        rest = dict(record)
        options = {key: rest.pop(key) for key in vars(MethodSettings()) if key in rest}
        code = {key: rest.pop(key) for key in vars(CustomCode()) if key in rest}
        recipe = None
        if rest["task"] == TRAINING:
            recipe = Recipe(rest["budgets"][-1], **{key: rest.pop(key) for key in SEARCHABLE})
        return cls(options=options, code=code, recipe=recipe, **rest)


@dataclass
class Manifest:
    """The content of study.json. `settings` and `space` decide the results; the rest may change on resuming.

    `stop` holds the limits on the search's length, and `limits` those on a network's costs. `chosen` has the settings
    of the recipe that the user gave, and is None in a study that version 1 began. `reading` has the layout, the target
    and the columns that the data file was read with.
    """

    settings: StudySettings
    space: dict[str, Any]
    stop: dict[str, float]
    limits: dict[str, float]
    plugins: list[str] = field(default_factory=list)
    dataset: dict[str, str] | None = None
    data_dir: dict[str, str] | None = None
    dataset_name: str | None = None
    engine: dict[str, Any] = field(default_factory=dict)
    execution: dict[str, Any] = field(default_factory=dict)
    chosen: dict[str, Any] | None = None
    stop_is_default: bool = False
    baselines: list[str] = field(default_factory=list)
    reading: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / STUDY_FILE
        if not path.is_file():
            raise ConfigError(f"{folder} is not a study: it has no {STUDY_FILE}. Give the --output of nago search.")
        with files.intact(path):
            stored = from_json(files.read_json(path))
            record = files.unstamp(stored, "study", VERSION, path)
            record = migrations.study(record) if stored["version"] < VERSION else record
            manifest = cls(StudySettings.from_dict(record.pop("settings")), **record)
            manifest.frozen()  # A damaged space shows here.
        return manifest

    def write(self, folder: Path) -> None:
        record = asdict(self) | {"settings": self.settings.to_dict()}
        files.write_json(folder / STUDY_FILE, files.stamp("study", VERSION) | to_json(record))

    @property
    def trains(self) -> bool:
        """Whether its trials train networks, and do not call a function."""
        return self.settings.task == TRAINING

    @property
    def recipe(self) -> Recipe:
        """That of a study which trains."""
        assert self.settings.recipe
        return self.settings.recipe

    @cached_property
    def goal(self) -> Objectives:
        return Objectives(tuple(self.settings.objectives), tuple(self.settings.directions))

    @cached_property
    def search_space(self) -> Space:
        kind = next(kind for kind in _SPACES if kind.key in self.space)
        return kind(self.space, self.settings.shape, self.settings.seed)

    def method(self, folder: Path) -> Method:
        """The stored method, once the study's plug-ins are loaded."""
        name = self.settings.method
        if name not in REGISTRY.names():
            raise ConfigError(
                f"{folder} was started from Python with the method {name}. To go on, pass that class as method to "
                "nago.resume or nago.search. A class in a --plugin file with @nago.register_method needs neither."
            )
        return find_method(name)

    def plugin_paths(self, folder: Path) -> list[str]:
        return [str(folder / name) if name.endswith(".py") else name for name in self.plugins]

    def frozen(self) -> dict[str, Any]:
        """All that may not change, under the names that users know."""
        return self.settings.to_dict() | self.search_space.settings()

    @cached_property
    def digest(self) -> str:
        """A hash of all that may not change."""
        return hashlib.sha256(config_key(self.frozen()).encode()).hexdigest()

    def key(self, trial: Trial) -> str:
        """A hash of all that the result of `trial` depends on."""
        return hashlib.sha256(
            f"{self.digest} {config_key(trial.config)} {trial.budget} {trial.seed}".encode()
        ).hexdigest()


def _kept(plugins: Sequence[str], stored: Manifest | None) -> list[str]:
    """The study's plug-ins, less those for which `plugins` has a file of the same name."""
    given = {source.name if (source := plugin_file(plugin)) else str(plugin) for plugin in plugins}
    return [name for name in (stored.plugins if stored else []) if _file_name(name) not in given]


def _file_name(name: str) -> str:
    return name.partition("_")[2] if name.endswith(".py") else name


def load_plugins(plugins: Sequence[str], stored: Manifest | None, folder: Path | None) -> None:
    """Run the code of the study's plug-ins, and of `plugins`. Only sampling and resuming call this."""
    for name in _kept(plugins, stored):
        load_plugin(folder / name if folder and name.endswith(".py") else name)
    for plugin in plugins:
        load_plugin(plugin)


def keep_plugins(folder: Path, plugins: Sequence[str], stored: Manifest | None) -> list[str]:
    """Copy plug-in files into the study, so that it can be moved. Returns how the manifest names all of them."""
    names = _kept(plugins, stored)
    for plugin in plugins:
        name = os.fspath(plugin)
        if source := plugin_file(plugin):
            name = f"{_PLUGINS}/{len(names)}_{source.name}"
            with files.replacing(folder / name) as partial:
                shutil.copyfile(source, partial)
        names.append(name)
    return names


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


def baseline_folder(study: Path, name: str) -> Path:
    return study / BASELINES / name.replace("/", "-")


def read_baselines(study: Path) -> dict[str, dict[str, Any]]:
    """For each baseline that has ended: its `metrics`, or the `error` that it failed with."""
    path = study / BASELINES / _RESULTS
    if not path.exists():
        return {}
    with files.intact(path):
        stored = files.unstamp(files.read_json(path), "baselines", BASELINES_VERSION, path)["results"]
        return {name: {"metrics": dict(one["metrics"]), "error": one["error"]} for name, one in stored.items()}


def write_baseline(study: Path, name: str, metrics: dict[str, Any], error: str | None) -> None:
    results = read_baselines(study) | {name: {"metrics": metrics, "error": error}}
    files.write_json(study / BASELINES / _RESULTS, files.stamp("baselines", BASELINES_VERSION) | {"results": results})
