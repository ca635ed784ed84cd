"""The self-test of one back end, as a program: NAME DEVICE PRECISION. It prints the outcome as JSON."""

import json
import math
import statistics
import sys
import time
from dataclasses import replace
from typing import Any

import torch

from nago.generators.generator import BENCHMARK_GENERATORS
from nago.models.network import create_model
from nago.settings import Recipe
from nago.settings.training import PLAIN
from nago.train import backends
from nago.train.backends import Unsound
from nago.train.device import prepared, seed_torch
from nago.train.selftest import EAGER
from nago.train.step import Step

_GPU = {"max_params": 1e6, "image_size": 32, "batch_size": 64, "steps": 10}
_CPU = {"max_params": 2e5, "image_size": 16, "batch_size": 32, "steps": 5}


def selftest_outcome(name: str, device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    """Check and time steps of a network with 40 nodes, odd widths, pools and DropPath."""
    sizes: dict[str, Any] = _GPU if device.type == "cuda" else _CPU
    side, batch_size = sizes["image_size"], sizes["batch_size"]
    generator = replace(BENCHMARK_GENERATORS["paper"], max_params=sizes["max_params"], ops="conv3x3=6,pool3x3=1")
    recipe = Recipe.suited({"recipe": "fast", "batch_size": batch_size, "drop_path": 0.1}, "crop", side, 50_000)
    fused = name != PLAIN
    with prepared(device, fused):
        seed_torch(device, 0)
        model = create_model(generator.sample(0, side), fused, drop_path=0.1, compile=device.type == "cpu").to(device)
        layout = torch.channels_last if fused else torch.contiguous_format
        step = Step(model, recipe, device, dtype if fused else torch.float32, layout=layout, fused=fused)
        images = torch.randn(batch_size, 3, side, side, device=device)
        labels = torch.arange(batch_size, device=device) % 10
        try:
            run = backends.prepare(name if fused else EAGER, step, images, labels).run
        except Unsound as reason:
            return {"sound": False, "reason": str(reason)}
        step.set_rate(0.02)
        seconds = []
        for _ in range(sizes["steps"]):
            started = time.perf_counter()
            run(images, labels)
            loss = step.totals[0].item()  # Waits for the device.
            seconds.append(time.perf_counter() - started)
    if not math.isfinite(loss):
        return {"sound": False, "reason": "Its loss is not finite"}
    return {"sound": True, "seconds": statistics.median(seconds), "batch_size": batch_size}


if __name__ == "__main__":
    print(json.dumps(selftest_outcome(sys.argv[1], torch.device(sys.argv[2]), getattr(torch, sys.argv[3]))))
