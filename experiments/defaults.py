"""What `auto` does with no flags but its time and a limit, on data of a user's own.

signs, photos: `auto` for six minutes at 37 MFLOPs, on one core and with an empty cache, on the class folders in DATA.
demo: the command of `make demo`, with an empty cache, on idle cores and on cores that a busy loop each halves.
Finished runs are not repeated.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from common import nago_json, record

import nago

AUTO = ["--limit", "flops=3.7e7", "--max-hours", 0.1]
DEMO = ["--dataset", "digits", "--max-hours", 0.04]


def auto(output: Path, *flags: object) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as cache:
        os.environ["NAGO_CACHE"] = cache
        found = nago_json("auto", *flags, "--output", output)
    trials = len(nago.load_study(output / "search").trials) if found["searched"] else 0
    return {key: found[key] for key in ("test_accuracy", "flops", "seconds", "augment", "mirror_test")} | {
        "trials": trials
    }


def on_one_core(args: argparse.Namespace) -> dict[str, Any]:
    os.sched_setaffinity(0, {args.core})
    flags = "--dataset", args.data, *AUTO
    return {"runs": [auto(args.output / f"{args.part}-{seed}", *flags, "--seed", seed) for seed in range(args.seeds)]}


def demo(args: argparse.Namespace) -> dict[str, Any]:
    result = {}
    for name, cores in ("idle", ()), ("halved", os.sched_getaffinity(0)):
        with contextlib.ExitStack() as stack, tempfile.TemporaryDirectory() as output:
            for core in cores:
                loop = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
                stack.callback(loop.kill)
                os.sched_setaffinity(loop.pid, {core})
            started = time.monotonic()
            result[name] = auto(Path(output), *DEMO) | {"wall_seconds": time.monotonic() - started}
    return result


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["signs", "photos", "demo"])
    parser.add_argument("data", nargs="?", type=Path, metavar="DATA")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--core", type=int, default=0)
    parser.add_argument("--output", type=Path, default=Path("runs/defaults"))
    args = parser.parse_args()
    record(f"defaults_{args.part}", (demo if args.part == "demo" else on_one_core)(args))
