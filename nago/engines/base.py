"""The interface between a driver and the place where its jobs run."""

import errno
import signal
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from nago.errors import ConfigError, message_of, says_out_of_memory

TICK = 0.5
"""The most seconds that an engine with workers of its own keeps its driver waiting."""
GRACE_SECONDS = 20
"""How long a job whose driver has gone may take to store its step."""
WARNINGS = [getattr(signal, name) for name in ("SIGUSR1", "SIGUSR2") if hasattr(signal, name)]
"""The signals by which Slurm says that a job's time is nearly over."""
THREAD_SETTINGS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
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
    "lost" with its worker, it "hung", or it met something "fatal" that no retry mends. `place` is the node, GPU or
    worker that it ran on. Only a simulated job has `finished`, since machines' clocks differ. A trial that may be
    `pruned` has its learning `curve`.
    """

    value: object = None
    error: str | None = None
    seconds: float | None = None
    finished: float | None = None
    fault: Literal["lost", "hung", "fatal"] | None = None
    place: str | None = None
    curve: Sequence[float | None] = ()
    pruned: bool = False


class Backoff:
    """Waits that double from `first` to `most` seconds."""

    def __init__(self, first: float, most: float) -> None:
        self._first = self._next = first
        self.most = most
        self._due = 0.0

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def wait(self) -> float:
        """Start the next wait, and give its length."""
        seconds = self._next
        self._due = time.monotonic() + seconds
        self._next = min(self.most, 2 * seconds)
        return seconds

    def reset(self, is_due: bool = True) -> None:
        """Go back to the first wait. Unless it `is_due` at once, one that has begun is cut down to that."""
        self._next = self._first
        self._due = 0.0 if is_due else min(self._due, time.monotonic() + self._first)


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
