"""One measurement. As a program, it reads its job from standard input and prints the result, both as JSON."""

import json
import statistics
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor, nn

from nago.architecture.network import Architecture
from nago.data.dataset import Dataset
from nago.data.split import Split
from nago.models.network import create_model
from nago.settings import Execution
from nago.train.capture import capture_cuda
from nago.train.device import autocast, pick_device, pick_dtype, prepared
from nago.train.fit import fit

WARM_UP = 2


class _Meter:
    """Call `tick` after each step. A thread watches the host's memory, but only until the timed steps begin."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._process = device, psutil.Process()
        self._before = self._peak = self._process.memory_info().rss
        self._times = [time.perf_counter()]
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self) -> None:
        while len(self._times) <= WARM_UP:
            self._peak = max(self._peak, self._process.memory_info().rss)
            time.sleep(0.01)

    def tick(self, *_: object) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        self._times.append(time.perf_counter())

    def result(self, batch_size: int) -> dict[str, Any]:
        step = statistics.median(np.diff(self._times[WARM_UP:]).tolist())
        on_gpu = self._device.type == "cuda"
        return {
            "images_per_second": batch_size / step,
            "peak_memory": (torch.cuda.max_memory_reserved(self._device) if on_gpu else self._peak - self._before)
            / 2**20,
            "setup_seconds": max(0, self._times[WARM_UP] - self._times[0] - WARM_UP * step),
        }


def precision_name(dtype: str, device: torch.device) -> str:
    """From Ampere on, PyTorch runs float32 convolutions in TF32 unless it is told not to."""
    has_tf32 = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8
    return "tf32" if dtype == "float32" and has_tf32 else dtype


def _training(arch: Architecture, batch_size: int, steps: int, settings: dict[str, Any]) -> dict[str, Any]:
    rng, count = np.random.default_rng(0), batch_size * (WARM_UP + steps)
    images, labels = rng.integers(256, size=(count, 32, 32, 3), dtype=np.uint8), np.arange(count) % arch.classes
    data = Dataset(Split(images, labels), Split(255 - images[:2], labels[:2]), list(map(str, range(arch.classes))))
    device = pick_device(settings["device"])
    meter = _Meter(device)
    recipe: dict[str, Any] = {"recipe": "paper", "epochs": 1, "learning_rate": 0.01, "augment": "crop", "cutout": 16}
    metrics = fit(arch, data, batch_size=batch_size, on_step=meter.tick, **recipe, **settings).metrics
    how = {key: metrics[key] for key in ("backend", "compiled", "cuda_graph", "batch_splits")}
    return meter.result(batch_size) | {"precision": precision_name(metrics["precision"], device)} | how


def _convolutions(arch: Architecture, batch_size: int, steps: int, settings: dict[str, Any]) -> dict[str, Any]:
    """Every convolution's forward and backward pass, as the fused path runs them, and nothing else."""
    execution = Execution.among(settings)
    device = pick_device(execution.device)
    dtype, model = pick_dtype(execution, device), create_model(arch, compile=bool(execution.compile))
    shapes: dict[nn.Module, torch.Size] = {}
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            layer.register_forward_pre_hook(lambda layer, inputs: shapes.update({layer: inputs[0].shape[1:]}))
    with torch.no_grad():
        model.eval()(torch.zeros(1, *arch.input_shape))
    work = [(nn.Sequential(layer), shape) for layer, shape in shapes.items()]
    model.to(device).train()
    inputs = {
        shape: torch.randn(batch_size, *shape, device=device, dtype=dtype).to(memory_format=torch.channels_last)
        for shape in set(shapes.values())
    }

    def step() -> None:
        for layers, shape in work:
            x: Tensor = inputs[shape].requires_grad_()
            with autocast(device, dtype):
                run = model.execution(x)
                y = run.unwrap(run.layers(layers, run.wrap(x)))
            torch.autograd.grad(y, [x, *layers.parameters()], y.detach())

    with prepared(device, fused=True):
        meter = _Meter(device)
        timed: Callable[[], None] = capture_cuda(step) if device.type == "cuda" else step
        for _ in range(WARM_UP + steps):
            timed()
            meter.tick()
    return meter.result(batch_size) | {
        "peak_memory": None,
        "setup_seconds": None,
        "precision": precision_name(str(dtype).removeprefix("torch."), device),
    }


if __name__ == "__main__":
    job = json.load(sys.stdin)
    torch.set_num_threads(job["threads"])
    measure = _convolutions if job["alone"] else _training
    print(json.dumps(measure(Architecture.from_dict(job["arch"]), job["batch_size"], job["steps"], job["settings"])))
