"""Run the whole of `nago auto` on one thread, with an empty cache and no flags but the hours and the limit.

DATA has train/<class>/ and test/<class>/, or is an .npz file. race_rivals.py measures what it is set against.
Its clock counts CPU time. Finished runs are not repeated.
"""

import argparse
import contextlib
import os
import tempfile
from pathlib import Path

from common import as_flags, children_seconds, files_by_class, first_images, linked, nago_json, record, recorded

KEPT = (
    "test_accuracy",
    "test_images",
    "family",
    "pretrained",
    "teacher",
    "flops",
    "epochs",
    "augment",
    "searched",
    "spent",
)

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name")
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--per-class", type=int)
    parser.add_argument("--minutes", type=float, default=15)
    parser.add_argument("--flops", default="3.7e7", help="Or none.")
    parser.add_argument("--bytes", help="Quantise the file, and limit its size.")
    parser.add_argument("--unlabelled", action="store_true", help="Give the other training images without labels.")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--runs", type=Path, help="Keep the outputs in this folder.")
    args = parser.parse_args()
    os.environ |= {"OMP_NUM_THREADS": "1", "NAGO_CORES": "1"}
    name = f"race_{args.name}"
    for seed in range(len(recorded(name).get("runs", [])), args.seeds):
        with contextlib.ExitStack() as stack:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            os.environ["NAGO_CACHE"] = str(scratch / "cache")
            data = args.data if args.data.is_file() else stack.enter_context(first_images(args.data, args.per_class))
            settings = {"dataset": data, "max_hours": args.minutes / 60, "limit": f"flops={args.flops}", "seed": seed}
            flags = ["--int8", f"--limit=bytes={args.bytes}"] if args.bytes else []
            if args.unlabelled:
                others = [file for own in files_by_class(args.data / "train") for file in own[args.per_class :]]
                settings["unlabelled"] = stack.enter_context(linked({"others": others}))
            started = children_seconds()
            output = (args.runs or scratch) / f"{name}-{seed}"
            result = nago_json("auto", *as_flags(settings), *flags, "--output", output, on_cpu_time=True)
            found = {key: result.get(key) for key in KEPT} | {"seconds": children_seconds() - started}
            found |= {"export": result["export"]} if args.bytes else {}
        record(name, {"minutes": args.minutes, "runs": [*recorded(name).get("runs", []), found]})
