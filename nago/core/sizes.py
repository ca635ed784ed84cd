"""The size of one input: a side for squares, and otherwise (height, width). A height of 1 makes it a signal."""

import math
from typing import Any

from nago.core import values
from nago.core.errors import ConfigError, show

Shape = tuple[int, ...]
"""That of one input: (channels, height, width), or for a signal (channels, length)."""
MAX_IMAGE_SIZE = 4_096
MAX_LENGTH = 2**20
Sides = tuple[int, int]
Size = int | Sides


def checked(name: str, value: object) -> Size:
    """From a side, a pair, or text such as `16x48`. Equal sides become one number."""
    listed = values.items(value, ",xX\N{MULTIPLICATION SIGN}")
    if len(listed) == 1:
        return values.integer(name, listed[0], 1, MAX_IMAGE_SIZE)
    if len(listed) != 2:
        raise ConfigError(f"{name} must be a side such as 32, or HEIGHTxWIDTH such as 16x48, but is {show(value)}.")
    height = values.integer(f"The height in {name}", listed[0], 1, MAX_IMAGE_SIZE)
    width = values.integer(f"The width in {name}", listed[1], 1, MAX_LENGTH if height == 1 else MAX_IMAGE_SIZE)
    return of(height, width)


def of(height: int, width: int) -> Size:
    return height if height == width else (height, width)


def sides(size: Size) -> Sides:
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def area(size: Size) -> int:
    return math.prod(sides(size))


def side(size: Size) -> int:
    """That of a square with as many pixels."""
    return math.isqrt(area(size))


def is_signal(size: Size) -> bool:
    height, width = sides(size)
    return height == 1 < width


def input_shape(channels: int, size: Size) -> tuple[int, ...]:
    """What a model takes: (channels, height, width), or for a signal (channels, length)."""
    return (channels, sides(size)[1]) if is_signal(size) else (channels, *sides(size))


def of_shape(shape: Any) -> Size:
    """The inverse of `input_shape`."""
    return of(1, shape[1]) if len(shape) == 2 else of(shape[1], shape[2])


def flag(size: Size) -> str:
    """As --image-size takes it."""
    return str(size) if isinstance(size, int) else f"{size[0]}x{size[1]}"


def text(size: Size) -> str:
    return f"length {sides(size)[1]:,}" if is_signal(size) else f"{flag(size)} px"
