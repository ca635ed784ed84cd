"""The interface between a driver and the place where its jobs run, and the two engines within the driver's process.

All others talk through a job's folder, its ticket. An outcome waits there for a driver that has died.
"""

import contextlib
import errno
import heapq
import json
import logging
import os
import pickle
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Protocol

import cloudpickle
import filelock
import psutil

from nago.core import files, migrations
from nago.core.errors import ConfigError, message_of, says_out_of_memory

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
VERSION = 2
LOG = "log.txt"
_JOB = "job.pickle"
_KEY = "key"
_OUTCOME = "outcome.json"
_RESERVED = 8192
_LAST_WORDS = 400
_LOCAL_LOCKS = ("localflock", "nolock", "local_lock=all", "local_lock=flock")
"""The options of Lustre and NFS under which a lock holds on one machine only."""
log = logging.getLogger(__name__)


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


def pack(job: object) -> bytes:
    """With the driver's import path and working folder, which the worker takes on first."""
    try:
        return pickle.dumps(([os.path.abspath(path) for path in sys.path], os.getcwd(), cloudpickle.dumps(job)))
    except Exception as error:  # Each kind of object raises its own.
        raise ConfigError(
            f"The task cannot be sent to another process ({error}). Open files and connections inside it, or use the "
            "inline engine."
        ) from error


@dataclass(frozen=True)
class Ticket:
    """A driver writes the job anew each time it submits it, and never reads it. Outcomes are JSON."""

    folder: Path

    @classmethod
    def of(cls, jobs: Path, id: int) -> "Ticket":
        return cls(jobs / f"{id:04d}")

    @property
    def job_file(self) -> Path:
        return self.folder / _JOB

    @property
    def is_open(self) -> bool:
        return self.job_file.exists()

    def key(self) -> str | None:
        """What the driver says the job's result depends on."""
        try:
            return (self.folder / _KEY).read_text()
        except FileNotFoundError:
            return None

    def set_key(self, key: str) -> None:
        files.write_bytes(self.folder / _KEY, key.encode())

    def write(self, packed: bytes) -> None:
        """The outcome's room is taken now, so that a result can be stored on a disk that has filled up since."""
        files.write_bytes(self.job_file, packed)
        with contextlib.suppress(filelock.Timeout), filelock.FileLock(self.folder / files.LOCK, timeout=0):
            if not self.result():  # An attempt that was taken for lost may be storing its result.
                self._store(None)

    def _store(self, outcome: Outcome | None) -> None:
        record = json.dumps(files.stamp("outcome", VERSION) | vars(outcome)) if outcome else ""
        with open(os.open(self.folder / _OUTCOME, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            file.write(record.encode().ljust(_RESERVED))
            file.truncate()
            if outcome:
                os.fsync(file.fileno())

    def outcome(self) -> Outcome | None:
        try:
            record = json.loads((self.folder / _OUTCOME).read_bytes())
        except (FileNotFoundError, ValueError):  # Not there yet, or half written.
            return None
        with files.intact(self.folder / _OUTCOME):
            stored = migrations.outcome(files.unstamp(record, "outcome", VERSION, self.folder / _OUTCOME))
            return replace(Outcome(**stored), finished=None)

    def result(self) -> Outcome | None:
        """The outcome, if it is one that no retry will replace."""
        outcome = self.outcome()
        return outcome if outcome and not outcome.fault else None

    def give_up(self, outcome: Outcome) -> Outcome:
        """The worker's own outcome if it left one, and else this one, with the worker's last words."""
        if own := self.outcome():
            return own
        logs = [path for path in (self.folder / LOG, *sorted(self.folder.glob("*_log.*"))[-1:]) if path.exists()]
        words = " ".join(" ".join(map(_end_of, logs)).split())
        return replace(outcome, error=f"{outcome.error} Its log ends: {words}") if words else outcome

    def load(self) -> Job:
        paths, folder, payload = pickle.loads(self.job_file.read_bytes())
        sys.path += [path for path in paths if path not in sys.path]
        with contextlib.suppress(OSError):  # Another machine may lack it.
            os.chdir(folder)
        job: Job = pickle.loads(payload)
        return job

    def execute(self) -> None:
        """In the worker. Two attempts never run at once, and none runs once there is a result."""
        if not self.is_open:
            return
        with filelock.FileLock(self.folder / files.LOCK):
            if self.result() or not self.is_open:
                return
            self._store(None)
            started = time.monotonic()
            key = self.key()
            try:
                outcome = self.load()()
            except BaseException as error:
                sys.excepthook(type(error), error, error.__traceback__)
                outcome = mishap(error)
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # The process ends once this is stored.
            seconds = time.monotonic() - started if outcome.seconds is None else outcome.seconds
            if key in (None, self.key()):  # Otherwise the folder has gone to another job meanwhile.
                self._store(replace(outcome, seconds=seconds))

    def clear(self) -> None:
        """Remove all but a log that says something."""
        log = self.folder / LOG
        if log.exists() and log.stat().st_size:
            log.replace(self.folder.with_suffix(".log"))
        shutil.rmtree(self.folder, ignore_errors=True)


def _end_of(path: Path) -> str:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _LAST_WORDS))
        return file.read().decode(errors="replace")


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


def check_platform(user: str, output: Path, is_remote: bool) -> None:
    """`user` is what needs processes and locks, such as "The local engine". Nothing is left on the disk."""
    if not hasattr(os, "fork"):
        raise ConfigError(f"{user} needs Linux or macOS. On Windows, use WSL, or the inline engine.")
    import fcntl

    folder = next(path for path in (output.resolve(), *output.resolve().parents) if path.is_dir())
    try:
        with tempfile.TemporaryFile(dir=folder, prefix=".") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP):  # Others show when the folder is written.
            raise ConfigError(
                f"{user} needs locks, and the file system of {folder} has no flock ({error.strerror}). Choose an "
                "--output on another one, or have it mounted with the option flock."
            ) from error
    if is_remote:
        mounts = [mount for mount in psutil.disk_partitions(all=True) if folder.is_relative_to(mount.mountpoint)]
        options = max(mounts, key=lambda mount: len(mount.mountpoint)).opts.split(",") if mounts else []
        for option in set(options).intersection(_LOCAL_LOCKS):
            log.warning(f"{folder} is mounted with {option}, so a trial whose node is cut off may run twice at once.")
