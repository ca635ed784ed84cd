"""Hold out each speaker of the Free Spoken Digit Dataset in turn: for `speedrun` by --folds, or for `nago auto`.

DATA has files named DIGIT_SPEAKER_TAKE.wav. Each command has one thread, and `auto`'s clock counts CPU time. Finished
speakers are not repeated.
"""

import argparse
import os
import tempfile
from pathlib import Path

from common import children_seconds, linked, nago_json, record, recorded

PATTERNS = "--label-pattern", r"^(\d)_", "--group-pattern", "_([a-z]+)_"
KEPT = ("test_accuracy", "test_images", "family", "pretrained", "flops", "epochs")

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("arm", choices=["speedrun", "auto"])
    parser.add_argument("--epochs", type=int, default=20, help="Of speedrun.")
    parser.add_argument("--minutes", type=float, default=15, help="Of auto.")
    args = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    files = sorted(args.data.glob("*.wav"))
    speakers = sorted({file.name.split("_")[1] for file in files})
    with tempfile.TemporaryDirectory() as scratch:
        if args.arm == "speedrun":
            flags = "--dataset", args.data, *PATTERNS, "--folds", len(speakers), "--epochs", args.epochs
            folds = nago_json("train", "speedrun", *flags, "--output", Path(scratch, "folds"))["folds"]
            found = {one["groups"][0]: {"test_accuracy": one["test_accuracy"]} for one in folds}
            record("speakers_speedrun", {"epochs": args.epochs, "speakers": found})
        for speaker in speakers if args.arm == "auto" else ():
            if speaker in (found := recorded("speakers_auto").get("speakers", {})):
                continue
            os.environ["NAGO_CACHE"] = str(Path(scratch, f"cache-{speaker}"))
            held = [file for file in files if f"_{speaker}_" in file.name]
            with linked({"train": sorted(set(files) - set(held)), "test": held}) as data:
                started = children_seconds()
                flags = "--dataset", data, *PATTERNS, "--max-hours", args.minutes / 60
                result = nago_json("auto", *flags, "--output", Path(scratch, speaker), on_cpu_time=True)
            own = {key: result[key] for key in KEPT} | {"seconds": children_seconds() - started}
            found = recorded("speakers_auto").get("speakers", {}) | {speaker: own}
            record("speakers_auto", {"minutes": args.minutes, "speakers": found})
