"""NVIDIA's Multi-Process Service, by which several jobs use one GPU at the same time."""

import contextlib
import logging
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping

CONTROL = "nvidia-cuda-mps-control"
PIPES = "CUDA_MPS_PIPE_DIRECTORY"
CLIENT = [sys.executable, "-P", "-c", "import torch; torch.ones(1, device='cuda').item()"]
"""A service can start and still turn its clients away, as in some containers. So this must succeed before any job."""
_SECONDS = 60
_TERMINATE_SECONDS = 4
log = logging.getLogger(__name__)


class SharedGpu:
    """A service of our own for one GPU. `environment` is that of a job on it, also if the service did not start."""

    def __init__(self, gpu: str) -> None:
        self.environment = {"CUDA_VISIBLE_DEVICES": gpu}
        self._keeper: subprocess.Popen[str] | None = None
        if PIPES in os.environ:  # The site runs a service already.
            return
        if not shutil.which(CONTROL):
            log.warning("The jobs on GPU %s take turns, since %s is not on the PATH.", gpu, CONTROL)
            return
        command = [sys.executable, "-P", "-c", f"import sys, {__name__} as own; own.keep(sys.argv[1:])", *CLIENT]
        environment = os.environ | self.environment | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        pipe = subprocess.PIPE
        self._keeper = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, text=True, env=environment, start_new_session=True
        )
        assert self._keeper.stdout
        if folder := self._keeper.stdout.readline().removesuffix("\n"):
            # The service sees only that GPU, so its clients know it as the first.
            self.environment = {"CUDA_VISIBLE_DEVICES": "0", PIPES: folder}
        else:
            log.warning("The jobs on GPU %s take turns, since the service of %s does not work.", gpu, CONTROL)

    def close(self) -> None:
        if self._keeper:
            self._keeper.communicate()
        self._keeper = None


def keep(client: list[str]) -> None:
    """Start the service and print its folder. End it when standard input closes, as it does if the driver is killed."""
    with tempfile.TemporaryDirectory(prefix="nago-mps-") as folder, contextlib.suppress(subprocess.SubprocessError):
        environment = os.environ | {PIPES: folder, "CUDA_MPS_LOG_DIRECTORY": folder}
        quiet = subprocess.DEVNULL  # The daemon must not hold our pipes open.
        subprocess.run([CONTROL, "-d"], stdin=quiet, stdout=quiet, env=environment, timeout=_SECONDS, check=True)
        try:
            first = environment | {"CUDA_VISIBLE_DEVICES": "0"}
            subprocess.run(client, stdin=quiet, capture_output=True, env=first, timeout=_SECONDS, check=True)
            print(folder, flush=True)
            sys.stdin.read()
        finally:
            subprocess.run([CONTROL], input=b"quit\n", stdout=quiet, env=environment, timeout=_SECONDS)


def terminate_client(pid: int, environment: Mapping[str, str]) -> None:
    """End the GPU work of a process that is about to be killed. Or its neighbours on the card may hang or fail.

    NVIDIA's manual asks for this, under "Client Early Termination". Without a service it does nothing.
    """

    def ask(command: str) -> str:
        return subprocess.run(
            [CONTROL], input=f"{command}\n", capture_output=True, text=True, env=environment, timeout=_TERMINATE_SECONDS
        ).stdout

    if PIPES in environment:
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            for server in filter(str.isdigit, ask("get_server_list").split()):
                ask(f"terminate_client {server} {pid}")
