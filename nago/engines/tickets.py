"""A job's folder, through which a driver and a worker talk. An outcome waits there for a driver that has died."""

import contextlib
import json
import os
import pickle
import shutil
import signal
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path

import cloudpickle
import filelock

from nago import files, migrations
from nago.engines.base import Job, Outcome, mishap
from nago.errors import ConfigError

VERSION = 2
LOG = "log.txt"
_JOB = "job.pickle"
_KEY = "key"
_OUTCOME = "outcome.json"
_RESERVED = 8192
_LAST_WORDS = 400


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
