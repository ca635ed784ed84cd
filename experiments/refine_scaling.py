"""Count the generations that Delta-NAS's climb needs as the cells of NAS-Bench-101 grow from 3 to 7 vertices.

The folder `tables` holds nasbench101.csv.xz (vertices, adjacency, ops, test_108). The space of a size is all cells of
at most that many vertices. A random population of fixed size climbs: in each generation, each member steps to the
neighbour with the best predicted gain, or stays. A run has reached a goal once any member's true accuracy has.
"""

import argparse
import functools
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from common import record, summarise

import nago
from nago.papers.cells import Cells101

SIZES = range(3, 8)
POPULATION = 16
GENERATIONS = 20
LABELLINGS = 3
POPULATIONS = 5
"""Random populations that climb for each labelling of pairs."""
PAIRS = 128
Levels = Callable[[Sequence[dict[str, Any]]], np.ndarray]


def climb(space: Cells101, accuracies: np.ndarray, levels: Levels, seed: int) -> dict[str, list[float]]:
    """After each generation, from 0: the best accuracy so far, and how many cells have been predicted."""
    rng = np.random.default_rng(seed)
    moving = [space.sample(rng) for _ in range(POPULATION)]
    best = [max(accuracies[space.row(member)] for member in moving)]
    predicted: set[int] = set()
    counts = [0]
    while moving and len(best) <= GENERATIONS:
        arounds = [[member, *space.neighbours(member)] for member in moving]
        steps = [int(levels(around).round(9).argmax()) for around in arounds]
        moving = [around[step] for around, step in zip(arounds, steps, strict=True) if step]
        predicted.update(space.row(config) for around in arounds for config in around)
        best.append(max([best[-1], *(accuracies[space.row(member)] for member in moving)]))
        counts.append(len(predicted))
    return {"best": best, "predicted": counts}


def climbs(space: Cells101, accuracies: np.ndarray) -> dict[str, list[Any]]:
    """By the published predictor with computed Zen-Scores, and by the true gains, which no predictor can know."""
    found: dict[str, list[Any]] = {"zen": [], "true gains": []}
    for labelling in range(LABELLINGS):
        predictor = nago.DifferencePredictor(space, nago.label_pairs(space, "zen", PAIRS, labelling))
        guides: dict[str, Levels] = {
            "zen": lambda configs, predictor=predictor: predictor.levels(configs)[0],
            "true gains": lambda configs: accuracies[list(map(space.row, configs))],
        }
        for name, levels in guides.items():
            seeds = range(labelling * POPULATIONS, (labelling + 1) * POPULATIONS)
            found[name] += [climb(space, accuracies, levels, seed) for seed in seeds]
    return found


def until(goal: float, runs: Sequence[dict[str, list[float]]]) -> dict[str, Any]:
    """The runs that reach the goal, and their generations and predictions up to then."""
    ends = [(int(np.argmax(np.array(run["best"]) >= goal)), run) for run in runs if run["best"][-1] >= goal]
    result: dict[str, Any] = {"runs": len(runs), "reached": len(ends)}
    if len(ends) > 1:
        result["generations"] = summarise([end for end, _ in ends])
        result["predictions"] = summarise([run["predicted"][end] for end, run in ends])
    return result


def measure(args: argparse.Namespace, sheet: pd.DataFrame, size: int) -> dict[str, Any]:
    rows = sheet[sheet["vertices"] <= size]
    accuracies = rows["test_108"].to_numpy()
    path = args.output / f"{size}.json"
    if not path.exists():
        cells = list(zip(rows["adjacency"], rows["ops"], strict=True))
        computing = Cells101(cells)
        zen = functools.cache(lambda row: computing.proxy("zen", computing.member(row)))
        space = Cells101(cells, {"zen": lambda config: zen(computing.row(config))})
        path.write_text(json.dumps(climbs(space, accuracies)))
    best = accuracies.max()
    goals = {"95% of the best": 0.95 * best, "95% of the way": best - 0.05 * (best - accuracies.mean())}
    result = {"cells": len(rows), "best": best, "mean": accuracies.mean()}
    for guide, runs in json.loads(path.read_text()).items():
        result[guide] = {name: until(goal, runs) for name, goal in goals.items()}
        result[guide]["generations to rest"] = summarise([len(run["best"]) - 1 for run in runs])
        result[guide]["predictions to rest"] = summarise([run["predicted"][-1] for run in runs])
        result[guide]["regret"] = summarise([best - run["best"][-1] for run in runs])
    return result


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", type=Path)
    parser.add_argument("--output", type=Path, default=Path("runs/scaling"), help="Finished work is reused from here.")
    given = parser.parse_args()
    given.output.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    texts = {"adjacency": str, "ops": str}
    every = pd.read_csv(given.tables / "nasbench101.csv.xz", dtype=texts, keep_default_na=False)
    settings = {"population": POPULATION, "pairs": PAIRS, "labellings": LABELLINGS}
    record("refine_scaling", settings | {"sizes": {size: measure(given, every, size) for size in SIZES}})
