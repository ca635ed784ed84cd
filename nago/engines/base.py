"""The interface between a driver and the place where its jobs run."""

import errno
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Protocol

from nago.errors import ConfigError, message_of, says_out_of_memory

TICK = 0.5
"""The most seconds that an engine with workers of its own keeps its driver waiting."""
_GPU_FAULTS = (
    "CUDA error",
    "AcceleratorError",
    "NCCL error",
    "CUDNN_STATUS_EXECUTION_FAILED",
    "CUDNN_STATUS_INTERNAL_ERROR",
    "CUDNN_STATUS_NOT_INITIALIZED",
    "driver on your system is too old",
)


@dataclass(frozen=True)
class Outcome:
    """What a job returned, as plain JSON, or why it did not. Times that are None are taken from the caller's clock.

    An `error` without a `fault` is the job's own, and a result. The other faults say nothing about the job: it was
    "lost" with its worker, it "hung", or it met something "fatal" that no retry mends.
    """

    value: object = None
    error: str | None = None
    seconds: float | None = None
    finished: float | None = None
    fault: Literal["lost", "hung", "fatal"] | None = None


def failure(error: BaseException) -> Outcome:
    """An exception of a job. A full disk and a fault of the GPU are not the job's doing."""
    place = traceback.extract_tb(error.__traceback__)[-1]
    text = f"{type(error).__name__}: {message_of(error)[:2000]} (in {place.name}, line {place.lineno})"
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return Outcome(error=f"The disk is full: {error}. Free some space.", fault="fatal")
    on_gpu = any(sign in text for sign in _GPU_FAULTS) and not says_out_of_memory(text)
    return Outcome(error=text, fault="lost" if on_gpu else None)


def mishap(error: BaseException) -> Outcome:
    """An exception that a job did not take as its own."""
    if isinstance(error, ConfigError):
        return Outcome(error=str(error), fault="fatal")
    found = failure(error)
    return Outcome(error=found.error, fault=found.fault or "lost")


Job = Callable[[], Outcome]
"""It may have `progress()`, a number that grows as its checkpoint does, and `imports`, the modules that it loads."""


class Engine(Protocol):
    @property
    def slots(self) -> int:
        """How many jobs may be in hand at once."""

    def submit(self, id: int, job: Job) -> None: ...

    def wait(self) -> dict[int, Outcome]:
        """The outcomes, by id, of jobs that have ended. There may be none yet."""

    def close(self) -> None:
        """Jobs in hand end here, unless the engine is one whose jobs outlive their driver."""
