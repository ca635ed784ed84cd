"""Signals of unequal lengths. Each is stretched to one length, as an image is to one size."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nago.core import machine
from nago.core.errors import ConfigError
from nago.data.arrays import as_array


def is_list(given: Any) -> bool:
    return isinstance(given, list | tuple) or (isinstance(given, np.ndarray) and given.dtype == object)


def is_ragged(given: Any) -> bool:
    """Whether it is a list of signals, each (length,) or (channels, length), whose lengths differ."""
    if not is_list(given) or not all(isinstance(row, np.ndarray | list) for row in given):
        return False
    shapes = {row.shape if isinstance(row, np.ndarray) else np.array(row, object).shape for row in given}
    return len(shapes) > 1 and {len(shape) for shape in shapes} <= {1, 2} and len({one[:-1] for one in shapes}) == 1


def checked_signals(name: str, rows: Sequence[Any]) -> list[np.ndarray]:
    """As (channels, length) each."""
    found = [np.atleast_2d(as_array(f"{name}[{index}]", row)) for index, row in enumerate(rows)]
    for index, row in enumerate(found):
        if row.dtype.kind not in "biuf" or not row.size or not np.isfinite(row).all():
            raise ConfigError(f"{name}[{index}] must hold finite numbers. Fill it in, or remove the row.")
    return found


def stretched(rows: Sequence[np.ndarray], length: int) -> np.ndarray:
    """(count, 1, length, channels), by linear interpolation."""
    shape = len(rows), 1, length, len(rows[0])
    machine.refuse_beyond(8 * int(np.prod(shape)), f"At the length {length:,}, the signals", "Cut the longest.")
    found = np.empty(shape)
    for index, row in enumerate(rows):
        for channel, levels in enumerate(row):
            found[index, 0, :, channel] = np.interp(np.linspace(0, len(levels) - 1, length), range(len(levels)), levels)
    return found
