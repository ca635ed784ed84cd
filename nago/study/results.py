"""Read a study. This takes no lock and runs no plug-in until a generator is asked for."""

import itertools
import math
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from nago import files, seeds, values
from nago.architecture import COSTS, Architecture
from nago.data.sources import Place, Source, same_split
from nago.errors import ConfigError, SearchError
from nago.generators import Generator
from nago.objectives import Objectives
from nago.optimizers import METHODS
from nago.optimizers.rankings import non_dominated
from nago.optimizers.schedules import Hyperband
from nago.study import journal
from nago.study.candidates import breach, sample_within
from nago.study.estimates import by_estimate
from nago.study.manifest import Manifest
from nago.study.repeats import merged
from nago.train.run import ARCHITECTURE, Run, follow
from nago.trial import State, Trial, config_key

if TYPE_CHECKING:
    import pandas as pd

MAX_SAMPLES = 100_000


def planned(manifest: Manifest) -> list[int] | None:
    """The budget of each trial of a whole search; None if only the clock ends it."""
    settings, stop = manifest.settings, manifest.stop
    if not {"trials", "total_epochs"} & stop.keys():
        return None
    schedule = (METHODS[settings["method"]].schedule if settings["method"] in METHODS else None) or Hyperband
    budgets = (budget for budget in schedule.planned(settings["budgets"]) for _ in range(settings["repeats"]))
    plan, epochs = [], 0
    for budget in itertools.islice(budgets, int(stop["trials"]) if "trials" in stop else None):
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
        self.elapsed = 0.0
        """The seconds in which at least one trial ran."""
        self._busy: list[tuple[float, float]] = []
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
            if event.finished is not None:
                start, end = event.finished - event.cost, event.finished
                while self._busy and self._busy[-1][1] > start:
                    earlier = self._busy.pop()
                    self.elapsed -= earlier[1] - earlier[0]
                    start, end = min(start, earlier[0]), max(end, earlier[1])
                self._busy.append((start, end))
                self.elapsed += end - start

    @property
    def trials(self) -> list[Trial]:
        return list(self._trials.values())

    @property
    def objectives(self) -> list[str]:
        return list(self.manifest.settings["objectives"])

    @property
    def directions(self) -> list[str]:
        """For each objective, "minimize" or "maximize"."""
        return list(self.manifest.settings.get("directions") or ["minimize"] * len(self.objectives))

    @property
    def goal(self) -> Objectives:
        return Objectives(tuple(self.objectives), tuple(self.directions))

    @property
    def budgets(self) -> list[int]:
        return list(self.manifest.settings["budgets"])

    def trial(self, id: int) -> Trial:
        if id not in self._trials:
            raise ConfigError(f"{self.folder} has no trial {id}. nago status lists its {len(self._trials)} trials.")
        return self._trials[id]

    def trial_folder(self, id: int) -> Path:
        return self.folder / "trials" / f"{id:04d}"

    def counts(self, trial: Trial) -> bool:
        """Whether it has a result, and keeps the limits as they now stand."""
        return trial.state is State.DONE and not breach(trial.metrics, self.manifest.limits)

    def scores(self) -> dict[int, list[Trial]]:
        """For each budget with a result, the largest first: its configs within the limits, each with its samples."""
        groups: dict[int, dict[str, list[Trial]]] = defaultdict(lambda: defaultdict(list))
        for trial in filter(self.counts, self._trials.values()):
            groups[trial.budget][config_key(trial.config)].append(trial)
        return {budget: list(map(merged, groups[budget].values())) for budget in sorted(groups, reverse=True)}

    def ranking(self) -> list[Trial]:
        """One entry for each finished config and budget: larger budgets first, and then by the first objective.

        Several samples of a config make one `Score`. The largest budget's order allows for noise, as in `best`.
        """
        longest, *shorter = self.scores().values() or [[]]
        objective = self.objectives[0]
        # The configs of a refinement do not show which networks are alike, so its neighbours get no say by default.
        noisy = self.manifest.settings["task"] == "training" and not self.manifest.refines
        return by_estimate(longest, objective, noisy and objective not in COSTS) + [
            score for scores in shorter for score in sorted(scores, key=lambda t: (t.metrics[objective], t.id))
        ]

    def best(self) -> Trial:
        """The config that is expected to do best in the first objective, at the largest budget that has a result.

        Where results are noisy, a config's other samples and its neighbours have a say. So this need not be the
        trial with the lowest figure.
        """
        if not (ranking := self.ranking()):
            raise SearchError(f"{self.folder} has no finished trial within its limits yet. Let the search go on.")
        return ranking[0]

    def pareto_front(self) -> list[Trial]:
        """The configs that no other beats in all objectives, by their means at the largest budget with a result."""
        longest, *_ = self.scores().values() or [[]]
        scores = sorted(longest, key=lambda t: ([t.metrics[name] for name in self.objectives], t.id))
        losses = np.array([[score.metrics[name] for name in self.objectives] for score in scores], float)
        return list(itertools.compress(scores, non_dominated(losses.reshape(-1, len(self.objectives)))))

    def architecture(self, trial: int | None = None) -> Architecture:
        """The very network that `trial`, by default the best, has trained."""
        found = self.best() if trial is None else self.trial(trial)
        if (path := self.trial_folder(found.id) / ARCHITECTURE).exists():
            return Architecture.load(path)
        if not (self.manifest.blueprint or self.manifest.refines):
            raise ConfigError(f"{self.folder} searched a space of your own, not networks. Use study.best().config.")
        return self.manifest.architecture(found)

    def best_architecture(self) -> Architecture:
        return self.architecture()

    def generator(self, trial: int) -> Generator:
        if self.manifest.refines:
            raise ConfigError(f"{self.folder} searched networks, not generators. Use study.best_architecture().")
        if not (blueprint := self.manifest.blueprint):
            raise ConfigError(f"{self.folder} searched a space of your own, not generators. Use study.best().config.")
        self.manifest.load_plugins(self.folder)
        return blueprint.generator(self.trial(trial).config)

    def best_generator(self) -> Generator:
        return self.generator(self.best().id)

    def data_source(
        self, dataset: Source | None = None, data_dir: Source | None = None, split: str | None = None
    ) -> dict[str, Any]:
        """These three settings for training a sample, by default the study's. Arrays and a task of one's own have none.

        On the study's own data set the split stays the same, so that no test image has steered the search.
        """
        dataset = dataset or follow(self.manifest.dataset, self.folder)
        data_dir = data_dir or follow(self.manifest.data_dir, self.folder)
        if dataset and not split:
            split = same_split(dataset, data_dir, self.manifest.dataset_name, self.manifest.settings.get("split"))
        return {"dataset": dataset, "data_dir": data_dir, "split": split}

    def is_own_data(self, source: dict[str, Any]) -> bool:
        """Whether what `data_source` gave is the data set that the study trained on."""
        return self.manifest.dataset_name == Place.of(source["dataset"], source["data_dir"]).name

    def sample(
        self, n: int = 1, *, seed: int = 0, trial: int | None = None, max_params: float | None = None, **shape: int
    ) -> list[Architecture]:
        """Networks from the generator of `trial`, by default the best.

        They have the study's size, image size, channels and classes, unless `max_params` or `shape` gives others.
        Only with the study's own do they keep its limits. A refinement gives its one network `n` times.
        """
        own, indices = self.manifest.settings["shape"], range(values.integer("n", n, 1, MAX_SAMPLES))
        if self.manifest.refines:
            if own | shape != own or max_params is not None:
                raise ConfigError(
                    f"{self.folder} refined one network, for {own}. It cannot take another shape or size."
                )
            return [self.architecture(trial)] * len(indices)
        generator = self.best_generator() if trial is None else self.generator(trial)
        limits = self.manifest.limits if own | shape == own and max_params is None else {}
        generator = generator if max_params is None else replace(generator, max_params=max_params)
        seed = values.seed(seed)
        return [sample_within(generator, own | shape, limits, sample_seeds(seed, index)) for index in indices]

    def epochs_done(self, trial: Trial) -> int | None:
        """For a running trial, those that are checkpointed; None for one that failed."""
        if trial.state is State.RUNNING:
            return len(Run(self.trial_folder(trial.id)).metrics()["history"])
        return trial.budget if trial.state is State.DONE else None

    @property
    def is_finished(self) -> bool:
        """Whether nothing runs and the limits allow no more."""
        if any(trial.state is State.RUNNING for trial in self.trials):
            return False
        stop, left = self.manifest.stop, self.manifest.stop.get("total_epochs", math.inf) - self.epochs
        # With several workers, the next budget depends on the order in which trials ended.
        spent = left < self.budgets[0] or (left < self.budgets[-1] and not files.is_held(self.folder))
        return (
            spent
            or len(self._trials) >= stop.get("trials", math.inf)
            or self.elapsed >= stop.get("max_hours", math.inf) * 3600
        )

    @cached_property
    def _planned_epochs(self) -> int | None:
        return None if (plan := planned(self.manifest)) is None else sum(plan)

    def seconds_left(self) -> float | None:
        """From the time that an epoch has taken so far. None while there is nothing to go by."""
        if self.is_finished:
            return 0.0
        stop, estimates = self.manifest.stop, []
        ended = sum(trial.budget for trial in self.trials if trial.state is not State.RUNNING)
        if ended and self._planned_epochs is not None:
            estimates.append(max(0, self._planned_epochs - ended) * self.elapsed / ended)
        if "max_hours" in stop:
            estimates.append(max(0, stop["max_hours"] * 3600 - self.elapsed))
        return min(estimates, default=None)

    def to_dataframe(self) -> "pd.DataFrame":
        """A row for each trial, with a column for each field of `Trial`, each `config.KEY` and each `metrics.NAME`."""
        import pandas as pd

        own = ["id", "state", "budget", "source", "bracket", "parent", "repeat_of", "seed", "cost", "finished"]
        own += ["predictions", "lost", "error"]
        table = pd.DataFrame([vars(trial) | {"state": str(trial.state)} for trial in self.trials], columns=own)
        nested = (
            pd.DataFrame([getattr(trial, name) for trial in self.trials]).add_prefix(f"{name}.", axis=1)
            for name in ("config", "metrics")
        )
        return pd.concat([table.astype(dict.fromkeys(("bracket", "parent", "repeat_of"), "Int64")), *nested], axis=1)

    def summary(self) -> dict[str, Any]:
        """What `nago status --json` prints."""
        ranking, states = self.ranking(), Counter(trial.state for trial in self.trials)
        return {
            "output": str(self.folder),
            "method": self.manifest.settings["method"],
            "objectives": self.objectives,
            "budgets": self.budgets,
            "dataset": self.manifest.dataset_name,
            "split": self.manifest.settings.get("split"),
            "limits": self.manifest.limits,
            **{str(state): states[state] for state in (State.DONE, State.FAILED, State.RUNNING)},
            "rejected": len(self.rejections),
            "sources": dict(Counter(trial.source for trial in self.trials)),
            "epochs": self.epochs,
            "seconds": self.seconds,
            "elapsed": self.elapsed,
            "seconds_left": self.seconds_left(),
            "best": dict(vars(ranking[0])) if ranking else None,
            **({"architecture": str(self.folder / ARCHITECTURE)} if ranking and self.manifest.refines else {}),
            "pareto_front": [dict(vars(trial)) for trial in self.pareto_front()],
            "trials": [vars(trial) | {"epochs_done": self.epochs_done(trial)} for trial in self.trials],
        }
