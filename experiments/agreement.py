"""Compare plain and tuned execution: one step on random points of hnag-full-small, and accuracy on CIFAR-10."""

import argparse
import statistics
from dataclasses import replace
from typing import Any

import torch
from common import published, record, spread
from properties import draw, images_for
from torch.nn import functional as F

import nago

PATHS: dict[str, dict[str, Any]] = {"plain": {"tuned": False}, "uncompiled": {}, "compiled": {"compile": True}}


def step(arch: nago.Architecture, dtype: torch.dtype, **options: Any) -> dict[str, torch.Tensor]:
    """What one training step gives, each part as one vector. Weights and chance are the same in every call."""
    torch.manual_seed(0)
    model = nago.create_model(arch, **options).to(dtype)
    model.classifier[0].p = 0  # Dropout draws another mask in each precision.
    output = model(images_for(arch, 8).to(dtype))
    outputs = output if isinstance(output, tuple) else (output,)
    sum(F.cross_entropy(logits, torch.arange(8) % 2) for logits in outputs).backward()
    parts = {
        "logits": outputs,
        "gradients": [weight.grad for weight in model.parameters()],
        "statistics": [x for name, x in model.named_buffers() if "running" in name],
    }
    return {name: torch.cat([x.detach().flatten().double() for x in part]) for name, part in parts.items()}


def distances(found: dict[str, torch.Tensor], exact: dict[str, torch.Tensor]) -> dict[str, float]:
    return {name: float((found[name] - x).norm() / x.norm()) for name, x in exact.items()}


def steps(count: int = 60) -> dict[str, Any]:
    """The relative distance of each path from the plain one in float64."""
    found: dict[str, list[dict[str, float]]] = {}
    for seed in range(count):
        arch, _ = draw(seed, "hnag-full-small", largest=64)
        exact = step(arch, torch.float64, tuned=False)
        found.setdefault("tuned, float64", []).append(distances(step(arch, torch.float64), exact))
        for name, options in PATHS.items():
            found.setdefault(f"{name}, float32", []).append(distances(step(arch, torch.float32, **options), exact))
    return {"samples": count} | {
        name: {
            part: {"median": statistics.median(row[part] for row in rows), "worst": max(row[part] for row in rows)}
            for part in rows[0]
        }
        for name, rows in found.items()
    }


def accuracy(dataset: str) -> dict[str, Any]:
    generator, result = replace(nago.BENCHMARK_GENERATORS["paper"], max_params=1e5), {}
    for name, tuned in ("plain", False), ("tuned", True):
        runs = [
            nago.fit(
                generator.sample(0),
                **published(dataset),
                train_size=5000,
                epochs=5,
                recipe="paper",
                seed=seed,
                backend="auto" if tuned else "plain",
            ).test_accuracy
            for seed in range(3)
        ]
        result[name] = spread(runs) | {"runs": runs}
    return result


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["steps", "accuracy"])
    parser.add_argument("--dataset", default="cifar10")
    args = parser.parse_args()
    record(f"agreement_{args.part}", steps() if args.part == "steps" else accuracy(args.dataset))
