"""The interface between a study and the place where its trials run."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class Outcome:
    """What a job returned, or why it failed. Times that are None are taken from the caller's clock."""

    value: object = None
    error: str | None = None
    seconds: float | None = None
    finished: float | None = None


Job = Callable[[], Outcome]


class Engine(Protocol):
    slots: int
    """How many jobs may be in hand at once."""

    def submit(self, id: int, job: Job) -> None: ...

    def wait(self) -> dict[int, Outcome]:
        """Block until at least one job has ended, and give the outcomes by id."""
