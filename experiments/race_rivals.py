"""What an expert would do in place of `nago auto`: fine-tune MobileNetV3-Small, or train six convolutions by hand.

DATA has train/<class>/ and test/<class>/. SCRIPTS holds `transfer.py` and `rival.py`, which print JSON with their
`test_accuracy` and `seconds`. Each gets one thread, at each of some lengths. Finished runs are not repeated.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from common import first_images, record, recorded

IMAGES_A_SECOND = 640
"""Of `rival.py`, which takes epochs. Its result has the seconds that they took."""


def run(arm: str, scripts: Path, folder: Path, seconds: int, mirrors: bool, seed: int) -> dict[str, Any]:
    if arm == "finetune":
        words = [scripts / "transfer.py", "finetune", folder, "--seconds", seconds]
    else:
        epochs = IMAGES_A_SECOND * seconds // len(list(folder.glob("train/*/*")))
        words = [scripts / "rival.py", folder, "--size", 32, "--epochs", epochs]
    words += ["--seed", seed, "--flip" if mirrors else "--no-flip"]
    done = subprocess.run([sys.executable, *map(str, words)], check=True, stdout=subprocess.PIPE)
    return dict(json.loads(done.stdout))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name")
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--scripts", type=Path, required=True)
    parser.add_argument("--arm", choices=["finetune", "by-hand"], required=True)
    parser.add_argument("--seconds", type=int, nargs="+", default=[150, 450, 900])
    parser.add_argument("--per-class", type=int)
    parser.add_argument("--flip", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    name = f"race_rivals_{args.name}"
    with first_images(args.data, args.per_class) as folder:
        for seconds in args.seconds:
            key = f"{args.arm} {seconds}"
            for seed in range(len(recorded(name).get(key, [])), args.seeds):
                found = run(args.arm, args.scripts, folder, seconds, args.flip, seed)
                record(name, recorded(name) | {key: [*recorded(name).get(key, []), found]})
