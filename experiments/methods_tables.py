"""The tables on which NAGO meets other libraries, and the one account of epochs that all of them train through.

nasbench201.csv.xz (Dong and Yang, 2020): the edges e01 to e23, and for each of c10, c100 and in16 the columns _val_12,
_val_200, _test_200 and _mflops.
taskset_curves.csv.xz (Metz et al., 2020): task, the settings in ADAM, val_1 to val_50, and test_50.
transnas101_micro.csv.xz (Duan et al., 2021): the edges, and for each task the columns _val and _zen.
random_graphs_cifar.csv.xz (Nowak and Janik, 2020): family, nodes, p, k, m and c10_test.
"""

import functools
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import ConfigSpace as CS
import numpy as np
import pandas as pd

EDGES = ["e01", "e02", "e12", "e03", "e13", "e23"]
ADAM = ["learning_rate", "beta1", "beta2", "epsilon", "l1", "l2", "linear_decay", "exponential_decay"]
MOST_STARTS = 32
MOST_REPEATS = 200
Config = Mapping[str, Any]


class Spent(Exception):
    """The search has used up its epochs."""


@dataclass(frozen=True)
class Benchmark:
    """Rows of trained networks. A config stands for the nearest row.

    `keys` gives each key's number of choices, or None for a number in 0..1. `places` is (rows, keys), with NaN for a
    key that a row lacks. `losses` has each budget's (rows, samples), and is all that a search sees beside `signals`,
    in which higher should be better. `scores` judge the winner. With `continues`, the budgets are points of one run.
    """

    keys: Mapping[str, int | None]
    places: np.ndarray
    losses: Mapping[int, np.ndarray]
    scores: np.ndarray
    epochs: int
    signals: Mapping[str, np.ndarray] = field(default_factory=dict)
    continues: bool = False

    @property
    def budgets(self) -> list[int]:
        return sorted(self.losses)

    @property
    def factor(self) -> int:
        """The reduction factor with which successive halving has these budgets as its rungs."""
        return max(2, round(self.budgets[1] / self.budgets[0] - 0.25)) if len(self.budgets) > 1 else 3

    def space(self) -> CS.ConfigurationSpace:
        ranges = {key: list(range(count)) if count else (0.0, 1.0) for key, count in self.keys.items()}
        return CS.ConfigurationSpace(ranges)

    @functools.cached_property
    def _exact_rows(self) -> dict[tuple[float, ...], int]:
        return {tuple(place): row for row, place in enumerate(self.places.tolist())}

    def row(self, config: Config, taken: Collection[int] = ()) -> int:
        """The config's own row, or else the nearest that is not `taken`."""
        place = tuple(config[key] for key in self.keys)
        if place in self._exact_rows:
            return self._exact_rows[place]
        weights = [1e3 if count else 1 for count in self.keys.values()]
        distances = np.nansum(weights * (self.places - place) ** 2, axis=1)
        distances[list(taken)] = np.inf
        return int(distances.argmin())

    def config(self, row: int) -> dict[str, Any]:
        place = np.nan_to_num(self.places[row], nan=0.5)
        return {key: int(x) if self.keys[key] else float(x) for key, x in zip(self.keys, place, strict=True)}

    def known(self, config: Config) -> dict[str, float]:
        row = self.row(config)
        return {name: float(values[row]) for name, values in self.signals.items()}

    def largest_first(self, seed: int) -> list[int]:
        """All rows by the first signal, with ties in a random order."""
        order = np.random.default_rng(seed).permutation(len(self.places))
        signal = next(iter(self.signals.values()))
        return order[np.argsort(-signal[order], kind="stable")].tolist()

    def starts(self, seed: int) -> list[dict[str, Any]]:
        """The largest configs, as many as a quarter of the epochs can try, in a random order."""
        count = min(MOST_STARTS, self.epochs // 4 // self.budgets[0])
        return list(map(self.config, np.random.default_rng(seed).permutation(self.largest_first(seed)[:count])))


class Account:
    """Looks results up, and charges the epochs that a method would have had to train.

    A result costs its budget. A run that is continued pays only for its further epochs, if the table's budgets are
    points of one run. Asking again for a result is free, unless the table has several samples of it. Where
    it has one, a new config gets a row that no other has had, as it would get a new result from real training.
    """

    def __init__(self, benchmark: Benchmark, seed: int) -> None:
        self._benchmark = benchmark
        self._rng = np.random.default_rng([seed, 1])
        self._rows: dict[tuple[float, ...], int] = {}
        self._trained: set[tuple[int, int]] = set()
        self._repeats = 0
        self._full: dict[int, list[float]] = {}
        self.spent = 0
        self.curve: list[tuple[int, float]] = []
        """After each full training: the epochs so far, and the score of the row with the lowest mean loss."""

    def _row(self, config: Config) -> int:
        benchmark = self._benchmark
        place = tuple(config[key] for key in benchmark.keys)
        if place not in self._rows:
            has_samples = benchmark.losses[benchmark.budgets[0]].shape[1] > 1
            self._rows[place] = benchmark.row(config, () if has_samples else self._rows.values())
        return self._rows[place]

    def train(self, config: Config, budget: int, continued: bool = False) -> float:
        """The loss. With `continued`, the method goes on from the config's last checkpoint. Raises Spent at the end."""
        benchmark = self._benchmark
        row = self._row(config)
        samples = benchmark.losses[budget][row]
        if (row, budget) in self._trained and len(samples) == 1:
            self._repeats += 1
            if self._repeats > MOST_REPEATS:
                raise Spent
            return float(samples[0])
        reached = [done for done in benchmark.budgets if done < budget and (row, done) in self._trained]
        cost = budget - (max(reached, default=0) if continued and benchmark.continues else 0)
        if self.spent + cost > benchmark.epochs:
            raise Spent
        self.spent += cost
        self._trained.add((row, budget))
        loss = float(self._rng.choice(samples))
        if budget == benchmark.budgets[-1]:
            self._full.setdefault(row, []).append(loss)
            winner = min(self._full, key=lambda row: np.mean(self._full[row]))
            self.curve.append((self.spent, float(benchmark.scores[winner])))
        return loss


def _units(columns: pd.DataFrame) -> np.ndarray:
    """Each value by its place among its column's distinct values, in 0..1."""
    return ((columns.rank(method="dense") - 0.5) / columns.nunique()).to_numpy()


def _regret(losses: pd.Series) -> np.ndarray:
    """In percent of the way from the best row to the median one."""
    return (100 * (losses - losses.min()) / (losses.median() - losses.min())).to_numpy()


def _nasbench(folder: Path, data: str) -> Benchmark:
    cells = pd.read_csv(folder / "nasbench201.csv.xz")
    return Benchmark(
        keys=dict.fromkeys(EDGES, 5),
        places=cells[EDGES].to_numpy(float),
        losses={budget: 100 - cells[[f"{data}_val_{budget}"]].to_numpy() for budget in (12, 200)},
        scores=cells[f"{data}_test_200"].to_numpy(),
        epochs=2_400,
        signals={"mflops": cells[f"{data}_mflops"].to_numpy()},
    )


def _taskset(folder: Path, task: str) -> Benchmark:
    """A run that diverged counts as the task's worst."""
    runs = pd.read_csv(folder / "taskset_curves.csv.xz")
    runs = runs[runs["task"].str.contains(task)].drop(columns="task").replace(math.inf, math.nan)
    runs = runs.fillna(runs.max())
    return Benchmark(
        keys=dict.fromkeys(ADAM),
        places=_units(runs[ADAM]),
        losses={budget: runs[[f"val_{budget}"]].to_numpy() for budget in (6, 17, 50)},
        scores=_regret(runs["test_50"]),
        epochs=600,
        continues=True,
    )


def _transnas(folder: Path, task: str) -> Benchmark:
    """One training counts as one epoch. The table has no test figure."""
    cells = pd.read_csv(folder / "transnas101_micro.csv.xz")
    quality = cells[f"{task}_val"]
    return Benchmark(
        keys=dict.fromkeys(EDGES, 4),
        places=cells[EDGES].to_numpy(float),
        losses={1: (math.ceil(quality.max()) - quality).to_numpy()[:, None]},
        scores=_regret(-quality),
        epochs=40,
        signals={"zen": cells[f"{task}_zen"].to_numpy()},
    )


def _graphs(folder: Path, column: str) -> Benchmark:
    """The three families whose settings have columns. A trial draws one of five graphs, and their mean judges it."""
    graphs = pd.read_csv(folder / "random_graphs_cifar.csv.xz")
    graphs = graphs[(graphs["family"] == "ba") | (graphs["family"].isin(["ws", "er"]) & graphs["p"].notna())]
    numbers = ["nodes", "p", "k", "m"]
    settings = graphs.groupby(["family", *numbers], dropna=False)[column].agg(list).reset_index()
    accuracies = np.array(settings[column].tolist())
    return Benchmark(
        keys={"family": 3} | dict.fromkeys(numbers),
        places=np.column_stack([pd.factorize(settings["family"])[0], _units(settings[numbers])]),
        losses={100: 100 - accuracies},
        scores=accuracies.mean(1),
        epochs=2_000,
        signals={"nodes": settings["nodes"].to_numpy(float)},
    )


@functools.cache
def load(folder: Path, name: str) -> Benchmark:
    """`name` is a table and its task, as in nasbench201/c100."""
    table, task = name.split("/")
    return {"nasbench201": _nasbench, "taskset": _taskset, "transnas": _transnas, "graphs": _graphs}[table](
        folder, task
    )


def misleading(benchmark: Benchmark) -> Benchmark:
    """With its signals reversed."""
    return replace(benchmark, signals={name: -found for name, found in benchmark.signals.items()})
