"""A study that can be asked and told. It owns ids and seeds, admits proposals within the limits, prunes, and stops."""

import contextlib
import copy
import functools
import json
import math
import os
import statistics
import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, Self

from nago.architecture.limits import FILE_COSTS, LATENCY, breach
from nago.architecture.network import Architecture
from nago.core import files, seeds, values
from nago.core.errors import ConfigError, PluginError, message_of, show
from nago.core.trial import Config, Objectives, Proposal, State, Trial, config_key, from_json
from nago.methods.base import Counting, Optimizer, Problem, is_finite_number
from nago.methods.proposers import CostModel
from nago.methods.registry import checked_ask, find_method
from nago.settings.search import PROXIES
from nago.study import journal
from nago.study.journal import Repeats, UnusableResult, plain_metrics, require_finite
from nago.study.latency import CUSTOM_FUNCTION, Timer, sample_in_time
from nago.study.manifest import Manifest
from nago.study.results import Results

if TYPE_CHECKING:
    from nago.search_spaces.domain import SearchSpace

Known = Callable[[Config], Mapping[str, Any]]
_REMEMBERED = 4_096
CHECKS = (0.2, 0.4, 0.6)
"""The shares of its budget after which a trial must be no worse than the median of those that came as far."""
FEWEST_RIVALS = 3
MOST_RIVALS = 200
MAX_REJECTIONS = 200
"""In a row. After that, the limits are taken to be out of reach."""
_SCREENED = 50


@dataclass(frozen=True)
class Verdict:
    """The metrics that need no training, the trial's seed, and why the config is rejected, if it is."""

    metrics: dict[str, Any]
    seed: int
    reason: str | None = None


class Admission:
    """Decides whether a config may be trained. It remembers recent costs, which a proposer may have asked for."""

    def __init__(self, manifest: Manifest, known: Known | None, timer: Timer | None) -> None:
        self._manifest = manifest
        self._known = known
        self._timer = timer
        self._remembered = functools.lru_cache(_REMEMBERED)(lambda key: self._count(from_json(json.loads(key))))

    @property
    def counting(self) -> Counting:
        with_losses = self._manifest.goal.with_losses
        return Counting(
            exact=lambda config: with_losses(self._exact(config)),
            rough=lambda config: with_losses(self._count(config, rough=True)[0]),
            shortlist=self._manifest.search_space.shortlist,
        )

    def _exact(self, config: Config) -> dict[str, Any]:
        metrics, reason = self._remembered(config_key(config))
        return metrics if reason else metrics | self._timed(config, seed=0)

    def _timed(self, config: Config, seed: int) -> dict[str, float]:
        if not self._timer:
            return {}
        return {LATENCY: self._timer.of_architecture(self._manifest.search_space.candidate(config, seed).architecture)}

    def _scored(self, config: Config) -> dict[str, float | None]:
        """The zero-cost proxy that the study takes as a signal, of one sample. None stands for a score that failed."""
        name = self._manifest.settings.signals
        if name not in PROXIES:
            return {}
        from nago.models.proxies import for_proxies, score

        arch = self._manifest.search_space.candidate(config, seed=0).architecture
        found = score(name, lambda: for_proxies(arch))
        return {name: found if math.isfinite(found) else None}

    def _count(self, config: Config, rough: bool = False) -> tuple[dict[str, Any], str | None]:
        """The metrics, or why there can be none."""
        try:
            metrics: dict[str, Any] = self._manifest.search_space.count(config, rough) | self._scored(config)
            metrics = {
                name: x for name, x in metrics.items() if name not in FILE_COSTS or name in self._manifest.limits
            }
        except PluginError:
            raise
        except ConfigError as error:  # More nodes than the parameter limit has room for.
            return {}, str(error)
        try:
            metrics |= plain_metrics(self._known(dict(config)), ["known"]) if self._known else {}
            objectives = [name for name in self._manifest.goal.names if name in metrics]
            limited = [name for name in self._manifest.limits if name != LATENCY or not self._timer]
            require_finite(metrics, limited + objectives)
        except UnusableResult as error:
            raise ConfigError(f"known(config) must give finite costs, and one for each limit. {error}") from None
        return metrics, None

    def __call__(self, config: Config, seed: int) -> Verdict:
        """Both a config's mean costs and those of the one network that is to be trained must keep the limits."""
        metrics, reason = copy.deepcopy(self._remembered(config_key(config)))
        if reason := reason or breach(metrics, self._manifest.limits):
            return Verdict(metrics, seed, reason)
        try:
            seed = self._manifest.search_space.seed_within(config, seed, self._manifest.limits)
            metrics |= self._timed(config, seed)
            return Verdict(metrics, seed, breach(metrics, self._manifest.limits))
        except PluginError:
            raise
        except ConfigError as error:
            return Verdict(metrics, seed, str(error))


# Stop a trial whose learning curve is behind those of most trials before it.
#
# This is the stopping form of asynchronous successive halving (Li et al., 2020). A job takes its bars along, and so
# needs no word from the driver while it runs.


@dataclass(frozen=True)
class Bars:
    """After each of some epochs, the most that `sign` times the metric `objective` may be."""

    objective: str
    sign: float
    after: Mapping[int, float] = field(default_factory=dict)

    def curve(self, history: Sequence[Mapping[str, Any]]) -> list[float | None]:
        found = (metrics.get(self.objective) for metrics in history)
        return [value if is_finite_number(value) else None for value in found]

    def stops(self, history: Sequence[Mapping[str, Any]]) -> bool:
        """Whether the last of the metrics in `history`, which has an entry an epoch, misses a bar."""
        if len(history) not in self.after:
            return False
        return _loss(self.curve(history[-1:])[0], self.sign) > self.after[len(history)]


def _loss(value: float | None, sign: float) -> float:
    return math.inf if value is None else sign * value


class Pruner:
    """Keeps the curves of the latest trials of each budget."""

    def __init__(self, goal: Objectives) -> None:
        self._goal = goal
        self._ended: dict[int, deque[Trial]] = defaultdict(lambda: deque(maxlen=MOST_RIVALS))

    def tell(self, trial: Trial) -> None:
        if trial.curve and trial.state in (State.DONE, State.PRUNED):
            self._ended[trial.budget].append(trial)

    def bars(self, trial: Trial) -> Bars:
        """For a trial that is about to start. Its rivals are those that are no worse in the other objectives."""
        goal = self._goal
        known = [name for name in goal.names if name in trial.metrics]
        objective = learned_objective(goal.names, known)
        sign = goal.sign(objective)
        rivals = [
            other
            for other in self._ended[trial.budget]
            if all(goal.sign(name) * (other.metrics[name] - trial.metrics[name]) <= 0 for name in known)
        ]
        after = {}
        for epoch in {math.ceil(share * trial.budget - 1e-9) for share in CHECKS} - {trial.budget}:
            came_as_far = [other for other in rivals if len(other.curve) >= epoch]
            if len(came_as_far) >= FEWEST_RIVALS:
                after[epoch] = statistics.median(_loss(other.curve[epoch - 1], sign) for other in came_as_far)
        return Bars(objective, sign, after)


def learned_objective(objectives: Sequence[str], known: Sequence[str]) -> str:
    """The one objective that has a learning curve."""
    learned = [name for name in objectives if name not in known]
    if len(learned) != 1:
        raise ConfigError(
            f"prune needs exactly one objective that is not known before training, but there are {show(learned)}. "
            "Leave prune out."
        )
    return learned[0]


class Study(Results):
    """A search, stored in a folder: its trials and results, and `ask` and `tell` to add more.

    It has one writer. The first `ask` or `tell` takes the folder's lock, and `close` gives it back.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        known: Known | None = None,
        method: type[Optimizer] | None = None,
        space: "SearchSpace | None" = None,
        timer: Timer | None = None,
    ) -> None:
        super().__init__(folder)
        self._known = known
        self._method = method
        self._space = space
        self._timer = timer
        self._lock: contextlib.ExitStack | None = None

    def _in_time(
        self, draw: Callable[[int], Architecture], seed: int, limits: Mapping[str, float], is_resized: bool
    ) -> Architecture:
        if LATENCY not in limits or not self.space.has_settings:
            return draw(seed)
        how = self.manifest.settings.latency
        if self._timer or how not in (None, CUSTOM_FUNCTION):
            return sample_in_time(draw, seed, limits[LATENCY], self._timer or Timer(how), self.folder)
        if is_resized:
            raise ConfigError(
                f"Only a function of yours can tell the latency at another size. Give --limit {LATENCY}=none."
            )
        return draw(seed)

    def open(self, lock: contextlib.ExitStack | None = None) -> Self:
        """Become the writer, and tell the optimizer all stored events. `lock` hands over one that is already held."""
        if self._lock:
            return self
        with lock or contextlib.ExitStack() as stack:
            if not lock:
                stack.enter_context(files.writing_to(self.folder))
                self.manifest = Manifest.read(self.folder)
                self.load_plugins()
            method = find_method(self._method) if self._method else self.manifest.method(self.folder)
            self._method = method.optimizer
            self._domain = self._space or self.space.domain
            self._admission = Admission(self.manifest, self._known, self._timer)
            self._pruner = Pruner(self.goal)
            self._repeats = Repeats(self.manifest.settings.repeats)
            self._starts = list(self.manifest.settings.start_from)
            self._costs = CostModel(self._domain, self.manifest.limits) if self.manifest.limits else None
            self._optimizer = method.build(
                Problem(
                    self._domain,
                    tuple(self.budgets),
                    self.goal.loss_names,
                    self.manifest.limits,
                    self._admission.counting,
                    self.folder,
                    self.manifest.settings.seed,
                    self.manifest.settings.options,
                    self.manifest.settings.signals,
                )
            )
            self._journal = journal.Writer(self.folder / journal.JOURNAL)
            self._reset([])
            with files.intact(self.folder / journal.JOURNAL):
                for event in self._journal.events:
                    self._hear(event)
            self._unfinished = [id for id in self._trials if id in self._running]
            self._started: dict[int, float] = {}
            self._lock = stack.pop_all()
        return self

    def close(self) -> None:
        if self._lock:
            self._lock.close()
        self._lock = None

    def __enter__(self) -> Self:
        return self.open()

    def __exit__(self, *_: object) -> None:
        self.close()

    def _hear(self, event: Trial) -> None:
        self._note(event)
        if self._costs:
            self._costs.tell(event)
        if event.source == "given" and event.config in self._starts:
            self._starts.remove(event.config)
        self._pruner.tell(event)
        if event.state is State.PRUNED:  # To an optimizer, it is one more trial that ranks last.
            event = replace(event, state=State.FAILED, error="It was pruned.")
        if heard := self._repeats.tell(event):
            self._optimizer.tell(self.goal.minimizing(heard))

    def _record(self, event: Trial) -> Trial:
        self._journal.append(event)
        self._hear(event)
        return copy.deepcopy(event)

    def ask(self) -> Trial:
        """The next trial, already written down. Those that an earlier process left unfinished come first.

        This knows no end: `next_trial` does.
        """
        trial = self._next({})
        assert trial is not None
        return trial

    def next_trial(self) -> Trial | None:
        """Like `ask`, but None once `trials`, `total_epochs` or `max_hours` is reached."""
        return self._next(self.open().manifest.stop)

    def end(self) -> None:
        """Start no further trial, as from `on_trial`. Resuming with more `trials` goes on."""
        self.open().manifest.stop = self.manifest.stop | {"trials": max(1, len(self._trials))}
        self.manifest.stop_is_default = False
        self.manifest.write(self.folder)

    def bars(self, trial: Trial) -> Bars | None:
        """What the learning curve of a trial must keep, if the search prunes."""
        return self.open()._pruner.bars(trial) if self.manifest.execution.get("prune") else None

    def _next(self, stop: dict[str, float]) -> Trial | None:
        self.open()
        if self._unfinished:
            trial = copy.deepcopy(self._trials[self._unfinished.pop(0)])
        elif (
            len(self._trials) >= stop.get("trials", math.inf) or self.elapsed >= stop.get("max_hours", math.inf) * 3600
        ):
            return None
        elif admitted := self._admit(stop.get("total_epochs", math.inf) - self.epochs):
            trial = self._record(admitted)
        else:
            return None
        self._started[trial.id] = time.monotonic()
        return trial

    def _admit(self, epochs_left: float) -> Trial | None:
        id = self._next_id
        seed = self.manifest.settings.seed
        for _ in range(MAX_REJECTIONS):
            first = self._repeats.unfilled()
            asked = seeds.derive(seed, "ask", id, len(self.rejections))
            proposal = self._propose(asked) if first is None else self._trials[first]
            if proposal.budget > epochs_left:
                return None
            verdict = self._admission(proposal.config, seeds.derive(seed, "trial", id))
            own = {spec.name: copy.deepcopy(getattr(proposal, spec.name)) for spec in fields(Proposal)}
            own["config"] = self._domain.as_declared(own["config"])
            trial = Trial(**own, id=id, seed=verdict.seed, metrics=verdict.metrics, repeat_of=first)
            if not verdict.reason:
                return trial
            self._record(replace(trial, state=State.REJECTED, error=verdict.reason))
        lowest = "".join(
            f" The lowest {name} seen is {min(found):.4g}."
            for name in self.manifest.limits
            if (found := [event.metrics[name] for event in self.rejections + self.trials if name in event.metrics])
        )
        raise ConfigError(
            f"{MAX_REJECTIONS} proposals in a row were rejected, the last because: "
            f"{str(self.rejections[-1].error).removesuffix('.')}.{lowest} Raise the --limit, or change --max-params."
        )

    def _propose(self, seed: int) -> Proposal:
        """The first proposal that is predicted to keep the limits, or else the one that comes nearest."""
        name = self.manifest.settings.method
        tried = []
        for attempt in range(_SCREENED):
            rng = seeds.stream(seed, attempt)
            proposal = checked_ask(self._optimizer, rng, name) if self._method else self._optimizer.ask(rng)
            if proposal.parent is None and self._starts:
                return replace(proposal, config=self._starts[0], source="given")
            is_chosen = proposal.source in ("model", "signal")
            vouched = proposal.parent is not None or (is_chosen and self._optimizer.keeps_limits)
            if vouched or not self._costs or (excess := self._costs.excess(proposal.config)) <= 0:
                return proposal
            tried.append((excess, attempt, proposal))
        return min(tried)[2]

    def tell(
        self,
        trial: Trial | int,
        metrics: object = None,
        *,
        error: str | None = None,
        cost: float | None = None,
        finished: float | None = None,
        lost: bool = False,
        curve: Sequence[float | None] = (),
        pruned: bool = False,
    ) -> Trial:
        """End a trial with its metrics, or with the `error` that it failed with. A second result is ignored.

        Metrics that cannot be stored, and an objective that is missing or not finite, fail the trial.
        `cost` is in seconds, and by default the time since the trial was handed out. `finished` is a Unix time,
        by default now. With `lost`, the error is not held against the config. A trial that was `pruned` ends with its
        `curve` alone.
        """
        running = self.open().trial(trial.id if isinstance(trial, Trial) else trial)
        if running.state is not State.RUNNING:
            return running
        found = running.metrics
        if error is None and not pruned:
            try:
                found = found | plain_metrics(metrics, self.objectives, running.metrics)
                require_finite(found, self.objectives)
            except UnusableResult as unusable:
                error = str(unusable)
        if cost is None:
            cost = time.monotonic() - self._started.pop(running.id, time.monotonic())
        self._unfinished = [id for id in self._unfinished if id != running.id]
        ended = replace(
            running,
            state=State.FAILED if error is not None else State.PRUNED if pruned else State.DONE,
            metrics=found,
            error=None if error is None else message_of(error),
            cost=values.number("cost", cost, 0),
            finished=values.number("finished", time.time() if finished is None else finished),
            lost=lost and error is not None,
            curve=list(curve),
        )
        ended = self._record(ended)
        self.write_winner()
        return ended

    def write_winner(self) -> None:
        """Keep a refinement's best network so far in its folder."""
        if self.space.winner_file and (ranking := self.ranking()):
            self.architecture(ranking[0].id).save(self.folder / self.space.winner_file)


def load_study(folder: str | os.PathLike[str]) -> Study:
    """Open a study as it stands now, finished or not, without disturbing a search that is running."""
    return Study(folder)
