"""Check NAGO on a GPU in ten minutes: the doctor, the GPU tests, the benchmark, CIFAR-10, a trunk and auto.

The results go to results/on_gpu.json. A step that fails or passes its share of the time is recorded as that, and the
others still run. Download CIFAR-10 beforehand, as `nago data check cifar10` does.
The pretrained weights take 200 MB more.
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
_TRUNK = "timm/mobilenetv3_small_100.lamb_in1k"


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
    on_card = "--dataset", dataset, "--device", "cuda", "--json"
    trunk = "--trunk", _TRUNK, "--limit", "flops=3.7e7", "--train-size", 5000, "--budgets", 2, "--trials", 4
    tuning = "--train-size", 5000, "--epochs", 2, "--tune-epochs", 2
    race = "--max-hours", 0.025, "--limit", "flops=3.7e7"  # Under that limit, the large probe can only teach.
    found = {
        "doctor": ([*NAGO, "doctor", "--device", "cuda", "--json"], 75),
        "tests": (tests, 125),
        "bench": ([*NAGO, "bench", "--device", "cuda", "--path", "plain", "--path", "tuned", "--json"], 115),
        "cifar10": (
            [*NAGO, "train", arch, *on_card, "--epochs", 10, "--batch-size", 256, "--output", scratch / "run"],
            50,
        ),
        "trunk": ([*NAGO, "search", *on_card, *trunk, "--output", scratch / "trunk"], 50),
        "tuning": ([*NAGO, "train", scratch / "trunk", *on_card, *tuning, "--output", scratch / "tuned"], 35),
        "auto": ([*NAGO, "auto", *on_card, *race, "--output", scratch / "auto"], 105),
    }
    if baseline:
        found["baseline"] = [sys.executable, baseline.resolve(), "--batch", 96, "--device", "cuda"], 30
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
