"""Read an array that is given to `predict` as rows of what a run trained on."""

from dataclasses import dataclass

import numpy as np

from nago import sizes
from nago.data import array_inputs
from nago.errors import ConfigError
from nago.settings.training import LAYOUTS


@dataclass(frozen=True)
class Rows:
    """The network takes inputs of this `shape`. `trained_as` is the layout of its training arrays, if it had any."""

    shape: tuple[int, ...]
    trained_as: str | None

    def _misfit(self, layout: str, shape: tuple[int, ...]) -> tuple[bool, bool] | None:
        """Whether the rows must be resized, and whether grey must become colour. None if they cannot serve."""
        axes = dict(zip(layout, shape, strict=True))
        is_signal = len(self.shape) == 2
        sides = axes.get("h", 1), axes.get("w", axes.get("l"))
        is_resized = sides != sizes.sides(sizes.of_shape(self.shape))
        is_grey = axes.get("c", 1) != self.shape[0]
        if is_grey and (axes.get("c", 1), self.shape[0], is_signal) != (1, 3, False):
            return None
        return None if (is_resized and (is_signal or 1 in sides)) else (is_resized, is_grey)

    def of(self, name: str, array: np.ndarray, given: str | None) -> np.ndarray:
        """A view as (count, height, width, channels), by the layout that is `given` or that fits best.

        An array that fits without its first axis is one row. Where several fit alike, that of training decides.
        """
        misfits = {
            (layout, is_one): misfit
            for layout in ([given] if given else LAYOUTS)
            for is_one in (False, True)
            if len(layout) == array.ndim + is_one
            and (misfit := self._misfit(layout, (1,) * is_one + array.shape)) is not None
        }
        if not misfits:
            raise ConfigError(f"{name} has the shape {array.shape}, but the network takes rows of {self.shape}.")
        best = [reading for reading, misfit in misfits.items() if misfit == min(misfits.values())]
        best = [reading for reading in best if reading[0] == self.trained_as] or best
        views = [array_inputs.channels_last(name, array[None] if is_one else array, layout) for layout, is_one in best]
        if len({_order(view) for view in views}) > 1:
            raise ConfigError(
                f"{name} has the shape {array.shape}, which could be read as "
                f"{' or '.join(layout for layout, _ in best)}. Give --layout, or layout= in Python."
            )
        return views[0]


def _order(view: np.ndarray) -> tuple[tuple[int, int], ...]:
    """What two views of one array share if they hold the same."""
    return tuple((length, stride * (length > 1)) for length, stride in zip(view.shape, view.strides, strict=True))
