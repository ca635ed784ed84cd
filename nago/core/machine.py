"""This process's share of its machine: its rank among others, its cores, and the memory that it may still take."""

import contextlib
import os
import platform
from collections.abc import Iterator
from pathlib import Path

import psutil

from nago.core.errors import ConfigError, printable

CORES = "NAGO_CORES"
"""An engine tells each of its jobs by this variable how many cores are its own."""
_MEMBERSHIP, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_PROCESSORS = Path("/proc/cpuinfo")
_MOST_WORKERS = 32


def _number(name: str, default: int) -> int:
    return int(os.environ.get(name, default)) if "TORCHELASTIC_RUN_ID" in os.environ else default


def rank_count(local: bool = False) -> int:
    return _number("LOCAL_WORLD_SIZE" if local else "WORLD_SIZE", 1)


def rank(local: bool = False) -> int:
    return _number("LOCAL_RANK" if local else "RANK", 0)


def cores() -> int:
    """This process's share of the cores that it may use."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, int(os.environ.get(CORES) or allowed) // rank_count(local=True))


def processor() -> str:
    """Its model, as Linux names it, or else its kind."""
    lines = _PROCESSORS.read_text().splitlines() if _PROCESSORS.exists() else []
    models = (line.partition(":")[2].strip() for line in lines if line.startswith(("model name", "Model")))
    return next(models, platform.processor() or platform.machine())


def _job_limits() -> Iterator[int]:
    """Those of this process's control groups, of either version, and of its Slurm job."""
    lines = _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else []
    for _, controllers, group in (line.split(":", 2) for line in lines):
        if not controllers or "memory" in controllers.split(","):
            own = Path(group.lstrip("/"))
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            for folder in own, *own.parents:
                with contextlib.suppress(OSError, ValueError):  # No limit reads "max".
                    yield int((_GROUPS / controllers / folder / name).read_text())
    if (mib := os.environ.get("SLURM_MEM_PER_NODE", "")).isdigit() and int(mib):  # 0 stands for the whole node.
        yield int(mib) * 2**20


def free_bytes() -> int:
    """Within the machine's memory, the limit of the job or container, and that of `ulimit -v`."""
    process = psutil.Process()
    used = process.memory_info()
    own = used.rss - getattr(used, "shared", 0)  # Mapped files give way when memory is short.
    free = [psutil.virtual_memory().available, *(limit - own for limit in _job_limits())]
    if hasattr(process, "rlimit") and (limit := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
        free.append(limit - used.vms)
    return max(0, int(min(free)))


def refuse_beyond(needed: int, what: str, remedy: str) -> None:
    """Linux kills a process that takes too much, and raises no error to react to."""
    if needed > (free := free_bytes()):
        raise ConfigError(
            printable(
                f"{what} would take {needed / 2**30:.2f} GiB of memory, and {free / 2**30:.2f} are free. {remedy}"
            )
        )


def usable_cores() -> int:
    """For threads that decode. More than these only wait for each other."""
    return min(_MOST_WORKERS, cores())
