"""The settings of a study as they are stored."""

import shutil
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from nago import files
from nago.architecture import Architecture
from nago.errors import ConfigError
from nago.generators.plugins import load_plugin, plugin_file
from nago.search_spaces import Blueprint
from nago.trial import Trial, from_json, to_json

if TYPE_CHECKING:
    from nago.refinement.own import OwnNetworks
    from nago.search_spaces.space import SearchSpace

VERSION = 1
MANIFEST = "study.json"
_PLUGINS = "plugins"


@dataclass(frozen=True)
class Manifest:
    """`settings` and `space` decide the results and never change. The others may, each time the study resumes.

    `space` has the key "generators" for a Blueprint, "networks" for a refinement, or "configspace" for a user's own
    space. `stop` holds the limits on the search's length, and `limits` those on a network's costs.
    """

    settings: dict[str, Any]
    space: dict[str, Any]
    stop: dict[str, float]
    limits: dict[str, float]
    plugins: list[str]
    dataset: dict[str, str] | None
    data_dir: dict[str, str] | None
    dataset_name: str | None = None
    engine: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / MANIFEST
        if not path.is_file():
            raise ConfigError(f"{folder} is not a study: it has no {MANIFEST}. Give the --output of nago search.")
        with files.intact(path):
            manifest = cls(**files.unstamp(from_json(files.read_json(path)), "study", VERSION, path))
            for key in "method", "objectives", "budgets", "seed", "shape", "task", "repeats", "start_from":
                manifest.frozen()[key]
        return manifest

    def write(self, folder: Path) -> None:
        files.write_json(folder / MANIFEST, files.stamp("study", VERSION) | to_json(asdict(self)))

    @cached_property
    def blueprint(self) -> Blueprint | None:
        return Blueprint.from_dict(self.space["generators"]) if "generators" in self.space else None

    @property
    def refines(self) -> bool:
        """Whether its configs are single networks of our own."""
        return "networks" in self.space

    @cached_property
    def networks(self) -> "OwnNetworks":
        from nago.refinement.own import OwnNetworks

        return OwnNetworks(self.space["networks"])

    def search_space(self) -> "SearchSpace":
        from nago.search_spaces.space import SearchSpace

        if self.blueprint:
            return SearchSpace.of_generators(self.blueprint)
        return self.networks if self.refines else SearchSpace.from_dict(self.space["configspace"])

    def architecture(self, trial: Trial) -> Architecture:
        """The network that a trial trains."""
        if self.blueprint:
            return self.blueprint.generator(trial.config).sample(trial.seed, **self.settings["shape"])
        return self.networks.architecture(trial.config)

    def frozen(self) -> dict[str, Any]:
        """All that may not change, flat and under the names that users know."""
        if self.refines:
            return self.settings | dict(self.space["networks"])
        if not self.blueprint:
            return self.settings | {"space": self.space["configspace"]}
        fixed = {"space": self.blueprint.name} | dict(self.blueprint.fixed)
        fixed |= {slot: ",".join(options) for slot, options in self.blueprint.slots.items()}
        spans = {key: list(span.choices or (span.low, span.high)) for key, span in self.blueprint.ranges.items()}
        return self.settings | fixed | spans

    def load_plugins(self, folder: Path) -> None:
        """Runs the code of the study's plug-ins. Only sampling and resuming call this."""
        for plugin in self.plugins:
            load_plugin(folder / plugin if plugin.endswith(".py") else plugin)


def keep_plugins(folder: Path, plugins: Sequence[str]) -> list[str]:
    """Copy plug-in files into the study, so that it can be moved. Returns how the manifest names each plug-in."""
    names = []
    for number, plugin in enumerate(plugins):
        if source := plugin_file(plugin):
            plugin = f"{_PLUGINS}/{number}_{source.name}"
            with files.replacing(folder / plugin) as partial:
                shutil.copyfile(source, partial)
        names.append(plugin)
    return names
