"""Read a study. This takes no lock and runs no plug-in until a generator is asked for."""

import itertools
import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from nago import seeds, values
from nago.architecture import Architecture
from nago.errors import ConfigError, SearchError
from nago.generators import Generator
from nago.optimizers.schedules import planned_budgets
from nago.study import journal
from nago.study.candidates import breach, sample_within
from nago.study.manifest import Manifest
from nago.train.run import follow
from nago.trial import State, Trial

MAX_SAMPLES = 100_000


def planned(budgets: Sequence[int], stop: Mapping[str, float]) -> list[int] | None:
    """The budget of each trial of a whole search; None if only the clock ends it."""
    if not {"trials", "total_epochs"} & stop.keys():
        return None
    plan, epochs = [], 0
    for budget in itertools.islice(planned_budgets(budgets), int(stop["trials"]) if "trials" in stop else None):
        if (epochs := epochs + budget) > stop.get("total_epochs", math.inf):
            break
        plan.append(budget)
    return plan


def sample_seeds(seed: int, index: int) -> Iterator[int]:
    """The seeds to try for one of several samples. The first makes it `generator.sample(seed + index)`."""
    yield seed + index
    yield from (seeds.derive(seed + index, "again", attempt) for attempt in itertools.count())


class Results:
    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder: Path = values.path("study", folder)
        self.manifest = Manifest.read(self.folder)
        self._reset(journal.read(self.folder / journal.JOURNAL))

    def _reset(self, events: Iterable[Trial]) -> None:
        self._trials: dict[int, Trial] = {}
        self.rejections: list[Trial] = []
        """The proposals that were turned away. `error` says why."""
        self.epochs = 0
        """The sum of all trials' budgets."""
        self.seconds = 0.0
        """The sum of all trials' costs."""
        for event in events:
            self._note(event)

    def _note(self, event: Trial) -> None:
        if event.state is State.REJECTED:
            self.rejections.append(event)
        else:
            before = self._trials.get(event.id)
            self.epochs += 0 if before else event.budget
            self.seconds += event.cost - (before.cost if before else 0)
            self._trials[event.id] = event

    @property
    def trials(self) -> list[Trial]:
        return list(self._trials.values())

    @property
    def objectives(self) -> list[str]:
        return list(self.manifest.settings["objectives"])

    @property
    def budgets(self) -> list[int]:
        return list(self.manifest.settings["budgets"])

    def trial(self, id: int) -> Trial:
        if id not in self._trials:
            raise ConfigError(f"{self.folder} has no trial {id}. nago status lists its {len(self._trials)} trials.")
        return self._trials[id]

    def trial_folder(self, id: int) -> Path:
        return self.folder / "trials" / f"{id:04d}"

    def ranking(self) -> list[Trial]:
        """The finished trials within the limits: larger budgets first, and within a budget the best first."""
        done = [t for t in self.trials if t.state is State.DONE and not breach(t.metrics, self.manifest.limits)]
        return sorted(done, key=lambda t: (-t.budget, t.metrics[self.objectives[0]], t.id))

    def best(self) -> Trial:
        """The best trial of the largest budget that has a result."""
        if not (ranking := self.ranking()):
            raise SearchError(f"{self.folder} has no finished trial within its limits yet. Let the search go on.")
        return ranking[0]

    def generator(self, trial: int) -> Generator:
        if not (blueprint := self.manifest.blueprint):
            raise ConfigError(f"{self.folder} searched a space of your own, not generators. Use study.best().config.")
        self.manifest.load_plugins(self.folder)
        return blueprint.generator(self.trial(trial).config)

    def best_generator(self) -> Generator:
        return self.generator(self.best().id)

    def data_source(self) -> tuple[str | Path | None, str | Path | None]:
        """The `dataset` and `data_dir` that the study trained on. Arrays and a task of one's own have none."""
        return follow(self.manifest.dataset, self.folder), follow(self.manifest.data_dir, self.folder)

    def sample(
        self, n: int = 1, *, seed: int = 0, trial: int | None = None, max_params: float | None = None, **shape: int
    ) -> list[Architecture]:
        """Networks from the generator of `trial`, by default the best.

        They have the study's size, image size, channels and classes, unless `max_params` or `shape` gives others.
        Only with the study's own do they keep its limits.
        """
        generator = self.best_generator() if trial is None else self.generator(trial)
        own = self.manifest.settings["shape"]
        limits = self.manifest.limits if own | shape == own and max_params is None else {}
        generator = generator if max_params is None else replace(generator, max_params=max_params)
        indices, seed = range(values.integer("n", n, 1, MAX_SAMPLES)), values.seed(seed)
        return [sample_within(generator, own | shape, limits, sample_seeds(seed, index)) for index in indices]

    def seconds_left(self) -> float | None:
        """From the time that an epoch has taken so far. None while there is nothing to go by."""
        stop, estimates = self.manifest.stop, []
        ended = sum(trial.budget for trial in self.trials if trial.state is not State.RUNNING)
        if ended and (plan := planned(self.budgets, stop)) is not None:
            estimates.append(max(0, sum(plan) - ended) * self.seconds / ended)
        if "max_hours" in stop:
            estimates.append(max(0, stop["max_hours"] * 3600 - self.seconds))
        return min(estimates, default=None)

    def summary(self) -> dict[str, Any]:
        """What `nago status --json` prints."""
        ranking, states = self.ranking(), Counter(trial.state for trial in self.trials)
        return {
            "output": str(self.folder),
            "method": self.manifest.settings["method"],
            "objectives": self.objectives,
            "budgets": self.budgets,
            "limits": self.manifest.limits,
            **{str(state): states[state] for state in (State.DONE, State.FAILED, State.RUNNING)},
            "rejected": len(self.rejections),
            "sources": dict(Counter(trial.source for trial in self.trials)),
            "epochs": self.epochs,
            "seconds": self.seconds,
            "seconds_left": self.seconds_left(),
            "best": dict(vars(ranking[0])) if ranking else None,
            "trials": [dict(vars(trial)) for trial in self.trials],
        }
