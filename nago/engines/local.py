"""Run jobs on this machine's GPUs or cores, each in a process of its own that cannot outlive its driver."""

import contextlib
import json
import os
import re
import select
import shutil
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from nago.core import machine
from nago.core.mps import SharedGpu
from nago.engines.base import GRACE_SECONDS, THREAD_SETTINGS, TICK, Job, Outcome, Ticket, pack
from nago.engines.driver import Board


class Processes:
    """`timeout` is in seconds. `preload` imports a job's modules once for all, which only suits forks without
    threads or a GPU.
    """

    def __init__(self, timeout: float | None, environment: Mapping[str, str], preload: bool) -> None:
        self._timeout, self._environment, self._preload = timeout, environment, preload
        self._launcher: subprocess.Popen[bytes] | None = None
        self._running: set[Ticket] = set()
        self._unread = b""

    def start(self, ticket: Ticket, environment: Mapping[str, str]) -> None:
        self._launcher = self._launcher or subprocess.Popen(
            [sys.executable, "-P", "-u", "-m", "nago.engines.launcher"],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), **self._environment},
            start_new_session=True,  # Ctrl-C is for the driver alone.
        )
        request: dict[str, object] = {"folder": str(ticket.folder), "environment": environment}
        request |= {"timeout": self._timeout, "preload": self._preload}
        self._running.add(ticket)
        self.send(request)

    def send(self, request: Mapping[str, object]) -> None:
        assert self._launcher and self._launcher.stdin
        with contextlib.suppress(BrokenPipeError):  # `wait` finds that the launcher has died.
            self._launcher.stdin.write(json.dumps(request).encode() + b"\n")

    def wait(self) -> dict[Ticket, Outcome]:
        assert self._launcher and self._launcher.stdout
        if not select.select([self._launcher.stdout], [], [], TICK)[0]:
            return {}
        if not (received := self._launcher.stdout.read(2**16)):
            self.close()
            ended = dict.fromkeys(self._running, Outcome(error="The process that started it died.", fault="lost"))
        else:
            *lines, self._unread = (self._unread + received).split(b"\n")
            ended = {Ticket(Path(folder)): self._ending(code, hung) for folder, code, hung in map(json.loads, lines)}
        self._running -= ended.keys()
        return {ticket: ticket.give_up(outcome) for ticket, outcome in ended.items()}

    def _ending(self, code: int, hung: bool) -> Outcome:
        if hung:
            return Outcome(error=f"It ran past the trial_timeout of {self._timeout:g} s.", fault="hung")
        how = f"ended with status {code}" if code >= 0 else f"was ended by signal {-code} ({signal.strsignal(-code)})"
        return Outcome(error=f"Its process {how}.", fault="lost")

    def close(self) -> None:
        if self._launcher:
            with self._launcher as launcher:
                assert launcher.stdin
                launcher.stdin.close()
                try:
                    launcher.wait(GRACE_SECONDS + 5)
                except subprocess.TimeoutExpired:  # It is still importing.
                    launcher.kill()
        self._launcher, self._unread = None, b""


def supervise(
    ticket: Ticket,
    timeout: float | None,
    is_wanted: Callable[[], bool] = lambda: True,
    environment: Mapping[str, str] | None = None,
    signals: Sequence[int] = (),
) -> Outcome:
    """Run one ticket to its end. A cluster's worker calls this, and so outlasts the job's crash and ends its hang.

    The caller's handlers may append to `signals`, which are passed on to the job.
    """
    passed_on = 0
    with contextlib.closing(Processes(timeout, environment or {}, preload=False)) as processes:
        processes.start(ticket, {})
        while is_wanted():
            for number in signals[passed_on:]:
                processes.send({"signal": number})
                passed_on += 1
            if ended := processes.wait():
                return ended[ticket]
    return Outcome(error="Its driver had gone.", fault="lost")


def visible_gpus() -> list[str]:
    """As CUDA_VISIBLE_DEVICES names them. Asking CUDA itself would take memory on one."""
    if (named := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        names = [name.strip() for name in named.split(",")]
        return names[: next((i for i, name in enumerate(names) if not re.match(r"\d|GPU-|MIG-", name)), None)]
    listed = (
        subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True) if shutil.which("nvidia-smi") else None
    )
    return [str(index) for index in range(len(re.findall(r"^GPU \d+:", listed.stdout, re.M)))] if listed else []


class Local:
    """A job sees only its own GPU, the one with the fewest jobs. The cores are shared out evenly."""

    def __init__(self, jobs: Path, board: Board, slots: int, gpus: list[str], timeout: float | None) -> None:
        self._jobs = jobs
        self._board = board
        self._slots = slots
        self._gpus = {f"GPU {gpu} of {socket.gethostname()}": gpu for gpu in gpus}
        threads = max(1, machine.cores() // slots)
        environment = dict.fromkeys((*THREAD_SETTINGS, machine.CORES), str(threads))
        self._processes = Processes(timeout, environment, preload=threads == 1 and not gpus)
        self._running: dict[Ticket, tuple[int, str | None]] = {}
        self._shared = {gpu: SharedGpu(gpu) for gpu in gpus[: max(0, slots - len(gpus))]}

    def _usable(self, avoided: set[str]) -> list[str]:
        return [place for place in self._gpus if place not in avoided] or list(self._gpus)

    @property
    def slots(self) -> int:
        """Those of a GPU that is left out go with it."""
        usable = self._usable(self._board.left_out)
        return min(self._slots, len(usable) * -(-self._slots // len(self._gpus))) if usable else self._slots

    def submit(self, id: int, job: Job) -> None:
        ticket = Ticket.of(self._jobs, id)
        busy = [place for _, place in self._running.values()]
        place = min(self._usable(self._board.avoided(id)), key=busy.count, default=None)
        gpu = place and self._gpus[place]
        ticket.write(pack(job))
        alone = {} if gpu is None else {"CUDA_VISIBLE_DEVICES": gpu}
        self._processes.start(ticket, self._shared[gpu].environment if gpu in self._shared else alone)
        self._running[ticket] = id, place

    def wait(self) -> dict[int, Outcome]:
        ended = [(*self._running.pop(ticket), outcome) for ticket, outcome in self._processes.wait().items()]
        return {id: replace(outcome, place=place) for id, place, outcome in ended}

    def close(self) -> None:
        self._processes.close()
        for shared in self._shared.values():
            shared.close()
