"""Measure how long a network takes to answer."""

import statistics
import time

import torch

from nago import values
from nago.architecture import Architecture
from nago.models import create_model
from nago.train.device import pick_device
from nago.train.settings import Execution

_WARM_UP = 2


def measure_latency(arch: Architecture, device: str = "auto", batch_size: int = 1, repeats: int = 9) -> float:
    """The median milliseconds of one forward pass in evaluation mode and float32, as `load_model` runs it."""
    where = pick_device(Execution(device).device)
    with torch.random.fork_rng([]):
        model = create_model(arch).to(where).eval()
        shape = values.integer("batch_size", batch_size, 1), arch.channels, arch.image_size, arch.image_size
        images = torch.randn(shape).to(where)
    times = []
    with torch.inference_mode():
        for _ in range(_WARM_UP + values.integer("repeats", repeats, 1)):
            started = time.perf_counter()
            model(images)
            if where.type == "cuda":
                torch.cuda.synchronize(where)
            times.append(time.perf_counter() - started)
    return 1000 * statistics.median(times[_WARM_UP:])
