"""Several samples of one config, as one result."""

import statistics
from collections.abc import Sequence
from dataclasses import replace

from nago.trial import Score, State, Trial


def merged(trials: Sequence[Trial]) -> Trial:
    """The first finished trial, with the mean metrics of all that finished. It fails only if all did."""
    if len(trials) == 1:
        return trials[0]
    done = [trial for trial in trials if trial.state is State.DONE]
    if len(done) < 2:
        return (done or sorted(trials, key=lambda trial: trial.lost))[0]
    samples = tuple(trial.metrics for trial in done)
    means = {
        name: statistics.mean(sample[name] for sample in samples)
        for name in samples[0]
        if all(isinstance(sample.get(name), int | float) for sample in samples)
    }
    return Score(**vars(replace(done[0], metrics=samples[0] | means)), samples=samples)


class Repeats:
    """Turns a study's events into those that its optimizer hears: one start and one end for each proposal."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._open: dict[int, dict[int, Trial]] = {}
        self._filled: set[int] = set()

    def tell(self, event: Trial) -> Trial | None:
        rejected = event.state is State.REJECTED
        if self._count == 1 or (rejected and event.repeat_of is None):
            return event
        first = event.id if event.repeat_of is None else event.repeat_of
        group = self._open.setdefault(first, {})
        if not rejected:
            group[event.id] = event
        if rejected or len(group) == self._count:  # If no further sample keeps the limits, those there are must do.
            self._filled.add(first)
        if event.state is State.RUNNING:
            return event if event.id == first else None
        if first not in self._filled or any(trial.state is State.RUNNING for trial in group.values()):
            return None
        return replace(merged(list(self._open.pop(first).values())), id=first)

    def unfilled(self) -> int | None:
        """The first trial of the proposal that still lacks samples, if one does."""
        return next((first for first in self._open if first not in self._filled), None)
