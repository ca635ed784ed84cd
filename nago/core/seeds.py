"""Separate random streams from one seed, the same in every process."""

import hashlib

import numpy as np


def derive(seed: int, *purpose: str | int) -> int:
    """A 31-bit seed for one purpose, such as `derive(seed, "order", epoch)`. Every library accepts that size."""
    digest = hashlib.sha256("/".join(map(str, (seed, *purpose))).encode()).digest()
    return int.from_bytes(digest[:4], "big") >> 1


def stream(seed: int, *purpose: str | int) -> np.random.Generator:
    return np.random.default_rng(derive(seed, *purpose))
