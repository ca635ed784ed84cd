"""What every driver does around an engine: collect, retry, and stop when cancelled."""

import contextlib
import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import filelock

from nago import files, values
from nago.engines.base import Engine, Job, Outcome
from nago.engines.board import DRIVER, Board
from nago.engines.detached import retire
from nago.engines.setup import EngineSetup
from nago.engines.slurm import cancel_jobs
from nago.engines.tickets import Ticket
from nago.errors import ConfigError, SearchError

_CANCELLED = "cancelled"
_STOP_SECONDS = 60
log = logging.getLogger(__name__)


@dataclass
class _InHand:
    job: Job
    progress: int
    losses: int = 0


def _progress(job: Job) -> int:
    return int(getattr(job, "progress", int)())


class Dispatcher:
    """A job is given up after `retries` retries. A loss after which its checkpoint had grown does not count."""

    def __init__(self, jobs: Path, engine: Engine, retries: int, board: Board | None = None) -> None:
        self._board = board or Board(jobs)
        self._jobs, self._engine, self._retries = jobs, engine, retries
        self._in_hand: dict[int, _InHand] = {}
        self._collected: dict[int, Outcome] = {}

    @classmethod
    @contextlib.contextmanager
    def open(cls, folder: Path, settings: EngineSetup, clock: float = 0) -> Iterator["Dispatcher"]:
        """For the study or runs in `folder`. A simulated engine starts at `clock`."""
        jobs = folder.resolve() / files.JOBS
        with files.writing_to(jobs):
            (jobs / _CANCELLED).unlink(missing_ok=True)
            retire(jobs)
            board = Board(jobs)
            with contextlib.closing(settings.start(jobs, board, clock)) as engine:
                yield cls(jobs, engine, settings.retries, board)

    def __len__(self) -> int:
        return len(self._in_hand)

    @property
    def has_room(self) -> bool:
        return len(self) < self._engine.slots

    def check_wanted(self) -> None:
        if (self._jobs / _CANCELLED).exists():
            raise SearchError("It was stopped by nago cancel. Run the same command again to go on.")

    def start(self, id: int, job: Job, key: str = "", resumed: bool = True) -> None:
        """Hand a job to the engine. One that finished while no driver ran is collected, and not run again.

        `key` stands for all that the result depends on: what an earlier job left under another key is dropped. A
        ticket without a key, as version 1 wrote them, counts only for a job that is known to be `resumed`.
        """
        self.check_wanted()
        self._in_hand[id] = _InHand(job, _progress(job))
        ticket = Ticket.of(self._jobs, id)
        if ticket.folder.exists() and ticket.key() != key and not (resumed and ticket.key() is None):
            ticket.clear()
        if earlier := ticket.result():
            self._collected[id] = earlier
            return
        self._engine.submit(id, job)
        if ticket.is_open:
            ticket.set_key(key)

    def outcomes(self) -> Iterator[tuple[int, Outcome]]:
        """Wait a little, and give the jobs that have ended for good. A ticket stays until the caller asks for more."""
        ended, self._collected = self._collected or self._engine.wait(), {}
        for id, outcome in sorted(ended.items(), key=lambda entry: (bool(entry[1].fault), entry[1].finished or 0)):
            if outcome.place and not outcome.fault:
                self._board.worked(id, outcome.place)
            if outcome.fault and self._retried(id, outcome):
                continue
            losses = self._in_hand.pop(id).losses
            lost = f"Lost {losses} time{'s' * (losses > 1)}, and given up. {outcome.error}"
            yield id, replace(outcome, error=lost) if outcome.fault else outcome
            self.forget(id)
        self.check_wanted()

    def forget(self, id: int, only_if_done: bool = False) -> None:
        if (ticket := Ticket.of(self._jobs, id)).result() or not only_if_done:
            ticket.clear()

    def _retried(self, id: int, outcome: Outcome) -> bool:
        self.check_wanted()
        if outcome.fault == "fatal":
            raise SearchError(f"{outcome.error} Then run the same command again to go on.")
        held, progress = self._in_hand[id], _progress(self._in_hand[id].job)
        counts = outcome.fault == "hung" or progress <= held.progress
        held.losses += counts
        if counts and outcome.place:
            self._board.lost(id, outcome.place)
        held.progress = progress
        if held.losses > self._retries:
            return False
        log.warning("Job %d was lost, and starts again. %s", id, outcome.error)
        self._engine.submit(id, held.job)
        return True


def cancel(folder: str | os.PathLike[str]) -> dict[str, int]:
    """Stop the driver of a study or of final runs, from any machine that sees the folder, and end its jobs.

    Nothing that is finished or checkpointed is lost. Returns how many `drivers` and `slurm_jobs` were ended.
    """
    jobs = values.path("folder", folder) / files.JOBS
    if not jobs.is_dir():
        raise ConfigError(f"{jobs.parent} has never had jobs. Give the --output of nago search or nago train.")
    retire(jobs)
    lock, drivers = filelock.FileLock(jobs / files.LOCK), 0
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        drivers = 1
        (jobs / _CANCELLED).touch()
        with contextlib.suppress(filelock.Timeout):
            lock.acquire(_STOP_SECONDS)
    try:
        ended = cancel_jobs(jobs)
        if not lock.is_locked:
            log.warning("The driver is busy with a trial of its own, and will stop after it.")
    finally:
        lock.release()
    files.forget_dead_holders(jobs, jobs.parent)
    names = [entry.name for entry in ended]
    return {"drivers": int(drivers or DRIVER in names), "slurm_jobs": len(names) - names.count(DRIVER)}
