"""Compare `nago bench` with a textbook implementation in one run: speed, and the memory that activations take.

The baseline is a Python file with `build(name)`, which gives an eager float32 NCHW model of a benchmark generator.
Run with `--batch N --device D`, it prints {"images_per_second": {name: rate}} for its fastest SGD step.
"""

import argparse
import json
import runpy
import statistics
import subprocess
import sys
import weakref
from typing import Any

import torch
from common import record, spread
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import nago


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


def memory(baseline: str) -> dict[str, Any]:
    build, images, result = runpy.run_path(baseline)["build"], torch.randn(16, 3, 32, 32), {}
    for name, generator in nago.BENCHMARK_GENERATORS.items():
        arch, textbook = generator.sample(0), peak_mib(build(name), images)
        result[name] = {"baseline_mib_per_image": textbook} | {
            f"{mode}_share": peak_mib(nago.create_model(arch, compile=True, low_memory=low), images) / textbook
            for mode, low in (("tuned", False), ("low_memory", True))
        }
    return result


def speed(baseline: str, rounds: int, precision: str) -> dict[str, Any]:
    """The baseline draws new graphs each time, and machines are noisy, so it and NAGO take turns."""
    device, batch = ("cuda", 96) if torch.cuda.is_available() else ("cpu", 32)
    rows, ratios = {}, {}
    for _ in range(rounds):
        command = [sys.executable, baseline, "--batch", str(batch), "--device", device]
        rates = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)["images_per_second"]
        found = [{"generator": name, "path": "baseline", "images_per_second": rate} for name, rate in rates.items()]
        found += nago.bench(batch_size=batch, precision=precision, on_row=print)["rows"]
        for row in found:
            rows.setdefault(row["path"], {}).setdefault(row["generator"], []).append(row)
        for path in rows:
            shares = (row["images_per_second"] / rates[row["generator"]] for row in found if row["path"] == path)
            ratios.setdefault(path, []).append(statistics.geometric_mean(shares))
    means = {
        key: {
            path: {name: statistics.fmean(row[key] for row in runs) for name, runs in by_name.items()}
            for path, by_name in rows.items()
            if by_name["paper"][0].get(key) is not None
        }
        for key in ("images_per_second", "peak_memory", "setup_seconds")
    }
    return {"batch_size": batch, "times_the_baseline": {path: spread(found) for path, found in ratios.items()}} | means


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
