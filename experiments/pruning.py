"""Measure what pruning saves, and what it loses, on stored learning curves.

TABLE is a CSV file with the columns task and val_1 to val_50, which are losses, such as TaskSet's (Metz et al., 2020).
A random search of each task's rows runs with and without pruning, on the same rows in the same order.
"""

import argparse
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ConfigSpace as CS
import numpy as np
import pandas as pd
from common import record, spread

import nago

POINTS = 50


def compare(curves: np.ndarray, trials: int, seed: int) -> dict[str, float]:
    """`percentile` is the share of all rows, in percent, that end better than a search's winner."""

    def task(config: dict[str, Any], budget: int, seed: int) -> Iterator[float]:
        yield from curves[config["row"]]

    space = CS.ConfigurationSpace({"row": (0, len(curves) - 1)})
    found = []
    for prune in False, True:
        with tempfile.TemporaryDirectory() as folder:
            settings = {"method": "random", "budgets": [POINTS], "trials": trials, "seed": seed, "output": folder}
            study = nago.search(space=space, task=task, prune=prune, **settings)
            best = min(trial.metrics["error"] for trial in study.trials if study.counts(trial))
            found.append((best, study.epochs, 100 * np.mean(curves[:, -1] < best)))
    whole, pruned = found
    return {
        "same_winner": float(pruned[0] == whole[0]),
        "training_share": pruned[1] / whole[1],
        "percentile": whole[2],
        "percentile_pruned": pruned[2],
        "loss_ratio": pruned[0] / whole[0],
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", type=Path, metavar="TABLE")
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--seeds", type=int, default=10)
    args = parser.parse_args()
    tasks = {}
    for name, rows in pd.read_csv(args.table).groupby("task"):
        curves = rows[[f"val_{point}" for point in range(1, POINTS + 1)]].to_numpy()
        tasks[name] = [compare(curves, args.trials, seed) for seed in range(args.seeds)]
    runs = [run for found in tasks.values() for run in found]
    result = {"trials": args.trials} | {key: spread([run[key] for run in runs]) for key in runs[0]}
    result["tasks"] = {
        name: {key: statistics.fmean(run[key] for run in found) for key in runs[0]} for name, found in tasks.items()
    }
    record("pruning", result)
