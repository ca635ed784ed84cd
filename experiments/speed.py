"""Compare training with a textbook implementation in one run: its speed, and its memory.

The baseline is a Python file with `build(name)`, which gives an eager float32 NCHW model of a benchmark generator.
Run with `--batch N --device D`, it prints {"images_per_second": {name: rate}} for its fastest SGD step.
"""

import argparse
import json
import multiprocessing
import re
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
import weakref
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from common import record, spread
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import nago

WARM_UP, STEPS = 2, 20


class PeakMemory(TorchDispatchMode):
    """The most bytes that were alive at once, of the tensors made under it."""

    def __init__(self) -> None:
        super().__init__()
        self.peak, self._alive, self._seen = 0, 0, weakref.WeakSet()

    def _add(self, size: int) -> None:
        self._alive += size
        self.peak = max(self.peak, self._alive)

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._seen.update(x.untyped_storage() for x in tree_leaves(args) if isinstance(x, torch.Tensor))
        result = function(*args, **kwargs or {})
        for storage in (x.untyped_storage() for x in tree_leaves(result) if isinstance(x, torch.Tensor)):
            if storage not in self._seen:
                self._seen.add(storage)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result


def peak_mib(model: torch.nn.Module, images: torch.Tensor) -> float:
    """Of a forward and backward pass, for each image. The weights' gradients exist beforehand, and do not count."""
    for weight in model.parameters():
        weight.grad = torch.zeros_like(weight)
    with PeakMemory() as memory:
        model(images).logsumexp(1).sum().backward()
    return memory.peak / 2**20 / len(images)


def epoch(name: str, batch: int, steps: int, settings: dict[str, Any]) -> dict[str, float]:
    """Seen from outside `fit`: the speed of `steps` steps and their checkpoint, and the process's peak in MiB."""
    rng = np.random.default_rng(0)
    images = rng.integers(256, size=(batch * (WARM_UP + steps), 32, 32, 3), dtype=np.uint8)
    labels = np.arange(len(images)) % 10
    data = nago.Dataset(nago.Split(images, labels), nago.Split(255 - images[:2], labels[:2]), list("0123456789"))
    times = []

    def on_step(done: int, total: int) -> None:
        if done == WARM_UP:
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            times.append(time.perf_counter())

    recipe = {"recipe": "paper", "epochs": 1, "batch_size": batch, "learning_rate": 0.01, "augment": "crop"}
    with tempfile.TemporaryDirectory() as folder:
        calls = {"on_step": on_step, "on_epoch": lambda _: times.append(time.perf_counter())}
        nago.fit(nago.BENCHMARK_GENERATORS[name].sample(0), data, output=folder, **calls, **recipe, **settings)
    peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return {"images_per_second": batch * steps / (times[1] - times[0]), "peak_mib": int(peak[1]) / 1024}


def apart(*arguments: Any) -> dict[str, float]:
    """`epoch` in a new process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(epoch, *arguments).result()


def memory(baseline: str) -> dict[str, Any]:
    build, images, result = runpy.run_path(baseline)["build"], torch.randn(16, 3, 32, 32), {}
    for name, generator in nago.BENCHMARK_GENERATORS.items():
        arch, textbook = generator.sample(0), peak_mib(build(name), images)
        result[name] = {"baseline_mib_per_image": textbook}
        for mode, low in ("tuned", False), ("low_memory", True):
            activations = peak_mib(nago.create_model(arch, compile=True, low_memory=low), images)
            process = apart(name, 32, 2, {"device": "cpu", "compile": True, "low_memory": low})["peak_mib"]
            result[name] |= {f"{mode}_share": activations / textbook, f"{mode}_process_mib": process}
    return result


def speed(baseline: str, rounds: int, precision: str) -> dict[str, Any]:
    """The baseline draws new graphs each time, and machines are noisy, so it and NAGO take turns."""
    device, batch = ("cuda", 96) if torch.cuda.is_available() else ("cpu", 32)
    command = [sys.executable, baseline, "--batch", str(batch), "--device", device]
    theirs, ours = [], []
    for _ in range(rounds):
        theirs.append(json.loads(subprocess.check_output(command))["images_per_second"])
        settings = {"precision": precision, "compile": True}
        ours.append({name: apart(name, batch, STEPS, settings)["images_per_second"] for name in theirs[-1]})
    ratios = [[own[name] / other[name] for name in own] for own, other in zip(ours, theirs, strict=True)]
    means = {
        side: {name: statistics.fmean(one[name] for one in rates) for name in rates[0]}
        for side, rates in (("baseline", theirs), ("nago", ours))
    }
    result = {"batch_size": batch, "times_the_baseline": spread(list(map(statistics.geometric_mean, ratios)))}
    return result | {"images_per_second": means}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["speed", "memory"])
    parser.add_argument("--baseline", required=True)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--precision", default="auto")
    args = parser.parse_args()
    if args.part == "memory":
        record("memory", memory(args.baseline))
    else:
        record(f"speed_{args.precision}", speed(args.baseline, args.rounds, args.precision))
