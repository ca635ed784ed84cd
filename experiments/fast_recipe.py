"""Measure the recipe `fast`, with its defaults, on one thread.

epochs: train with `paper`, and with `fast` for a third as many epochs. long: validate both after long runs, at 16 px.
speedrun: train that baseline beside a stand-alone script. full: train on all of CIFAR-10.

DATA has the folders cifar10 and fashion, each with the first 800 training images of every class in train/<class>/ and
all test images in test/<class>/. For `full` it is the whole of CIFAR-10. Finished runs are not repeated.
"""

import argparse
import runpy
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from common import published, record, spread

import nago

SEEDS = range(3)
GENERATORS = {
    9: nago.Generator("ws:n=3,k=5,p=0.7425", "er:n=1,p=0.28", "ws:n=3,k=4,p=0.7355", max_params=2e5),
    40: replace(nago.PRESETS["cifar10"], max_params=2e5),
}
CASES = [("cifar10", 9, 12), ("cifar10", 40, 12), ("fashion", 9, 12), ("fashion", 40, 12), ("cifar10", 9, 36)]
"""The data set, the operations of the network, and the epochs of `paper`."""


def epochs(args: argparse.Namespace) -> dict[str, Any]:
    def accuracy(name: str, nodes: int, recipe: str, length: int) -> dict[str, float]:
        shape = nago.describe_dataset(args.data / name).shape
        found = []
        for seed in SEEDS:
            output = args.output / f"{name}-{nodes}-{recipe}-{length}-{seed}"
            arch = GENERATORS[nodes].sample(seed, **shape)
            found.append(
                nago.fit(arch, **published(args.data / name), recipe=recipe, epochs=length, seed=seed, output=output)
            )
        return {"epochs": length} | spread([result.test_accuracy for result in found])

    rows = [{"dataset": name, "nodes": nodes} for name, nodes, _ in CASES]
    for recipe, share in ("fast", 3), ("paper", 1):
        for row, (name, nodes, length) in zip(rows, CASES, strict=True):
            row[recipe] = accuracy(name, nodes, recipe, length // share)
    return {"rows": rows}


def long(args: argparse.Namespace) -> dict[str, Any]:
    """Single runs of a smaller network, on 4,000 images. The other 4,000 validate."""
    arch = replace(GENERATORS[9], max_params=5e4).sample(0, image_size=16)
    length = args.epochs or 100
    result: dict[str, Any] = {"epochs": length}
    for recipe in "fast", "paper":
        output = args.output / f"long-{recipe}-{length}"
        found = nago.fit(
            arch, **published(args.data / "cifar10"), recipe=recipe, epochs=length, val_size=4000, output=output
        )
        result[recipe] = found.metrics["val_accuracy"]
    return result


def speedrun(args: argparse.Namespace) -> dict[str, Any]:
    """The two take turns. Seconds are those of the training alone."""
    rival = runpy.run_path(args.rival)
    splits = [rival["read"](args.data / "cifar10" / part) for part in ("train", "test")]
    found: dict[str, list[tuple[float, float]]] = {"nago": [], "rival": []}
    for seed in SEEDS:
        ours = nago.fit("speedrun", **published(args.data / "cifar10"), epochs=args.epochs or 4, seed=seed).metrics
        found["nago"].append((ours["test_accuracy"], ours["train_seconds"]))
        theirs = rival["run"](*splits, args.epochs or 4, seed)
        found["rival"].append((theirs["test_accuracy"], theirs["seconds"]))
    result: dict[str, Any] = {
        name: {"accuracy": spread([run[0] for run in runs]), "seconds": spread([run[1] for run in runs])}
        for name, runs in found.items()
    }
    ratios = [ours[1] / theirs[1] for ours, theirs in zip(*found.values(), strict=True)]
    return {"epochs": args.epochs or 4, "time_ratio": spread(ratios)} | result


def full(args: argparse.Namespace) -> dict[str, Any]:
    result = nago.fit("speedrun", **published(args.data), epochs=args.epochs or 26, output=args.output / "full").metrics
    return {key: result[key] for key in ("epochs", "test_accuracy", "test_images", "train_seconds", "flops")}


if __name__ == "__main__":
    steps = {step.__name__: step for step in (epochs, long, speedrun, full)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", choices=list(steps))
    parser.add_argument("data", type=Path, nargs="?", metavar="DATA")
    parser.add_argument("--epochs", type=int, help="for long, speedrun and full")
    parser.add_argument("--rival", help="a file with read(folder) and run(train, test, epochs, seed)")
    parser.add_argument("--output", type=Path, default=Path("runs/fast-recipe"))
    args = parser.parse_args()
    torch.set_num_threads(1)
    record(f"fast_recipe_{args.step}", steps[args.step](args))
