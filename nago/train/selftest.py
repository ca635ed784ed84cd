"""The self-test of each back end on a card: in a process of its own, where a crash costs nothing, and once for all
runs.
"""

import contextlib
import functools
import hashlib
import importlib.metadata
import json
import logging
import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from nago.core import files
from nago.core.errors import ConfigError, says_out_of_memory
from nago.core.mps import terminate_client
from nago.settings.training import GRAPH, TRITON

Outcomes = Mapping[str, Mapping[str, Any]]
"""For each back end: whether it is `sound`, and then the `seconds` of a step, or else the `reason`."""
EAGER = "eager"
"""The fused step without a graph, which is what remains if no other back end is sound."""
CPU = "cpu"
"""The fused step on a CPU."""
NAMES = (EAGER, GRAPH, TRITON)
TIMEOUT = 70
"""The seconds that each back end may take."""
PROGRAM = [sys.executable, "-P", "-m", "nago.train.selftest_job"]
log = logging.getLogger(__name__)


def versions(device: torch.device) -> dict[str, Any]:
    """All that an outcome depends on, apart from NAGO's own code."""
    found: dict[str, Any] = {"torch": str(torch.__version__), "triton": None}
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        found["triton"] = importlib.metadata.version("triton")
    if device.type == "cuda":
        found |= {"card": torch.cuda.get_device_name(device), "cuda": torch.version.cuda, "driver": None}
        found["cudnn"] = torch.backends.cudnn.version()
        with contextlib.suppress(OSError):
            found["driver"] = Path("/proc/driver/nvidia/version").read_text().splitlines()[0]
    return found


def _path(device: torch.device, dtype: torch.dtype) -> Path:
    package = Path(__file__).parents[1]
    code = [path.read_bytes() for part in ("models", "train") for path in sorted((package / part).rglob("*.py"))]
    key = hashlib.sha256(repr((versions(device), dtype, code)).encode()).hexdigest()[:16]
    return files.cache_folder() / "backends" / key / "verdicts.json"


def try_apart(name: str, device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    """The outcome for one back end. A crash or a hang is an outcome too.

    It runs inside any MPS service of its job, since a card in exclusive mode has no context for anyone else.
    """
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    command = [*PROGRAM, name, str(device), str(dtype).removeprefix("torch.")]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True, env=environment) as process:
        try:
            printed, errors = process.communicate(timeout=TIMEOUT)
        except subprocess.TimeoutExpired:
            terminate_client(process.pid, environment)
            return {"sound": False, "reason": f"Its self-test took more than {TIMEOUT} s"}
        finally:
            process.kill()
    if process.returncode:
        said = "".join(errors.strip().splitlines()[-1:])[:300]
        return {"sound": False, "reason": f"Its self-test ended with status {process.returncode}: {said}".rstrip(":. ")}
    return dict(json.loads(printed.splitlines()[-1]))


def _is_conclusive(found: Outcomes) -> bool:
    """A card that is busy or full says nothing about a back end."""
    return found[EAGER]["sound"] and not any(says_out_of_memory(one.get("reason", "")) for one in found.values())


def try_all(device: torch.device, dtype: torch.dtype) -> Outcomes:
    """New outcomes, which replace those in the cache."""
    found = {name: try_apart(name, device, dtype) for name in NAMES}
    if _is_conclusive(found):
        with contextlib.suppress(OSError), files.storing_with_checksum(_path(device, dtype)) as partial:
            partial.write_text(json.dumps(found))
    return found


@functools.cache
def of_card(device: torch.device, dtype: torch.dtype) -> Outcomes:
    """From the cache, if it has them. Of several jobs that start together, one tries the back ends for all."""
    path = _path(device, dtype)
    with contextlib.ExitStack() as stack:
        if not files.matches_checksum(path):
            with contextlib.suppress(ConfigError):  # A read-only cache cannot be locked.
                stack.enter_context(files.cache_lock(path.parent))
        if files.matches_checksum(path):
            found: Outcomes = files.read_json(path)
        else:
            log.info("Testing the back ends on this card. Later runs use the outcome.")
            found = try_all(device, dtype)
    for name, outcome in found.items():
        if not outcome["sound"] and name != EAGER:
            log.warning("The back end %s is not used. %s. nago doctor tries it again.", name, outcome["reason"])
    return found
