"""Set mf-bo against Optuna, Syne Tune and SMAC on tables of trained networks, with the same budgets and known costs.

The test `peers` needs the packages of requirements.txt. The test `signals` runs mf-bo without signals, with them, and
with them reversed. methods_tables.py says which files and columns the folder `tables` holds.

Each finished run is appended to --runs and never repeated, so the experiment can be stopped and started again.
A method with fewer than two runs there keeps its recorded figures.
"""

import argparse
import contextlib
import json
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from common import record, recorded
from methods_peers import PEERS, largest_first
from methods_tables import Account, Benchmark, Spent, load, misleading

import nago

Curve = Sequence[tuple[int, float]]
OURS, RULE, STARTS = "mf-bo", "largest first", " + starts"
VARIANTS = [f"{OURS}, none", f"{OURS}, reversed"]
STEPS = 20
"""The points at which a mean curve is kept."""


class Seeds(NamedTuple):
    """How many each task gets, by what a method's proposals cost."""

    ours: int
    variants: int
    quick_peers: int
    smac_and_gp: int
    cqr: int


class Group(NamedTuple):
    """Tasks whose scores are averaged."""

    tasks: Sequence[str]
    is_higher_better: bool
    seeds: Seeds


TRANSNAS = ["transnas/class_scene", "transnas/segmentsemantic", "transnas/autoencoder"]
# Left out, as settings were chosen on them: nasbench201/c10, taskset/LSTM and VRNN, transnas/class_object and jigsaw.
GROUPS = {
    "cifar100": Group(["nasbench201/c100"], True, Seeds(20, 20, 20, 6, 4)),
    "imagenet16": Group(["nasbench201/in16"], True, Seeds(20, 0, 20, 4, 3)),
    "taskset": Group(["taskset/GRU", "taskset/IRNN"], False, Seeds(20, 0, 20, 4, 2)),
    "graphs": Group(["graphs/c10_test"], True, Seeds(20, 20, 20, 10, 5)),
    "transnas": Group(TRANSNAS, False, Seeds(6, 6, 20, 3, 2)),
}


class Run(NamedTuple):
    task: str
    method: str
    seed: int


def ours(benchmark: Benchmark, account: Account, seed: int, signals: bool) -> None:
    """NAGO trains each budget from the start, so it pays in full where a peer continues a run."""
    known = {"known": benchmark.known} if signals and benchmark.signals else {}
    with tempfile.TemporaryDirectory() as output:
        settings = {"space": benchmark.space(), "budgets": benchmark.budgets, "seed": seed, "output": output}
        with nago.create_study(method=OURS, **settings, **known) as study:
            while True:
                trial = study.ask()
                study.tell(trial, account.train(trial.config, trial.budget))


def curve_of(folder: Path, run: Run) -> Curve:
    benchmark = load(folder, run.task)
    method, _, variant = run.method.partition(", ")
    if variant == "reversed":
        benchmark = misleading(benchmark)
    account = Account(benchmark, run.seed)
    with contextlib.suppress(Spent):
        if method == OURS:
            ours(benchmark, account, run.seed, signals=variant != "none")
        elif method == RULE:
            largest_first(benchmark, account, run.seed)
        else:
            starts = benchmark.starts(run.seed) if method.endswith(STARTS) else []
            PEERS[method.removesuffix(STARTS)](benchmark, account, run.seed, starts)
    return account.curve


def peers_of(group: Group, benchmark: Benchmark) -> dict[str, int]:
    """Each peer's seeds. Where there are starts, each runs with them, and also without unless that takes too long."""
    *_, quick, slow, slowest = group.seeds
    suffix = STARTS if benchmark.signals else ""
    seeds = {name + own: quick for name in ("optuna tpe", "syne-tune asha") for own in ("", suffix)}
    if len(benchmark.budgets) == 1:
        seeds |= {name + own: slow for name in ("optuna gp", "smac") for own in ("", suffix)}
    return seeds | {f"smac{suffix}": slow, f"syne-tune cqr{suffix}": slowest}


def methods_of(test: str, group: Group, benchmark: Benchmark) -> dict[str, int]:
    """The number of seeds of each method."""
    seeds = group.seeds
    if test == "signals":
        return {OURS: seeds.ours} | dict.fromkeys(VARIANTS, seeds.variants) if seeds.variants else {}
    return {OURS: seeds.ours} | peers_of(group, benchmark) | ({RULE: seeds.quick_peers} if benchmark.signals else {})


def planned(folder: Path, test: str) -> list[Run]:
    """All methods advance through their seeds together, so that a stopped experiment is still a balanced one."""
    shares = {}
    for group in GROUPS.values():
        for task in group.tasks:
            for method, count in methods_of(test, group, load(folder, task)).items():
                shares |= {Run(task, method, seed): seed / count for seed in range(count)}
    return sorted(shares, key=shares.__getitem__)


def stored(path: Path) -> dict[Run, Curve]:
    lines = map(json.loads, path.read_text().splitlines() if path.exists() else [])
    return {Run(*run): curve for *run, curve in lines}


def score_at(curve: Curve, epochs: float) -> float | None:
    """None before the first full training has ended."""
    return next((score for spent, score in reversed(curve) if spent <= epochs), None)


def pooled(tasks: Iterable[Sequence[Curve]], epochs: float) -> dict[str, float] | None:
    """The mean of the tasks' means. Its standard error counts the differences among seeds, and not among tasks."""
    scores = [[score_at(curve, epochs) for curve in curves] for curves in tasks]
    if any(None in own for own in scores):
        return None
    variance = sum(statistics.variance(own) / len(own) for own in scores)
    mean = statistics.fmean(map(statistics.fmean, scores))
    return {"mean": mean, "sem": variance**0.5 / len(scores), "count": sum(map(len, scores))}


def summaries(folder: Path, test: str, curves: Mapping[Run, Curve]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Of each group: its methods' scores after half and after all of the epochs, and their mean curves."""
    seeds: dict[tuple[str, str], list[Curve]] = defaultdict(list)
    for run in planned(folder, test):
        if run in curves:
            seeds[run.task, run.method].append(curves[run])
    earlier = recorded(f"methods_{test}")
    for name, group in GROUPS.items():
        benchmark = load(folder, group.tasks[0])
        methods = earlier.get(name, {}).get("methods", {})
        for method in methods_of(test, group, benchmark):
            tasks = [seeds[task, method] for task in group.tasks]
            if min(map(len, tasks)) > 1:
                steps = [pooled(tasks, benchmark.epochs * step / STEPS) for step in range(1, STEPS + 1)]
                means = [step and step["mean"] for step in steps]
                methods[method] = {"half": steps[STEPS // 2 - 1], "full": steps[-1], "curve": means}
        if methods:
            found = {"epochs": benchmark.epochs, "tasks": len(group.tasks), "is_higher_better": group.is_higher_better}
            yield name, found | {"methods": methods} | (verdict(group, methods) if test == "peers" else {})


def verdict(group: Group, methods: Mapping[str, Any]) -> dict[str, Any]:
    """The best library's peer at the end, our lead over it, and the share of the epochs from which we stay level."""
    sign = 1 if group.is_higher_better else -1
    peers = [method for method in methods if method not in (OURS, RULE)]
    if OURS not in methods or not peers:
        return {}
    best = max(peers, key=lambda method: sign * methods[method]["full"]["mean"])
    own, peer = methods[OURS]["full"], methods[best]["full"]
    is_level = [mean is not None and sign * (mean - peer["mean"]) >= -1e-9 for mean in methods[OURS]["curve"]]
    return {
        "best_peer": best,
        "lead": {"mean": sign * (own["mean"] - peer["mean"]), "sem": (own["sem"] ** 2 + peer["sem"] ** 2) ** 0.5},
        "level_after": next(((step + 1) / STEPS for step in range(STEPS) if all(is_level[step:])), None),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", type=Path)
    parser.add_argument("--runs", type=Path, default=Path("methods_runs.jsonl"))
    parser.add_argument("--test", action="append", choices=["peers", "signals"], help="Default: both.")
    parser.add_argument("--only", default="", metavar="START", help="Run only methods whose names start so, as a,b.")
    parser.add_argument("--no-runs", action="store_true", help="Only record the results of the runs so far.")
    args = parser.parse_args()
    torch.set_num_threads(1)
    curves = stored(args.runs)
    for test in args.test or ["peers", "signals"]:
        for run in [] if args.no_runs else planned(args.tables, test):
            if run not in curves and run.method.startswith(tuple(args.only.split(","))):
                curves[run] = curve_of(args.tables, run)
                with args.runs.open("a") as file:
                    print(json.dumps([*run, curves[run]]), file=file)
        record(f"methods_{test}", dict(summaries(args.tables, test, curves)))


if __name__ == "__main__":
    main()
