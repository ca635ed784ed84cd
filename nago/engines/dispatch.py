"""Check an engine's settings and start it. Every driver then collects, retries, and stops when it is cancelled."""

import contextlib
import functools
import json
import logging
import os
import re
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import filelock

from nago.core import files, machine, values
from nago.core.errors import ConfigError, SearchError, need, show
from nago.engines.base import Engine, Inline, Job, Outcome, Simulated, Ticket, check_platform
from nago.engines.driver import DRIVER, Board, Driver, retire
from nago.engines.local import Local, visible_gpus
from nago.engines.slurm import Slurm, cancel_jobs
from nago.engines.slurm_commands import FROM_SETTINGS, asks_for_gpus, driver_options, offers_gpus, trial_options
from nago.settings.training import MAX_LOCAL, EngineSettings

TLS_KEYS = ("tls_ca", "tls_cert", "tls_key")
_OWN = {
    "local": ("per_gpu",),
    "slurm": (*FROM_SETTINGS, "gpus", "setup", "sbatch", "driver_sbatch", "poll_interval"),
    "dask": ("address", "client", *TLS_KEYS),
}
"""The settings that only one engine uses."""
_DEFAULT_ON_CPU = 8
_DEFAULT_ON_SLURM = 4
_POLL_SECONDS = 60
log = logging.getLogger(__name__)
_CANCELLED = "cancelled"
_STOP_SECONDS = 60


class EngineSetup:
    """An engine with checked settings, not yet started. `device` is where jobs train, or None for a user's own jobs."""

    def __init__(self, settings: EngineSettings, output: Path | None, device: str | None) -> None:
        if hasattr(settings.engine, "submit"):
            settings = replace(settings, engine="dask", client=settings.engine)
        self.name: str = settings.engine or ("inline" if settings.client is None else "dask")
        self.retries = settings.retries
        self.timeout = settings.trial_timeout
        self.parallel = settings.parallel
        self.device = device
        self._settings = settings
        self._given = {key: value for key, value in vars(settings).items() if value is not None}
        self._idle = [key for name, keys in _OWN.items() for key in keys if key in self._given and name != self.name]
        if self._idle:
            log.warning("The %s engine ignores %s.", self.name, ", ".join(self._idle))
        if self.is_in_process and self.timeout:
            raise ConfigError("trial_timeout can only end a trial in another process. Use --engine local.")
        if self.name == "inline" and (self.parallel or 1) > 1:
            raise ConfigError(f"The inline engine runs one trial at a time, not {self.parallel}. Use --engine local.")
        if self.name == "simulated" and device:
            raise ConfigError("The simulated engine is for a table or a function as task, and not for real training.")
        if not self.is_in_process:
            check_platform(f"The {self.name} engine", output or Path.cwd(), self.is_remote)
        if self.name == "local":
            self._check_local()
        elif self.name == "slurm":
            self._check_slurm(output)
        elif self.name == "dask":
            self._check_dask()

    @property
    def is_in_process(self) -> bool:
        return self.name in ("inline", "simulated")

    @property
    def is_remote(self) -> bool:
        """Whether jobs may have other devices than this machine."""
        return self.name in ("slurm", "dask")

    def to_dict(self, refer: Callable[[Path], object]) -> dict[str, Any]:
        """What starts this engine again, as JSON. `refer` gives the stored form of a path. A client has none."""
        if self._settings.client is not None:
            return {}
        own = {key: refer(x) if key in TLS_KEYS else x for key, x in self._given.items() if key not in self._idle}
        return dict(json.loads(json.dumps(own, default=str)), engine=self.name)

    def _check_local(self) -> None:
        values.integer("parallel", self.parallel or 1, 1, MAX_LOCAL)
        self._gpus = [] if self.device == "cpu" else visible_gpus()
        if index := (self.device or "").partition(":")[2]:  # A job sees only its own GPU.
            if not (chosen := self._gpus[int(index) :][:1]):
                raise ConfigError(
                    f"device is {self.device}, but {len(self._gpus)} GPUs are visible. Use --device auto."
                )
            self._gpus, self.device = chosen, "cuda"
        room = len(self._gpus) * (self._settings.per_gpu or 1)
        if self._settings.per_gpu and 0 < room < (self.parallel or 0):
            raise ConfigError(f"parallel is {self.parallel}, but per_gpu leaves room for {room}. Leave one out.")
        self.parallel = self.parallel or min(room, MAX_LOCAL) or min(machine.cores(), _DEFAULT_ON_CPU)

    def _check_slurm(self, output: Path | None) -> None:
        if re.search(r"[%\\\x00-\x1f]", str((output or Path()).resolve())):
            raise ConfigError(f"Slurm cannot write to {show(str(output))}. Choose a path without %, \\ or line breaks.")
        self._options = options = trial_options(self._given)
        self._driver_options = driver_options(options, self._settings.driver_sbatch)
        self._setup = list(map(str, self._settings.setup or ()))
        self.parallel = self.parallel or _DEFAULT_ON_SLURM
        if self.device not in (None, "cpu") and not asks_for_gpus(options) and offers_gpus(options):
            raise ConfigError(
                "The partition has GPUs, but the jobs ask for none, so they would train on CPUs. Add --gpus 1, or "
                "--device cpu."
            )

    def _check_dask(self) -> None:
        given = self._given
        need("distributed", "The dask engine", extra="dask")
        if ("address" in given) == ("client" in given):
            raise ConfigError("The dask engine needs one running cluster: its --address, or in Python its client.")
        self._tls = {key: given[key] for key in TLS_KEYS if key in given}
        if missing := [
            key for key in (*TLS_KEYS[:2], *self._tls) if self._tls and not self._tls.get(key, Path()).is_file()
        ]:
            raise ConfigError(f"TLS needs the file {missing[0]}, but that is {show(given.get(missing[0]))}. Give it.")

    def _need_sbatch(self) -> None:
        if not shutil.which("sbatch"):
            raise ConfigError("This machine has no sbatch. Run on a login node, or use --engine local.")

    def driver(self, folder: Path, work: Callable[[], object]) -> Driver:
        """What runs `work` for the study in `folder`, without a terminal."""
        jobs = folder.resolve() / files.JOBS
        if self.name != "slurm":
            return Driver(jobs, work, None, ())
        self._need_sbatch()
        return Driver(jobs, work, self._driver_options, self._setup)

    def start(self, jobs: Path, board: Board, clock: float) -> Engine:
        slots = self.parallel or 1
        if self.name == "local":
            return Local(jobs, board, slots, self._gpus, self.timeout)
        if self.name == "slurm":
            self._need_sbatch()
            poll = self._settings.poll_interval or _POLL_SECONDS
            return Slurm(jobs, board, slots, self._options, self._setup, self.timeout, poll)
        if self.name == "dask":
            from nago.engines.dask import Dask, connect

            if self._settings.client:
                return Dask(jobs, board, self._settings.client, None, self.parallel, self.timeout)
            join = functools.partial(connect, str(self._settings.address), self._tls)
            return Dask(jobs, board, join(), join, self.parallel, self.timeout)
        return Simulated(slots, clock) if self.name == "simulated" else Inline()


@dataclass
class _InHand:
    job: Job
    progress: int
    losses: int = 0


def _progress(job: Job) -> int:
    return int(getattr(job, "progress", int)())


def _check_wanted(jobs: Path) -> None:
    if (jobs / _CANCELLED).exists():
        raise SearchError("It was stopped by nago cancel. Run the same command again to go on.")


@contextlib.contextmanager
def driving(folder: Path) -> Iterator[Callable[[], None]]:
    """Be the driver of the work in `folder`. Gives a function that raises SearchError once that is cancelled."""
    jobs = folder.resolve() / files.JOBS
    with files.writing_to(jobs):
        (jobs / _CANCELLED).unlink(missing_ok=True)
        retire(jobs)
        yield functools.partial(_check_wanted, jobs)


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
        with driving(folder):
            board = Board(jobs)
            with contextlib.closing(settings.start(jobs, board, clock)) as engine:
                yield cls(jobs, engine, settings.retries, board)

    def __len__(self) -> int:
        return len(self._in_hand)

    @property
    def has_room(self) -> bool:
        return len(self) < self._engine.slots

    def check_wanted(self) -> None:
        _check_wanted(self._jobs)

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
    """Stop the driver of a study, of final runs or of `auto`, from any machine that sees the folder, and end its jobs.

    Nothing that is finished or checkpointed is lost. Returns how many `drivers` and `slurm_jobs` were ended.
    """
    home = values.path("folder", folder)
    is_auto = (home / files.AUTO).is_file()
    if not is_auto and not (home / files.JOBS).is_dir():
        raise ConfigError(f"{home} has never had jobs. Give the --output of nago search, train or auto.")

    def of_steps() -> list[dict[str, int]]:
        return [_cancel(jobs) for jobs in sorted(home.glob(f"*/{files.JOBS}")) if is_auto]

    retire(home / files.JOBS)
    found = [*of_steps(), *map(_cancel, home.glob(files.JOBS)), *of_steps()]  # A step may begin in the meantime.
    return {
        "drivers": max((one["drivers"] for one in found), default=0),
        "slurm_jobs": sum(one["slurm_jobs"] for one in found),
    }


def _cancel(jobs: Path) -> dict[str, int]:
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
