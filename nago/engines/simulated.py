"""Run jobs at once, but hand their outcomes over as workers on a simulated clock would."""

import heapq
from dataclasses import replace

from nago.engines.base import Job, Outcome


class Simulated:
    """A job lasts the `seconds` of its outcome. `now` is the clock, and a resumed study sets its start."""

    def __init__(self, slots: int, now: float = 0.0) -> None:
        self.slots, self.now = slots, now
        self._running: list[tuple[float, int, Outcome]] = []

    def submit(self, id: int, job: Job) -> None:
        outcome = job()
        heapq.heappush(self._running, (self.now + (outcome.seconds or 0), id, outcome))

    def wait(self) -> dict[int, Outcome]:
        self.now, id, outcome = heapq.heappop(self._running)
        return {id: replace(outcome, finished=self.now)}

    def close(self) -> None:
        """Nothing runs between calls."""
