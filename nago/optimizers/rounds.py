"""The schedule of `morph`: short trials that start from a parent's weights, and then one full trial from scratch."""

import itertools
from collections.abc import Iterator, Sequence

from nago.errors import ConfigError

STARTS = 2
"""The full trials before the first round."""
CHILDREN = 8
"""The edited networks of a round. Their parent has a short trial too, as the control."""


class Rounds:
    @staticmethod
    def budgets(epochs: int) -> list[int]:
        if epochs < 2:
            raise ConfigError("morph needs 2 or more epochs, as it tries edits in a quarter of them. Raise --epochs.")
        return [max(1, epochs // 4), epochs]

    @staticmethod
    def planned(budgets: Sequence[int]) -> Iterator[int]:
        """The endless budgets of trials that run one after another."""
        short, full = budgets[0], budgets[-1]
        return itertools.chain([full] * STARTS, itertools.cycle([short] * (1 + CHILDREN) + [full]))
