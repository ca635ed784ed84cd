"""Run each measurement in a process of its own, so that none inherits another's memory or warm caches."""

import json
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from nago.core import values
from nago.core.errors import TrainingError
from nago.generators.generator import BENCHMARK_GENERATORS
from nago.settings import Execution

PATHS: dict[str, dict[str, Any]] = {
    "plain": {"backend": "plain", "precision": "float32"},
    "uncompiled": {"compile": False},
    "compiled": {"compile": True},
    "graph": {"backend": "graph"},
    "tuned": {},
    "low_memory": {"low_memory": True},
    "convolutions": {},
}
"""The settings of `fit` for each. Where they do not say, it compiles as it does in a long run."""


def bench(
    generators: Sequence[str] | None = None,
    paths: Sequence[str] | None = None,
    *,
    batch_size: int | None = None,
    steps: int | None = None,
    max_params: float | None = None,
    device: str = "auto",
    precision: str = "auto",
    backend: str = "auto",
    on_row: Callable[[dict[str, Any]], object] | None = None,
) -> dict[str, Any]:
    """Time real steps of `fit` on 32 px images, for the BENCHMARK_GENERATORS and PATHS of those names.

    Each of `rows` has `images_per_second` (from the median step), `peak_memory` (MiB that the run added) and
    `setup_seconds`. `backend` is that of the paths which name none. `speedups` compares each path with the plain one,
    as a geometric mean over the generators.
    """
    import torch

    from nago.train.device import device_name, pick_device

    execution = Execution(device, precision, backend=backend)
    where = pick_device(execution.device)
    on_cpu = where.type == "cpu"
    names = [
        values.choice("generator", name, BENCHMARK_GENERATORS)
        for name in values.items(generators or list(BENCHMARK_GENERATORS))
    ]
    # Compiling for a GPU takes minutes, so it is timed only on request.
    distinct = [path for path in PATHS if path not in ("compiled", "graph" if on_cpu else "uncompiled")]
    paths = [values.choice("path", name, PATHS) for name in values.items(paths or distinct)]
    batch_size = values.integer("batch_size", (32 if on_cpu else 96) if batch_size is None else batch_size, 2, 4096)
    steps = values.integer("steps", (3 if on_cpu else 20) if steps is None else steps, 1, 200)
    archs = {name: replace(BENCHMARK_GENERATORS[name], max_params=max_params).sample(0) for name in names}

    rows: dict[tuple[str, str], dict[str, Any]] = {}
    for name, arch in archs.items():
        for path in dict.fromkeys(paths):
            settings = {key: getattr(execution, key) for key in ("device", "precision", "backend")}
            settings |= {"compile": on_cpu or None} | PATHS[path]
            if path == "compiled" and not on_cpu:
                settings["backend"] = "graph"
            job = {"arch": arch.to_dict(), "batch_size": batch_size, "steps": steps, "settings": settings}
            found = _measure(job | {"alone": path == "convolutions", "threads": torch.get_num_threads()})
            rows[name, path] = {"generator": name, "path": path} | found
            if on_row:
                on_row(dict(rows[name, path]))
    speedups = {
        path: statistics.geometric_mean(
            rows[name, path]["images_per_second"] / rows[name, "plain"]["images_per_second"] for name in archs
        )
        for path in paths
        if "plain" in paths and path != "plain"
    }
    result = {"device": device_name(where), "torch": str(torch.__version__), "batch_size": batch_size}
    return result | {"rows": list(rows.values()), "speedups": speedups}


def _measure(job: dict[str, Any]) -> dict[str, Any]:
    done = subprocess.run(
        [sys.executable, "-P", "-m", "nago.inference.bench_job"],
        input=json.dumps(job),
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
    )
    if done.returncode:
        raise TrainingError(f"A measurement ended with status {done.returncode}. Try a smaller --batch-size.")
    found: dict[str, Any] = json.loads(done.stdout.splitlines()[-1])
    return found
