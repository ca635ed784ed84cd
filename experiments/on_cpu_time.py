"""Run a `nago` command with --json on a clock that counts CPU time, and add to its result what that was `spent` on.

Every 20 ms the stack is looked at. The time goes to its innermost function that PARTS name.
"""

import contextlib
import io
import json
import os
import runpy
import signal
import sys
import time
from collections import Counter
from types import FrameType

PARTS = {
    "training": ["train/loop.py train", "train/probe.py fit_head"],
    "scoring": ["train/loop.py outputs_for", "train/loop.py scores_of", "study/trunks.py probe"],
    "maps": ["train/maps.py _computed"],
    "data": ["data/cache.py decoded", "data/cache.py surveyed", "data/loader.py load_as", "train/spec.py whole"],
    "imports": ["<frozen importlib._bootstrap> _find_and_load"],
    "building": ["kernels/native.py load", "models/weights.py network", "models/trunk.py measured_trunk"],
    "export": ["models/exporter.py checked_graph", "inference/export.py exported", "inference/export.py write_export"],
    "timing": ["inference/latency.py measure_latency"],
    "storing": ["train/storage.py save", "train/storage.py finish"],
}
_PART_OF = {function: part for part, functions in PARTS.items() for function in functions}
spent: Counter[str] = Counter()


def clock() -> float:
    return time.process_time() + sum(os.times()[2:4])


def note(_: int, frame: FrameType | None) -> None:
    part = None
    while frame and not part:
        part = _PART_OF.get(f"{'/'.join(frame.f_code.co_filename.split(os.sep)[-2:])} {frame.f_code.co_name}")
        frame = frame.f_back
    spent[part or "other"] += clock() - spent.total()


if __name__ == "__main__":
    time.monotonic = time.perf_counter = clock
    signal.signal(signal.SIGPROF, note)
    signal.setitimer(signal.ITIMER_PROF, 0.02, 0.02)
    sys.path.pop(0)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            runpy.run_module("nago", run_name="__main__")
        except SystemExit as ending:
            if ending.code:
                raise
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
    print(json.dumps(json.loads(printed.getvalue()) | {"spent": dict(spent.most_common())}))
