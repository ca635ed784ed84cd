"""The program that a Slurm job runs: FOLDER TIMEOUT. Beside the ticket it notes its node, and how it was lost."""

import contextlib
import json
import os
import signal
import socket
import sys
from pathlib import Path

from nago.core import machine
from nago.engines.base import WARNINGS, Outcome, Ticket
from nago.engines.local import supervise

ENDED_EARLY = "Its Slurm job ended early: cancelled, pre-empted, or out of time or memory."


def node_of(ticket: Ticket, job: str) -> str | None:
    """Where that job ran, unless Slurm itself ended it."""
    with contextlib.suppress(FileNotFoundError):
        return (ticket.folder / f"{job}.node").read_text() or None
    return None


def fault_of(ticket: Ticket, job: str) -> Outcome | None:
    """Each job has its own file, so a late one cannot speak for its successor."""
    with contextlib.suppress(FileNotFoundError, ValueError):  # Not there, or half written.
        return Outcome(**json.loads((ticket.folder / f"{job}.fault").read_bytes()))
    return None


def main(ticket: Ticket, timeout: float | None) -> None:
    heard: list[int] = []
    for number in signal.SIGTERM, *WARNINGS:
        signal.signal(number, lambda number, _: heard.append(number))
    if cores := os.environ.get("SLURM_CPUS_PER_TASK"):
        os.environ.update(dict.fromkeys(("OMP_NUM_THREADS", machine.CORES), cores))
    if not ticket.is_open:
        return
    node, fault = (ticket.folder / f"{os.environ['SLURM_JOB_ID']}.{kind}" for kind in ("node", "fault"))
    with contextlib.suppress(OSError):  # Without these notes, the driver learns less, and later, from squeue.
        fault.unlink(missing_ok=True)
        node.write_text(os.environ.get("SLURMD_NODENAME") or socket.gethostname())
    outcome = supervise(ticket, timeout, signals=heard)
    if outcome.fault:
        with contextlib.suppress(OSError):
            if signal.SIGTERM in heard:
                outcome = Outcome(error=ENDED_EARLY, fault="lost")
                node.unlink()
            fault.write_text(json.dumps(vars(outcome)))


if __name__ == "__main__":
    main(Ticket(Path(sys.argv[1])), float(sys.argv[2]) or None)
