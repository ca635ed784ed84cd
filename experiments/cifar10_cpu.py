"""Search and train on CIFAR-10, at a scale that suits a CPU.

search: run BOHB, kill it once and resume it. train: train a sample of its winner. front: search error against memory,
and train a sample from the middle of the Pareto front.
"""

import argparse
import subprocess
import time
from collections import Counter
from pathlib import Path
from typing import Any

from common import HERE, NAGO, as_flags, nago_json, published, record

import nago

KILL_AFTER = 15
TRAIN_SECONDS = 12 * 60
"""By the speed of a short run, which is optimistic."""


def finished(study: Path) -> list[nago.Trial]:
    trials = nago.load_study(study).trials if (study / "trials.jsonl").exists() else []
    return [trial for trial in trials if trial.state is not nago.State.RUNNING]


def search(dataset: str, output: Path) -> dict[str, Any]:
    study, started = output / "search", time.monotonic()
    words = ["search", str(HERE / "cifar10_cpu.yaml"), *as_flags(published(dataset)), "--output", str(study)]
    with subprocess.Popen([*NAGO, *words]) as first:
        while first.poll() is None and len(finished(study)) < KILL_AFTER:
            time.sleep(2)
        time.sleep(5)
        first.kill()
    before = finished(study)
    status = nago_json(*words)
    after = finished(study)
    return {
        "minutes": (time.monotonic() - started) / 60,
        "trials": Counter(trial.state for trial in after),
        "sources": status["sources"],
        "killed_with_status": first.returncode,
        "finished_before_the_kill": len(before),
        "of_them_unchanged_afterwards": sum(trial in after for trial in before),
        "best": {key: status["best"][key] for key in ("id", "budget", "source", "config", "metrics")},
    }


def train(dataset: str, output: Path) -> dict[str, Any]:
    """The number of epochs follows from the speed of a short run."""
    started, [arch] = time.monotonic(), nago.load_study(output / "search").sample(seed=0)
    speed = nago.fit(
        arch, **published(dataset), recipe="paper", train_size=1920, epochs=2, batch_size=64, compile=True
    ).history[-1]
    epochs = int(TRAIN_SECONDS * speed["images_per_second"] / nago.describe_dataset(dataset).train_images)
    flags = [*as_flags(published(dataset)), "--epochs", epochs, "--batch-size", 64, "--output", output / "final"]
    result = nago_json("train", output / "search", *flags)
    del result["output"]
    return {"minutes": (time.monotonic() - started) / 60, "params": arch.params} | result


def front(dataset: str, output: Path) -> dict[str, Any]:
    flags = ["--method", "mobo", "--objective", "val_error", "--objective", "memory", "--max-epochs", 3, "--trials", 16]
    status = nago_json(
        "search", HERE / "cifar10_cpu.yaml", *flags, *as_flags(published(dataset)), "--output", output / "front"
    )
    points = [
        {"id": trial["id"]} | {key: trial["metrics"][key] for key in status["objectives"]}
        for trial in status["pareto_front"]
    ]
    flags = [
        "--trial",
        chosen := points[len(points) // 2]["id"],
        "--epochs",
        3,
        "--train-size",
        20_000,
        "--batch-size",
        64,
    ]
    result = nago_json("train", output / "front", *flags, "--output", output / "front-final")
    trained = {"trial": chosen} | {key: result[key] for key in ("epochs", "test_accuracy", "test_images")}
    return {"minutes": status["elapsed"] / 60, "sources": status["sources"], "front": points, "trained": trained}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=list(steps := {"search": search, "train": train, "front": front}))
    parser.add_argument("--dataset", default="cifar10")
    parser.add_argument("--output", type=Path, default=Path("runs/cifar10-cpu"))
    args = parser.parse_args()
    record(f"cifar10_cpu_{args.step}", steps[args.step](args.dataset, args.output))
