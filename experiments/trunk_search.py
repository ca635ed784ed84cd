"""Search on pretrained trunks for ten minutes, within 37 MFLOPs, and train the winner for two. One thread.

DATA has train/<class>/ and test/<class>/. The minutes are CPU time from the call, with the probes and an empty cache.
The final training has two frozen epochs, and as many of tuning as fit. To show what the searched stages add, two fixed
convolutions of width 96 train on the same trunk in the same way. Finished seeds are not repeated.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from common import first_images, pace, record, recorded, timed_fit

import nago

FLOPS, SEARCH_SECONDS, FINAL_SECONDS, FROZEN_EPOCHS = 3.7e7, 600, 120, 2
AUGMENT = "light"


def searched(folder: Path, output: Path, seed: int) -> tuple[nago.Study, float]:
    """No trial starts that would end late, if it took as long as the longest of the last five."""
    started = time.process_time()

    def on_trial(study: nago.Study, trial: nago.Trial) -> None:
        longest = max(one.cost for one in study.trials[-5:])
        if trial.state is not nago.State.RUNNING and time.process_time() + longest > started + SEARCH_SECONDS:
            study.end()

    settings = {"limits": {"flops": FLOPS}, "augment": AUGMENT, "max_hours": 1, "seed": seed}
    study = nago.search(folder, trunk="auto", output=output, on_trial=on_trial, **settings)
    return study, time.process_time() - started


def final(arch: nago.Architecture, folder: Path, seed: int) -> dict[str, Any]:
    data = nago.load_dataset(folder, image_size=arch.image_size)
    settings = {"augment": AUGMENT, "epochs": FROZEN_EPOCHS, "seed": seed}
    start, epoch = pace(arch, data, tune_epochs=1, **settings)
    tune_epochs = max(1, int((FINAL_SECONDS - start) / epoch))
    result, seconds = timed_fit(arch, data, tune_epochs=tune_epochs, **settings)
    found = {key: result.metrics[key] for key in ("test_accuracy", "flops", "trunk_tuned")}
    return found | {"tune_epochs": tune_epochs, "seconds": seconds}


def two_convolutions(winner: nago.Architecture) -> nago.Architecture:
    """A 3x3 convolution, a max-pool, another convolution and a global max-pool."""
    generator = nago.TrunkGenerator(winner.trunk, stem_halvings=1, head="max", activation="relu")
    return nago.apply_edits(generator.sample(classes=winner.classes), "width 0 96")


def one_seed(folder: Path, seed: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["NAGO_CACHE"] = str(Path(scratch, "cache"))
        study, seconds = searched(folder, Path(scratch, "study"), seed)
        [winner] = study.sample(seed=seed)
        return {
            "search": {"seconds": seconds, "trials": len(study.trials), "config": study.best().config},
            "searched": final(winner, folder, seed),
            "fixed": final(two_convolutions(winner), folder, seed),
        }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--per-class", type=int, default=800)
    parser.add_argument("--seed", type=int, action="append", help="Default: 0, 1 and 2.")
    args = parser.parse_args()
    torch.set_num_threads(1)
    with first_images(args.data, args.per_class) as folder:
        for seed in args.seed or range(3):
            if str(seed) not in recorded("trunk_search"):
                found = one_seed(folder, seed)
                record("trunk_search", recorded("trunk_search") | {str(seed): found})
