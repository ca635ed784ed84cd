"""A Slurm job for each of ours, submitted by submitit. Jobs outlive their driver, and the next one adopts them.

submitit learns of a job's end from sacct, which many clusters lack. So results come from the ticket, and a job is
lost when squeue no longer lists it. Jobs are found by name, so none is missed if a driver dies while it submits.
"""

import getpass
import hashlib
import logging
import os
import re
import shutil
import signal
import subprocess
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from nago import ranks
from nago.engines.base import TICK, Job, Outcome
from nago.engines.processes import supervise
from nago.engines.tickets import Ticket, pack
from nago.errors import ConfigError, SearchError

QUEUE_SECONDS = 5
"""Between two calls of squeue."""
_COMPLETING_SECONDS = 120
_ANSWER_SECONDS = 60
_USUAL_WAITS = ("None", "Priority", "Resources", "BeginTime")
log = logging.getLogger(__name__)


class _Entry(NamedTuple):
    job: str
    id: int
    state: str
    reason: str


def _prefix(jobs: Path) -> str:
    return f"nago-{hashlib.sha256(os.fsencode(jobs.resolve())).hexdigest()[:10]}-"


def _call(*words: str) -> str:
    try:
        return subprocess.run(words, check=True, capture_output=True, text=True, timeout=_ANSWER_SECONDS).stdout
    except subprocess.SubprocessError as error:
        raise SearchError(f"{words[0]} failed: {str(getattr(error, 'stderr', None) or error).strip()}") from error


def _queue(jobs: Path) -> list[_Entry]:
    lines = _call("squeue", "--all", "--noheader", f"--user={getpass.getuser()}", "--format=%i %j %T %r")
    found = re.findall(rf"^(\S+) {_prefix(jobs)}(\d+) (\S+) (.*)$", lines, re.M)
    return [_Entry(job, int(id), state, reason) for job, id, state, reason in found]


def _end(entries: Iterable[_Entry]) -> int:
    if live := [entry.job for entry in entries if entry.state != "COMPLETING"]:
        _call("scancel", "--quiet", *live)
    return len(live)


def cancel_jobs(jobs: Path) -> int:
    """End the Slurm jobs of that folder, if this machine has Slurm. Returns how many there were."""
    return _end(_queue(jobs)) if shutil.which("squeue") and any(jobs.glob("*/*.sh")) else 0


def _run(folder: Path, timeout: float | None) -> None:
    """In the job. Every epoch is checkpointed, so it works on until Slurm ends it, in spite of submitit's warning."""
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if cores := os.environ.get("SLURM_CPUS_PER_TASK"):
        os.environ.update(dict.fromkeys(("OMP_NUM_THREADS", ranks.CORES), cores))
    ticket = Ticket(folder)
    if ticket.is_open:
        ticket.note(supervise(ticket, timeout))


class Slurm:
    """`options` are sbatch's, without their dashes. `setup` is lines of shell that run before each job."""

    def __init__(
        self, jobs: Path, slots: int, options: Mapping[str, Any], setup: Sequence[str], timeout: float | None
    ) -> None:
        self.slots, self._jobs, self._options, self._setup, self._timeout = slots, jobs, options, setup, timeout
        self._inherited, self._asked = _queue(jobs), time.monotonic()
        self._running: dict[int, float] = {}  # When each was last seen alive.
        self._reasons = set(_USUAL_WAITS)

    def submit(self, id: int, job: Job) -> None:
        import submitit

        ticket, own = Ticket.of(self._jobs, id), [entry for entry in self._inherited if entry.id == id]
        self._inherited = [entry for entry in self._inherited if entry.id != id]
        self._running[id] = time.monotonic()
        # submitit names a job's file only after sbatch has returned. Without that file, the job is doomed.
        if any((ticket.folder / f"{entry.job}_submitted.pkl").exists() for entry in own) and ticket.is_open:
            log.info("Job %d is still with Slurm, as %s.", id, own[0].job)
            return
        _end(own)
        ticket.write(pack(job))
        executor = submitit.SlurmExecutor(ticket.folder)
        executor.update_parameters(
            **dict.fromkeys(("time", "wckey")),  # submitit would ask for five minutes, and for a key of its own.
            job_name=f"{_prefix(self._jobs)}{id}",
            setup=list(self._setup),
            use_srun=False,
            stderr_to_stdout=True,
            additional_parameters=dict(self._options),
        )
        try:
            executor.submit(_run, ticket.folder, self._timeout)
        except submitit.core.utils.FailedJobError as error:
            del self._running[id]
            raise ConfigError(f"Slurm refused the job: {str(error).strip()}\nChange the engine's settings.") from error

    def wait(self) -> dict[int, Outcome]:
        gone = self._gone() if time.monotonic() > self._asked + QUEUE_SECONDS else []
        lost = Outcome(
            error="Its Slurm job ended early: cancelled, pre-empted, or out of time or memory.", fault="lost"
        )
        tickets = {id: Ticket.of(self._jobs, id) for id in self._running}
        found = {id: ticket.give_up(lost) if id in gone else ticket.result() for id, ticket in tickets.items()}
        ended = {id: outcome for id, outcome in found.items() if outcome}
        for id in ended:
            del self._running[id]
        time.sleep(0 if ended else TICK)
        return ended

    def _gone(self) -> list[int]:
        """A job that Slurm is about to requeue is COMPLETING for a while, and one on a dead node for ever."""
        self._asked = now = time.monotonic()
        try:
            entries = _queue(self._jobs)
        except SearchError as error:
            log.warning("%s It will be asked again.", error)
            return []
        for entry in entries:
            if entry.state != "COMPLETING" and entry.id in self._running:
                self._running[entry.id] = now
            if entry.state == "PENDING" and entry.reason not in self._reasons:
                self._reasons.add(entry.reason)
                log.info("Slurm job %s waits: %s.", entry.job, entry.reason)
        listed = {entry.id for entry in entries}
        return [id for id, seen in self._running.items() if id not in listed or now > seen + _COMPLETING_SECONDS]

    def close(self) -> None:
        if self._running:
            log.info("%d Slurm jobs go on. Resume to collect them, or end them by nago cancel.", len(self._running))
