"""The checks that several settings share."""

import math
import os
from collections.abc import Iterable
from functools import partial
from typing import Any

from nago import values
from nago.settings.schema import Check

MAX_EPOCHS = 1_000_000


def whole(low: int, high: float = math.inf) -> Check:
    return partial(values.integer, low=low, high=high)


def one_of(names: Iterable[str]) -> Check:
    return partial(values.choice, names=names)


def or_none(check: Check) -> Check:
    """For a limit, which "none" lifts. It is then infinite."""
    return lambda name, value: math.inf if value == math.inf or values.find(value, ["none"]) else check(name, value)


def entries(name: str, value: object) -> tuple[Any, ...]:
    """One entry or several. Text is not split at commas, since a path or a line of shell may hold them."""
    return (value,) if isinstance(value, str | os.PathLike) else tuple(values.items(value))


def names(name: str, value: object) -> tuple[Any, ...]:
    """One entry or several, each of which may be text with commas."""
    return tuple(part for entry in values.items(value) for part in values.items(entry))


def mapping(name: str, value: object) -> dict[str, Any]:
    return values.pairs(name, value or {})


epochs = whole(1, MAX_EPOCHS)
non_negative = partial(values.number, low=0)
