"""Read a study. This takes no lock, and runs no plug-in until a generator or a training is asked for."""

import bisect
import itertools
import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from nago.architecture.limits import COUNTED, breach
from nago.architecture.network import Architecture, checked_shape
from nago.core import files, sizes, values
from nago.core.errors import ConfigError, SearchError
from nago.core.trial import FROM_A_PARENT, Config, Objectives, State, Trial, config_identity
from nago.data.dataset import HELD_OUT, Dataset
from nago.data.formats.base import Source
from nago.data.loader import find_place
from nago.engines.driver import read_board
from nago.generators.generator import LimitsLike
from nago.generators.plugins import AnyGenerator
from nago.methods.base import by_estimate, non_dominated
from nago.methods.registry import METHODS
from nago.methods.schedules import Hyperband
from nago.search_spaces.spaces import OpenRange, Space, Wanted
from nago.settings import FileSettings, Recipe
from nago.settings.recipe import default_epochs, trunk_epochs
from nago.settings.search import merged_limits
from nago.study import journal
from nago.study.journal import merged
from nago.study.manifest import Manifest, carried_recipe, load_plugins, read_baselines, refuse_without_code
from nago.train.run import ARCHITECTURE, Run, StoredSource, follow, is_same_path, older_splits
from nago.train.spec import DataSpec

if TYPE_CHECKING:
    import pandas as pd

NEAR = 0.03
"""The share of a range of real numbers that counts as its edge."""
_NUMBER = re.compile(r"(?<![\w.])\d[\d,.]*(e[-+]?\d+)?")
MAX_SAMPLES = 100_000
TRIALS = "trials"


def edges(ranges: Mapping[str, OpenRange], config: Config) -> list[str]:
    found = []
    for key, (span, least, most) in ranges.items():
        if key not in config or span.high - span.low <= (1 if span.integer else 0):  # Of two values, each is an edge.
            continue
        value, low, high = (math.log(x) if span.log else x for x in (config[key], span.low, span.high))
        near = 0 if span.integer else NEAR * (high - low)
        is_low = value <= low + near and span.low > least
        if is_low or (value >= high - near and span.high < most):
            found.append(
                f"The winner's {key} of {values.text(config[key])} is at the {'low' if is_low else 'high'} end of its "
                f"range {span}. A search with a wider range may do better."
            )
    return found


def by_reason(rejections: Iterable[Trial]) -> list[dict[str, Any]]:
    """For each kind of reason, the commonest first: its `count`, and the `last` one in full.

    Reasons of one kind differ only in their numbers.
    """
    kinds: dict[str, list[str]] = defaultdict(list)
    for proposal in rejections:
        reason = proposal.error or "no reason was stored"
        kinds[_NUMBER.sub("", reason)].append(reason)
    return [{"count": len(found), "last": found[-1]} for found in sorted(kinds.values(), key=len, reverse=True)]


def planned(manifest: Manifest) -> list[int] | None:
    """The budget of each trial of a whole search; None if only the clock ends it."""
    settings, stop = manifest.settings, manifest.stop
    if not {"trials", "total_epochs"} & stop.keys():
        return None
    schedule = (METHODS[settings.method].schedule if settings.method in METHODS else None) or Hyperband
    budgets = (budget for budget in schedule.planned(settings.budgets) for _ in range(settings.repeats))
    plan = []
    epochs = 0
    for budget in itertools.islice(budgets, int(stop["trials"]) if "trials" in stop else None):
        if (epochs := epochs + budget) > stop.get("total_epochs", math.inf):
            break
        plan.append(budget)
    return plan


class Results:
    """A study's trials, and what follows from them. `folder` is absolute."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder: Path = values.path("study", folder)
        self.manifest = Manifest.read(self.folder)
        self._typed = folder
        with journal.without_collecting():
            self._reset(journal.latest(self.folder / journal.JOURNAL))

    @property
    def path(self) -> Path:
        """The folder as the user would type it."""
        return values.as_typed(self.folder, self._typed)

    @property
    def space(self) -> Space:
        return self.manifest.search_space

    def _reset(self, events: Iterable[Trial]) -> None:
        self._trials: dict[int, Trial] = {}
        self.rejections: list[Trial] = []
        """The proposals that were rejected. `error` says why."""
        self.epochs = 0
        """The sum of all trials' budgets, less what pruning saved."""
        self.seconds = 0.0
        """The sum of all trials' costs."""
        self.elapsed = 0.0
        """The seconds in which at least one trial ran."""
        self._busy: list[tuple[float, float]] = []  # Apart, and in order.
        self._running: set[int] = set()
        self._ended_budgets = 0
        self._next_id = 0
        self._ranking: tuple[Any, list[Trial]] | None = None
        for event in events:
            self._note(event)

    def _note(self, event: Trial) -> None:
        if event.state is State.REJECTED:
            self.rejections.append(event)
        else:
            before = self._trials.get(event.id)
            self.epochs += event.epochs - (before.epochs if before else 0)
            self.seconds += event.cost - (before.cost if before else 0)
            self._trials[event.id] = event
            self._next_id = max(self._next_id, event.id + 1)
            self._ranking = None
            if event.state is State.RUNNING:
                self._running.add(event.id)
            else:
                self._running.discard(event.id)
                self._ended_budgets += event.budget if not before or before.state is State.RUNNING else 0
            if event.finished is not None:
                self._note_busy(event.finished - event.cost, event.finished)

    def _note_busy(self, start: float, end: float) -> None:
        """In any order, since the clock of a later driver may be behind."""
        if not self._busy or self._busy[-1][1] < start:
            self._busy.append((start, end))
            self.elapsed += end - start
            return
        first = bisect.bisect_left(self._busy, start, key=lambda span: span[1])
        last = bisect.bisect_right(self._busy, end, key=lambda span: span[0])
        for earlier_start, earlier_end in self._busy[first:last]:
            self.elapsed -= earlier_end - earlier_start
            start = min(start, earlier_start)
            end = max(end, earlier_end)
        self._busy[first:last] = [(start, end)]
        self.elapsed += end - start

    @property
    def trials(self) -> list[Trial]:
        return list(self._trials.values())

    @property
    def objectives(self) -> list[str]:
        return list(self.manifest.settings.objectives)

    @property
    def directions(self) -> list[str]:
        """For each objective, "minimize" or "maximize"."""
        return list(self.goal.directions)

    @property
    def goal(self) -> Objectives:
        return self.manifest.goal

    @property
    def budgets(self) -> list[int]:
        return list(self.manifest.settings.budgets)

    def trial(self, id: int) -> Trial:
        if id not in self._trials:
            raise ConfigError(f"{self.folder} has no trial {id}. nago status lists its {len(self._trials)} trials.")
        return self._trials[id]

    def trial_folder(self, id: int) -> Path:
        return self.folder / TRIALS / f"{id:04d}"

    def counts(self, trial: Trial) -> bool:
        """Whether it has a result, and keeps the limits as they now stand."""
        limits = self.manifest.limits
        return trial.state is State.DONE and not (limits and breach(trial.metrics, limits))

    def scores(self, from_scratch: bool = False) -> dict[int, list[Trial]]:
        """For each budget with a result, the largest first: its configs within the limits, each with its samples.

        `from_scratch` leaves out the trials that began with a parent's weights.
        """
        groups: dict[int, dict[Hashable, list[Trial]]] = defaultdict(lambda: defaultdict(list))
        for trial in filter(self.counts, self._trials.values()):
            if not (from_scratch and trial.source in FROM_A_PARENT):
                groups[trial.budget][config_identity(trial.config)].append(trial)
        return {budget: list(map(merged, groups[budget].values())) for budget in sorted(groups, reverse=True)}

    def ranking(self) -> list[Trial]:
        """One entry for each finished config and budget: larger budgets first, and then by the first objective.

        Several samples of a config make one `Score`. The largest budget's order allows for noise, as in `best`.
        """
        if not self._ranking or self._ranking[0] != self.manifest.limits:
            with journal.without_collecting():
                self._ranking = dict(self.manifest.limits), self._ranked()
        return list(self._ranking[1])

    def _ranked(self) -> list[Trial]:
        longest, *shorter = self.scores().values() or [[]]
        is_noisy = self.manifest.trains and self.space.has_settings and self.objectives[0] not in self.space.costs
        estimated = by_estimate(list(map(self.goal.minimizing, longest)), self.goal.loss_names[0], is_noisy)
        by_id = {score.id: score for score in longest}
        ranking = [by_id[score.id] for score in estimated]
        name = self.objectives[0]
        sign = self.goal.sign(name)
        for scores in shorter:
            ranking += sorted(scores, key=lambda score: (sign * score.metrics[name], score.id))
        return ranking

    def best(self) -> Trial:
        """The config that is expected to do best in the first objective, at the largest budget that has a result.

        Where results are noisy, a config's other samples and its neighbours have a say. So this need not be the
        trial with the best figure.
        """
        if not (ranking := self.ranking()):
            raise SearchError(f"{self.folder} has no finished trial within its limits yet. Let the search go on.")
        return ranking[0]

    def pareto_front(self) -> list[Trial]:
        """The configs that no other beats in all objectives, by their means at the largest budget with a result."""
        ranking = self.ranking()
        longest = list(itertools.takewhile(lambda score: score.budget == ranking[0].budget, ranking))
        losses = np.array([self.goal.losses(score.metrics) for score in longest], float)
        front = itertools.compress(longest, non_dominated(losses.reshape(-1, len(self.objectives))))
        return sorted(front, key=lambda score: (self.goal.losses(score.metrics), score.id))

    def baselines(self) -> list[dict[str, Any]]:
        """For each baseline: its `name`, `state`, `budget` and `error`, and once it is done the metrics of a trial.

        `over_limits` has words for a limit of the study that it breaks, or is None.
        """
        ended = read_baselines(self.folder)
        rows = []
        for name in self.manifest.baselines:
            result = ended.get(name, {"metrics": {}, "error": None})
            state = State.FAILED if result["error"] else State.DONE if name in ended else State.RUNNING
            row = {"name": name, "state": str(state), "budget": self.budgets[-1], "error": result["error"]}
            rows.append(row | result["metrics"] | {"over_limits": breach(result["metrics"], self.manifest.limits)})
        return rows

    def warnings(self) -> list[str]:
        """What a user must know before trusting the winner."""
        ranking = self.ranking()
        if not ranking or not ranking[0].metrics.get("val_predicts_one_class"):
            return []
        return [
            f"The best network, of trial {ranking[0].id}, predicts only one class. Search with longer budgets, or if "
            "that is the commonest class, with --class-weights balanced --objective val_balanced_error."
        ]

    def edges(self) -> list[str]:
        """A sentence for each key whose best value lies at an end of its range that could be moved."""
        ranking = self.ranking()
        return edges(self.space.open_ranges(), ranking[0].config) if ranking else []

    def picked(self, trial: int | None) -> Trial:
        """The trial of that id, or the best."""
        return self.best() if trial is None else self.trial(trial)

    def architecture(self, trial: int | None = None) -> Architecture:
        """The very network that `trial`, by default the best, has trained. This runs no plug-in."""
        found = self.picked(trial)
        if found.state is not State.RUNNING and (path := self.trial_folder(found.id) / ARCHITECTURE).exists():
            return Architecture.load(path)
        return self.space.candidate(found.config, found.seed).architecture

    def best_architecture(self) -> Architecture:
        return self.architecture()

    def load_plugins(self) -> None:
        """Run the study's copies of its plug-ins."""
        load_plugins((), self.manifest, self.folder)

    def generator(self, trial: int) -> AnyGenerator:
        self.load_plugins()
        generator: AnyGenerator = self.space.generator(self.trial(trial).config)
        return generator

    def best_generator(self) -> AnyGenerator:
        return self.generator(self.best().id)

    def data_source(
        self, dataset: Source | None = None, data_dir: Source | None = None, split: str | None = None
    ) -> dict[str, Any]:
        """These three settings for training a sample, by default the study's. Arrays and a task of one's own have none.

        On the study's own data set the split stays the same, so that no test image has steered the search, and so do
        the layout, the target and the columns.
        """
        manifest = self.manifest
        own, home = (follow(reference, self.folder) for reference in (manifest.dataset, manifest.data_dir))
        stored = StoredSource(own, home, manifest.dataset_name, manifest.settings.split, manifest.reading)
        return stored.settings(dataset, data_dir, split)

    def splits(self) -> dict[str, Path]:
        return older_splits(self.folder, self.manifest.settings.data_version)

    def is_own_data(self, source: dict[str, Any]) -> bool:
        """Whether what `data_source` gave has the name of the data set that the study trained on."""
        dataset = source["dataset"]
        name = dataset.name if isinstance(dataset, Dataset) else find_place(dataset, source["data_dir"]).name
        return self.manifest.dataset_name == name

    def data_settings(self, checks_data: bool = True, /, **given: Any) -> dict[str, Any]:
        """The settings of the data for further work, with those `given` on top. Its own are sized and split as before.

        With `checks_data`, an older study refuses its own data once they have changed: its fifth would be drawn anew,
        and would hold images that steered the search.
        """
        source = self.data_source(*map(given.get, ("dataset", "data_dir", "split")))
        if source["dataset"] is None:
            raise ConfigError(f"{self.folder} does not name a data set. Give --dataset.")
        source |= FileSettings.checked(given)
        stored = self.manifest.settings
        splits = self.splits()
        own = {"image_size": self.space.shape["image_size"], "splits_of": splits.get("splits_of")}
        is_own = self.is_own_data(source)
        if is_own and checks_data and splits:
            data = DataSpec.of(source | own, stored.seed, for_search=True)
            is_own = stored.split != HELD_OUT or data.identity == stored.dataset
            if not is_own and is_same_path(follow(self.manifest.dataset, self.folder), source["dataset"]):
                raise ConfigError(
                    f"The data of {self.folder} have changed since its search, so a test might hold images that "
                    "steered it. Restore them, or train the files of nago sample on data with a test split."
                )
        if is_own and isinstance(source["dataset"], Dataset) and source["dataset"].image_size != own["image_size"]:
            is_own = bool(splits)
        source |= own if is_own else {} if self.space.has_settings else {"image_size": own["image_size"]}
        source |= {key: given[key] for key in own if given.get(key) is not None}
        return {key: value for key, value in source.items() if value is not None}

    def training_settings(self, trial: int | None = None, **given: Any) -> dict[str, Any]:
        """The settings of `fit` for a sample of `trial`, by default the best, with those `given` on top.

        The data are the study's. Of the recipe, what the user set or searched carries over. The warm-up scales with
        the number of epochs, and the cutout with the images' size.
        """
        given = {key: value for key, value in given.items() if value is not None}
        refuse_without_code(self.manifest, given)
        self.load_plugins()
        return self.with_recipe(trial, given | self.data_settings(**self.trunk_size(trial) | given))

    def trunk_size(self, trial: int | None) -> dict[str, Any]:
        """The setting `image_size` for the trunk of `trial`, if it has one. It holds on any data."""
        if not self.space.pretrained():
            return {}
        return {"image_size": self.space.shape_of(self.picked(trial).config)["image_size"]}

    def with_recipe(self, trial: int | None, settings: dict[str, Any]) -> dict[str, Any]:
        """`settings`, which name the data, with what carries over of the recipe of `trial`."""
        carried = {}
        if self.manifest.trains:
            searched = self.space.recipe_changes(self.picked(trial).config)
            carried = carried_recipe(self.manifest, searched, settings)
        if carried.keys() & {"warmup_epochs", "cutout"}:
            info = DataSpec.of(settings, seed=0).describe()
            usual = trunk_epochs(info.train_images) if self.space.pretrained() else default_epochs(info.augment)
            epochs = Recipe.checked(settings).get("epochs", usual)
            if "warmup_epochs" in carried:
                carried["warmup_epochs"] *= epochs / self.budgets[-1]
            if "cutout" in carried:
                searched_at = self.space.shape_of(self.picked(trial).config)["image_size"]
                growth = sizes.sides(info.image_size)[1] / sizes.sides(searched_at)[1]
                carried["cutout"] = round(carried["cutout"] * growth)
        return {key: value for key, value in (carried | settings).items() if value is not None}

    def sample(
        self,
        n: int = 1,
        *,
        seed: int = 0,
        trial: int | None = None,
        max_params: float | None = None,
        limits: LimitsLike = None,
        **shape: Any,
    ) -> list[Architecture]:
        """Networks from the generator of `trial`, by default the best.

        They have the study's size, image size, channels and classes, unless `max_params` or `shape` gives others.
        They are narrowed to keep its limits, with `limits` on top: "none" lifts one, and `{}` all.
        A refinement gives its one network `n` times.
        """
        seed = values.seed(seed)
        seeds = range(seed, seed + values.integer("n", n, 1, MAX_SAMPLES))
        self.load_plugins()
        config = self.picked(trial).config
        held = self.limits_with(limits)
        counted = {cost: limit for cost, limit in held.items() if cost in COUNTED}
        stored = {cost: limit for cost, limit in self.manifest.limits.items() if cost in COUNTED}
        own = self.space.shape_of(config)
        wanted = Wanted(checked_shape(**own | shape), max_params, None if counted == stored else counted)

        def draw(seed: int) -> Architecture:
            return self.space.sample(config, [seed], wanted, stored)[0]

        is_resized = max_params is not None or wanted.shape != own
        return [self._in_time(draw, seed, held, is_resized) for seed in seeds]

    def _in_time(
        self, draw: Callable[[int], Architecture], seed: int, limits: Mapping[str, float], is_resized: bool
    ) -> Architecture:
        """The sample of that seed. A study that can time networks draws again while it is over a limit on latency."""
        return draw(seed)

    def limits_with(self, limits: LimitsLike) -> dict[str, float]:
        """The study's limits, with those of `sample` on top."""
        names = list(dict.fromkeys([*COUNTED, *self.manifest.limits]))
        given = values.keywords("counted cost", values.pairs("limits", limits or {}), names)
        merged = merged_limits(self.manifest.limits, given if given or limits == {} else None)
        return {cost: limit for cost, limit in merged.items() if limit < math.inf}

    def epochs_done(self, trial: Trial) -> int | None:
        """For a running trial, those that are checkpointed; None for one that failed."""
        if trial.state is State.RUNNING:
            return len(Run(self.trial_folder(trial.id)).metrics().history)
        return None if trial.state is State.FAILED else trial.epochs

    @property
    def ended_by(self) -> str | None:
        """The limit that allows no more trials: "trials", "max_hours" or "total_epochs". None while there is none."""
        stop = self.manifest.stop
        if len(self._trials) >= stop.get("trials", math.inf):
            return "trials"
        if self.elapsed >= stop.get("max_hours", math.inf) * 3600:
            return "max_hours"
        # With several workers, the next budget depends on the order in which trials ended.
        needed = self.budgets[0 if files.is_held(self.folder) else -1]
        return "total_epochs" if self.epochs + needed > stop.get("total_epochs", math.inf) else None

    @property
    def is_finished(self) -> bool:
        """Whether nothing runs and the limits allow no more."""
        if self.ended_by is None or self._running:
            return False
        return all(row["state"] != State.RUNNING for row in self.baselines())

    @cached_property
    def _planned_epochs(self) -> int | None:
        return None if (plan := planned(self.manifest)) is None else sum(plan)

    def seconds_left(self) -> float | None:
        """From the time that an epoch has taken so far. None while there is nothing to go by."""
        if self.is_finished:
            return 0.0
        stop, estimates = self.manifest.stop, []
        ended = self._ended_budgets
        if ended and self._planned_epochs is not None:
            estimates.append(max(0, self._planned_epochs - ended) * self.elapsed / ended)
        if "max_hours" in stop:
            estimates.append(max(0, stop["max_hours"] * 3600 - self.elapsed))
        return min(estimates, default=None)

    def to_dataframe(self) -> "pd.DataFrame":
        """A row for each trial, with a column for each field of `Trial`, each `config.KEY` and each `metrics.NAME`."""
        import pandas as pd

        from nago.core.sheets import any_text

        own = ["id", "state", "budget", "source", "bracket", "parent", "repeat_of", "seed", "cost", "finished"]
        own += ["predictions", "lost", "error"]
        with any_text():
            table = pd.DataFrame([vars(trial) | {"state": str(trial.state)} for trial in self.trials], columns=own)
            nested = (
                pd.DataFrame([getattr(trial, name) for trial in self.trials]).add_prefix(f"{name}.", axis=1)
                for name in ("config", "metrics")
            )
            return pd.concat(
                [table.astype(dict.fromkeys(("bracket", "parent", "repeat_of"), "Int64")), *nested], axis=1
            )

    def summary(self) -> dict[str, Any]:
        """What `nago status --json` prints."""
        ranking, states = self.ranking(), Counter(trial.state for trial in self.trials)
        return {
            "output": str(self.path),
            "method": self.manifest.settings.method,
            "objectives": self.objectives,
            "directions": self.directions,
            "budgets": self.budgets,
            "dataset": self.manifest.dataset_name,
            "split": self.manifest.settings.split,
            "limits": self.manifest.limits,
            "pretrained": list(dict.fromkeys(trunk.weights.name for trunk in self.space.pretrained())),
            **{str(state): states[state] for state in (State.DONE, State.FAILED, State.PRUNED, State.RUNNING)},
            "rejected": len(self.rejections),
            "rejections": by_reason(self.rejections),
            "sources": dict(Counter(trial.source for trial in self.trials)),
            "epochs": self.epochs,
            "seconds": self.seconds,
            "elapsed": self.elapsed,
            "seconds_left": self.seconds_left(),
            "stop": self.manifest.stop,
            "ended_by": self.ended_by if self.is_finished else None,
            "best": dict(vars(ranking[0])) if ranking else None,
            **({"architecture": str(self.path / file)} if ranking and (file := self.space.winner_file) else {}),
            "baselines": self.baselines(),
            "warnings": self.warnings(),
            "edges": self.edges(),
            **read_board(self.folder),
            "pareto_front": [dict(vars(trial)) for trial in self.pareto_front()],
            "trials": [vars(trial) | {"epochs_done": self.epochs_done(trial)} for trial in self.trials],
        }
