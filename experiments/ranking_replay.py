"""Replay `mf-bo` and random search on the table of ranking_table.py, leaving one data set out each time.

The other sets choose the score that ranks, and the stages that each trunk is tried with first. A search sees the
validation figures of one seed, and the other seed's error on the held-out images judges its winner.
"""

import argparse
import statistics
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import ConfigSpace as CS
import numpy as np
import torch
from common import record, recorded
from scipy.stats import spearmanr

import nago

Row = Mapping[str, Any]
Curve = list[tuple[float, float]]
"""After each trial, the seconds so far and the winner's error."""
KEYS = ("trunk", "op", "nodes")
SCORES: dict[str, Callable[[Row, int], float]] = {
    "error": lambda found, _: found["val_error"],
    "loss": lambda found, _: found["val_loss"],
    "error times loss": lambda found, size: (found["val_error"] + 1 / size) * found["val_loss"],
    "training loss": lambda found, _: found["train_loss"],
}
RANDOM_TRIALS, RANDOM_REPLAYS, STEPS = 18, 1_000, 30


def judged(row: Row) -> float:
    return statistics.fmean(run["judged_error"] for run in row["full"])


def correlations(rows: Sequence[Row]) -> dict[str, float]:
    """Of each score after a short training, with the judged error after a full one."""
    errors = list(map(judged, rows))
    found = {name: [score(row["short"], row["val_size"]) for row in rows] for name, score in SCORES.items()}
    return {name: float(spearmanr(scores, errors).statistic) for name, scores in found.items()}


def deviations(rows: Sequence[Row]) -> dict[str, float]:
    """Of the judged error: among trunks, among the stages on one trunk, and between the seeds of one network."""
    errors = np.array([[run["judged_error"] for run in row["full"]] for row in rows])
    errors = errors.reshape(len({row["trunk"] for row in rows}), -1, 2)
    seeds = errors.var(2, ddof=1).mean()
    stages = max(0, errors.mean(2).var(1, ddof=1).mean() - seeds / 2)
    return {"trunks": float(errors.mean((1, 2)).std(ddof=1)), "stages": float(stages**0.5), "seeds": float(seeds**0.5)}


def learnt_from(tables: Sequence[Sequence[Row]]) -> tuple[str, dict[str, Any]]:
    """The score, and the stages with the lowest error relative to each set's mean."""
    score = max(SCORES, key=lambda name: sum(correlations(rows)[name] for rows in tables))
    relative: dict[tuple[str, int], float] = {}
    for rows in tables:
        mean = statistics.fmean(map(judged, rows))
        for row in rows:
            relative[row["op"], row["nodes"]] = relative.get((row["op"], row["nodes"]), 0) + judged(row) / mean
    return score, dict(zip(KEYS[1:], min(relative, key=relative.__getitem__), strict=True))


class Clock:
    """The first trial on a trunk pays for its maps."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._mapped: set[int] = set()

    def charge(self, row: Row, run: Row) -> None:
        self.seconds += run["seconds"] + row["maps_seconds"] * (row["trunk"] not in self._mapped)
        self._mapped.add(row["trunk"])


def at_random(rows: Sequence[Row], seed: int) -> tuple[float, float]:
    """The seconds of so many full trials, and the error of the one that validates best."""
    clock, seen = Clock(), seed % 2
    tried = [rows[place] for place in np.random.default_rng(seed).permutation(len(rows))[:RANDOM_TRIALS]]
    for row in tried:
        clock.charge(row, row["full"][seen])
    return clock.seconds, min(tried, key=lambda row: row["full"][seen]["val_error"])["full"][1 - seen]["judged_error"]


def searched(rows: Sequence[Row], score: str, start: Row, seconds: float, seed: int) -> Iterator[tuple[float, float]]:
    by_config = {tuple(row[key] for key in KEYS): row for row in rows}
    space = CS.ConfigurationSpace({key: list(dict.fromkeys(row[key] for row in rows)) for key in KEYS})
    starts = [{"trunk": trunk, **start} for trunk in dict.fromkeys(row["trunk"] for row in rows)]
    clock, seen = Clock(), seed % 2
    settings = {"space": space, "method": "mf-bo", "budgets": [1, 3], "start_from": starts, "seed": seed}
    with tempfile.TemporaryDirectory() as output, nago.create_study(output=output, **settings) as study:
        while clock.seconds < seconds:
            trial = study.ask()
            row = by_config[tuple(trial.config[key] for key in KEYS)]
            run = row["short"] if trial.budget == 1 else row["full"][seen]
            clock.charge(row, run)
            study.tell(trial, SCORES[score](run, row["val_size"]))
            winner = by_config[tuple(study.best().config[key] for key in KEYS)]
            yield clock.seconds, winner["full"][1 - seen]["judged_error"]


def compared(rows: Sequence[Row], others: Sequence[Sequence[Row]], replays: int) -> dict[str, Any]:
    score, start = learnt_from(others)
    seconds, error = np.mean([at_random(rows, seed) for seed in range(RANDOM_REPLAYS)], axis=0).tolist()
    curves: list[Curve] = [list(searched(rows, score, start, seconds, seed)) for seed in range(replays)]

    def mean_at(share: float) -> float:
        found = (next((x for spent, x in reversed(curve) if spent <= share * seconds), 1.0) for curve in curves)
        return statistics.fmean(found)

    shares = [step / STEPS for step in range(1, STEPS + 1)]
    return {
        "correlations": correlations(rows),
        "deviations": deviations(rows),
        "score": score,
        "start": start,
        "seconds": seconds,
        "random": error,
        "after_a_third": mean_at(1 / 3),
        "at_the_end": mean_at(1),
        "first_level_at": next((share for share in shares if mean_at(share) <= error), None),
        "replays": replays,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--replays", type=int, default=6)
    args = parser.parse_args()
    torch.set_num_threads(1)
    table = recorded("ranking_table")
    others = {name: [rows for other, rows in table.items() if other != name] for name in table}
    record("ranking_replay", {name: compared(rows, others[name], args.replays) for name, rows in table.items()})
