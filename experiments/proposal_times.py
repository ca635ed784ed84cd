"""Time the proposals of the Gaussian-process methods over the eight numbers of hnag, as a study grows."""

import statistics
import tempfile
import time
from typing import Any

import numpy as np
import torch
from common import record

import nago

TIMED = 8


def result(trial: nago.Trial) -> dict[str, float]:
    config, noise = trial.config, np.random.default_rng(trial.seed).normal(0, 0.003)
    return {"error": 0.05 + 1 / trial.budget + (config["top_p"] - 0.6) ** 2 / 20 + config["mid_n"] / 300 + noise}


def times(method: str, trials: int, **settings: Any) -> dict[str, float]:
    """Proposals are random until a result is in, so a study of any size is quick to set up."""
    with (
        tempfile.TemporaryDirectory() as output,
        nago.create_study(method=method, objectives=["error", "memory"], output=output, **settings) as study,
    ):
        for trial in [study.ask() for _ in range(trials)]:
            study.tell(trial, result(trial))
        seconds = []
        for _ in range(1 + TIMED):
            started = time.perf_counter()
            trial = study.ask()
            seconds.append(time.perf_counter() - started)
            assert trial.source == "model"
            study.tell(trial, result(trial))
    return {"first_with_every_fit": seconds[0], "median_of_the_next": statistics.median(seconds[1:])}


if __name__ == "__main__":
    torch.set_num_threads(1)
    own = {
        "space": nago.SearchSpace.named("hnag").configuration_space,
        "known": lambda config: {"memory": (config["top_n"] * config["mid_n"] * config["bottom_n"]) ** 0.5},
    }
    found = {
        f"{method}, {trials} trials": times(method, trials, **own)
        for method in ("mobo", "mf-bo")
        for trials in (50, 290, 500, 5_000)
    }
    record("proposal_times", found | {"mobo, 50 trials, counting real networks": times("mobo", 50, space="hnag")})
