"""This process's place among those that torchrun started. It is read from the environment, without torch."""

import os


def _number(name: str, default: int) -> int:
    return int(os.environ.get(name, default)) if "TORCHELASTIC_RUN_ID" in os.environ else default


def count(local: bool = False) -> int:
    return _number("LOCAL_WORLD_SIZE" if local else "WORLD_SIZE", 1)


def rank(local: bool = False) -> int:
    return _number("LOCAL_RANK" if local else "RANK", 0)
