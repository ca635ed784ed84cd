"""Measure how long a network takes to answer."""

import math
import statistics
import time
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import nn

from nago.architecture.network import Architecture
from nago.core import values
from nago.inference.onnx_file import OnnxFile
from nago.models.exporter import INPUT, checked_graph, session_of
from nago.models.modules import input_shape, working_copy
from nago.models.network import create_model
from nago.settings import Execution
from nago.train.device import pick_device

_WARM_UP = 2
_ROUNDS, _TRIES = 15, 3
_ROUND_SECONDS = 0.005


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
        model = create_model(arch, pretrained=False) if isinstance(arch, Architecture) else arch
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


def steady_latency(model: nn.Module, runtime: str) -> float:
    """The milliseconds for one image in float32 with `runtime`, which is "cpu", "onnx" or "cuda".

    It is the best of several rounds. On a CPU it is the time that one thread works, so waiting for a busy core does
    not count.
    """
    shape = input_shape(model, None)
    images = torch.zeros(1, *shape)
    if runtime == "onnx":
        with working_copy(model, shape, "timed") as copy:
            session = session_of(checked_graph(copy, shape, []).SerializeToString(), threads=1)
        return _best_round(lambda: session.run(None, {INPUT: images.numpy()}), time.thread_time)
    threads = torch.get_num_threads()
    with working_copy(model, shape, "timed") as copy:
        copy.to(runtime)
        images = images.to(runtime)
        torch.set_num_threads(1)
        try:
            with torch.inference_mode():
                return _best_round(
                    lambda: copy(images).cpu(), time.thread_time if runtime == "cpu" else time.perf_counter
                )
        finally:
            torch.set_num_threads(threads)


def file_latency(file: OnnxFile, limit: float | None = None) -> float:
    """The same for an exported file. One that is over its `limit` is timed again, since noise only ever adds."""
    session, feed = session_of(file.content, threads=1), file.feed(np.zeros((1, *file.raw_shape)))
    found = math.inf
    for _ in range(_TRIES if limit else 1):
        found = min(found, _best_round(lambda: session.run(None, feed), time.thread_time))
        if limit and found <= limit:
            break
    return found


def _best_round(call: Callable[[], object], clock: Callable[[], float]) -> float:
    rounds = []
    for _ in range(_WARM_UP + _ROUNDS):
        started = clock()
        calls = 0
        while (seconds := clock() - started) < _ROUND_SECONDS or not calls:
            call()
            calls += 1
        rounds.append(seconds / calls)
    return 1000 * min(rounds[_WARM_UP:])
