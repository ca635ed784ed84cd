"""Run a search on a real engine while things go wrong, and check that no finished trial is lost or repeated.

Faults come at random moments: workers and the driver are killed, trials hang, the disk fills up, and Slurm jobs are
cancelled, signalled and requeued. A full disk is a real one if `--small-disk` names a folder on a file system of a few
MiB; otherwise a trial raises its error. Only processes of this run are killed. Slurm needs a running cluster.
"""

import argparse
import contextlib
import functools
import json
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import psutil

import nago

PARALLEL = {"local": 4, "dask": 2, "slurm": 2}
FAULTS = {
    "local": ["trial killed", "launcher killed", "driver killed", "hang", "full disk"],
    "dask": ["trial killed", "worker killed", "driver killed", "hang", "full disk"],
    "slurm": ["trial killed", "cancelled", "driver killed", "requeued", "signalled", "hang", "full disk"],
}
DRIVER = """
import errno, json, os, sys, time, ConfigSpace, nago
notes, settings = sys.argv[1], json.loads(sys.argv[2])

def task(config, budget, seed):
    def note(word):
        with open(f"{notes}/calls", "a") as file:
            file.write(f"{word} {seed} {os.getpid()}\\n")

    def meets(fault):
        try:
            os.unlink(f"{notes}/{fault}")
        except FileNotFoundError:
            return False
        return True

    note("start")
    if meets("full disk"):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    time.sleep(600 if meets("hang") else settings["trial_timeout"] / 10)
    note("end")
    return {"error": config["x"], "seed": seed, "process": os.getpid()}

space = ConfigSpace.ConfigurationSpace({"x": (0.0, 1.0)})
nago.search(space=space, task=task, method="bohb", budgets=[1, 2, 4], **settings)
"""
IDLE_DRIVER = """
import json, sys, time, ConfigSpace, nago
space = ConfigSpace.ConfigurationSpace({"x": (0.0, 1.0)})
nago.search(space=space, task=lambda *_: time.sleep(3600), method="bohb", **json.loads(sys.argv[1]))
"""


@contextlib.contextmanager
def dask_cluster(**options: Any) -> Iterator[Any]:
    """A scheduler and two worker processes on 127.0.0.1. A worker that dies is started again."""
    import dask
    import distributed

    quiet = {f"distributed.{part}.http.routes": [] for part in ("scheduler", "worker")}
    loopback = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": None}
    loopback |= {"scheduler_kwargs": {"dashboard_address": "127.0.0.1:0", "dashboard": False}}
    with (
        dask.config.set(quiet),
        distributed.LocalCluster(**{"n_workers": 2, "threads_per_worker": 1} | loopback | options) as cluster,
    ):
        yield cluster


class Trouble:
    def __init__(self, notes: Path, settings: dict[str, Any], seed: int, cluster: Any, small_disk: Path | None) -> None:
        self.notes, self.settings, self.rng = notes, settings, random.Random(seed)
        self.cluster, self.small_disk = cluster, small_disk
        self.driver = self.start()

    def start(self) -> subprocess.Popen[bytes]:
        command = [sys.executable, "-c", DRIVER, str(self.notes), json.dumps(self.settings)]
        with (self.notes / "driver.log").open("ab") as log:
            return subprocess.Popen(command, stderr=log)

    def calls(self) -> list[list[str]]:
        return [line.split() for line in (self.notes / "calls").read_text().splitlines()]

    def live(self) -> list[psutil.Process]:
        """The processes of trials that have started and not ended."""
        found = []
        for id in {id for word, _, id in self.calls()[-20:] if word == "start"} - {
            id for w, _, id in self.calls() if w == "end"
        }:
            with contextlib.suppress(psutil.Error):
                if "nago.engines.launcher" in (process := psutil.Process(int(id))).cmdline():
                    found.append(process)
        return found

    def await_a_trial(self) -> psutil.Process:
        """It starts the driver again whenever that has stopped, as a user would."""
        deadline = time.monotonic() + 300
        while not (found := self.live()) or self.driver.poll() is not None:
            assert time.monotonic() < deadline, (self.notes / "driver.log").read_text()[-2000:]
            self.driver = self.driver if self.driver.poll() is None else self.start()
            time.sleep(0.02)
        return self.rng.choice(found)

    def strike(self, fault: str) -> None:
        trial = self.await_a_trial()
        if fault == "full disk" and self.small_disk:
            with contextlib.suppress(OSError), (self.small_disk / "filler").open("wb", buffering=0) as filler:
                while filler.write(bytes(4096)):
                    pass
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.driver.wait(self.settings["trial_timeout"])
            (self.small_disk / "filler").unlink(missing_ok=True)
        elif fault in ("hang", "full disk"):
            (self.notes / fault).touch()
            while (self.notes / fault).exists():
                self.await_a_trial()
                time.sleep(0.02)
        elif fault == "driver killed":
            time.sleep(self.rng.uniform(0, self.settings["trial_timeout"] / 5))
            self.driver.kill()
            self.driver.wait()
        elif fault in ("cancelled", "signalled", "requeued"):
            job = trial.environ()["SLURM_JOB_ID"]
            command = {"cancelled": ["scancel"], "signalled": ["scancel", "--full", "--signal=USR2"]}.get(fault)
            subprocess.run([*(command or ["scontrol", "requeue"]), job], check=True)
            deadline = time.monotonic() + 60  # Slurm would hold a requeued job for two minutes.
            while fault == "requeued" and time.monotonic() < deadline and not _released(job):
                time.sleep(0.5)
        else:
            victim = trial if fault == "trial killed" else trial.parent()
            (victim.parent() if fault == "worker killed" else victim).send_signal(signal.SIGKILL)
        time.sleep(self.rng.uniform(0.05, self.settings["trial_timeout"] / 10))


def _released(job: str) -> bool:
    state = subprocess.run(["squeue", "-h", "-j", job, "-o", "%T"], capture_output=True, text=True).stdout.strip()
    if state == "PENDING":
        subprocess.run(["scontrol", "update", f"JobId={job}", "StartTime=now"], capture_output=True)
    return state != "COMPLETING"


def run(engine: str, count: int, seed: int = 0, small_disk: Path | None = None) -> dict[str, Any]:
    """`lost`, `repeated` and `counted_twice` must be 0."""
    with contextlib.ExitStack() as stack:
        notes = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        output = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=small_disk))) / "study"
        cluster = stack.enter_context(dask_cluster()) if engine == "dask" else None
        settings = {
            "engine": engine,
            "parallel": PARALLEL[engine],
            "output": str(output),
            "trials": 10**6,
            "retries": 20,
        }
        settings |= {"trial_timeout": 4 if engine == "local" else 8} | (
            {"address": cluster.scheduler_address} if cluster else {}
        )
        settings |= {"poll_interval": 5} if engine == "slurm" else {}
        (notes / "calls").touch()
        trouble, struck, seen = Trouble(notes, settings, seed, cluster, small_disk), Counter[str](), {}
        stack.callback(lambda: trouble.driver.kill())
        while struck.total() < count:
            for fault in trouble.rng.sample(FAULTS[engine], len(FAULTS[engine]))[: count - struck.total()]:
                with contextlib.suppress(psutil.NoSuchProcess, subprocess.CalledProcessError):  # It had just ended.
                    trouble.strike(fault)
                    struck[fault] += 1
                seen |= {t.id: t for t in nago.load_study(output).trials if t.state == "done" and t.id not in seen}
        trouble.driver.kill(), trouble.driver.wait()
        settings["trials"] = len(nago.load_study(output).trials) + 2
        status = trouble.start().wait(600)
        return {"faults": dict(struck), "ended": status == 0, "processes_left": len(trouble.live())} | audit(
            output, trouble.calls(), seen, settings["trials"]
        )


def audit(output: Path, calls: list[list[str]], seen: dict[int, nago.Trial], wanted: int) -> dict[str, Any]:
    """Hold a study against the `calls` that its task noted, and the finished trials that were `seen` on the way."""
    trials = nago.load_study(output).trials
    events = (output / "trials.jsonl").read_text().splitlines()
    ends = Counter(json.loads(line)["id"] for line in events if '"state": "running"' not in line)
    returns = Counter(seed for word, seed, _ in calls if word == "end")
    return {
        "trials": dict(Counter(str(trial.state) for trial in trials)),
        "missing": wanted - len(trials),
        "lost": sum(trials[id] != trial for id, trial in seen.items()),
        "repeated": sum(times - 1 for times in returns.values()),
        "counted_twice": sum(times - 1 for times in ends.values()),
        "mixed_up": sum(trial.metrics.get("seed") != trial.seed for trial in trials),
    }


def added(results: list[dict[str, Any]]) -> dict[str, Any]:
    """The sums over several searches. `ended` then counts them."""
    return {
        key: dict(sum((Counter(one[key]) for one in results), Counter()))
        if isinstance(first, dict)
        else sum(one[key] for one in results)
        for key, first in results[0].items()
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=list(FAULTS))
    parser.add_argument("--count", type=int, default=100, help="The faults of each search.")
    parser.add_argument("--searches", type=int, default=1, help="How many run at once, each with its own seed.")
    parser.add_argument("--small-disk", type=Path, help="It has a file system for each search: 0, 1 and so on.")
    args = parser.parse_args()
    disks = [args.small_disk and args.small_disk / str(seed) for seed in range(args.searches)]
    with ProcessPoolExecutor(args.searches) as pool:
        found = list(pool.map(functools.partial(run, args.engine, args.count), range(args.searches), disks))

    from common import record

    summary = {"searches": args.searches} | added(found) | {"the_disk_really_filled": bool(args.small_disk)}
    record(f"faults_{args.engine}", summary)
