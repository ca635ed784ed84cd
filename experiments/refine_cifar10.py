"""Does refining beat the best of as many random samples? Real training on CIFAR-10, at a scale that suits a CPU.

All methods start from the same pool of samples of one small generator. Each winner is trained again with fresh seeds,
and is scored on the test split. The same command again resumes.
"""

import argparse
import statistics
from pathlib import Path
from typing import Any

from common import record, summarise

import nago

METHODS = ["random", "arch2vec-bo", "delta-nas"]
SEEDS, TRIALS, RETRAININGS = 3, 16, 3
GENERATOR = {"top": "ws:n=3,k=2,p=0.5", "mid": "none", "bottom": "ws:n=3,k=2,p=0.5", "max_params": 30_000}
GENERATOR |= {"ops": "conv3x3=3,conv1x1=1,conv5x5=1,pool3x3=1", "bottom_merge": "sum,concat"}
TRAINING = {"train_size": 3_000, "batch_size": 64, "epochs": 2, "recipe": "paper", "compile": True}


def winner(dataset: str, output: Path, method: str, seed: int) -> dict[str, float]:
    study = nago.refine(
        output / "generator",
        **{"method": method, "trials": TRIALS, "val_size": 2_000, "seed": seed, **TRAINING},
        output=output / f"{method}-{seed}",
    )
    again = [nago.fit(study.best_architecture(), dataset, seed=100 + i, **TRAINING) for i in range(RETRAININGS)]
    return {
        "validation accuracy in the search": 100 - 100 * study.best().metrics["val_error"],
        "test accuracy, trained again": statistics.fmean(100 * run.test_accuracy for run in again),
        "mean of all trials": statistics.fmean(100 - 100 * t.metrics.get("val_error", 0.9) for t in study.trials),
    }


def compare(dataset: str, output: Path) -> dict[str, Any]:
    nago.search(dataset, **GENERATOR, train_size=200, max_epochs=1, trials=1, output=output / "generator")
    result: dict[str, Any] = {}
    for method in METHODS:
        runs = [winner(dataset, output, method, seed) for seed in range(SEEDS)]
        result[method] = {key: summarise([run[key] for run in runs]) for key in runs[0]}
        print(method, runs, flush=True)
    return result


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset", default="cifar10")
    parser.add_argument("--output", type=Path, default=Path("runs/refine-cifar10"))
    args = parser.parse_args()
    record("refine_cifar10", compare(args.dataset, args.output))
