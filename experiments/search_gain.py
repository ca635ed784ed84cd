"""Measure what a search of hnag-plus gains over a network made by hand, on one thread.

DATA has train/<class>/ and test/<class>/. A search reads only the first. Finished work is not repeated.

mf-bo, random: search for --hours, at no more FLOPs than the baseline speedrun has.
front: search for error against FLOPs.
finals: train fresh samples of what those found, speedrun and a stand-alone script for it, over three seeds.
depth: train samples of 9 and of 39 operations, dense and separable.
budgets: train the random search's generators for the smallest budget, and compare the ranks.
pruning: run the random search again on its stored learning curves, in several orders, with and without pruning.
"""

import argparse
import itertools
import json
import math
import runpy
import tempfile
import zlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import ConfigSpace as CS
import numpy as np
import torch
from common import published, record, spread, summarise
from scipy import stats

import nago
from nago.models.baselines import find_model

SEEDS = range(3)
SHORT, EPOCHS = 3, 12
GENERATORS = 30
ORDERS = 20


def dataset(folder: Path) -> Any:
    """Grey images keep their one channel, as in the stand-alone script. From a folder they would get three."""
    data = replace(nago.load_dataset(**published(folder)), name=folder.name)
    if np.ptp(data.train.images, axis=-1).any():
        return data
    train, test = (nago.Split(split.images[..., :1].copy(), split.labels) for split in (data.train, data.test))
    return nago.Dataset(train, test, data.class_names, folder.name, augment=data.augment)


def baseline_flops(data: Any) -> int:
    info = data.info if isinstance(data, nago.Dataset) else nago.describe_dataset(data)
    shape = info.channels, info.image_size, info.image_size
    return nago.count_costs(find_model("speedrun").build(shape, info.classes)).flops


def _search(args: argparse.Namespace, name: str, **settings: Any) -> Any:
    space = {"space": "hnag-plus-small", "max_params": 1e6, "limits": {"flops": baseline_flops(args.data)}}
    return nago.search(args.data, budgets=[SHORT, EPOCHS], output=args.output / name, **space, **settings)


def search(args: argparse.Namespace) -> None:
    if args.step == "random":
        # With no number of rivals enough, `prune` stores each learning curve and stops no trial.
        with mock.patch("nago.study.study.FEWEST_RIVALS", math.inf):
            _search(args, "random", method="random", prune=True, max_hours=args.hours)
    else:
        objectives = ["val_error", "flops"] if args.step == "front" else ["val_error"]
        _search(args, args.step, method="mf-bo", objectives=objectives, max_hours=args.hours)


def _summary(runs: list[dict[str, Any]]) -> dict[str, Any]:
    return {key: summarise([run[key] for run in runs]) for key in ("test_accuracy", "flops", "params")}


def _trained(args: argparse.Namespace, name: str, models: list[Any], epochs: int = EPOCHS) -> dict[str, Any]:
    runs = [
        nago.fit(model, args.data, epochs=epochs, seed=seed, output=args.output / "finals" / f"{name}-{seed}").metrics
        for seed, model in zip(SEEDS, models, strict=True)
    ]
    return _summary(runs)


def _rival(args: argparse.Namespace) -> dict[str, Any]:
    script = runpy.run_path(args.rival)
    splits = [script["read"](args.folder / part) for part in ("train", "test")]
    runs = []
    for seed in SEEDS:
        if not (stored := args.output / f"rival-{seed}.json").exists():
            stored.write_text(json.dumps(script["run"](*splits, EPOCHS, seed)))
        runs.append(json.loads(stored.read_text()))
    return _summary(runs)


def _final(args: argparse.Namespace, study: Any, trial: Any) -> dict[str, Any]:
    """Searches that pick one config share its final trainings."""
    samples = study.sample(len(SEEDS), trial=trial.id)
    found = {"config": trial.config, "source": trial.source, "val_error": trial.metrics["val_error"]}
    networks = [arch.to_dict() | {"origin": None} for arch in samples]
    return found | _trained(args, f"{zlib.crc32(json.dumps(networks).encode()):08x}", samples)


def finals(args: argparse.Namespace) -> dict[str, Any]:
    """Of a front, it trains the most accurate point within half of speedrun's FLOPs."""
    args.output.mkdir(parents=True, exist_ok=True)
    result = {"epochs": EPOCHS, "rival": _rival(args), "speedrun": _trained(args, "speedrun", ["speedrun"] * 3)}
    for name in "mf-bo", "random", "front":
        if not (args.output / name).exists() or not (study := nago.load_study(args.output / name)).is_finished:
            continue
        trials = {str(budget): sum(trial.budget == budget for trial in study.trials) for budget in study.budgets}
        result[name] = {"hours": study.seconds / 3600, "trials": trials}
        if name == "random":  # The starts are made by hand, so the best of the random configs is trained too.
            drawn = next(trial for trial in study.ranking() if trial.source == "random")
            result[name]["best_drawn"] = _final(args, study, drawn)
        if name != "front":
            result[name]["winner"] = _final(args, study, study.best())
            continue
        front = sorted(study.pareto_front(), key=lambda trial: trial.metrics["val_error"])
        halved = [trial for trial in front if trial.metrics["flops"] <= baseline_flops(args.data) / 2]
        result[name]["points"] = [{key: trial.metrics[key] for key in study.objectives} for trial in front]
        result[name]["trained"] = [_final(args, study, trial) for trial in halved[:1]]
    return result


def depth(args: argparse.Namespace) -> dict[str, Any]:
    shape = nago.describe_dataset(args.data).shape
    frame = {"stem": "whiten1x1", "downsample": "blur", "head": "both", "activation": "silu", "residual": True}
    frame |= {"channel_ratios": (1, 2, 4), "limits": {"flops": baseline_flops(args.data)}}
    result = {}
    for nodes, (kind, share) in itertools.product((3, 13), {"dense": 0, "separable": 1}.items()):
        generator = nago.PlusGenerator(nago.WS(nodes, 4, 0.5), separable=share, **frame)
        samples = [generator.sample(seed, **shape) for seed in SEEDS]
        result[f"{3 * nodes}_{kind}"] = _trained(args, f"depth-{nodes}-{kind}", samples, epochs=4)
    return result


@nago.register_method("short")
class Short(nago.Optimizer):
    """Random search at the smallest budget."""

    def ask(self, rng: np.random.Generator) -> nago.Proposal:
        return nago.Proposal(self.space.sample(rng), SHORT)


def _finished(args: argparse.Namespace) -> list[Any]:
    study = nago.load_study(args.output / "random")
    return list(filter(study.counts, study.trials))


def budgets(args: argparse.Namespace) -> dict[str, Any]:
    """Another seed draws other samples, and another validation split, than the long trainings had."""
    long = [trial for trial in _finished(args) if trial.source == "random"][:GENERATORS]
    configs = [trial.config for trial in long]
    short = _search(args, "short", method="short", start_from=configs, trials=len(configs), seed=1).trials
    assert [trial.config for trial in short] == configs
    errors = [[trial.metrics["val_error"] for trial in trials] for trials in (short, long)]
    interval = stats.bootstrap(errors, lambda x, y: stats.spearmanr(x, y).statistic, paired=True, rng=0)
    return {
        "budgets": [SHORT, EPOCHS],
        "generators": len(configs),
        "spearman": stats.spearmanr(*errors).statistic,
        "interval": list(interval.confidence_interval),
    }


def _replayed(curves: list[list[float]], prune: bool) -> tuple[float, int]:
    """The best error and the epochs of a search whose trials have these curves."""
    waiting = iter(curves)

    def task(config: dict[str, Any], budget: int, seed: int) -> Iterator[float]:
        yield from next(waiting)

    with tempfile.TemporaryDirectory() as folder:
        settings = {"method": "random", "budgets": [EPOCHS], "trials": len(curves), "output": folder}
        study = nago.search(space=CS.ConfigurationSpace({"unused": (0.0, 1.0)}), task=task, prune=prune, **settings)
        return min(trial.metrics["error"] for trial in study.trials if study.counts(trial)), study.epochs


def pruning(args: argparse.Namespace) -> dict[str, Any]:
    """The starts stay first. A trial's curve does not depend on the trials before it."""
    trials = _finished(args)
    starts, drawn = ([trial.curve for trial in trials if trial.source == source] for source in ("given", "random"))
    best, epochs = _replayed(starts + drawn, prune=False)
    orders = [np.random.default_rng(seed).permutation(len(drawn)) for seed in range(ORDERS)]
    pruned = [_replayed(starts + [drawn[index] for index in order], prune=True) for order in orders]
    return {
        "trials": len(trials),
        "same_winner": spread([float(error == best) for error, _ in pruned]),
        "error_added": spread([error - best for error, _ in pruned]),
        "training_share": spread([used / epochs for _, used in pruned]),
    }


if __name__ == "__main__":
    measures = {step.__name__: step for step in (finals, depth, budgets, pruning)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", choices=["mf-bo", "random", "front", *measures])
    parser.add_argument("folder", type=Path, metavar="DATA")
    parser.add_argument("--hours", type=float, default=1, help="for a search")
    parser.add_argument("--rival", help="for finals: a file with read(folder) and run(train, test, epochs, seed)")
    parser.add_argument("--output", type=Path, default=Path("runs/search-gain"))
    args = parser.parse_args()
    name, args.data = args.folder.name, dataset(args.folder)
    args.output /= name
    torch.set_num_threads(1)
    if args.step in measures:
        record(f"search_gain_{args.step}_{name}", measures[args.step](args))
    else:
        search(args)
