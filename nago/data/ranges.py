"""The range of the values that a network trained on, which new inputs are held to."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from nago.errors import ConfigError, printable

_MARGIN, _MOST_OUTSIDE = 0.25, 0.05
"""This share of the values may lie beyond the range by more than that share of its width."""
_NARROWER = 8
_DARKEST = 1.01 * _NARROWER / 255
"""However dark an 8-bit image is, only one that was divided by 255 twice is too narrow."""
_NEAR = 0.15


@dataclass(frozen=True)
class InputRange:
    """Of all channels together, with uint8 as 0..1. `spread` is that of the flattest inputs, from low to high."""

    low: float
    high: float
    mean: float
    std: float
    spread: float

    @classmethod
    def of(cls, inputs: np.ndarray) -> Self:
        """From some (count, height, width, channels)."""
        rows = inputs.reshape(len(inputs), -1) / (255.0 if inputs.dtype == np.uint8 else np.float64(1))
        spreads = np.ptp(rows, axis=1)
        spread = np.quantile(spreads[spreads > 0], 0.01) if spreads.any() else 0
        low, high, spread = (0, 1, _DARKEST) if inputs.dtype == np.uint8 else (rows.min(), rows.max(), spread)
        return cls(*map(float, (low, high, rows.mean(dtype=np.float64), rows.std(dtype=np.float64), spread)))

    @classmethod
    def estimated(cls, means: Sequence[float], stds: Sequence[float], is_eight_bit: bool) -> Self:
        """For a run that stored only each channel's mean and deviation."""
        mean, std = np.array(means), np.array(stds)
        low, high = (0, 1) if is_eight_bit else ((mean - 6 * std).min(), (mean + 6 * std).max())
        pooled = math.sqrt(np.square(std).mean() + mean.var())
        return cls(*map(float, (low, high, mean.mean(), pooled, _DARKEST if is_eight_bit else std.min() / 2)))

    def _is_standard(self) -> bool:
        return abs(self.mean) < 0.5 and 0.5 < self.std < 2 and self.low < 0

    def fault(self, chunks: Iterable[np.ndarray]) -> str | None:
        """How the values in `chunks`, which are taken together, are on another scale. A few outliers are not."""
        margin = _MARGIN * (self.high - self.low)
        low, high = math.inf, -math.inf
        count = outside = 0
        total = squares = 0.0
        for chunk in chunks:
            found = np.asarray(chunk, np.float64)
            low, high = min(low, found.min()), max(high, found.max())
            count += found.size
            outside += int(((found < self.low - margin) | (found > self.high + margin)).sum())
            total += found.sum()
            squares += np.square(found).sum()
        mean = total / count
        looks_standard = abs(mean) < _NEAR and abs(math.sqrt(max(0, squares / count - mean**2)) - 1) < _NEAR and low < 0
        is_narrow = 0 < high - low < self.spread / _NARROWER
        if outside > _MOST_OUTSIDE * count or is_narrow or (looks_standard and not self._is_standard()):
            return f"has values from {low:.4g} to {high:.4g}{', which look standardised' if looks_standard else ''}"
        return None

    def check(self, name: str, chunks: Iterable[np.ndarray], is_eight_bit: bool) -> None:
        """Raise ConfigError, with both ranges, if there is a `fault`."""
        if fault := self.fault(chunks):
            own = "0 to 1, or as uint8 0 to 255" if is_eight_bit else f"{self.low:.4g} to {self.high:.4g}"
            raise ConfigError(
                printable(f"{name} {fault}, but the network trained on values from {own}. ")
                + "Give them on that scale: it standardises them itself."
            )
