"""A driver as others see it: whether it lives, the board that `status` shows, and running it without a terminal."""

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
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock

from nago.core import files
from nago.core.errors import ConfigError, NagoError, SearchError, message_of
from nago.engines.base import TICK, WARNINGS, Backoff, Ticket, pack
from nago.engines.slurm_commands import Entry, Full, Queue, Unavailable, call

VERSION = 1
STRIKES = 3
"""A place is left out once it has lost this many different jobs in a row."""
LEFT_OUT_SECONDS = 3600
DRIVER = "driver"
"""The folder of a detached driver, within that of the jobs."""
_BOARD, _DRIVER_NOTE, _IDLE = "board.json", "driver.txt", "idle"
_SLURM_WITHOUT_REASON = {"Slurm says None.": "Slurm has given no reason yet."}
"""squeue prints None for a job that the scheduler has yet to look at."""
log = logging.getLogger(__name__)
MOST_IDLE = 3
"""A chain stops after this many drivers in a row under which no job ran."""
LOG = "driver.log"
_MOST_MARGIN = 600
"""A driver passes on when a third of its time is left, or this many seconds if that is less."""
_LEAVING_SECONDS = 10
_is_driver = False


def is_locked(folder: Path) -> bool:
    """Whether a process has the folder's lock. Where that cannot be tried, as on a read-only disk, it may have."""
    if not (folder / files.LOCK).exists():
        return False
    try:
        with filelock.FileLock(folder / files.LOCK, timeout=0):
            return False
    except OSError:  # A Timeout is one.
        return True


def is_in_use(folder: Path) -> bool:
    """Whether a writer has `folder` and is alive. Only the lock of one that was killed is taken, for a moment."""
    return files.is_held(folder) and is_locked(folder)


def _stored(jobs: Path) -> dict[str, Any]:
    """The board only informs and advises, so a damaged one counts as empty."""
    with contextlib.suppress(ConfigError), files.intact(_BOARD):
        record = files.unstamp(files.read_json(jobs / _BOARD), "board", VERSION, _BOARD)
        left_out = {place: until for place, until in record["left_out"].items() if until > time.time()}
        return {"waiting": dict(record["waiting"]), "left_out": left_out, "held": dict(record["held"])}
    return {"waiting": {}, "left_out": {}, "held": {}}


def read_board(folder: Path) -> dict[str, Any]:
    """For a study: how many jobs are `waiting`, or were `held`, by reason; the places `left_out`; the `driver`."""
    jobs = folder / files.JOBS
    stored = _stored(jobs)
    note = None
    with contextlib.suppress(OSError):
        note = (jobs / _DRIVER_NOTE).read_text()
    waiting = {_SLURM_WITHOUT_REASON.get(reason, reason): count for reason, count in stored["waiting"].items()}
    return {
        "waiting": waiting if is_in_use(jobs) else {},
        "held": stored["held"],
        "left_out": sorted(stored["left_out"]),
        "driver": note,
    }


def note_driver(jobs: Path, text: str | None) -> None:
    """Say where a detached driver is, or why it has stopped."""
    with contextlib.suppress(OSError):
        if text is None:
            (jobs / _DRIVER_NOTE).unlink()
        else:
            files.write_bytes(jobs / _DRIVER_NOTE, text.encode(errors="replace"))


def count_idle_driver(jobs: Path) -> int:
    """Called as a detached driver starts. Gives how many before it, in a row, have seen no job run."""
    with (jobs / DRIVER / _IDLE).open("ab") as marks:
        marks.write(b".")
        return marks.tell() - 1


def forget_idle_drivers(jobs: Path) -> None:
    (jobs / DRIVER / _IDLE).unlink(missing_ok=True)


class Board:
    """A place is a node, a GPU or a worker. One that is left out comes back after an hour, until its next loss."""

    def __init__(self, jobs: Path) -> None:
        self._jobs = jobs
        self._written = _stored(jobs)
        self._left_out: dict[str, float] = dict(self._written["left_out"])
        self._held = Counter(self._written["held"])
        self._waiting: dict[str, int] = {}
        self._strikes: dict[str, set[int]] = defaultdict(set)
        self._last_lost_at: dict[int, str] = {}
        self._write()

    @property
    def left_out(self) -> set[str]:
        return {place for place, until in self._left_out.items() if until > time.time()}

    def avoided(self, id: int) -> set[str]:
        """Where a job should not start, if there is any other place: also where it has just been lost."""
        return self.left_out | ({self._last_lost_at[id]} if id in self._last_lost_at else set())

    def lost(self, id: int, place: str) -> None:
        self._last_lost_at[id] = place
        self._strikes[place].add(id)
        if len(self._strikes[place]) >= STRIKES and place not in self.left_out:
            log.warning("%s keeps losing jobs, and is left out for an hour, as long as there is another.", place)
            self._left_out[place] = time.time() + LEFT_OUT_SECONDS
            self._write()

    def worked(self, id: int, place: str) -> None:
        self._last_lost_at.pop(id, None)
        self._strikes.pop(place, None)
        self._left_out.pop(place, None)
        self._write()

    def set_waiting(self, reasons: Mapping[str, int]) -> None:
        self._waiting = dict(reasons)
        self._write()

    def saw_work(self) -> None:
        forget_idle_drivers(self._jobs)
        if (home := self._jobs.parent.parent).joinpath(files.AUTO).is_file():  # Its driver is that of all its steps.
            forget_idle_drivers(home / files.JOBS)

    def note_held(self, reason: str) -> None:
        self._held[reason] += 1
        self._write()

    def _write(self) -> None:
        record = {"waiting": self._waiting, "left_out": dict(self._left_out), "held": dict(self._held)}
        if record != self._written:
            with contextlib.suppress(OSError):  # A full disk is reported by what cannot do without it.
                files.write_json(self._jobs / _BOARD, files.stamp("board", VERSION) | record)
                self._written = record


# Run a driver without a terminal: in the background, or as a chain of Slurm jobs.
#
# A driver may be killed at any moment without loss, so one whose successor is queued simply exits.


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
        run = "nago.engines.driver_job", str(self.jobs)
        entry = queue.submit(DRIVER, self.ticket.folder, options, self.setup, *run, is_driver=True)
        note_driver(self.jobs, f"It waits as Slurm job {entry.job}.")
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
        raise SearchError(f"The driver did not start. {read_board(jobs.parent)['driver'] or ''} See {jobs / LOG}.")


def is_detached(folder: Path) -> bool:
    """Whether a detached driver runs or waits for the study, or did so when it was killed."""
    return Ticket(folder / files.JOBS / DRIVER).is_open


def was_killed(folder: Path, ask_slurm: bool = False) -> bool:
    """Whether a detached driver has gone without a word. Only Slurm knows that of one of its jobs."""
    jobs = folder / files.JOBS
    note = read_board(folder)["driver"]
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
        forget_idle_drivers(jobs)
        note_driver(jobs, None)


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
                note_driver(driver.jobs, f"It is requeued as Slurm job {job}.")
            os._exit(0)
        except (NagoError, OSError) as error:
            log.warning("No successor yet. %s", error)
            time.sleep(min(30, max(TICK, left / 30)))


def _drive(driver: Driver) -> None:
    job = os.environ["SLURM_JOB_ID"] if driver.options is not None else None
    place = f"Slurm job {job}" if job else f"process {os.getpid()} on {socket.gethostname()}"
    note_driver(driver.jobs, f"It runs as {place}.")
    log.info("The driver runs as %s.", place)
    if job:
        if count_idle_driver(driver.jobs) >= MOST_IDLE:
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
        note_driver(jobs, note)
        files.forget_dead_holders(jobs, jobs.parent)
    return int(note is not None)
