"""How long a search will train, from a few timed steps of a few networks. Nothing is kept."""

import statistics
import time
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from nago.architecture.network import Architecture
from nago.core import seeds, sizes
from nago.core.errors import ConfigError
from nago.data.dataset import Dataset
from nago.data.split import Split
from nago.models.kernels import native
from nago.models.spec import SampledModel
from nago.settings import Execution
from nago.study.manifest import Manifest
from nago.train.device import device_name, pick_device
from nago.train.fit import plan_training, run_training

NETWORKS, STEPS, PATIENCE = 5, 3, 5.0
"""No further network is timed once PATIENCE seconds have passed."""
_CPU_PIXELS = 16 * 32 * 32


def _image_seconds(arch: Architecture, batch_size: int, optimizer: str, execution: Execution) -> float:
    count, times = batch_size * STEPS, list[float]()
    images = np.random.default_rng(0).integers(256, size=(count, *sizes.sides(arch.image_size), arch.channels))
    split = Split(images.astype(np.uint8), np.arange(count) % arch.classes)
    data = Dataset(split, Split(255 - split.array[:1], split.labels[:1]), list(map(str, range(arch.classes))))

    def tick(*_: int) -> None:
        if execution.device.startswith("cuda"):
            torch.cuda.synchronize()
        times.append(time.perf_counter())

    given = vars(execution) | {"dataset": data, "epochs": 1, "batch_size": batch_size, "learning_rate": 1e-4}
    given["optimizer"] = optimizer
    run_training(plan_training(SampledModel(arch), given), on_step=tick)
    return float(min(np.diff(times))) / batch_size


def estimate_hours(manifest: Manifest, execution: Execution, epochs: int | None) -> dict[str, Any]:
    """The mean `epoch_seconds` of random points of the space on this machine, and the `device_hours` of `epochs`."""
    settings = manifest.settings
    space = manifest.search_space
    device = pick_device(execution.device)
    on_cpu, batch_size = device.type == "cpu", manifest.recipe.batch_size
    if on_cpu:  # Its speed for each image hardly depends on the batch.
        batch_size = max(2, min(batch_size, _CPU_PIXELS // sizes.area(space.shape["image_size"])))
    compile = (on_cpu or None) if execution.compile is None else execution.compile
    execution = replace(execution, device=str(device), compile=compile)
    if on_cpu and compile and execution.fused:
        native.load_without_a_trace()
    seconds, started, rng = [], time.monotonic(), seeds.stream(settings.seed, "estimate")
    for index in range(10 * NETWORKS):
        try:
            arch = space.candidate(space.domain.sample(rng), index).architecture
        except ConfigError:  # The search would reject it.
            continue
        image_seconds = _image_seconds(arch, batch_size, manifest.recipe.optimizer, execution)
        seconds.append(image_seconds * (settings.train_size or 0))
        if len(seconds) == NETWORKS or (len(seconds) > 1 and time.monotonic() > started + PATIENCE):
            break
    if not seconds:
        return {}
    return {
        "timed_on": device_name(device),
        "networks_timed": len(seconds),
        "epoch_seconds": statistics.fmean(seconds),
        "device_hours": None if epochs is None else epochs * statistics.fmean(seconds) / 3600,
    }
