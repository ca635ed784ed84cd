"""This process's place among those that share its machine or its network. It is read from the environment."""

import os

CORES = "NAGO_CORES"
"""An engine tells each of its jobs by this variable how many cores are its own."""
SHARED_GPU = "NAGO_SHARED_GPU"
"""And by this one, which GPU lies behind the MPS service that it has started for them."""


def _number(name: str, default: int) -> int:
    return int(os.environ.get(name, default)) if "TORCHELASTIC_RUN_ID" in os.environ else default


def count(local: bool = False) -> int:
    return _number("LOCAL_WORLD_SIZE" if local else "WORLD_SIZE", 1)


def rank(local: bool = False) -> int:
    return _number("LOCAL_RANK" if local else "RANK", 0)


def cores() -> int:
    """This process's share of the cores that it may use."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, int(os.environ.get(CORES) or allowed) // count(local=True))
