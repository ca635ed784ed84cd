"""Run jobs in processes of their own, spread over this machine's GPUs or cores."""

import os
import re
import shutil
import subprocess
from pathlib import Path

from nago import ranks
from nago.engines.base import Job, Outcome
from nago.engines.processes import Processes
from nago.engines.sharing import SharedGpu
from nago.engines.tickets import Ticket, pack

_THREAD_SETTINGS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", ranks.CORES)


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

    def __init__(self, jobs: Path, slots: int, gpus: list[str], timeout: float | None) -> None:
        self.slots, self._jobs, self._gpus = slots, jobs, gpus
        threads = max(1, ranks.cores() // slots)
        self._processes = Processes(timeout, dict.fromkeys(_THREAD_SETTINGS, str(threads)), threads == 1 and not gpus)
        self._running: dict[Ticket, tuple[int, str | None]] = {}
        self._shared = {gpu: SharedGpu(gpu) for gpu in gpus[: max(0, slots - len(gpus))]}

    def submit(self, id: int, job: Job) -> None:
        ticket, busy = Ticket.of(self._jobs, id), [gpu for _, gpu in self._running.values()]
        gpu = min(self._gpus, key=busy.count, default=None)
        ticket.write(pack(job))
        alone = {} if gpu is None else {"CUDA_VISIBLE_DEVICES": gpu}
        self._processes.start(ticket, self._shared[gpu].environment if gpu in self._shared else alone)
        self._running[ticket] = id, gpu

    def wait(self) -> dict[int, Outcome]:
        return {self._running.pop(ticket)[0]: outcome for ticket, outcome in self._processes.wait().items()}

    def close(self) -> None:
        self._processes.close()
        for shared in self._shared.values():
            shared.close()
