"""Run a driver without a terminal: in the background, or as a chain of Slurm jobs.

A driver may be killed at any moment without loss, so one whose successor is queued simply exits.
"""

import contextlib
import logging
import math
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock

from nago import files
from nago.engines import board
from nago.engines.base import TICK, WARNINGS, Backoff
from nago.engines.board import DRIVER
from nago.engines.liveness import is_locked
from nago.engines.slurm_commands import Entry, Full, Queue, Unavailable, call
from nago.engines.tickets import Ticket, pack
from nago.errors import ConfigError, NagoError, SearchError, message_of

MOST_IDLE = 3
"""A chain stops after this many drivers in a row under which no job ran."""
LOG = "driver.log"
_MOST_MARGIN = 600
"""A driver passes on when a third of its time is left, or this many seconds if that is less."""
_LEAVING_SECONDS = 10
_is_driver = False
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Driver:
    """`work` drives the study whose jobs lie in `jobs`. With sbatch's `options`, it does so as a Slurm job."""

    jobs: Path
    work: Callable[[], object]
    options: Mapping[str, Any] | None
    setup: Sequence[str]

    @property
    def ticket(self) -> Ticket:
        return Ticket(self.jobs / DRIVER)

    def submit(self, after: str | None = None) -> Entry:
        """Queue it, unless Slurm has one already besides the job that it comes `after`."""
        queue = Queue(self.jobs)
        for entry in queue.entries():
            if entry.name == DRIVER and entry.job != after and entry.state in ("PENDING", "RUNNING"):
                return entry
        options = dict(self.options or {}) | ({"dependency": f"afterany:{after}"} if after else {})
        entry = queue.submit(DRIVER, self.ticket.folder, options, self.setup, "nago.engines.driver_job", str(self.jobs))
        board.note_driver(self.jobs, f"It waits as Slurm job {entry.job}.")
        return entry


def detach(driver: Driver) -> None:
    """Start the driver elsewhere, and return once it is on its way."""
    packed = pack(driver)
    jobs = driver.jobs
    driver.ticket.folder.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(filelock.Timeout), filelock.FileLock(driver.ticket.folder / files.LOCK, _LEAVING_SECONDS):
        pass  # A driver that has just been cancelled closes its ticket as it leaves, and must not close ours.
    retire(jobs)
    files.write_bytes(driver.ticket.job_file, packed)
    if driver.options is None:
        _start_in_background(driver)
        return
    patience = Backoff(2, 60)
    is_cleared = False
    while True:
        try:
            if not is_cleared:  # An earlier chain's job has other options, and may have seen its ticket closed.
                queue = Queue(jobs)
                queue.end(entry for entry in queue.entries() if entry.name == DRIVER)
                is_cleared = True
            driver.submit()
            return
        except Unavailable as error:
            log.warning("%s The driver will be submitted again.", error)
            time.sleep(patience.wait())
        except ConfigError as error:
            retire(jobs)
            raise ConfigError(f"{error} For the driver's own job, give --driver-sbatch.") from error


def _start_in_background(driver: Driver) -> None:
    """It waits until the driver holds the folder, so that `status --watch` and `cancel` find it."""
    jobs = driver.jobs
    process = subprocess.Popen(
        [sys.executable, "-P", "-u", "-m", "nago.engines.driver_job", str(jobs)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        start_new_session=True,
    )
    threading.Thread(target=process.wait, daemon=True).start()
    while not files.is_held(jobs, by=process.pid) and process.returncode is None:
        time.sleep(0.05)
    if process.returncode:
        raise SearchError(f"The driver did not start. {board.read(jobs.parent)['driver'] or ''} See {jobs / LOG}.")


def is_detached(folder: Path) -> bool:
    """Whether a detached driver runs or waits for the study, or did so when it was killed."""
    return Ticket(folder / files.JOBS / DRIVER).is_open


def was_killed(folder: Path, ask_slurm: bool = False) -> bool:
    """Whether a detached driver has gone without a word. Only Slurm knows that of one of its jobs."""
    jobs = folder / files.JOBS
    note = board.read(folder)["driver"]
    if not note or is_locked(jobs / DRIVER) or not is_detached(folder):
        return False
    if "Slurm job" not in note:
        return True
    with contextlib.suppress(NagoError):
        return ask_slurm and all(entry.name != DRIVER for entry in Queue(jobs).entries()) and is_detached(folder)
    return False


def retire(jobs: Path) -> None:
    """End a chain: none of its drivers starts any more. A driver's own search does not end its chain."""
    if not _is_driver:
        Ticket(jobs / DRIVER).job_file.unlink(missing_ok=True)
        board.forget_idle_drivers(jobs)
        board.note_driver(jobs, None)


def _seconds_left(jobs: Path, job: str) -> float:
    patience = Backoff(2, 60)
    while True:
        with contextlib.suppress(Unavailable):
            own = [entry for entry in Queue(jobs).entries() if (entry.job, entry.name) == (job, DRIVER)]
            return own[0].seconds_left if own else math.inf
        time.sleep(patience.wait())


def _pass_on(driver: Driver, job: str, is_warned: threading.Event) -> None:
    """Before the job's time ends, or at Slurm's warning. Without room for a successor, the job is requeued."""
    left = _seconds_left(driver.jobs, job)
    is_warned.wait(min(left - min(_MOST_MARGIN, left / 3), threading.TIMEOUT_MAX))
    while driver.ticket.is_open:
        try:
            try:
                log.info("Passing on to Slurm job %s.", driver.submit(after=job).job)
            except Full as error:
                log.info("%s So this job is requeued.", error)
                call("scontrol", "requeue", job)
                board.note_driver(driver.jobs, f"It is requeued as Slurm job {job}.")
            os._exit(0)
        except (NagoError, OSError) as error:
            log.warning("No successor yet. %s", error)
            time.sleep(min(30, max(TICK, left / 30)))


def _drive(driver: Driver) -> None:
    job = os.environ["SLURM_JOB_ID"] if driver.options is not None else None
    place = f"Slurm job {job}" if job else f"process {os.getpid()} on {socket.gethostname()}"
    board.note_driver(driver.jobs, f"It runs as {place}.")
    log.info("The driver runs as %s.", place)
    if job:
        if board.count_idle_driver(driver.jobs) >= MOST_IDLE:
            raise SearchError(f"No job has run under the last {MOST_IDLE} drivers. See why jobs wait, in {LOG}.")
        is_warned = threading.Event()
        for number in WARNINGS:
            signal.signal(number, lambda *_: is_warned.set())
        threading.Thread(target=_pass_on, args=(driver, job, is_warned), daemon=True).start()
    driver.work()


def main(jobs: Path) -> int:
    ticket = Ticket(jobs / DRIVER)
    for stream in 1, 2:
        os.dup2(os.open(jobs / LOG, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666), stream)
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("nago").setLevel(logging.INFO)
    with filelock.FileLock(ticket.folder / files.LOCK):  # A predecessor on a node that is cut off may still run.
        if not ticket.is_open:
            return 0
        global _is_driver
        _is_driver = True
        note = None
        try:
            driver: Any = ticket.load()
            _drive(driver)
        except Exception as error:
            log.error("%s", error, exc_info=not isinstance(error, NagoError))
            note = f"It has stopped. {message_of(error)}"
        _is_driver = False
        retire(jobs)
        board.note_driver(jobs, note)
        files.forget_dead_holders(jobs, jobs.parent)
    return int(note is not None)
