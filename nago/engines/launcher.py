"""A program that forks a process for each ticket, which is far quicker than starting Python anew.

It reads requests from standard input and reports on standard output, a line of JSON each. It ends when its input
does, as when the driver is killed. Its jobs then get SIGTERM, and a moment to store their step. A request may
also name a signal to pass on.
"""

import contextlib
import fcntl
import importlib
import json
import math
import os
import select
import signal
import sys
import time
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from nago.core.mps import terminate_client
from nago.engines.base import GRACE_SECONDS, LOG, TICK, WARNINGS, Ticket


@dataclass
class _Child:
    folder: str
    lifeline: int
    deadline: float
    environment: dict[str, str]
    hung: bool = False


def _hang_on(lifeline: int) -> None:
    """Have the kernel signal this process's group when the pipe's other end closes. That needs no running thread."""
    os.setpgid(0, 0)
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
    if sys.platform == "linux":
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    if select.select([lifeline], [], [], 0)[0]:
        os._exit(1)


def _work(request: dict[str, Any], lifeline: int, foreign: list[int]) -> NoReturn:
    status = 1
    try:
        signal.set_wakeup_fd(-1)
        for number in signal.SIGCHLD, signal.SIGTERM:
            signal.signal(number, signal.SIG_DFL)
        for number in WARNINGS:
            signal.signal(number, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        for descriptor in foreign:
            os.close(descriptor)
        _hang_on(lifeline)
        ticket = Ticket(Path(request["folder"]))
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        for stream in 1, 2:
            os.dup2(os.open(ticket.folder / LOG, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666), stream)
        os.environ.update(request["environment"])
        for name in {"numpy.random", "torch.random"} & sys.modules.keys():  # Or all forks would draw the same numbers.
            sys.modules[name].seed()
        ticket.execute()
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def _preload(ticket: Ticket) -> None:
    """Import what the job needs once, and not in every fork. A fault shows again in the job itself."""
    with contextlib.suppress(Exception, SystemExit):
        for module in getattr(ticket.load(), "imports", ()):
            importlib.import_module(module)


def main() -> None:
    reports, (woken, waker) = os.dup(1), os.pipe()
    os.dup2(2, 1)
    os.set_blocking(waker, False)
    signal.set_wakeup_fd(waker)
    for number in signal.SIGCHLD, signal.SIGTERM, *WARNINGS:  # Slurm signals all processes, and this must outlast jobs.
        signal.signal(number, lambda *_: None)
    children: dict[int, _Child] = {}
    unread, is_warm = b"", False
    while True:
        ready = select.select([0, woken], [], [], TICK)[0]
        if woken in ready:
            os.read(woken, 4096)
        if 0 in ready:
            if not (received := os.read(0, 2**16)):
                break
            *lines, unread = (unread + received).split(b"\n")
            for request in map(json.loads, lines):
                if "signal" in request:
                    _signal(children, request["signal"])
                    continue
                if request["preload"] and not is_warm:
                    _preload(Ticket(Path(request["folder"])))
                    is_warm = True
                theirs, ours = os.pipe()
                signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # Or the child's first one may be ignored.
                if (pid := os.fork()) == 0:
                    _work(request, theirs, [ours, reports, woken, waker, *(c.lifeline for c in children.values())])
                signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
                os.close(theirs)
                deadline = time.monotonic() + (request["timeout"] or math.inf)
                children[pid] = _Child(request["folder"], ours, deadline, os.environ | request["environment"])
        for pid, child in list(children.items()):
            if time.monotonic() > child.deadline and not child.hung:
                _signal({pid: child}, signal.SIGKILL)
                child.hung = True
            if (code := _reaped(pid, child)) is not None:
                del children[pid]
                with contextlib.suppress(BrokenPipeError):
                    os.write(reports, json.dumps([child.folder, code, child.hung]).encode() + b"\n")
    _signal(children, signal.SIGTERM)
    deadline = time.monotonic() + GRACE_SECONDS
    while children := {pid: child for pid, child in children.items() if _reaped(pid, child) is None}:
        if time.monotonic() > deadline:
            _signal(children, signal.SIGKILL)
        time.sleep(0.02)


def _signal(children: dict[int, _Child], number: int) -> None:
    for pid, child in children.items():
        if number == signal.SIGKILL:
            terminate_client(pid, child.environment)
        os.kill(pid, number)


def _reaped(pid: int, child: _Child) -> int | None:
    """The exit code of a job that has ended. What is left of its group is killed."""
    ended, status = os.waitpid(pid, os.WNOHANG)
    if not ended:
        return None
    os.close(child.lifeline)
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(status)


if __name__ == "__main__":
    main()
    os._exit(0)
