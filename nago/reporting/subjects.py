"""A study or a trained run as a report speaks of it. Nothing here loads PyTorch or the data."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from nago import targets
from nago.architecture.network import Architecture, architecture_costs, counted_costs
from nago.core import sizes, values
from nago.core.errors import ConfigError, printable
from nago.core.trial import Trial, samples_of
from nago.core.values import command_line
from nago.engines.driver import is_in_use
from nago.models.pretrained import PRETRAINED
from nago.models.spec import BASELINE
from nago.reporting import units
from nago.reporting.parts import Cell, Series
from nago.reporting.units import Unit
from nago.study.manifest import STUDY_FILE, StudySettings
from nago.study.results import Results
from nago.study.statistics import deviation
from nago.targets import Target, named
from nago.train.run import ARCHITECTURE, RUN_FILE, SUMMARY, FrozenSettings, Run, RunManifest, RunMetrics


def label(value: object) -> str:
    """A config's value for people to read."""
    return printable(value) if value is None or isinstance(value, tuple | list) else values.text(value)


@dataclass(frozen=True)
class Subject:
    """One that `has_rivals` shares its page with others. `at_own_cost`, its results are single trained networks."""

    study: Results
    name: str
    colour: int
    has_rivals: bool = False
    at_own_cost: bool = False

    @property
    def trains(self) -> bool:
        return self.study.manifest.trains

    def effort(self, budget: int) -> str:
        return units.counted(budget, "epoch") if self.trains else f"a budget of {budget:,}"

    def named(self, text: str) -> str:
        return f"{self.name}: {text}" if self.has_rivals else text

    @property
    def objective(self) -> str:
        return self.study.objectives[0]

    @property
    def maximized(self) -> bool:
        return self.study.goal.is_maximized(self.objective)

    @property
    def settings(self) -> StudySettings:
        return self.study.manifest.settings

    @property
    def target(self) -> Target:
        return named(self.settings.target)

    @property
    def inputs(self) -> str:
        """The word for one of its data's inputs."""
        return "signal" if sizes.is_signal(self.study.space.shape.get("image_size", 0)) else "image"

    @property
    def searches_generators(self) -> bool:
        """If so, a config's counted costs are means over its samples."""
        return bool(self.study.space.costs) and self.study.space.has_settings

    @property
    def kind(self) -> str:
        """The word for one of its configs."""
        if not self.study.space.costs:
            return "config"
        return "generator" if self.searches_generators else "network"

    @cached_property
    def folder(self) -> Path:
        """For commands, which must work from anywhere."""
        return self.study.folder.resolve()

    @cached_property
    def state(self) -> str:
        if self.study.is_finished:
            return "finished"
        return "running" if is_in_use(self.study.folder) else "stopped"

    @cached_property
    def scores(self) -> dict[int, list[Trial]]:
        """Those of trials that trained from scratch. No others can be compared."""
        return self.study.scores(from_scratch=True)

    @cached_property
    def ranking(self) -> list[Trial]:
        return self.study.ranking()

    def is_mean(self, metric: str) -> bool:
        return self.searches_generators and not self.at_own_cost and metric in self.study.space.costs

    def plain_unit(self, metric: str) -> Unit:
        """A metric of a user's own task has no unit that we know, whatever its name."""
        is_timed = metric == "latency" and self.settings.latency
        if self.study.manifest.trains or metric in self.study.space.costs or is_timed:
            return units.of_training(metric, self.target)
        return Unit(metric)

    def unit(self, metric: str | None = None) -> Unit:
        """That of a config's metric, by default of the first objective."""
        metric = metric or self.objective
        unit = self.plain_unit(metric)
        return unit.named(f"mean {unit.name}") if self.is_mean(metric) else unit

    def values(self, trials: Sequence[Trial], metric: str | None = None) -> list[float]:
        return [float(trial.metrics[metric or self.objective]) for trial in trials]

    def losses(self, trials: Sequence[Trial], metric: str | None = None) -> list[float]:
        """Like `values`, but lower is better."""
        sign = self.study.goal.sign(metric or self.objective)
        return [sign * value for value in self.values(trials, metric)]

    def samples(self, score: Trial) -> list[float]:
        return [float(sample[self.objective]) for sample in samples_of(score)]

    def best_first(self, trials: Sequence[Trial]) -> list[Trial]:
        return sorted(trials, key=lambda trial: trial.metrics[self.objective], reverse=self.maximized)

    def series(self, x: Sequence[Any], y: Sequence[Any], style: Any, trials: Sequence[Trial] = ()) -> Series:
        notes = [self.named(f"trial {trial.id}, budget {trial.budget}") for trial in trials]
        return Series(self.name, x, y, style, self.colour, notes)

    def row(self, score: Trial, metrics: Sequence[str]) -> dict[str, Any]:
        """A result with its spread, its config, and the commands that give its networks."""
        found = self.samples(score)
        row: dict[str, Any] = {"study": self.name, "trial": score.id, "budget": score.budget, "samples": len(found)}
        row |= {name: Cell.of(score.metrics[name], self.unit(name)) for name in metrics}
        spread = deviation([found]) if len(found) > 1 else None
        row["sd of the samples"] = None if spread is None else Cell(spread, self.unit().gap(spread))
        row |= self.study.space.describe(score.config)
        return row | self._networks(score, metrics) if self.study.space.costs else row

    def commands(self, trial: int) -> dict[str, str]:
        """By what they give. Each writes to a place of its own, so that any of them can follow any other."""
        place = self.folder / "samples" / f"trial-{trial}"
        fresh = command_line("sample", self.folder, trial=trial, output=place / "fresh")
        if not self.searches_generators:
            return {"its network": fresh}
        own = command_line("sample", self.folder, "--trial", trial, "--trained", output=place / "trained.json")
        return {"the trained network": own, "a fresh sample": fresh} if self.trains else {"a fresh sample": fresh}

    def own_costs(self, trial: Trial) -> dict[str, float]:
        """Those of the network that it trained. Raises ConfigError if that needs a plug-in."""
        costs = counted_costs(self.study.architecture(trial.id))
        return {name: costs[name] for name in self.study.space.costs if name in costs}

    def _networks(self, score: Trial, metrics: Sequence[str]) -> dict[str, Any]:
        columns: dict[str, Any] = {}
        with contextlib.suppress(ConfigError):
            for name in filter(self.is_mean, metrics) if self.trains else ():
                unit = self.plain_unit(name)
                own = self.own_costs(score).get(name)
                columns[f"trained {name}"] = Cell.of(own, unit.named(f"trained network's {unit.name}"))
        for what, command in self.commands(score.id).items():
            columns["trained command" if "trained" in what else "command"] = Cell(command, command, what)
        return columns


def short_names(folders: Sequence[Path]) -> list[str]:
    """For each, as much of its path as tells it from the others."""
    paths = [os.path.abspath(folder) for folder in folders]
    shared = os.path.commonpath([os.path.dirname(path) for path in paths])
    return [os.path.relpath(path, shared) for path in paths]


def by_objective(subjects: Sequence[Subject]) -> dict[tuple[Unit, bool], list[Subject]]:
    """The studies that have a result, by their objective and whether it is maximised. Each group can share a plot."""
    groups: dict[tuple[Unit, bool], list[Subject]] = {}
    for subject in subjects:
        if subject.scores:
            groups.setdefault((subject.unit(), subject.maximized), []).append(subject)
    return groups


def differences(subjects: Sequence[Subject]) -> list[str]:
    """What keeps the studies' results from being compared, each with every study's value."""
    traits = {
        "data set": [one.study.manifest.dataset_name or "none" for one in subjects],
        "largest budget": [one.effort(one.study.budgets[-1]) for one in subjects],
        "number of training images": [values.text(one.settings.train_size or "none") for one in subjects],
        "number of validation images": [values.text(one.settings.val_size or "none") for one in subjects],
        "recipe": [one.settings.recipe.recipe if one.settings.recipe else "none" for one in subjects],
    }
    found = []
    for trait, shown in traits.items():
        if len(set(shown)) > 1:
            each = ", ".join(f"{one.name}: {text}" for one, text in zip(subjects, shown, strict=True))
            found.append(f"their {trait} ({each})")
    contents = {str(one.settings.dataset) for one in subjects if one.study.manifest.trains}
    if len(set(traits["data set"])) == 1 and len(contents) > 1:
        found.append(f"the content of their data set {traits['data set'][0]}")
    return found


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
        return "signal" if sizes.is_signal(self.image_size or 0) else "recording" if self.manifest.is_sound else "image"

    @property
    def is_baseline(self) -> bool:
        return str(self.settings.model).startswith((BASELINE, PRETRAINED))

    @property
    def network(self) -> str:
        """Words for what was trained."""
        if self.manifest.pretrained:
            return f"{'' if self.settings.model else 'a sampled network on '}the pretrained {self.manifest.pretrained}"
        if not (model := self.settings.model):
            return "a sampled network"
        return f"the {model}" if self.is_baseline else f"a module of your own, {model.split()[0]},"

    @cached_property
    def costs(self) -> dict[str, float]:
        """`params` and `flops`, where they are known."""
        found = vars(architecture_costs(self.architecture)) if self.architecture else self.result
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
    if not runs_in(folder) and not (folder / STUDY_FILE).is_file():
        raise ConfigError(
            f"{folder} is not a study or a run: it has no {STUDY_FILE} and no {RUN_FILE}. Give the --output of "
            "nago search, train or auto."
        )


def runs_in(folder: Path) -> Sequence[Run]:
    """The run in a folder, or all that `nago train` has begun there. Other folders have none."""
    if (folder / SUMMARY).is_file():
        return [Run(path.parent) for path in sorted(folder.glob(f"*/{RUN_FILE}"))]
    return [Run(folder)] if Run(folder).exists else []
