"""Run tickets on this machine, each in a process of its own that cannot outlive this one."""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from nago.engines.base import GRACE_SECONDS, TICK, Outcome
from nago.engines.tickets import Ticket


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
