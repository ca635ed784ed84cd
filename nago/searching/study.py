"""A study that can be asked and told. It owns ids, seeds and stopping."""

import contextlib
import copy
import math
import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, replace
from typing import TYPE_CHECKING, Self

from nago import files, seeds, values
from nago.architecture import Architecture
from nago.errors import ConfigError, message_of
from nago.methods import checked_ask, find_method
from nago.optimizers import Optimizer
from nago.optimizers.cost_model import CostModel
from nago.optimizers.problem import Problem
from nago.searching.admission import Admission, Known
from nago.searching.latency import LATENCY, OWN_FUNCTION, Timer, sample_in_time
from nago.searching.pruning import Bars, Pruner
from nago.study import journal
from nago.study.manifest import Manifest
from nago.study.metrics import UnusableResult, plain_metrics, require_finite
from nago.study.repeats import Repeats
from nago.study.results import Results
from nago.trial import Proposal, State, Trial

if TYPE_CHECKING:
    from nago.search_spaces.domain import SearchSpace

MAX_REJECTIONS = 200
"""In a row. After that, the limits are taken to be out of reach."""
_SCREENED = 50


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
        if self._timer or how not in (None, OWN_FUNCTION):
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
            self._costs = CostModel(self._domain, self.manifest.limits)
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
                    weighs_time="max_hours" in self.manifest.stop,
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
            f"{MAX_REJECTIONS} proposals in a row were turned away, the last because: "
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
            if vouched or (excess := self._costs.excess(proposal.config)) <= 0:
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
