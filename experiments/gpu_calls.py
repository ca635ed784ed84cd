"""Count what one training step asks of a GPU, without one: ATen calls other than views, and Triton launches.

The baseline is that of speed.py. The counts do not depend on the batch, so a step takes two images on the CPU, and the
Triton kernels are counted but not run. `allocations` are calls such as `empty`, which launch nothing.
"""

import argparse
import runpy
import statistics
from collections import Counter
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from common import record
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import nago
from nago.models.blocks import Plain
from nago.models.kernels import triton_steps
from nago.models.padded import PaddedSteps
from nago.train.step import Step

BASELINE_GRAPHS = 5


class Calls(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()
        self.unaligned = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.namespace == "aten" and not function.is_view:
            self.counts[function.__name__] += 1
        if function is torch.ops.aten.convolution.default:
            self.unaligned += bool(args[0].shape[1] % 8 or args[1].shape[0] % 8)
        return function(*args, **kwargs or {})


def counted(step: Callable[[], None]) -> dict[str, int]:
    """Of the second step, since the first sets things up."""
    with mock.patch.object(triton_steps, "launch") as launch:
        step()
        launch.reset_mock()
        with Calls() as calls:
            step()
    allocations = sum(count for name, count in calls.counts.items() if "empty" in name)
    aten = calls.counts.total() - allocations
    found = {"calls": aten + launch.call_count, "aten": aten, "triton": launch.call_count}
    return found | {"allocations": allocations, "unaligned_convolutions": calls.unaligned}


def ours(arch: nago.Architecture, backend: str) -> dict[str, int]:
    model = nago.create_model(arch)
    recipe = nago.Recipe.suited({"recipe": "paper", "epochs": 1}, "crop", arch.image_size, 96)
    step = Step(model, recipe, torch.device("cpu"), torch.bfloat16)
    step.executor = PaddedSteps(model, triton_steps.TritonKernels()) if backend == "triton" else lambda dtype: Plain()
    images = torch.randn(2, *model.input_shape).to(memory_format=torch.channels_last)
    labels = torch.arange(2)
    return counted(lambda: step(images, labels))


def textbook(model: torch.nn.Module) -> dict[str, int]:
    sgd = torch.optim.SGD(model.parameters(), 0.025, momentum=0.9, weight_decay=3e-4, foreach=True)  # As on a GPU.
    images, labels = torch.randn(2, 3, 32, 32), torch.arange(2)

    def step() -> None:
        sgd.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        sgd.step()

    return counted(step)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", required=True)
    build = runpy.run_path(parser.parse_args().baseline)["build"]
    result = {}
    for name, generator in nago.BENCHMARK_GENERATORS.items():
        drawn = [textbook(build(name)) for _ in range(BASELINE_GRAPHS)]  # It draws new graphs each time.
        row: dict[str, Any] = {
            "baseline": {key: round(statistics.fmean(one[key] for one in drawn)) for key in drawn[0]}
        }
        row |= {backend: ours(generator.sample(0), backend) for backend in ("graph", "triton")}
        result[name] = row | {"share": row["triton"]["calls"] / row["baseline"]["calls"]}
    record("gpu_calls", result)
