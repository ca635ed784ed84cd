"""One MOBO search on pretrained trunks for error against FLOPs, beside plainly fine-tuned timm models. One thread.

DATA has train/<class>/ and test/<class>/. Of the search's front, the best point under each of a few costs is trained
and tested: with the epochs of tuning that fit 75 s, and at least four.
RIVAL is run as `RIVAL finetune FOLDER --model NAME --size N --seconds S`, and prints JSON with its
`test_accuracy` and `flops`. It gets as long as our first network that costs more has trained, and at least 150 s.
The picture goes to docs/. Finished steps are not repeated.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
from common import HERE, first_images, pace, record, recorded, timed_fit
from matplotlib.figure import Figure

import nago

NAME = "trunk_front"
CEILINGS = [5e8 / 2**halvings for halvings in range(7)]
SEARCH = {"method": "mobo", "objectives": ["val_error", "flops"], "limits": {"flops": CEILINGS[0]}, "max_epochs": 6}
FROZEN_EPOCHS, FEWEST_TUNING_EPOCHS, SECONDS = 6, 4, 75
RIVALS = {
    "mobilenetv3_small_050.lamb_in1k@96": 7e6,
    "mobilenetv3_small_100.lamb_in1k@128": 3.8e7,
    "mobilenetv3_large_100.ra_in1k@128": 1.4e8,
    "mobilenetv3_large_100.ra_in1k@224": 4.3e8,
}
"""With about their FLOPs."""


def front_points(study: nago.Study) -> list[nago.Trial]:
    """The best under each ceiling, the cheapest first."""
    front = study.pareto_front()
    best = (next((trial for trial in front if trial.metrics["flops"] <= most), None) for most in reversed(CEILINGS))
    return list({trial.id: trial for trial in best if trial}.values())


def trained(study: nago.Study, trial: nago.Trial, folder: Path) -> dict[str, Any]:
    [arch] = study.sample(trial=trial.id)
    data = nago.load_dataset(folder, image_size=arch.image_size)
    settings = {"augment": "light", "epochs": FROZEN_EPOCHS}
    start, epoch = pace(arch, data, tune_epochs=1, **settings) if arch.trunk.flops < 1e8 else (SECONDS, 1)
    tune_epochs = max(FEWEST_TUNING_EPOCHS, int((SECONDS - start) / epoch))
    result, seconds = timed_fit(arch, data, tune_epochs=tune_epochs, **settings)
    found = {key: result.metrics[key] for key in ("test_accuracy", "test_images", "flops", "trunk_tuned")}
    return found | {"trunk": trial.config["trunk"], "seconds": seconds}


def fine_tuned(rival: Path, name: str, folder: Path, ours: list[dict[str, Any]]) -> dict[str, Any]:
    model, size = name.split("@")
    ours = sorted(ours, key=lambda one: one["flops"])
    seconds = next((one["seconds"] for one in ours if one["flops"] >= RIVALS[name]), ours[-1]["seconds"])
    flags = ["--model", model, "--size", size, "--seconds", str(max(150, round(seconds)))]
    done = subprocess.run([sys.executable, rival, "finetune", folder, *flags], check=True, stdout=subprocess.PIPE)
    return dict(json.loads(done.stdout))


def draw(found: dict[str, Any]) -> None:
    figure = Figure(figsize=(6.4, 3.8), layout="constrained")
    axes = figure.subplots()
    for arm, label, style in ("front", "The search's front", "o-"), ("rivals", "timm, plainly fine-tuned", "s"):
        points = sorted((one["flops"] / 1e6, 100 * one["test_accuracy"]) for one in found[arm].values())
        axes.plot(*zip(*points, strict=True), style, label=label)
    axes.set(xscale="log", xlabel="MFLOPs", ylabel="Test accuracy on Flowers102, %")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.legend()
    figure.savefig(HERE.parent / "docs" / f"{NAME}.png", dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--rival", type=Path, required=True)
    parser.add_argument("--per-class", type=int, default=20)
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--output", type=Path, default=Path("runs/trunk-front"))
    args = parser.parse_args()
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"
    found = {"front": {}, "rivals": {}} | recorded(NAME)
    with first_images(args.data, args.per_class) as folder:
        study = nago.search(folder, trunk="auto", augment="light", trials=args.trials, output=args.output, **SEARCH)
        found["search"] = {"trials": len(study.trials), "seconds": study.seconds, "front": len(study.pareto_front())}
        for trial in front_points(study):
            if str(trial.id) not in found["front"]:
                found["front"][str(trial.id)] = trained(study, trial, folder)
                record(NAME, found)
        for name in RIVALS:
            if name not in found["rivals"]:
                found["rivals"][name] = fine_tuned(args.rival, name, folder, list(found["front"].values()))
                record(NAME, found)
    draw(found)
