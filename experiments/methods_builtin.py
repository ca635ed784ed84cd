"""Compare the built-in search methods with each other, on tables of trained networks. None gets free signals.

Optuna's samplers train for the full budget here, like `bo` and `mobo`. methods.py has the multi-fidelity peers.

The folder `tables` holds nasbench201.csv.xz (Dong and Yang, 2020) and random_graphs_cifar.csv.xz (Nowak and Janik,
2020). The first has a row for each cell: its six edges e01 to e23, and for each of c10, c100 and in16 the columns
_val_12, _val_200, _test_200, _train_s_200 and _mflops. The second has family, nodes, p, k, m and c10_test.
"""

import argparse
import functools
import itertools
import statistics
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import moocore
import numpy as np
import optuna
import torch
from common import record, recorded, summarise

import nago

EDGES = ["e01", "e02", "e12", "e03", "e13", "e23"]
PEERS = {"tpe": optuna.samplers.TPESampler, "gp": optuna.samplers.GPSampler, "nsga2": optuna.samplers.NSGAIISampler}
OURS = ["random", "hyperband", "evolution", "bohb", "hpbandster", "bo", "mf-bo"]
SINGLE = [*OURS, "optuna tpe", "optuna gp"]
SEVERAL = ["random", "evolution", "mo-bohb", "mobo", "mf-bo", "optuna nsga2", "optuna tpe", "optuna gp"]
TESTS = {  # The table, the epochs at which a search is judged, the seeds, and the methods. "x8" has eight workers.
    "accuracy": ("c100", [2_000, 6_000], 20, [*SINGLE, "mf-bo x8"]),
    "hypervolume": ("c100", [12_000], 20, [*SEVERAL, "mobo x8"]),
    "cifar10": ("c10", [2_000], 10, SINGLE),
    "imagenet16": ("in16", [2_000], 10, SINGLE),
    "random_graphs": ("graphs", [2_000], 10, ["random", "evolution", "bohb", "hpbandster", "bo", "mf-bo"]),
}


@functools.cache
def table(folder: Path, name: str) -> nago.Table:
    if name == "graphs":  # The three families whose settings have columns.
        return nago.Table(
            *(folder / "random_graphs_cifar.csv.xz", ["family"], ["nodes", "p", "k", "m"]),
            metrics=lambda row, budget: {"error": 100 - row["c10_test"]},
            where=lambda row: row["family"] == "ba" or (row["family"] in ("ws", "er") and row["p"] is not None),
        )
    return nago.Table(
        *(folder / "nasbench201.csv.xz", EDGES),
        metrics=lambda row, budget: {
            "error": 100 - row[f"{name}_val_{budget}"],
            "train_seconds": row[f"{name}_train_s_200"] * budget / 200,
        },
        known=lambda row: {"mflops": row[f"{name}_mflops"]},
    )


def hypervolume_missed(task: nago.Table, configs: Sequence[dict[str, Any]]) -> float:
    def points(configs: Sequence[dict[str, Any]]) -> np.ndarray:
        return np.array([[task(config, 200, 0)["error"], task.known(config)["mflops"]] for config in configs])

    everything = points(task.configs())
    reference = [50, everything[:, 1].max()]
    return 100 * (1 - moocore.hypervolume(points(configs), reference) / moocore.hypervolume(everything, reference))


def peer(task: nago.Table, name: str, objectives: list[str], trials: int, seed: int) -> list[dict[str, Any]]:
    """The configs that an Optuna sampler, with its defaults, trains for 200 epochs."""

    def objective(trial: optuna.Trial) -> list[float]:
        config = {edge: trial.suggest_categorical(edge, range(5)) for edge in EDGES}
        return [(task(config, 200, 0) | task.known(config))[key] for key in objectives]

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(directions=["minimize"] * len(objectives), sampler=PEERS[name](seed=seed))
    study.optimize(objective, trials)
    return [trial.params for trial in study.trials]


def run(folder: Path, test: str, method: str, seed: int) -> dict[str, float]:
    torch.set_num_threads(1)
    (name, marks, *_), started, result = TESTS[test], time.process_time(), {}
    task, objectives = table(folder, name), ["error", "mflops"] if test == "hypervolume" else ["error"]
    budgets = [100] if name == "graphs" else [12, 200]
    if method.startswith("optuna"):
        trained = [(config, 200) for config in peer(task, method.split()[1], objectives, marks[-1] // 200, seed)]
    else:
        method, _, workers = method.partition(" x")
        with tempfile.TemporaryDirectory() as output:
            settings = {"method": method, "objectives": objectives, "budgets": budgets, "total_epochs": marks[-1]}
            settings |= {"signals": "none", "directions": ["minimize"] * len(objectives)}
            study = nago.search(
                task=task, engine="simulated", parallel=workers or 1, seed=seed, output=output, **settings
            )
        trained = [(trial.config, trial.budget) for trial in study.trials]
        result["fallbacks"] = sum(trial.source == "fallback" for trial in study.trials)
        if workers:  # All the time that the search really took counts as if every worker had waited for it.
            own, last_start = time.process_time() - started, max(t.finished - t.cost for t in study.trials)
            result["busy"] = study.seconds / (int(workers) * (study.elapsed + own))
            tail = sum(max(0, trial.finished - last_start) for trial in study.trials)
            result["busy until the last start"] = (study.seconds - tail) / (int(workers) * (last_start + own))
    if name == "graphs":
        luckiest = min(study.trials, key=lambda trial: trial.metrics["error"])
        for key, trial in ("best", study.best()), ("luckiest", luckiest):
            result[key] = statistics.fmean(row["c10_test"] for row in task.rows(trial.config))
    for mark in marks if name != "graphs" else []:
        spent = itertools.accumulate(budget for _, budget in trained)
        full = [config for (config, budget), sum in zip(trained, spent, strict=True) if budget == 200 and sum <= mark]
        if test == "hypervolume":
            result[f"missed after {mark}"] = hypervolume_missed(task, full)
        else:
            best = max((task.rows(config)[0] for config in full), key=lambda row: row[f"{name}_val_200"])
            result[f"test after {mark}"] = best[f"{name}_test_200"]
    return result | {"core_seconds": time.process_time() - started}


def compare(folder: Path, test: str, methods: Sequence[str], seeds: Sequence[int], jobs: int) -> dict[str, Any]:
    result = {}
    with ProcessPoolExecutor(jobs) as pool:
        for method in methods:
            runs = list(pool.map(functools.partial(run, folder, test, method), seeds))
            result[method] = {key: summarise([found[key] for found in runs]) for key in runs[0]}
            words = (f"{key} {row['mean']:.2f} ± {row['sem']:.2f}" for key, row in result[method].items())
            print(f"{test}, {method}: {', '.join(words)}", flush=True)
    return result


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", type=Path)
    parser.add_argument("--test", action="append", choices=list(TESTS), help="Default: all.")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--only", default="", metavar="START", help="Run only methods whose names start so.")
    args = parser.parse_args()
    for test in args.test or TESTS:
        *_, count, methods = TESTS[test]
        chosen = [method for method in methods if method.startswith(args.only)]
        found = compare(args.tables, test, chosen, range(count), args.jobs)
        record(f"methods_{test}", recorded(f"methods_{test}") | found)
