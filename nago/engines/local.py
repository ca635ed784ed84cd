"""Run jobs in processes of their own, spread over this machine's GPUs or cores."""

import os
import re
import shutil
import socket
import subprocess
from dataclasses import replace
from pathlib import Path

from nago import ranks
from nago.engines.base import THREAD_SETTINGS, Job, Outcome
from nago.engines.board import Board
from nago.engines.processes import Processes
from nago.engines.sharing import SharedGpu
from nago.engines.tickets import Ticket, pack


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
        threads = max(1, ranks.cores() // slots)
        environment = dict.fromkeys((*THREAD_SETTINGS, ranks.CORES), str(threads))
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
