"""A detached search on three nodes, while one is cut off and returns and the controller restarts; and an idle driver.

slurm: a submit limit applies too, and each driver has one minute. dask: over TLS. idle: what a driver costs while its
trials sleep, on each engine. See nodes.py for what the machine needs.
"""

import argparse
import contextlib
import json
import os
import re
import shutil
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import ConfigSpace
import faults
import nodes
import psutil

import nago

TRIALS, TRIAL_SECONDS, SUBMIT_LIMIT = 48, 10, 5
SETTLING_SECONDS, IDLE_SECONDS = 90, 180


def _start(folder: Path, settings: dict[str, Any]) -> None:
    def task(config: dict[str, float], budget: int, seed: int) -> dict[str, Any]:
        for word in "start", "end":
            time.sleep(TRIAL_SECONDS * (word == "end"))
            with (folder / "calls").open("a") as file:
                file.write(f"{word} {seed} {os.getpid()}\n")
        return {"error": config["x"], "seed": seed, "network": os.readlink("/proc/self/ns/net")}

    space = ConfigSpace.ConfigurationSpace({"x": (0.0, 1.0)})
    nago.search(
        space=space,
        task=task,
        method="bohb",
        budgets=[1],
        trials=TRIALS,
        output=folder / "study",
        detach=True,
        **settings,
    )


def troubled(engine: str, folder: Path) -> dict[str, Any]:
    cluster: Any = nodes.SlurmNodes(folder, SUBMIT_LIMIT) if engine == "slurm" else nodes.DaskNodes(folder)
    own = {"parallel": SUBMIT_LIMIT, "driver_sbatch": "time=1"} if engine == "slurm" else cluster.settings
    started = time.monotonic()
    _start(folder, {"engine": engine, **own})
    output = folder / "study"
    seen: dict[int, nago.Trial] = {}
    said: set[str] = set()

    def has_done(count: int) -> bool:
        study = nago.load_study(output)
        seen.update({trial.id: trial for trial in study.trials if trial.state == "done" and trial.id not in seen})
        said.update(study.summary()["waiting"])
        return len(seen) >= count

    nodes.wait_for(lambda: has_done(6), 600)
    time.sleep(TRIAL_SECONDS / 2)
    cluster.plug("n2", is_in=False)
    time.sleep(45)
    node_was_down = "down" in nodes.run("sinfo -h -n n2 -o %t") if engine == "slurm" else None
    cluster.plug("n2", is_in=True)
    nodes.wait_for(lambda: has_done(24), 600)
    cluster.controller.terminate()
    cluster.controller.wait()
    time.sleep(30)
    cluster.start_controller()
    nodes.wait_for(lambda: has_done(TRIALS), 900)
    nodes.wait_for(lambda: nago.load_study(output).summary()["driver"] is None)

    log = (output / "jobs" / "driver.log").read_text()
    calls = [line.split() for line in (folder / "calls").read_text().splitlines()]
    return faults.audit(output, calls, seen, TRIALS) | {
        "seconds": time.monotonic() - started,
        "nodes_used": len({trial.metrics["network"] for trial in seen.values()}),
        "slurm_marked_the_node_down": node_was_down,
        "drivers": log.count("The driver runs as"),
        "passed_on_to_a_new_job": log.count("Passing on to"),
        "passed_on_by_requeuing": log.count("So this job is requeued"),
        "jobs_started_again": log.count("was lost, and starts again"),
        "status_said": sorted(re.sub(r"\s+", " ", reason) for reason in said),
    }


def _seconds_used(driver: psutil.Process) -> float:
    """With the commands that it has called, and on the local engine its launcher."""
    return sum(sum(process.cpu_times()[:4]) for process in (driver, *driver.children()))


def idle(folder: Path) -> dict[str, Any]:
    nodes.SlurmNodes(folder, SUBMIT_LIMIT)
    (folder / "bin").mkdir()
    for name in "squeue", "sbatch", "scancel", "scontrol", "sacct", "sinfo":
        (folder / "bin" / name).write_text(f'#!/bin/sh\necho >> {folder}/asked\nexec {shutil.which(name)} "$@"\n')
        (folder / "bin" / name).chmod(0o755)
    environment = os.environ | {"PATH": f"{folder}/bin:{os.environ['PATH']}"}
    with faults.dask_cluster() as dask, contextlib.ExitStack() as stack:
        drivers = {}
        for engine in "local", "slurm", "dask":
            settings = {"engine": engine, "output": str(folder / engine), "trials": 2, "parallel": 2}
            settings |= {"address": dask.scheduler_address} if engine == "dask" else {}
            drivers[engine] = psutil.Popen(
                [sys.executable, "-c", faults.IDLE_DRIVER, json.dumps(settings)], env=environment
            )
            stack.callback(drivers[engine].kill)
        time.sleep(SETTLING_SECONDS)
        before = {engine: _seconds_used(driver) for engine, driver in drivers.items()}
        asked = (folder / "asked").stat().st_size
        time.sleep(IDLE_SECONDS)
        assert all(driver.poll() is None for driver in drivers.values())
        return {
            "percent_of_a_core": {
                engine: 100 * (_seconds_used(driver) - before[engine]) / IDLE_SECONDS
                for engine, driver in drivers.items()
            },
            "slurm_calls_a_minute": 60 * ((folder / "asked").stat().st_size - asked) / IDLE_SECONDS,
        }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=["slurm", "dask", "idle"])
    step = parser.parse_args().step
    nodes.enter_namespaces()
    scratch = Path(tempfile.mkdtemp(prefix="nago-cluster-"))
    print(f"The logs are in {scratch}.", file=sys.stderr)
    result = idle(scratch) if step == "idle" else troubled(step, scratch)

    from common import record

    record(f"cluster_{step}", result)
