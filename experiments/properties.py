"""Build random points of hnag-full, and compare what was counted with what PyTorch does. The tests run a share."""

import argparse
import functools
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from common import record
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

import nago

COSTS_EVERY = 10
named_space = functools.cache(nago.SearchSpace.named)


def draw(seed: int, space: str = "hnag-full", largest: int = 224) -> tuple[nago.Architecture, int]:
    """A network for images of a random shape, and its parameter limit."""
    rng = np.random.default_rng(seed)
    size, channels, classes = int(rng.integers(8, largest + 1)), int(rng.choice([1, 3])), int(rng.choice([2, 10, 100]))
    found = named_space(space, size)
    generator = found.generator(found.sample(rng))
    return generator.sample(seed, size, channels, classes), generator.max_params


def images_for(arch: nago.Architecture, count: int = 2) -> torch.Tensor:
    shape = count, arch.channels, arch.image_size, arch.image_size
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def faults(arch: nago.Architecture, limit: int, compile: bool) -> list[str]:
    model = nago.create_model(arch, compile=compile)
    logits = model(images_for(arch))
    F.cross_entropy(logits, torch.tensor([0, 1])).backward()
    checks = {
        "over the limit": arch.params <= limit,
        "parameters miscounted": nago.count_costs(arch).params == sum(p.numel() for p in model.parameters()),
        "bad logits": logits.shape == (2, arch.classes) and logits.isfinite().all(),
        "a parameter lacks a gradient": all(p.grad is not None and p.grad.isfinite().all() for p in model.parameters()),
    }
    return [fault for fault, holds in checks.items() if not holds]


def saved_mib(model: torch.nn.Module, images: torch.Tensor) -> float:
    """What autograd saves in a forward pass, apart from the weights."""
    saved: dict[int, int] = {}
    weights = {x.untyped_storage().data_ptr() for x in model.state_dict().values()}

    def note(x: torch.Tensor) -> torch.Tensor:
        saved[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        model(images)
    return sum(size for at, size in saved.items() if at not in weights) / 2**20


def cost_errors(arch: nago.Architecture) -> dict[str, float]:
    """How far each counted cost lies from the measured one, as a share of that."""
    costs, model = nago.count_costs(arch), nago.create_model(arch, tuned=False)
    with FlopCounterMode(display=False) as counter:
        memory = saved_mib(model, images_for(arch)) / 2
    return {"flops": abs(2 * costs.flops / counter.get_total_flops() - 1), "memory": abs(costs.memory / memory - 1)}


def check(seed: int) -> dict[str, Any]:
    arch, limit = draw(seed)
    found = faults(arch, limit, compile=seed % 2 == 1)
    return {"faults": found, "cost_errors": None if seed % COSTS_EVERY else cost_errors(arch)}


def run(count: int, progress: Path) -> dict[str, Any]:
    progress.parent.mkdir(parents=True, exist_ok=True)
    with progress.open("a+", buffering=1) as file:
        file.seek(0)
        for seed in range(len(file.readlines()), count):
            print(json.dumps(check(seed)), file=file)
    rows = [json.loads(line) for line in progress.read_text().splitlines()[:count]]
    failed = {seed: row["faults"] for seed, row in enumerate(rows) if row["faults"]}
    errors = [row["cost_errors"] for row in rows if row["cost_errors"]]
    worst = {name: max(error[name] for error in errors) for name in errors[0]}
    return {"samples": count, "faults": failed, "samples_with_costs_measured": len(errors), "worst_cost_error": worst}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=2000)
    parser.add_argument("--progress", type=Path, default=Path("runs/properties.jsonl"), help="The run goes on from it.")
    args = parser.parse_args()
    record("properties", run(args.count, args.progress))
