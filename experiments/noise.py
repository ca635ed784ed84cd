"""Test whether a noise that depends on the config helps the Bayesian network of mobo-bnn and the GP of mobo.

`likelihood` gives the negative log-likelihood of held-out configs' single runs. `search` gives what searches find in
batches of 8. Parts of the methods are switched off from outside, so this script reaches beyond the public API.

The folder `tables` holds nasbench201.csv.xz (Dong and Yang, 2020) and random_graphs_cifar.csv.xz (Nowak and Janik,
2020). The first has a row for each cell: its six edges e01 to e23, and for each of c10, c100 and in16 the columns
_val_200_run1 to _val_200_run3 and _mflops. The second has family, nodes, p, k, m and c10_test, its only accuracy on
CIFAR-10. The data set c10 of NAS-Bench-201 is kept for choosing settings, and is not reported.
"""

import argparse
import contextlib
import functools
import json
import statistics
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import moocore
import numpy as np
import torch
from common import record, summarise
from scipy.stats import norm

import nago
from nago.core import seeds
from nago.methods import surrogate
from nago.papers import bnn

Config = dict[str, Any]
EDGES = ["e01", "e02", "e12", "e03", "e13", "e23"]
RESULTS, HELD_OUT_SHARE, MOST_HELD_OUT, SPLITS = 100, 0.25, 200, 20
STRETCH = 4
BATCH = 8
SEARCHES = {"graphs": (32, 40), "c100": (64, 12), "in16": (64, 12)}
"""For each table, the trials of a search and the number of seeds."""
REFERENCE_ERRORS = {"c10": 20, "c100": 50, "in16": 75}
METHODS = {  # The method, and what is switched off.
    "random": ("random", None),
    "mobo": ("mobo", None),
    "mobo, one noise": ("mobo", "gp noise"),
    "mobo-bnn": ("mobo-bnn", None),
    "mobo-bnn, one noise": ("mobo-bnn", "bnn noise"),
    "mobo-bnn, no penalty": ("mobo-bnn", "penalty"),
}


@dataclass(frozen=True)
class Runs:
    """The single trainings of a table. `name` is a data set of NAS-Bench-201, or "graphs"."""

    table: nago.Table
    name: str

    def errors(self, config: Config) -> list[float]:
        rows = self.table.rows(config)
        if self.name == "graphs":
            return [100 - row["c10_test"] for row in rows]
        accuracies = [rows[0][f"{self.name}_val_200_run{run}"] for run in (1, 2, 3)]
        return [100 - accuracy for accuracy in accuracies if accuracy is not None]

    def known(self, config: Config) -> dict[str, float]:
        return {"mflops": self.table.rows(config)[0][f"{self.name}_mflops"]}

    def results(self, configs: Sequence[Config]) -> tuple[np.ndarray, np.ndarray]:
        """The features and the error of every run of `configs`."""
        space = self.table.space
        points = [space.encode(config) for config in configs for _ in self.errors(config)]
        return space.features(np.array(points)), np.concatenate([self.errors(config) for config in configs])

    def hypervolume(self, configs: Sequence[Config]) -> float:
        points = [[statistics.fmean(self.errors(config)), self.known(config)["mflops"]] for config in configs]
        largest = self.known(dict.fromkeys(EDGES, 3))["mflops"]  # A 3x3 convolution on every edge.
        return float(moocore.hypervolume(points, [REFERENCE_ERRORS[self.name], largest]))

    @functools.cached_property
    def true_hypervolume(self) -> float:
        return self.hypervolume(self.table.configs())


class StretchedRuns(Runs):
    """A control with simulated noise: the runs of the best config lie STRETCH times closer to their mean than they do,
    and those of the worst STRETCH times further. Between them, the factor grows geometrically with the rank.
    """

    @functools.cached_property
    def _means(self) -> list[float]:
        return sorted(statistics.fmean(Runs.errors(self, config)) for config in self.table.configs())

    def errors(self, config: Config) -> list[float]:
        errors = super().errors(config)
        mean = statistics.fmean(errors)
        factor = STRETCH ** (2 * self._means.index(mean) / (len(self._means) - 1) - 1)
        return [mean + factor * (error - mean) for error in errors]


@functools.cache
def load(folder: Path, name: str) -> Runs:
    if name == "stretched":
        return StretchedRuns(load(folder, "graphs").table, "graphs")
    if name != "graphs":
        return Runs(nago.Table(folder / "nasbench201.csv.xz", EDGES), name)

    def has_settings(row: Any) -> bool:
        return row["family"] == "ba" or (row["family"] in ("ws", "er") and row["p"] is not None)

    path = folder / "random_graphs_cifar.csv.xz"
    return Runs(nago.Table(path, ["family"], ["nodes", "p", "k", "m"], where=has_settings), name)


@contextlib.contextmanager
def without(part: str | None) -> Iterator[None]:
    """Without "bnn noise" or "gp noise", that model fits one noise for all configs. "penalty" is the local one."""
    with contextlib.ExitStack() as stack:
        if part == "bnn noise":
            stack.enter_context(mock.patch.object(bnn, "NOISE_GAIN", 0.0))
        if part == "gp noise":
            stack.enter_context(
                mock.patch.object(surrogate, "_local_noise", lambda x, y, _, noise: torch.full_like(y, noise))
            )
        if part == "penalty":
            stack.enter_context(mock.patch.object(bnn, "log_penalty", lambda points, *_: np.zeros(len(points))))
        yield


class PlainScale:
    """Stands in for the surrogates' logarithmic scale, and only standardises."""

    def __init__(self, values: np.ndarray, levels: np.ndarray) -> None:
        self.floors = {0: -np.inf}
        self.centres = {0: values.mean()}
        self.unit = values.std()
        self.standardised = torch.from_numpy((values - values.mean()) / self.unit)


def gp_noise_at(posterior: surrogate.Posterior, features: np.ndarray) -> np.ndarray:
    """The variance of the noise at new configs, for standardised results.

    A search needs the noise of its results alone. This is the same rule, with each config's predicted result.
    """
    x = posterior._x
    y = posterior._scale.standardised
    noise = posterior._noise
    inverse = torch.linalg.inv(posterior._kernel.forward(x, x) + noise * torch.eye(len(y)))
    weights = inverse @ y
    new = surrogate._rows(features, 0)
    squares = torch.zeros(len(new), len(y))
    for others, fitted in (new, x), (posterior._kernel.forward(new, x) @ weights, y - noise * weights):
        squares = squares + (others[:, None] - fitted).square().reshape(*squares.shape, -1).sum(2) / fitted.var(0).sum()
    near = (-squares).exp()
    return (noise * (near @ (noise * weights**2) + 2) / (near @ (noise * inverse.diagonal()) + 2)).numpy()


def predict(
    model: str, one_noise: bool, keys: np.ndarray, x: np.ndarray, y: np.ndarray, new: np.ndarray
) -> tuple[surrogate.Belief, np.ndarray]:
    """The posterior of the noise-free metric at `new`, and the variance of a run's noise, on the model's scale."""
    levels = np.zeros(len(y), int)
    with without(f"{model} noise" if one_noise else None):
        if model == "bnn":
            sampled = bnn.BnnPosterior(keys, x, y)
            return sampled.belief(new), sampled.samples(new)[1].mean(0)
        posterior = surrogate.Surrogate(keys, [1]).posterior(x, levels, y, (x[:0], levels[:0]))
    noise = np.full(len(new), posterior._noise) if one_noise else gp_noise_at(posterior, new)
    return posterior.belief(new, 0), posterior._scale.unit**2 * noise


def negative_log_likelihood(belief: surrogate.Belief, noise: np.ndarray, errors: np.ndarray) -> float:
    """The mean over runs, in nats, of a density over errors in percent, whichever scale the model has."""
    deviation = np.sqrt(belief.deviation**2 + noise)
    if belief.floor == -np.inf:
        return -norm.logpdf(errors, belief.mean, deviation).mean()
    logs = np.log(errors - belief.floor)
    return (logs - norm.logpdf(logs, belief.mean, deviation)).mean()


def held_out(runs: Runs, seed: int) -> dict[str, float]:
    """Fit RESULTS single runs, and predict the runs of other configs.

    A run below the logarithmic scale's floor has no density there. It is left out for all models, and counted.
    """
    rng = seeds.stream(seed, "split")
    configs = list(rng.permutation(runs.table.configs()))
    count = min(int(HELD_OUT_SHARE * len(configs)), MOST_HELD_OUT)
    new, errors = runs.results(configs[:count])
    x, y = runs.results(configs[count : count + 10 * RESULTS])
    rows = rng.choice(len(y), RESULTS, replace=False)
    possible = errors > surrogate.Scale(y[rows], np.zeros(RESULTS, int)).floors[0]
    keys = runs.table.space.feature_keys
    found = {"percent below the floor": 100 * (1 - possible.mean())}
    for name, scale in ("log", surrogate.Scale), ("plain", PlainScale):
        with mock.patch.object(surrogate, "Scale", scale), mock.patch.object(bnn, "Scale", scale):
            for model in "bnn", "gp":
                for one_noise in False, True:
                    prediction = predict(model, one_noise, keys, x[rows], y[rows], new[possible])
                    label = f"{model} {name}" + (", one noise" if one_noise else "")
                    found[label] = negative_log_likelihood(*prediction, errors[possible])
    return found


def search(runs: Runs, label: str, trials: int, seed: int) -> dict[str, float]:
    """A trial gets one run of its config. What the study returns is judged by the mean of all runs."""
    method, part = METHODS[label]
    costs = {} if runs.name == "graphs" else {"known": runs.known}
    settings = {"method": method, "objectives": ["error", "mflops"] if costs else ["error"], "seed": seed, **costs}
    settings["directions"] = ["minimize"] * len(settings["objectives"])
    with (
        without(part),
        tempfile.TemporaryDirectory() as output,
        nago.create_study(space=runs.table.space, output=output, **settings) as study,
    ):
        for _ in range(trials // BATCH):
            for trial in [study.ask() for _ in range(BATCH)]:
                study.tell(trial, {"error": seeds.stream(trial.seed, "run").choice(runs.errors(trial.config))})
        found = {"fallbacks": sum(trial.source == "fallback" for trial in study.trials)}
        if not costs:
            return found | {"score": 100 - statistics.fmean(runs.errors(study.best().config))}
        front = [trial.config for trial in study.pareto_front()]
    return found | {"score": 100 * (1 - runs.hypervolume(front) / runs.true_hypervolume)}


def kept(path: Path, measure: Callable[[], dict[str, float]]) -> dict[str, float]:
    """Measure once, so that a stopped experiment can go on."""
    if not path.exists():
        path.write_text(json.dumps(measure()))
    return json.loads(path.read_text())


def compared(by_label: dict[str, list[float]]) -> dict[str, Any]:
    """Each label's figures. For "A, b", `change` is A less "A, b", paired by seed: what the missing part brings.

    `lower` counts the seeds on which that is negative.
    """
    found: dict[str, Any] = {label: summarise(values) for label, values in by_label.items()}
    for label, values in by_label.items():
        if ", " in label:
            changes = np.subtract(by_label[label.partition(", ")[0]], values).tolist()
            found[label]["change"] = summarise(changes) | {"lower": sum(change < 0 for change in changes)}
    return found


def run_deviations(runs: Runs) -> dict[str, dict[str, float]]:
    """The standard deviation among a config's runs, over the best and the worst quarter of the configs."""
    ranked = sorted(map(runs.errors, runs.table.configs()), key=statistics.fmean)
    deviations = [statistics.stdev(errors) for errors in ranked if len(errors) > 1]
    quarter = len(deviations) // 4
    return {"best": summarise(deviations[:quarter]), "worst": summarise(deviations[-quarter:])}


def likelihoods(tables: Path, name: str, work: Path) -> dict[str, Any]:
    runs = load(tables, name)
    splits = [
        kept(work / f"likelihood {name} {RESULTS} {seed}.json", functools.partial(held_out, runs, seed))
        for seed in range(SPLITS)
    ]
    found = compared({label: [split[label] for split in splits] for label in splits[0]})
    return {"results": RESULTS, "run_deviations": run_deviations(runs)} | found


def searches(tables: Path, name: str, work: Path) -> dict[str, Any]:
    runs = load(tables, name)
    trials, count = SEARCHES[name]
    ended: dict[str, list[dict[str, float]]] = {label: [] for label in METHODS}
    for seed in range(count):
        for label in METHODS:
            measure = functools.partial(search, runs, label, trials, seed)
            ended[label].append(kept(work / f"search {name} {trials} {label} {seed}.json", measure))
    found = compared({label: [one["score"] for one in ended[label]] for label in METHODS})
    for label in METHODS:
        found[label]["fallbacks"] = sum(one["fallbacks"] for one in ended[label])
    return {"trials": trials, "batch": BATCH, "reference_error": REFERENCE_ERRORS.get(name)} | found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", type=Path)
    parser.add_argument("work", type=Path, help="A folder for each seed's figures, from which a stopped run goes on.")
    parser.add_argument("--test", action="append", choices=["likelihood", "search"], help="Default: both.")
    args = parser.parse_args()
    torch.set_num_threads(1)
    args.work.mkdir(parents=True, exist_ok=True)
    if not args.test or "likelihood" in args.test:
        by_table = {name: likelihoods(args.tables, name, args.work) for name in [*SEARCHES, "stretched"]}
        record("noise_likelihood", by_table | {"stretch": STRETCH})
    if not args.test or "search" in args.test:
        record("noise_search", {name: searches(args.tables, name, args.work) for name in SEARCHES})
