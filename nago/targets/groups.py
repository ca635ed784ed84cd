"""Scores on inputs that come in groups, such as patients. Those of one group are not independent evidence."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nago.targets.base import Scores

FEWEST_GROUPS = 3
_DOUBT = 0.4
"""So much of a group is added in which all inputs fare alike. Without it, a rare bad group is too often missed."""


def effective_count(sizes: np.ndarray, totals: np.ndarray, variance: float) -> float:
    """How many independent inputs would leave as wide a 95% interval (Korn and Graubard, 1998). 0 for too few groups.

    The groups have these `sizes` and `totals` of a loss, whose `variance` over single inputs is given.
    """
    from scipy import stats

    if len(sizes) < FEWEST_GROUPS:
        return 0.0
    count, freedom = sizes.sum(), len(sizes) - 1
    equals = count**2 / np.square(sizes).sum()  # So many groups of one size would weigh the same.
    between = np.square(totals - sizes * totals.sum() / count).sum() / count**2 * equals / (equals - 1)
    share = (freedom * (between / variance if variance else 1 / equals) + _DOUBT / equals) / (freedom + _DOUBT)
    return float((stats.norm.ppf(0.975) / stats.t.ppf(0.975, freedom)) ** 2 / max(share, 1 / count))


def inputs_counted(metrics: Mapping[str, Any], split: str, inputs: float) -> float:
    """What an interval on the `split` "val" or "test", of so many `inputs`, rests on."""
    return float(metrics.get(f"{split}_effective_images", inputs))


@dataclass(frozen=True)
class GroupedScores:
    """`whole` are those of all inputs, of which `groups` has the number of each. `each` has a group's own figures."""

    whole: Scores
    groups: np.ndarray
    each: Mapping[str, Mapping[str, float]]

    @property
    def losses(self) -> np.ndarray:
        return self.whole.losses

    @property
    def rows(self) -> np.ndarray | None:
        return self.whole.rows

    def _counts(self) -> dict[str, Any]:
        errors = np.asarray(getattr(self.whole, "errors", self.losses), np.float64)
        sizes = np.bincount(self.groups)
        effective = effective_count(sizes, np.bincount(self.groups, errors), errors.var())
        return {"group_count": len(sizes), "effective_images": effective}

    def summary(self) -> dict[str, Any]:
        return self.whole.summary() | self._counts()

    def validation(self) -> dict[str, Any]:
        return self.whole.validation() | self._counts()

    def details(self, class_names: Sequence[str]) -> dict[str, Any]:
        return self.whole.details(class_names) | {"per_group": dict(self.each)}

    def mistakes(self, class_names: Sequence[str]) -> list[dict[str, Any]]:
        return self.whole.mistakes(class_names)

    def doubt(self, class_names: Sequence[str]) -> str | None:
        return self.whole.doubt(class_names)
