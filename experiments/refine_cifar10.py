"""Does refining beat the best random sample, at equal compute? Real training on CIFAR-10, at a scale that suits a CPU.

Both methods start from the same pool of samples of one small generator. Compute is the FLOPs of all training and
validation, and random samples get at least as much as morph has used. Each winner is trained again from scratch with
fresh seeds, and is scored on the test split. The same command again resumes.
"""

import argparse
import statistics
from pathlib import Path
from typing import Any

from claims import difference
from common import published, record, summarise

import nago

SEEDS, RETRAININGS = 3, 5
EPOCHS = 73
"""Of morph: two samples, and five rounds."""
GENERATOR = {"top": "ws:n=3,k=2,p=0.5", "mid": "none", "bottom": "ws:n=3,k=2,p=0.5", "max_params": 30_000}
GENERATOR |= {"ops": "conv3x3=3,conv1x1=1,conv5x5=1,pool3x3=1", "bottom_merge": "sum,concat"}
TRAINING = {"image_size": 16, "train_size": 3_000, "epochs": 4, "compile": True}
VALIDATION = 4_000
FRESH = 1_000
"""The first seed of the winners' trainings."""


def compute(study: nago.Study) -> float:
    """In TFLOPs. A backward pass costs two forward ones."""
    passes = (3 * trial.budget * TRAINING["train_size"] + VALIDATION for trial in study.trials)
    return sum(count * trial.metrics["flops"] for count, trial in zip(passes, study.trials, strict=True)) / 1e12


def refine(output: Path, method: str, seed: int, **stop: int) -> nago.Study:
    settings = {"method": method, "val_size": VALIDATION, "seed": seed, **TRAINING, **stop}
    return nago.refine(output / "generator", output=output / f"{method}-{seed}", **settings)


def judged(study: nago.Study, dataset: str) -> dict[str, float]:
    winner = study.best_architecture()
    again = nago.fit_many(
        [winner] * RETRAININGS, **published(dataset), seed=FRESH, output=f"{study.folder}-again", **TRAINING
    )
    return {
        "test accuracy": statistics.fmean(100 * run["test_accuracy"] for run in again["runs"]),
        "validation accuracy in the search": 100 - 100 * study.best().metrics["val_error"],
        "winner's MFLOPs": nago.count_costs(winner).flops / 1e6,
        "winner's parameters": winner.params,
        "TFLOPs": compute(study),
        "epochs": study.epochs,
        "trials": len(study.trials),
    }


def compare(dataset: str, output: Path) -> dict[str, Any]:
    small = {"train_size": 200, "val_size": 200, "max_epochs": 1, "trials": 1}
    nago.search(
        **published(dataset), **GENERATOR, **small, image_size=TRAINING["image_size"], output=output / "generator"
    )
    runs: dict[str, list[dict[str, float]]] = {"morph": [], "random": []}
    for seed in range(SEEDS):
        morph = refine(output, "morph", seed, total_epochs=EPOCHS)
        random = refine(output, "random", seed, trials=EPOCHS // TRAINING["epochs"])
        while compute(random) < compute(morph):
            random = refine(output, "random", seed, trials=len(random.trials) + 1)
        for study in morph, random:
            runs[study.manifest.settings.method].append(judged(study, dataset))
    result: dict[str, Any] = {
        method: {key: summarise([run[key] for run in found]) for key in found[0]} for method, found in runs.items()
    }
    accuracies = [[run["test accuracy"] for run in found] for found in runs.values()]
    return result | {"lead": difference(*accuracies, paired=True), "runs": runs}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset", default="cifar10")
    parser.add_argument("--output", type=Path, default=Path("runs/refine-cifar10"))
    args = parser.parse_args()
    record("refine_cifar10", compare(args.dataset, args.output))
