"""Measure what a search of hnag-plus gains over a network made by hand, on one thread.

search: search DATA for --hours at no more FLOPs than the baseline speedrun has. finals: train fresh samples of that
winner, speedrun and a stand-alone script for it, over three seeds. depth: train samples of 9 and of 39 operations.
DATA has train/<class>/ and test/<class>/. A search reads only the first. Finished work is not repeated.
"""

import argparse
import json
import runpy
from pathlib import Path
from typing import Any

import torch
from common import record, summarise

import nago
from nago.baselines import create_baseline

SEEDS = range(3)
EPOCHS = 12


def baseline_flops(data: Path) -> int:
    info = nago.describe_dataset(data)
    shape = info.channels, info.image_size, info.image_size
    return nago.count_costs(create_baseline("speedrun", shape, info.classes)).flops


def search(args: argparse.Namespace) -> None:
    nago.search(
        args.data,
        space="hnag-plus-small",
        method=args.method,
        max_params=1e6,
        limits={"flops": baseline_flops(args.data)},
        budgets=[2, 6],
        max_hours=args.hours,
        output=args.output / f"search-{args.method}",
    )


def _trained(args: argparse.Namespace, name: str, models: list[Any], epochs: int) -> dict[str, Any]:
    runs = [
        nago.fit(model, args.data, epochs=epochs, seed=seed, output=args.output / f"{name}-{seed}").metrics
        for seed, model in zip(SEEDS, models, strict=True)
    ]
    return {key: summarise([run[key] for run in runs]) for key in ("test_accuracy", "flops", "params")}


def _rival(args: argparse.Namespace) -> dict[str, Any]:
    script = runpy.run_path(args.rival)
    splits = [script["read"](args.data / part) for part in ("train", "test")]
    runs = []
    for seed in SEEDS:
        if not (stored := args.output / f"rival-{seed}.json").exists():
            stored.write_text(json.dumps(script["run"](*splits, EPOCHS, seed)))
        runs.append(json.loads(stored.read_text()))
    return {key: summarise([run[key] for run in runs]) for key in ("test_accuracy", "flops", "params")}


def finals(args: argparse.Namespace) -> dict[str, Any]:
    args.output.mkdir(parents=True, exist_ok=True)
    result = {"epochs": EPOCHS, "rival": _rival(args), "speedrun": _trained(args, "speedrun", ["speedrun"] * 3, EPOCHS)}
    for folder in sorted(args.output.glob("search-*")):
        study = nago.load_study(folder)
        trials = {str(budget): sum(trial.budget == budget for trial in study.trials) for budget in study.budgets}
        found = {"hours": study.seconds / 3600, "trials": trials, "winner": study.best().config}
        result[folder.name] = found | _trained(args, f"final-{folder.name}", study.sample(len(SEEDS)), EPOCHS)
    return result


def depth(args: argparse.Namespace) -> dict[str, Any]:
    shape = nago.describe_dataset(args.data).shape
    result = {}
    for nodes in 3, 13:
        generator = nago.PlusGenerator(
            nago.WS(nodes, 4, 0.5), residual=True, limits={"flops": baseline_flops(args.data)}
        )
        samples = [generator.sample(seed, **shape) for seed in SEEDS]
        result[str(3 * nodes)] = _trained(args, f"depth-{nodes}", samples, epochs=4)
    return result


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", choices=["search", "finals", "depth"])
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--method", default="mf-bo", help="for search")
    parser.add_argument("--hours", type=float, default=1, help="for search")
    parser.add_argument("--rival", help="for finals: a file with read(folder) and run(train, test, epochs, seed)")
    parser.add_argument("--output", type=Path, default=Path("runs/search-gain"))
    args = parser.parse_args()
    args.output /= args.data.name
    torch.set_num_threads(1)
    if args.step == "search":
        search(args)
    else:
        record(f"search_gain_{args.step}_{args.data.name}", {"finals": finals, "depth": depth}[args.step](args))
