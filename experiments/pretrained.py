"""Fine-tune MobileNetV3-Small at 128 px by `nago train`, against a plain script that is given twice the time.

DATA has train/<class>/ and test/<class>/. RIVAL is run as `RIVAL finetune FOLDER --seconds S --seed N [--no-flip]`, and
prints JSON with its `test_accuracy`. Both get one thread and the same images. NAGO's epochs are as many as fit its
seconds by some timed steps, with its probe counted. Finished runs are not repeated, and the two arms may run apart.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
from common import first_images, pace, record, recorded, timed_fit

import nago

MODEL, SIZE, SECONDS = "timm/mobilenetv3_small_100.lamb_in1k", 128, 75


def ours(folder: Path, augment: str, seed: int) -> dict[str, Any]:
    data = nago.load_dataset(folder, image_size=SIZE)
    start, epoch = pace(MODEL, data, augment=augment)
    epochs = max(1, int((SECONDS - start) / epoch))
    result, seconds = timed_fit(MODEL, data, augment=augment, epochs=epochs, seed=seed)
    return {key: result.metrics[key] for key in ("test_accuracy", "epochs", "flops")} | {"seconds": seconds}


def theirs(rival: Path, folder: Path, mirrors: bool, seed: int) -> dict[str, Any]:
    flags = ["--seconds", str(2 * SECONDS), "--seed", str(seed), "--flip" if mirrors else "--no-flip"]
    done = subprocess.run([sys.executable, rival, "finetune", folder, *flags], check=True, stdout=subprocess.PIPE)
    return dict(json.loads(done.stdout))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name")
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--rival", type=Path, required=True)
    parser.add_argument("--per-class", type=int)
    parser.add_argument("--flip", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--arm", choices=["nago", "rival"], action="append")
    args = parser.parse_args()
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"
    name = f"pretrained_{args.name}"
    with first_images(args.data, args.per_class) as folder:
        arms = {
            "nago": lambda seed: ours(folder, "light" if args.flip else "shift", seed),
            "rival": lambda seed: theirs(args.rival, folder, args.flip, seed),
        }
        for arm in args.arm or arms:
            for seed in range(len(recorded(name).get(arm, [])), args.seeds):
                found = arms[arm](seed)
                record(name, recorded(name) | {arm: [*recorded(name).get(arm, []), found]})
