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

import torch
from common import held_out_images, record, recorded
from resnet import widest_resnet

import nago
from nago.generators.generator import Skeleton, fit_to_limits

SIZES = {"flowers": 48, "cifar10": 16}
"""The paper's stems bring both to maps of about one size."""
LIMITS = {"flops": 2e7}
MAX_PARAMS = 600_000
"""More than those FLOPs allow."""
DEPTH = 18
DRAWS = 1_000


class Arm(NamedTuple):
    generator: nago.Generator | str
    """Or a form of the ResNet."""
    settings: dict[str, Any]
    depth: int | None = None
    frame: dict[str, Any] | None = None
    """What takes the place of the paper's stem or head."""


def two_levels(graph: str) -> nago.Generator:
    return nago.Generator("chain:n=3", bottom=graph, max_params=MAX_PARAMS)


def with_shortcuts(arm: Arm) -> Arm:
    return arm._replace(generator=replace(arm.generator, residual=True))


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
    return plain | {f"{name}, residual": with_shortcuts(arm) for name, arm in plain.items()}


def regularisers() -> dict[str, Arm]:
    """DropPath and the auxiliary tower on few images, for long enough to overfit."""
    generator = nago.Generator("ws:n=3,k=2,p=0.5", bottom="ws:n=4,k=2,p=0.5", max_params=MAX_PARAMS)
    settings = {"train_size": 1_024, "epochs": 100, "augment": "light"}
    strengths = {"neither": (0, 0), "DropPath": (0.2, 0), "tower": (0, 0.4), "both": (0.2, 0.4)}
    return {
        name: Arm(generator, settings | {"drop_path": drop_path, "aux_weight": aux_weight})
        for name, (drop_path, aux_weight) in strengths.items()
    }


def lengthened(arms: dict[str, Arm], epochs: int, *names: str) -> dict[str, Arm]:
    return {name: arms[name]._replace(settings=arms[name].settings | {"epochs": epochs}) for name in names}


def wiring_longer() -> dict[str, Arm]:
    """The deep graphs that learn best, and the short chain, for four times the epochs."""
    return lengthened(wiring(), 40, "three levels, residual", "chain, residual", "short chain")


def regularisers_longer() -> dict[str, Arm]:
    """The tower without DropPath and with it, for three times the epochs."""
    return lengthened(regularisers(), 300, "tower", "both")


def augment() -> dict[str, Arm]:
    """The paper's augmentation of photographs against a small shift and a mirror, in a short and a longer run."""
    settings = {"image_size": 80, "train_size": 1_024}  # Above 64 px, images count as photographs.
    return {
        f"{kind} {epochs}": Arm(two_levels("chain:n=2"), settings | {"epochs": epochs, "augment": kind})
        for epochs in (15, 60)
        for kind in ("light", "photo")
    }


def parts() -> dict[str, Arm]:
    """The smallest hnag with a dense stem, a plain head, shortcuts or all three. Also 3 operations, and a ResNet."""
    generator = nago.Generator("ws:n=3,k=2,p=0.5", bottom="ws:n=3,k=2,p=0.5", max_params=MAX_PARAMS)
    paper = Arm(generator, {"train_size": 3_000, "epochs": 15, "augment": "light"})
    residual = with_shortcuts(paper)
    stem, head = {"stem": "conv", "stem_halvings": 2}, {"head": "average"}
    return {
        "paper": paper,
        "stem": paper._replace(frame=stem),
        "head": paper._replace(frame=head),
        "shortcuts": residual,
        "all": residual._replace(frame=stem | head),
        "3 operations": paper._replace(generator=two_levels("chain:n=1")),
        "ResNet": paper._replace(generator="1 a stage, from 1/4"),
    }


ABLATIONS: dict[str, Callable[[], dict[str, Arm]]] = {
    one.__name__: one for one in (wiring, wiring_longer, regularisers, regularisers_longer, augment, parts)
}


def depth(arch: nago.Architecture) -> int:
    """The operations on the longest path."""
    operations = {node.id for node in arch.operations}
    depths: dict[int, int] = {}
    for node in arch.nodes:
        depths[node.id] = max(depths.get(source, 0) for source in node.inputs) + (node.id in operations)
    return depths[arch.output]


def network(arm: Arm, seed: int, shape: dict[str, Any]) -> nago.Architecture | torch.nn.Module:
    """The first of that seed's draws with the arm's depth."""
    if isinstance(arm.generator, str):
        torch.manual_seed(seed)
        return widest_resnet(arm.generator, LIMITS["flops"], shape)
    draws = (arm.generator.sample(one, **shape) for one in itertools.count(seed * DRAWS))
    arch = next(one for one in draws if arm.depth in (None, depth(one)))
    skeleton = replace(Skeleton.of(arch), frame=replace(arch.frame, **arm.frame or {}))
    return fit_to_limits(skeleton.architecture(arch.widths, arch.origin), LIMITS)


def run(arm: Arm, data: Path, size: int, seed: int) -> dict[str, float]:
    settings = {"image_size": size} | arm.settings
    arch = network(arm, seed, nago.describe_dataset(data, settings["image_size"]).shape)
    with tempfile.TemporaryDirectory() as folder:
        metrics = nago.fit(arch, data, output=folder, seed=seed, compile=True, **settings).metrics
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
