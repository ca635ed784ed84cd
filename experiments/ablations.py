"""Train networks that differ in one thing, from scratch, and score them on held-out training images.

DATA has train/<class>/. Each seed draws new graphs, weights and training images, which all arms share.
Finished runs are not repeated, so more --seeds add to a result.
"""

import argparse
import itertools
import logging
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from common import held_out_images, record, recorded

import nago

SIZES = {"flowers": 48, "cifar10": 16}
"""The paper's stems bring both to maps of about one size."""
LIMITS = {"flops": 2e7}
MAX_PARAMS = 600_000
"""More than those FLOPs allow."""
DEPTH = 18
DRAWS = 1_000


class Arm(NamedTuple):
    generator: nago.Generator
    settings: dict[str, Any]
    depth: int | None = None


def two_levels(graph: str) -> nago.Generator:
    return nago.Generator("chain:n=3", bottom=graph, max_params=MAX_PARAMS)


def wiring() -> dict[str, Arm]:
    """27 operations, 18 of them on the longest path, in four kinds of graphs. Beside them, chains of 18 and of 6."""
    graphs = {
        "three levels": nago.Generator("ws:n=3,k=2,p=0.5", "er:n=3,p=0.5", "ws:n=3,k=2,p=0.5", MAX_PARAMS),
        "ws": two_levels("ws:n=9,k=4,p=0.75"),
        "ba": two_levels("ba:n=9,m=2"),
        "chain": two_levels("chain:n=6"),
    }
    settings = {"train_size": 3_000, "epochs": 10, "augment": "light"}
    plain = {name: Arm(generator, settings, DEPTH) for name, generator in graphs.items()}
    plain["short chain"] = Arm(two_levels("chain:n=2"), settings)
    residual = {
        f"{name}, residual": arm._replace(generator=replace(arm.generator, residual=True))
        for name, arm in plain.items()
    }
    return plain | residual


def regularisers() -> dict[str, Arm]:
    """DropPath and the auxiliary tower on few images, at the least length at which they are a default."""
    generator = nago.Generator("ws:n=3,k=2,p=0.5", bottom="ws:n=4,k=2,p=0.5", max_params=MAX_PARAMS)
    settings = {"train_size": 1_024, "epochs": 100, "augment": "light"}
    strengths = {"neither": (0, 0), "DropPath": (0.2, 0), "tower": (0, 0.4), "both": (0.2, 0.4)}
    return {
        name: Arm(generator, settings | {"drop_path": drop_path, "aux_weight": aux_weight})
        for name, (drop_path, aux_weight) in strengths.items()
    }


def augment() -> dict[str, Arm]:
    """The paper's augmentation of photographs against a small shift and a mirror, in a short and a longer run."""
    settings = {"image_size": 80, "train_size": 1_024}  # Above 64 px, images count as photographs.
    return {
        f"{kind} {epochs}": Arm(two_levels("chain:n=2"), settings | {"epochs": epochs, "augment": kind})
        for epochs in (15, 60)
        for kind in ("light", "photo")
    }


ABLATIONS: dict[str, Callable[[], dict[str, Arm]]] = {one.__name__: one for one in (wiring, regularisers, augment)}


def depth(arch: nago.Architecture) -> int:
    """The operations on the longest path."""
    operations = {node.id for node in arch.operations}
    depths: dict[int, int] = {}
    for node in arch.nodes:
        depths[node.id] = max(depths.get(source, 0) for source in node.inputs) + (node.id in operations)
    return depths[arch.output]


def network(arm: Arm, seed: int, shape: dict[str, Any]) -> nago.Architecture:
    """The first of that seed's draws with the arm's depth."""
    seeds = itertools.count(seed * DRAWS)
    found = next(one for one in seeds if arm.depth in (None, depth(arm.generator.sample(one, **shape))))
    return arm.generator.sample(found, **shape, limits=LIMITS)


def run(arm: Arm, data: Path, size: int, seed: int) -> dict[str, float]:
    arch = network(arm, seed, nago.describe_dataset(data, arm.settings.get("image_size", size)).shape)
    with tempfile.TemporaryDirectory() as folder:
        metrics = nago.fit(arch, data, output=folder, seed=seed, compile=True, **arm.settings).metrics
    return {"accuracy": 100 * metrics["test_accuracy"]} | {key: metrics[key] for key in ("train_loss", "flops")}


if __name__ == "__main__":
    listed = "\n".join(f"{name}: {arms.__doc__}" for name, arms in ABLATIONS.items())
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=listed, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("ablation", choices=list(ABLATIONS))
    parser.add_argument("name", choices=list(SIZES))
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--seeds", type=int, default=5)
    args = parser.parse_args()
    logging.disable(logging.INFO)
    result = f"ablations_{args.ablation}_{args.name}"
    with held_out_images(args.data, per_class=1_000) as data:
        for seed, (name, arm) in itertools.product(range(args.seeds), ABLATIONS[args.ablation]().items()):
            if len(runs := recorded(result).get(name, [])) == seed:
                record(result, recorded(result) | {name: [*runs, run(arm, data, SIZES[args.name], seed)]})
