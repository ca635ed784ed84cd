"""The size that a folder's images train at, unless the user gives one. Only their headers are read."""

import contextlib
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import numpy as np
from PIL import Image

from nago import caching, files, sizes
from nago.data import cache
from nago.data.dataset import SMALL_IMAGE
from nago.data.images import is_deep_grey, open_image, upright_size
from nago.data.listing import VERSION, Listing, store_if_possible
from nago.sizes import Size

PHOTO_SIZE = 224
LONG_PHOTO = 1.8
"""Images that are longer than this keep their proportions. Others are stretched to a square."""
_SQUARES = (8, 16, 24, 32, 48, 64, 96, 128, 160, 192, PHOTO_SIZE)
_SAMPLED = 512
_Found = TypeVar("_Found")


def _headers(listing: Listing, read: Callable[[Image.Image], _Found]) -> Iterator[_Found]:
    for name in listing.names:
        with contextlib.suppress(Exception), open_image(listing.file(name)) as image:  # Decoding names these.
            yield read(image)


def _sides(listing: Listing) -> Iterator[tuple[int, int]]:
    def sides(image: Image.Image) -> tuple[int, int]:
        is_plain = listing.is_strict or image.width == image.height
        return (image.size if is_plain else upright_size(image, strict=False))[::-1]

    return _headers(listing, sides)


def are_deep(listing: Listing) -> bool:
    """Whether all files are grey with 16 bits or more, and so keep their values."""
    found = _headers(listing, is_deep_grey)
    return listing.version > 1 and next(found, False) and all(found)


def _in_proportion(height: float, width: float) -> Size:
    scale = min(1, PHOTO_SIZE / math.sqrt(height * width), sizes.MAX_IMAGE_SIZE / max(height, width))
    return sizes.of(max(1, round(scale * height)), max(1, round(scale * width)))


def near_their_own(listing: Listing) -> Size:
    """The images' own size if they have one, and otherwise one just below their median.

    It is at most a photograph's.
    """
    found = np.array(list(_sides(listing.sample(_SAMPLED)))).reshape(-1, 2)
    if not len(found):
        return PHOTO_SIZE
    height, width = np.median(found, axis=0).tolist()
    is_own = (found == found[0]).all() and height * width <= PHOTO_SIZE**2
    if is_own or max(height, width) > LONG_PHOTO * min(height, width):
        return _in_proportion(height, width)
    side = math.sqrt(height * width)
    return max((square for square in _SQUARES if square <= side), default=round(side))


def _size_of_all(height: int, width: int, version: int) -> Size:
    if version == 1:
        return min(height, width) if max(height, width) <= SMALL_IMAGE else PHOTO_SIZE
    if height * width <= SMALL_IMAGE**2:
        return sizes.of(height, width)
    return PHOTO_SIZE if max(height, width) <= LONG_PHOTO * min(height, width) else _in_proportion(height, width)


def as_published(listing: Listing, write: bool) -> Size:
    """For published sets and stored work: 224, unless all images are alike, and are small or long."""
    found = _sides(listing)
    if (first := next(found, None)) is None or (size := _size_of_all(*first, listing.version)) == PHOTO_SIZE:
        return PHOTO_SIZE
    if caching.is_sound(note := Path(f"{cache.stem_of(listing)}-size.json")):
        return sizes.checked("image_size", files.unstamp(files.read_json(note), "cache", VERSION, note)["image_size"])
    size = size if all(other == first for other in found) else PHOTO_SIZE
    if write:
        store_if_possible(note, files.stamp("cache", VERSION) | {"image_size": size})
    return size
