"""How busy 64 workers are on a task that only sleeps, and how quickly a study of 10,000 trials opens."""

import subprocess
import sys
import tempfile
import time

import nago

WORKERS, TRIALS = 64, 10_000
RESUME = """
import sys, nago
space = nago.SearchSpace.named("hnag").configuration_space
nago.search(space=space, task=lambda *_: 0.5, output=sys.argv[1], trials=10_001)
"""


def sleep(config: dict, budget: int, seed: int) -> float:
    time.sleep(budget / 15)  # 2, 4 or 8 seconds.
    return config["top_p"]


def seconds(*words: str) -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, *words], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started


if __name__ == "__main__":
    space = nago.SearchSpace.named("hnag").configuration_space
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        study = nago.search(
            space=space, task=sleep, engine="local", parallel=WORKERS, trials=1200, output=f"{folder}/a"
        )
        wall, slept = time.perf_counter() - started, sum(trial.budget / 15 for trial in study.trials)
        result = {"seconds": wall, "busy_from_start_to_end": slept / (WORKERS * wall)}

        with nago.create_study(space=space, output=f"{folder}/b") as study:
            for _ in range(TRIALS // 2000):  # In rounds, as if by many workers.
                for trial in [study.ask() for _ in range(2000)]:
                    study.tell(trial, trial.config["top_p"] + trial.seed % 100 / 1000)
        result["status_seconds"] = seconds("-m", "nago", "status", f"{folder}/b", "--json")
        result["resume_and_one_trial_seconds"] = seconds("-c", RESUME, f"{folder}/b")

    from common import record  # It loads torch, which the workers above must not.

    record("scale", result)
