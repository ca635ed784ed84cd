"""Read the inputs of arrays: images or signals in any layout, without copying or changing their values."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from nago import sizes, values
from nago.architecture.nodes import MAX_CHANNELS
from nago.errors import ConfigError
from nago.settings.training import LAYOUTS

_FEW_CHANNELS = 4
_CHUNK_VALUES = 2**22


def as_array(name: str, value: Any) -> np.ndarray:
    """From an array, a tensor or a list. A masked entry is missing, and is refused by its row."""
    rows = value if isinstance(value, list | tuple) else []
    masked = [row for row, entry in enumerate(rows) if np.ma.is_masked(entry)]
    if np.ma.is_masked(value):
        mask = np.atleast_1d(value.mask)
        masked = [int(np.unravel_index(mask.argmax(), mask.shape)[0])]
    if masked:
        raise ConfigError(f"{name}[{masked[0]}] is masked, so it is missing. Fill it in, or remove the row.")
    try:
        return np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{name} is no array of one shape and type: {error}") from error


def chunks(inputs: np.ndarray, share: float = 1) -> Iterator[tuple[int, np.ndarray]]:
    """Each run of rows, with the number of its first, so that a mapped array is never in memory at once.

    `share` makes them smaller, for work that takes several copies.
    """
    step = max(1, int(share * _CHUNK_VALUES) // inputs[0].size)
    return ((start, inputs[start : start + step]) for start in range(0, len(inputs), step))


def possible_layouts(shape: tuple[int, ...]) -> list[str]:
    return [layout for layout in LAYOUTS if len(layout) == len(shape)]


def find_layout(name: str, shape: tuple[int, ...], layout: str | None) -> str:
    """`layout`, or else the only likely one: with channels on the one short axis, or without them if it is square."""
    if layout is not None:
        return values.choice("layout", layout, LAYOUTS)
    possible = possible_layouts(shape)
    if not possible:
        raise ConfigError(
            f"{name} has the shape {shape}, but images and signals have 2 to 4 axes, with the rows first."
        )
    likely = [one for one in possible if "c" in one and shape[one.index("c")] <= _FEW_CHANNELS]
    if len(shape) == 2 or (len(shape) == 3 and shape[1] == shape[2] > _FEW_CHANNELS):
        likely = [one for one in possible if "c" not in one]
    if len(likely) != 1:
        raise ConfigError(
            f"{name} has the shape {shape}, which could be read as {' or '.join(possible)}: n counts the rows, c the "
            "channels, h and w an image's sides, and l a signal's length. Give --layout, or layout= in Python."
        )
    return likely[0]


def channels_last(name: str, inputs: np.ndarray, layout: str) -> np.ndarray:
    """A view of the shape (count, height, width, channels). Signals have a height of 1."""
    if inputs.dtype.kind not in "biuf":
        raise ConfigError(f"{name} must hold real numbers, and not {inputs.dtype}.")
    if inputs.ndim != len(layout) or not inputs.size:
        raise ConfigError(f"{name} has the shape {inputs.shape}, which does not hold inputs as {layout}.")
    view = np.moveaxis(inputs, layout.index("c"), -1) if "c" in layout else inputs[..., None]
    view = view[:, None] if "l" in layout else view
    if "l" in layout and view.shape[2] == 1:
        raise ConfigError(f"As {layout}, {name} of the shape {inputs.shape} has signals of length 1. Check the layout.")
    sizes.checked(f"{name}, read as {layout},", view.shape[1:3])
    values.integer(f"The channels of {name}, read as {layout},", view.shape[3], 1, MAX_CHANNELS)
    return view


def check_finite(name: str, inputs: np.ndarray) -> None:
    for start, chunk in chunks(inputs) if inputs.dtype.kind == "f" else ():
        if not (is_finite := np.isfinite(chunk)).all():
            place = np.unravel_index(is_finite.argmin(), chunk.shape)
            raise ConfigError(f"{name}[{start + place[0]}] holds {chunk[place]}. Fill it in, or remove the row.")


def as_eight_bits(images: np.ndarray) -> np.ndarray | None:
    """The uint8 images that give these floats when divided by 255, as torchvision's ToTensor does. Or else None."""
    if images.dtype.kind != "f":
        return None
    parts = []
    for _, chunk in chunks(images):
        parts.append((chunk.clip(0, 1).astype(np.float32) * 255).round().astype(np.uint8))
        if not np.allclose((parts[-1] / 255).astype(chunk.dtype), chunk, rtol=2e-7, atol=0):
            return None
    return np.concatenate(parts)
