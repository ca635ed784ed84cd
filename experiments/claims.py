"""Test the claims of the NAGO paper. The same command again resumes, and claims share their trainings.

The scale `flowers` takes a folder of Flowers102 as --dataset, and the others CIFAR-10.
Accuracies and their differences are in percentage points. `low` and `high` bound a 95% interval.
"""

import argparse
import json
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from claims_lab import DESIGNS, FAMILIES, SCALES, Lab
from common import published, record, spread
from scipy import stats

import nago

Found = dict[str, Any]


def difference(first: Sequence[float], second: Sequence[float], paired: bool = False) -> dict[str, float]:
    """Of the means, with Welch's interval, or Student's for pairs."""
    test = stats.ttest_rel(first, second) if paired else stats.ttest_ind(first, second, equal_var=False)
    low, high = test.confidence_interval()
    return {"estimate": statistics.fmean(first) - statistics.fmean(second), "low": low, "high": high}


def correlation(first: Sequence[float], second: Sequence[float]) -> dict[str, float]:
    """Spearman's, with a percentile bootstrap over the pairs."""

    def rho(x: Sequence[float], y: Sequence[float]) -> float:
        return float(stats.spearmanr(x, y).statistic)

    resampled = stats.bootstrap((first, second), rho, paired=True, method="percentile", rng=np.random.default_rng(0))
    low, high = resampled.confidence_interval
    return {"estimate": rho(first, second), "low": low, "high": high, "count": len(first)}


def done(study: nago.Study) -> list[nago.Trial]:
    return [trial for trial in study.trials if trial.state is nago.State.DONE]


def accuracy(trial: nago.Trial) -> float:
    return 100 - 100 * float(trial.metrics["val_error"])


def by_generator(study: nago.Study, sample: int = 0) -> dict[str, float]:
    """The accuracy of each generator's first sample, or of a later one."""
    found: dict[str, list[float]] = {}
    for trial in done(study):
        found.setdefault(json.dumps(trial.config, sort_keys=True), []).append(accuracy(trial))
    return {config: samples[sample] for config, samples in found.items() if len(samples) > sample}


def alike(searches: Found, finals: Found) -> Found:
    """Do samples of one generator perform alike, compared with samples of different ones?"""
    row = nago.report(searches["long"].folder).tables["spread"].iloc[0]
    return {
        "accuracy": spread(list(map(accuracy, done(searches["long"])))),
        "generators": int(row["configs"]),
        "sd within": 100 * row["sd within"],
        "sd between": 100 * row["sd between"],
        "share between": {"estimate": row["share between"], "low": row["95% from"], "high": row["95% to"]},
    }


def budgets(searches: Found, finals: Found) -> Found:
    """Do short budgets rank generators as long ones do?"""
    found = {name: by_generator(study) for name, study in searches.items()}
    found["long again"], result = by_generator(searches["long"], sample=1), {}
    for a, b in ("short", "middle"), ("middle", "long"), ("short", "long"), ("long", "long again"):
        pairs = [(found[a][config], found[b][config]) for config in found[a] if config in found[b]]
        result[f"{a}, {b}"] = correlation(*zip(*pairs, strict=True))
    return result


def winner(searches: Found, finals: Found) -> Found:
    """Do fresh samples of the searched generator beat those of random generators, and of rnag?"""
    return {
        "test accuracy": {name: spread(group) for name, group in finals.items()},
        "hnag over": {name: difference(finals["hnag"], finals[name]) for name in ("random", "rnag")},
        "winners": {name: study.best().config for name, study in searches.items()},
    }


def ratios(searches: Found, finals: Found) -> Found:
    """What do stage and channel ratios add, in accuracy and in worst epoch time?"""
    result: Found = {"gain": difference(finals["hnag-sc"], finals["hnag"])}
    for name, study in searches.items():
        seconds = [trial.metrics["train_seconds"] / trial.budget for trial in done(study)]
        mflops = [nago.count_costs(study.architecture(trial.id)).flops / 1e6 for trial in done(study)]
        result[name] = {
            "test accuracy": spread(finals[name]),
            "epoch seconds": spread(seconds) | {"worst": max(seconds)},
            "mflops": spread(mflops) | {"worst": max(mflops)},
        }
    return result


def memory(searches: Found, finals: Found) -> Found:
    """What does the most accurate point of MOBO's front give, in accuracy and in memory, beside BOHB's winner?"""
    return {
        "test accuracy": {name: spread(group) for name, group in finals.items()},
        "mobo over hnag": difference(finals["mobo"], finals["hnag"]),
        "memory": {name: study.best().metrics["memory"] for name, study in searches.items()},
        "front": [
            {key: one.metrics[key] for key in ("val_error", "memory")} for one in searches["mobo"].pareto_front()
        ],
    }


def resnet(searches: Found, finals: Found) -> Found:
    """Do searched generators beat a ResNet of equal FLOPs?"""
    return {
        "test accuracy": {name: spread(group) for name, group in finals.items()},
        "over resnet": {name: difference(finals[name], finals["resnet"]) for name in searches},
        "winners": {name: study.best().config for name, study in searches.items()},
    }


def regularisers(searches: Found, finals: Found) -> Found:
    """What do DropPath and the auxiliary tower add?"""
    gain = difference(finals["regularised"], finals["plain"], paired=True)
    return {"test accuracy": {name: spread(group) for name, group in finals.items()}, "gain": gain}


def levels(searches: Found, finals: Found) -> Found:
    """Do three levels beat two, and does WS / ER / WS beat other graph models?"""
    found = {name: list(map(accuracy, done(study))) for name, study in searches.items()}
    return {
        "accuracy": {name: spread(group) for name, group in found.items()},
        f"{DESIGNS[0]} over": {name: difference(found[DESIGNS[0]], found[name]) for name in DESIGNS[1:]},
        "nodes": {
            name: statistics.fmean(len(study.architecture(trial.id).nodes) for trial in done(study))
            for name, study in searches.items()
        },
    }


class Claim(NamedTuple):
    judge: Callable[[Found, Found], Found]
    searches: list[str]
    finals: list[str]


CLAIMS = {
    "alike": Claim(alike, ["long"], []),
    "budgets": Claim(budgets, ["short", "middle", "long"], []),
    "winner": Claim(winner, ["hnag", "rnag"], ["hnag", "rnag", "random"]),
    "ratios": Claim(ratios, ["hnag", "hnag-sc"], ["hnag", "hnag-sc"]),
    "memory": Claim(memory, ["hnag", "mobo"], ["hnag", "mobo"]),
    "resnet": Claim(resnet, ["hnag", "hnag-plus"], ["hnag", "hnag-plus", "resnet"]),
    "regularisers": Claim(regularisers, ["hnag"], ["plain", "regularised"]),
    "levels": Claim(levels, DESIGNS, []),
}


def placed(study: nago.Study) -> Found:
    """Each number of the winner, with the range in which it was searched."""
    config = study.best().config
    spans = study.space.record["generators"]["ranges"]
    return {key: {"value": config[key], "low": span["low"], "high": span["high"]} for key, span in spans.items()}


def run(claim: Claim, lab: Lab) -> Found:
    searches = {name: lab.search(name) for name in claim.searches}
    failed = sum(len(study.trials) - len(done(study)) for study in searches.values())
    found = claim.judge(searches, {name: lab.final(name) for name in claim.finals}) | {"failed trials": failed}
    return found | {"in their ranges": {name: placed(searches[name]) for name in FAMILIES if name in searches}}


def main(words: Sequence[str] | None = None) -> None:
    listed = "\n".join(f"{name}: {claim.judge.__doc__}" for name, claim in CLAIMS.items())
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=listed, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("claim", choices=list(CLAIMS))
    parser.add_argument("--scale", choices=list(SCALES), default="small")
    parser.add_argument("--recipe", choices=["paper", "fast"], default="paper")
    parser.add_argument("--dataset", default="cifar10")
    parser.add_argument("--output", type=Path, default=Path("runs/claims"))
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="Such as engine=slurm.")
    parser.add_argument("--dry-run", action="store_true", help="Check the settings, and count the trainings.")
    args = parser.parse_args(words)
    shared = {"dataset": args.dataset} if args.scale == "flowers" else published(args.dataset)
    shared |= {"recipe": args.recipe}
    shared |= {key: value for key, _, value in (pair.partition("=") for pair in args.set)}
    if args.recipe == "fast" and args.scale == "paper":
        parser.error("The paper's scale sets the paper's learning rate. Leave --recipe out.")
    name = args.scale if args.recipe == "paper" else f"{args.scale}_fast"
    claim = CLAIMS[args.claim]
    lab = Lab(SCALES[args.scale], args.output / name, shared)
    try:
        if args.dry_run:
            print(json.dumps(lab.plan(claim.searches, claim.finals), indent=2))
        else:
            record(f"claims_{name}_{args.claim}", run(claim, lab))
    except nago.NagoError as error:
        parser.exit(2, f"{error}\n")


if __name__ == "__main__":
    main()
