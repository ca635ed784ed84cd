"""The command of `make demo`, with an empty cache, on cores that a busy loop each halves."""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import nago_json, record

import nago

if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    with contextlib.ExitStack() as stack, tempfile.TemporaryDirectory() as scratch:
        for core in os.sched_getaffinity(0):
            loop = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(loop.kill)
            os.sched_setaffinity(loop.pid, {core})
        os.environ["NAGO_CACHE"] = str(Path(scratch, "cache"))
        started = time.monotonic()
        found = nago_json("auto", "--dataset", "digits", "--max-hours", 0.04, "--output", Path(scratch, "auto"))
        seconds = time.monotonic() - started
        trials = len(nago.load_study(Path(scratch, "auto", "search")).trials) if found["searched"] else 0
    record("demo", {"test_accuracy": found["test_accuracy"], "seconds": seconds, "trials": trials})
