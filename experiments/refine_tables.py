"""Measure arch2vec and Delta-NAS on the tables of NAS-Bench-201 and NAS-Bench-101.

The folder `tables` holds nasbench201.csv.xz (see methods.py), nasbench101.csv.xz (adjacency, ops, test_108), and the
published proxies of the first: nasbench201_proxies_all.csv.xz (FreeREA) and nasbench201_proxies_suite_zero.csv.xz
(NAS-Bench-Suite-Zero), which join on `index`.
"""

import argparse
import functools
import json
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from common import HERE, record, summarise
from scipy import stats

import nago

DATASETS = ["c10", "c100", "in16"]
EDGES = ["e01", "e02", "e12", "e03", "e13", "e23"]
METHODS = ["random", "textbook evolution", "evolution", "arch2vec-bo", "arch2vec-gd", "arch2vec-rl", "supervised-bo"]
METHODS += ["supervised-gd", "supervised-rl", "delta-nas", "delta-nas-published", "sep-evolution"]
PAIRS = 2_000


def live(config: dict[str, int]) -> dict[str, int]:
    """The cell with `none` on each edge that lies on no path from its input to its output."""
    used = [edge[1:] for edge in EDGES if config[edge]]
    fed, feeding = {"0"}, {"3"}
    for _ in EDGES:
        fed, feeding = fed | {b for a, b in used if a in fed}, feeding | {a for a, b in used if b in feeding}
    return {edge: config[edge] * (edge[1] in fed and edge[2] in feeding) for edge in EDGES}


@functools.cache
def table(folder: Path, name: str) -> Any:
    if name == "nb101":
        return nago.NasBench101(folder / "nasbench101.csv.xz", lambda row, budget: 100 - row["test_108"])
    every, some = (
        pd.read_csv(folder / f"nasbench201_proxies_{part}.csv.xz", index_col="index") for part in ("all", "suite_zero")
    )
    zen = some["in16_zen" if name == "in16" else "c10_zen"]  # There is none for CIFAR-100.
    proxies = {
        "zen": lambda config: zen[found.row(live(config))["index"]],
        "naswot": lambda config: every[f"{name}_naswot"][found.row(config)["index"]],
        "synflow": lambda config: every[f"{name}_synflow"][found.row(config)["index"]],
    }
    found = nago.NasBench201(
        folder / "nasbench201.csv.xz", lambda row, budget: 100 - row[f"{name}_val_200"], proxies=proxies
    )
    return found


@functools.cache
def lowest_error(folder: Path, name: str) -> float:
    file, column = ("nasbench101", "test_108") if name == "nb101" else ("nasbench201", f"{name}_val_200")
    return 100 - pd.read_csv(folder / f"{file}.csv.xz", usecols=[column])[column].max()


def pretrained(args: argparse.Namespace, name: str, kl: bool = True) -> Path:
    """One encoder serves the three data sets of NAS-Bench-201."""
    path = args.output / f"{'nb101' if name == 'nb101' else 'nb201'}{'' if kl else '-without-kl'}.safetensors"
    if not path.exists():
        nago.pretrain_encoder(table(args.tables, name).space, **({} if kl else {"kl_weight": 0})).save(path)
    return path


def textbook_evolution(task: Any, trials: int, seed: int) -> list[dict[str, Any]]:
    """Regularised evolution with a population of 10 and tournaments of 3. Unlike ours, it pays for repeats."""
    rng = np.random.default_rng(seed)
    configs = [task.space.sample(rng) for _ in range(10)]
    while len(configs) < trials:
        parent = min(rng.choice(configs[-10:], 3), key=lambda config: task(config, 200, 0))
        configs.append(task.space.mutate(parent, rng))
    return configs


def search(args: argparse.Namespace, name: str, method: str, seed: int) -> dict[str, float]:
    torch.set_num_threads(1)
    task, trials, started, calls = table(args.tables, name), 400 if name == "nb101" else 100, time.process_time(), {}
    if method == "textbook evolution":
        configs = textbook_evolution(task, trials, seed)
    else:
        options = {"encoder": pretrained(args, name)} if method.startswith("arch2vec") else {}
        with tempfile.TemporaryDirectory() as output:
            done = nago.search(task=task, method=method, trials=trials, seed=seed, output=output, **options).trials
        configs = [trial.config for trial in done]
        calls["predictions"] = sum(trial.predictions for trial in done)
        calls["fallbacks"] = sum(trial.source == "fallback" for trial in done)
    best = min(configs, key=lambda config: task(config, 200, 0))
    test = task.row(best)["test_108" if name == "nb101" else f"{name}_test_200"]
    regret = task(best, 200, 0) - lowest_error(args.tables, name)
    return {"regret": regret, "test": test, **calls, "core_seconds": time.process_time() - started}


def over_seeds(rows: Iterable[dict[str, float]]) -> dict[str, Any]:
    return {key: summarise(column.tolist()) for key, column in pd.DataFrame(list(rows)).items()}


def recorded(name: str) -> dict[str, Any]:
    """What an earlier call has recorded, for one that measures only a part again."""
    path = HERE / "results" / f"{name}.json"
    stored = json.loads(path.read_text()) if path.exists() else {}
    return {key: value for key, value in stored.items() if key != "machine"}


def searches(args: argparse.Namespace, names: list[str], seeds: int) -> dict[str, Any]:
    result = {}
    methods = args.method or METHODS
    seeds = args.seeds or seeds
    if any(method.startswith("arch2vec") for method in methods):
        pretrained(args, names[0])
    with ProcessPoolExecutor(args.jobs) as pool:
        for key in [(name, method) for name in names for method in methods]:
            if not (kept := args.output / f"{'-'.join(key)}.json").exists():
                kept.write_text(json.dumps(list(pool.map(functools.partial(search, args, *key), range(seeds)))))
            result[", ".join(key)] = found = over_seeds(json.loads(kept.read_text()))
            print(*key, {name: round(figure["mean"], 3) for name, figure in found.items()}, flush=True)
    return result


def random_edits(task: Any, count: int, rng: np.random.Generator) -> tuple[list[Any], np.ndarray]:
    """Pairs one edit apart, and the accuracy that each edit gains. No cell has a dead edge, as Zen's table needs."""
    pairs = []
    while len(pairs) < count:
        pair = (parent := task.space.sample(rng)), task.space.mutate(parent, rng)
        pairs += [pair] * all(live(config) == config for config in pair)
    return pairs, np.array([task(parent, 200, 0) - task(child, 200, 0) for parent, child in pairs])


def agreement(score: Callable[[dict[str, Any]], float], pairs: list[Any], gains: np.ndarray) -> dict[str, float]:
    found = np.nan_to_num([score(child) - score(parent) for parent, child in pairs])
    signs = np.sign(found) * np.sign(gains)
    return {"spearman": stats.spearmanr(found, gains).statistic, "same sign": np.mean(signs[signs != 0] > 0)}


def predictors(task: Any, seed: int) -> dict[str, float]:
    """Kendall's tau between predicted and true gains, on pairs of which no cell was labelled or trained."""
    space, rng = task.space, np.random.default_rng([seed, 1])
    by_zen, by_naswot = (nago.label_pairs(space, proxy, 256, seed) for proxy in ("zen", "naswot"))
    trained = [space.sample(rng) for _ in range(100)]
    scores, default = stats.zscore(stats.rankdata([-task(config, 200, 0) for config in trained])), by_naswot[:64]
    models = {
        "difference only, zen": nago.DifferencePredictor(space, by_zen),
        "difference only, naswot": nago.DifferencePredictor(space, by_naswot),
        "with the parent, naswot": nago.ContextPredictor(space, default),
        "with the parent, naswot and 100 results": nago.ContextPredictor(space, default).corrected(trained, scores),
    }
    used = set(map(space.identity, [*trained, *(config for pair in by_zen for config in pair[:2])]))
    pairs, gains = random_edits(task, PAIRS, rng)
    fresh = [not used & set(map(space.identity, pair)) for pair in pairs]
    parents, children = zip(*pairs, strict=True)
    return {
        name: stats.kendalltau((model.levels(children)[0] - model.levels(parents)[0])[fresh], gains[fresh]).statistic
        for name, model in models.items()
    }


def checks(args: argparse.Namespace) -> dict[str, Any]:
    task, result = table(args.tables, "c10"), {}
    computing = nago.NasBench201(task.path, lambda row, budget: 0).space
    for proxy in "zen", "naswot", "synflow":
        for source, space, count in ("published", task.space, PAIRS), ("computed", computing, 100):
            score, edits = functools.partial(space.proxy, proxy), (np.random.default_rng(seed) for seed in range(5))
            result[f"{proxy}, {source}"] = over_seeds(
                agreement(score, *random_edits(task, count, rng)) for rng in edits
            )
    return result | {"kendall": over_seeds(predictors(task, seed) for seed in range(10))}


PARTS = {
    "checks": checks,
    "nb201": lambda args: searches(args, DATASETS, 50),
    "nb101": lambda args: searches(args, ["nb101"], 10),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", type=Path)
    parser.add_argument("--part", action="append", choices=list(PARTS), help="Default: all.")
    parser.add_argument("--method", action="append", choices=METHODS, help="Default: all. Others keep their results.")
    parser.add_argument("--seeds", type=int, help="Default: 50 on NAS-Bench-201, and 10 on NAS-Bench-101.")
    parser.add_argument("--output", type=Path, default=Path("runs/refine"), help="Finished work is reused from here.")
    parser.add_argument("--jobs", type=int, default=2)
    given = parser.parse_args()
    given.output.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    for part in given.part or PARTS:
        record(f"refine_{part}", recorded(f"refine_{part}") | PARTS[part](given))
