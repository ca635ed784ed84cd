"""A user's function as what a trial does."""

import contextlib
import copy
import functools
import gc
import inspect
import logging
import math
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, runtime_checkable

from nago.core.trial import Config, Trial
from nago.engines.base import Job, Outcome, failure
from nago.study.journal import UnusableResult, plain_metrics
from nago.study.study import Bars

Function = Callable[[Config, int, int], object]
log = logging.getLogger(__name__)


@runtime_checkable
class TableTask(Protocol):
    """A function that brings its own space and known costs, as a `Table` does."""

    space: Any
    known: Callable[[Config], Mapping[str, Any]] | None

    def check(self, budgets: Sequence[int]) -> None: ...


class _Sweeper:
    """Frees what a function left in reference cycles, such as a model on the GPU, as soon as it has returned.

    A full collection takes about 0.1 s. So it runs only after a call that was busy enough for its objects to reach the
    oldest generation, or once calls have taken 20 times as long as a collection.
    """

    def __init__(self) -> None:
        self._seconds_left = 2.0

    @contextlib.contextmanager
    def after(self) -> Iterator[None]:
        promotions = gc.get_stats()[1:]
        started = time.monotonic()
        yield
        ended = time.monotonic()
        self._seconds_left -= ended - started
        if gc.get_stats()[1:] == promotions and self._seconds_left > 0:
            gc.collect(1)
        else:
            gc.collect()
            self._seconds_left = 20 * (time.monotonic() - ended)


@dataclass(frozen=True)
class FunctionTask:
    """A user's function as the task. On a `simulated` clock a call lasts its `train_seconds`, or else its budget."""

    function: Function
    objectives: Sequence[str]
    simulated: bool
    sweeper: _Sweeper | None = field(default_factory=_Sweeper)

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        """A worker's process ends with its job. Sweeping there would only delay storing the result, and risk it."""
        return FunctionTask, (self.function, self.objectives, self.simulated, None)

    def describe(self) -> list[str]:
        return []

    def job(self, trial: Trial, bars: Bars | None) -> Job:
        return functools.partial(self._run, copy.deepcopy(trial), bars)

    def _run(self, trial: Trial, bars: Bars | None) -> Outcome:
        if not self.sweeper:
            return self._call(trial, bars)
        with self.sweeper.after():
            return self._call(trial, bars)

    def _follow(self, epochs: Generator[object, Any, object], trial: Trial, bars: Bars | None) -> Outcome:
        """The result of a generator: what it returns, or else the last metrics that it yields."""
        history: list[dict[str, Any]] = []
        with contextlib.closing(epochs):
            try:
                while not (bars and bars.stops(history)):
                    history.append(plain_metrics(next(epochs), self.objectives, trial.metrics))
                    if bars and bars.objective not in history[-1]:
                        raise UnusableResult(f"To prune, each epoch must yield {bars.objective!r}.")
                outcome = Outcome(history[-1], pruned=True)
            except StopIteration as end:
                if end.value is None and not history:
                    raise UnusableResult("The task yielded nothing. Yield its metrics after each epoch.") from None
                result = history[-1] if end.value is None else plain_metrics(end.value, self.objectives, trial.metrics)
                outcome = Outcome(result)
        return replace(outcome, curve=bars.curve(history) if bars else ())

    def _call(self, trial: Trial, bars: Bars | None) -> Outcome:
        try:
            result = self.function(trial.config, trial.budget, trial.seed)
            if inspect.isgenerator(result):
                outcome = self._follow(result, trial, bars)
            else:
                outcome = Outcome(plain_metrics(result, self.objectives, trial.metrics))
        except UnusableResult as error:
            outcome = Outcome(error=str(error))
        except Exception as error:
            log.debug("A trial failed.", exc_info=error)
            outcome = failure(error)
        if not self.simulated:
            return outcome
        seconds = outcome.value.get("train_seconds") if isinstance(outcome.value, dict) else None
        epochs = len(outcome.curve) if outcome.pruned else trial.budget
        return replace(
            outcome, seconds=seconds if isinstance(seconds, int | float) and 0 <= seconds < math.inf else epochs
        )

    def tidy(self, trial: Trial) -> None:
        """A function leaves no files of ours."""
