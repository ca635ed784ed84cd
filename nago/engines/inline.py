"""Run jobs one at a time in the driver's own process."""

from nago.engines.base import Job, Outcome


class Inline:
    slots = 1

    def __init__(self) -> None:
        self._waiting: list[tuple[int, Job]] = []

    def submit(self, id: int, job: Job) -> None:
        self._waiting.append((id, job))

    def wait(self) -> dict[int, Outcome]:
        id, job = self._waiting.pop(0)
        outcome = job()
        if outcome.fault == "lost":  # Its GPU has faulted. CUDA does not recover from that within a process.
            advice = "This process cannot use its GPU again. Add --engine local, which gives each job a new one."
            outcome = Outcome(error=f"{outcome.error}. {advice}", fault="fatal")
        return {id: outcome}

    def close(self) -> None:
        """Nothing runs between calls."""
