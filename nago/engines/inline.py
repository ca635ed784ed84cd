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
        return {id: job()}

    def close(self) -> None:
        """Nothing runs between calls."""
