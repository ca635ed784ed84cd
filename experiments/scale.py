"""How busy 64 workers are on a task that only sleeps, and what a study of 100,000 trials of bohb costs.

A proposal's time is the processor's for one `ask` and `tell`. Those of the large study and of one with 1,000 trials
are taken in turns.
"""

import statistics
import subprocess
import sys
import tempfile
import time

import nago

WORKERS, TRIALS = 64, 100_000
ROUNDS, TIMED = 4, 50
RESUME = """
import sys, nago
space = nago.SearchSpace.named("hnag").configuration_space
nago.search(space=space, task=lambda *_: 0.5, method="bohb", output=sys.argv[1], trials=int(sys.argv[2]))
"""


def sleep(config: dict, budget: int, seed: int) -> float:
    time.sleep(budget / 15)  # 2, 4 or 8 seconds.
    return config["top_p"]


def trial_seconds(study: nago.Study, count: int) -> float:
    started = time.process_time()
    for _ in range(count):
        trial = study.ask()
        study.tell(trial, trial.config["top_p"] + trial.seed % 100 / 1000)
    return (time.process_time() - started) / count


def seconds(*words: str) -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, *words], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started


if __name__ == "__main__":
    space = nago.SearchSpace.named("hnag").configuration_space
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        study = nago.search(
            space=space, task=sleep, method="bohb", engine="local", parallel=WORKERS, trials=1200, output=f"{folder}/a"
        )
        wall, slept = time.perf_counter() - started, sum(trial.budget / 15 for trial in study.trials)
        result = {"seconds": wall, "busy_from_start_to_end": slept / (WORKERS * wall)}

        with (
            nago.create_study(space=space, method="bohb", output=f"{folder}/small") as small,
            nago.create_study(space=space, method="bohb", output=f"{folder}/large") as large,
        ):
            trial_seconds(small, 1000 - ROUNDS * TIMED // 2)
            trial_seconds(large, TRIALS)
            rounds = [(trial_seconds(small, TIMED), trial_seconds(large, TIMED)) for _ in range(ROUNDS)]
        at_1000, at_100_000 = map(statistics.fmean, zip(*rounds, strict=True))
        result["proposal_seconds"] = {"1,000": at_1000, "100,000": at_100_000, "ratio": at_100_000 / at_1000}
        status = "-m", "nago", "status", f"{folder}/large"
        result["status_seconds"] = [seconds(*status) for _ in range(3)]
        result["status_json_seconds"] = seconds(*status, "--json")
        result["resume_and_one_trial_seconds"] = seconds("-c", RESUME, f"{folder}/large", str(len(large.trials) + 1))

    from common import record  # It loads torch, which the workers above must not.

    record("scale", result)
