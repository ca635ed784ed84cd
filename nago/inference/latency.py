"""Measure how long a network takes to answer."""

import statistics
import time
from collections.abc import Sequence

import torch
from torch import nn

from nago import values
from nago.architecture import Architecture
from nago.models import create_model
from nago.models.copies import input_shape, working_copy
from nago.settings import Execution
from nago.train.device import pick_device

_WARM_UP = 2


def measure_latency(
    arch: Architecture | nn.Module,
    device: str = "auto",
    batch_size: int = 1,
    repeats: int = 9,
    *,
    shape: Sequence[int] | None = None,
) -> float:
    """The median milliseconds of one forward pass of an architecture or any module, in evaluation mode and float32.

    `shape` is that of one image, by default the module's `input_shape`. The module is left as it was.
    """
    where = pick_device(Execution(device).device)
    batch_size = values.integer("batch_size", batch_size, 1)
    repeats = values.integer("repeats", repeats, 1)
    with torch.random.fork_rng([]):
        model = create_model(arch) if isinstance(arch, Architecture) else arch
    shape = input_shape(model, shape)
    times = []
    with working_copy(model, shape, "timed") as copy:
        copy.to(where)
        images = torch.randn(batch_size, *shape).to(where)
        with torch.inference_mode():
            for _ in range(_WARM_UP + repeats):
                started = time.perf_counter()
                copy(images)
                if where.type == "cuda":
                    torch.cuda.synchronize(where)
                times.append(time.perf_counter() - started)
    return 1000 * statistics.median(times[_WARM_UP:])
