"""A trained run as a report speaks of it. Nothing here loads PyTorch or the data."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from nago import sizes, targets
from nago.architecture import Architecture, count_costs
from nago.engines.liveness import is_in_use
from nago.errors import ConfigError
from nago.models.spec import BASELINE
from nago.reporting import units
from nago.reporting.units import Unit
from nago.study.manifest import MANIFEST as STUDY
from nago.train.run import ARCHITECTURE, MANIFEST, SUMMARY, FrozenSettings, Run, RunManifest, RunMetrics


@dataclass(frozen=True)
class Trained:
    """A run, finished or not. `colour` tells it from others in a plot."""

    run: Run
    name: str
    colour: int = 0

    @cached_property
    def manifest(self) -> RunManifest:
        return self.run.manifest()

    @property
    def settings(self) -> FrozenSettings:
        return self.manifest.settings

    @cached_property
    def stored(self) -> RunMetrics:
        return self.run.metrics()

    @property
    def history(self) -> list[dict[str, Any]]:
        return self.stored.history

    @property
    def result(self) -> dict[str, Any]:
        """Empty until it has finished."""
        return self.stored.result or {}

    @property
    def is_tested(self) -> bool:
        """A trial of a search is only validated."""
        return "test_images" in self.result

    @property
    def test_split(self) -> str | None:
        """A hash of the images that it was tested on. A run of version 1 has none."""
        return self.run.tested_on()

    @property
    def state(self) -> str:
        if self.result:
            return "finished"
        return "running" if is_in_use(self.run.folder) else "stopped"

    @property
    def target(self) -> targets.Target:
        return targets.named(self.manifest.target)

    @cached_property
    def architecture(self) -> Architecture | None:
        """None for a baseline, a user's module, or a network whose plug-in is not loaded."""
        if not (self.run.folder / ARCHITECTURE).exists():
            return None
        try:
            return self.run.architecture()
        except ConfigError:
            return None

    @property
    def image_size(self) -> sizes.Size | None:
        if shape := self.manifest.input_shape:
            return sizes.of_shape(shape)
        return self.architecture.image_size if self.architecture else None

    @property
    def inputs(self) -> str:
        """The word for one of its data's inputs."""
        return "signal" if sizes.is_signal(self.image_size or 0) else "image"

    @property
    def is_baseline(self) -> bool:
        return str(self.settings.model).startswith(BASELINE)

    @property
    def network(self) -> str:
        """Words for what was trained."""
        if not (model := self.settings.model):
            return "a sampled network"
        return f"the {model}" if self.is_baseline else f"a module of your own, {model.split()[0]},"

    @cached_property
    def costs(self) -> dict[str, float]:
        """`params` and `flops`, where they are known."""
        found = vars(count_costs(self.architecture)) if self.architecture else self.result
        return {name: found[name] for name in ("params", "flops") if name in found}

    @property
    def size(self) -> str:
        """Its costs in words."""
        return " and ".join(f"{self.unit(name).text(cost)} {self.unit(name).name}" for name, cost in self.costs.items())

    @property
    def seconds(self) -> float:
        return float(sum(epoch["seconds"] for epoch in self.history))

    @property
    def headline(self) -> str:
        """The metric that it is judged by, once it has finished."""
        return self.target.headline if self.is_tested else "val_error"

    def unit(self, metric: str) -> Unit:
        return units.of_training(metric, self.target)


def check_folder(folder: Path) -> None:
    if not runs_in(folder) and not (folder / STUDY).is_file():
        raise ConfigError(
            f"{folder} is not a study or a run: it has no {STUDY} and no {MANIFEST}. Give the --output of nago search, "
            "train or auto."
        )


def runs_in(folder: Path) -> Sequence[Run]:
    """The run in a folder, or all that `nago train` has begun there. Other folders have none."""
    if (folder / SUMMARY).is_file():
        return [Run(path.parent) for path in sorted(folder.glob(f"*/{MANIFEST}"))]
    return [Run(folder)] if Run(folder).exists else []
