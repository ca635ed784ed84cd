"""Check NAGO on this machine's GPU in under ten minutes: the doctor, the GPU tests, the benchmark and CIFAR-10.

The results go to results/on_gpu.json. A step that fails or passes its share of the time is recorded as that, and the
others still run. Download CIFAR-10 beforehand, as `nago data check cifar10` does.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from common import HERE, NAGO, record

import nago

_SHOWN = 4_000


def run(command: list[object], seconds: float) -> dict[str, Any]:
    """A command's status, and its JSON or else the end of what it printed."""
    started = time.monotonic()
    pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(list(map(str, command)), cwd=HERE.parent, start_new_session=True, **pipes) as process:
        try:
            printed, said = process.communicate(timeout=seconds)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            printed, said = process.communicate()
            said += f"\nIt was stopped after {seconds} s."
    found = {"status": process.returncode, "seconds": time.monotonic() - started}
    with contextlib.suppress(ValueError):
        return found | {"result": json.loads(printed)}
    return found | {"output": (printed + said)[-_SHOWN:]}


def steps(dataset: str, baseline: Path | None, scratch: Path) -> dict[str, tuple[list[object], float]]:
    """Each command, and the seconds that it may take. The doctor comes first, since its verdicts serve the others."""
    nago.PlusGenerator("ws:n=3,k=2,p=0.5", 2e6, residual=True).sample().save(arch := scratch / "arch.json")
    tests = [sys.executable, "-m", "pytest", "-q", "-n", 4, "-m", "(gpu or triton) and not slow", "--require", "gpu"]
    training = "--dataset", dataset, "--epochs", 10, "--batch-size", 256, "--output", scratch / "run"
    found = {
        "doctor": ([*NAGO, "doctor", "--device", "cuda", "--json"], 100),
        "tests": (tests, 170),
        "bench": ([*NAGO, "bench", "--device", "cuda", "--path", "plain", "--path", "tuned", "--json"], 200),
        "cifar10": ([*NAGO, "train", arch, "--device", "cuda", *training, "--json"], 80),
    }
    if baseline:
        found["baseline"] = [sys.executable, baseline.resolve(), "--batch", 96, "--device", "cuda"], 35
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset", default="cifar10", help="or the absolute path of a folder of its images")
    parser.add_argument("--baseline", type=Path, help="as for speed.py")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        results = {name: run(*step) for name, step in steps(args.dataset, args.baseline, Path(folder)).items()}
    record("on_gpu", results)
    sys.exit(any(result["status"] for result in results.values()))
