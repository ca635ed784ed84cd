"""Measure Delta-NAS and its baselines on the seven tasks of TransNAS-Bench-101, and check the proxies on each.

The folder `tables` holds transnas101_micro.csv.xz: the six edges, and TASK_val and TASK_zen for each task. The first
is higher for better. The second is NAS-Bench-Suite-Zero's Zen-Score, and -1e8 where that failed. The methods keep
their defaults, none of which was chosen on this table.
"""

import argparse
import functools
import json
import math
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd
import torch
from common import record, summarise
from refine_tables import EDGES, live, recorded
from scipy import stats

import nago
from nago.papers import crossover

TASKS = ["class_object", "class_scene", "jigsaw", "room_layout", "segmentsemantic", "normal", "autoencoder"]
FILE = "transnas101_micro.csv.xz"
FEW, MANY = 40, 120
SEARCHES: dict[str, dict[str, Any]] = {
    "delta-nas": {"method": "delta-nas", "trials": FEW},
    "delta-nas, zen": {"method": "delta-nas", "proxy": "zen", "trials": FEW},
    "delta-nas-published": {"method": "delta-nas-published", "trials": FEW},
    "evolution": {"method": "evolution", "trials": MANY},
    "sep-evolution": {"method": "sep-evolution", "trials": MANY},
    "sep-evolution, small": {"method": "sep-evolution", "trials": MANY},
}
SEEDS = {"delta-nas": 30, "delta-nas, zen": 10, "delta-nas-published": 5}
USUAL_SEEDS = 20
SMALL_POPULATION = {"POPULATION": 10, "TOURNAMENT": 3}
"""The published population of 50 is still random at 40 queries. These are the sizes that `evolution` has."""


def kept(path: Path, compute: Callable[[], Any]) -> Any:
    if not path.exists():
        path.write_text(json.dumps(compute()))
    return json.loads(path.read_text())


def computed_naswot(args: argparse.Namespace) -> list[float]:
    """Of every cell, as a search computes it. The tasks share a backbone, so one list serves all."""
    space = nago.TransNasBench101(args.tables / FILE, metrics=lambda row, budget: 0).space
    return kept(
        args.output / "naswot.json", lambda: [space.proxy("naswot", space.member(i)) for i in range(space.size)]
    )


def table(args: argparse.Namespace, name: str) -> nago.TransNasBench101:
    naswot = computed_naswot(args)

    def zen(config: dict[str, int]) -> float:
        score = task.row(config)[f"{name}_zen"]
        return score if score > -1e8 else -math.inf

    proxies = {"zen": zen, "naswot": lambda config: naswot[task.space.row(config)]}
    task = nago.TransNasBench101(args.tables / FILE, metrics=lambda row, budget: -row[f"{name}_val"], proxies=proxies)
    return task


def random_search(results: np.ndarray, queries: int) -> dict[str, float]:
    """The exact mean and deviation of the best of that many different cells."""
    ranked = np.sort(results)
    all_within = stats.hypergeom.pmf(queries, len(ranked), np.arange(len(ranked) + 1), queries)
    chances = np.diff(all_within)
    mean = chances @ ranked
    return {"mean": mean, "std": math.sqrt(chances @ (ranked - mean) ** 2)}


def queries_to_match(results: np.ndarray, wanted: float) -> int:
    """How many queries random search needs for that mean result."""
    low, high = 1, len(results)
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if random_search(results, middle)["mean"] < wanted else (low, middle)
    return low


def search(task: nago.TransNasBench101, label: str, seed: int) -> list[float]:
    sizes = SMALL_POPULATION if label.endswith("small") else {}
    with tempfile.TemporaryDirectory() as output, mock.patch.dict(vars(crossover), sizes):
        study = nago.search(task=task, seed=seed, output=output, **SEARCHES[label])
    assert all(trial.source != "fallback" for trial in study.trials)
    return [-trial.metrics["error"] for trial in study.trials]


def searches(args: argparse.Namespace, name: str, results: np.ndarray) -> dict[str, Any]:
    """The regret of each search at 40 queries, and of the evolutions at 120."""
    task = table(args, name)
    best = results.max()
    found: dict[str, Any] = {}
    for queries in FEW, MANY:
        exact = random_search(results, queries)
        found[f"random at {queries}"] = {"mean": best - exact["mean"], "std": exact["std"]}
    for label in SEARCHES:
        seeds = range(SEEDS.get(label, USUAL_SEEDS))
        repeat = functools.partial(list, map(functools.partial(search, task, label), seeds))
        runs = np.array(kept(args.output / f"{name}-{label}.json", repeat))
        for queries in sorted({FEW, runs.shape[1]}):
            reached = runs[:, :queries].max(1)
            matched = {"random queries": queries_to_match(results, reached.mean())}
            found[f"{label} at {queries}"] = summarise((best - reached).tolist()) | matched
    print(name, {key: round(figure["mean"], 4) for key, figure in found.items()}, flush=True)
    return found


def proxy_checks(args: argparse.Namespace, name: str, results: np.ndarray) -> dict[str, Any]:
    """Over all cells without a dead edge, and all pairs of them that are one edit apart."""
    space = table(args, name).space
    cells = {row: cell for row in range(space.size) if live(cell := space.member(row)) == cell and any(cell.values())}
    edits = [(row, space.row(other)) for row, cell in cells.items() for other in space.neighbours(cell)]
    parents, children = np.transpose([edit for edit in edits if edit[1] in cells])
    gains = results[children] - results[parents]
    found: dict[str, Any] = {"cells": len(cells), "pairs": len(gains) // 2}
    for proxy in "zen", "naswot":
        scores = np.array([space.proxy(proxy, space.member(row)) for row in range(space.size)]).clip(-1e8)
        changes = scores[children] - scores[parents]
        signs = np.sign(changes) * np.sign(gains)
        found[proxy] = {
            "of cells": stats.spearmanr(scores[list(cells)], results[list(cells)]).statistic,
            "of edits": stats.spearmanr(changes, gains).statistic,
            "same sign": np.mean(signs[signs != 0] > 0),
        }
    return found


def measure(args: argparse.Namespace) -> dict[str, Any]:
    sheet = pd.read_csv(args.tables / FILE)
    assert not sheet.duplicated(EDGES).any()
    tasks = recorded("refine_transnas").get("tasks", {})
    for name in args.task or TASKS:
        results = sheet[f"{name}_val"].to_numpy()
        tasks[name] = {
            "best": results.max(),
            "proxies": proxy_checks(args, name, results),
            "regret": searches(args, name, results),
        }
    return {"tasks": tasks}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", type=Path)
    parser.add_argument("--task", action="append", choices=TASKS, help="Default: all. Others keep their results.")
    parser.add_argument("--output", type=Path, default=Path("runs/transnas"), help="Finished work is reused from here.")
    given = parser.parse_args()
    given.output.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    record("refine_transnas", measure(given))
