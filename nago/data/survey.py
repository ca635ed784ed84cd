"""What each file of a listing holds, whatever size it trains at: checksums, copies, and what decoding loses."""

import hashlib
import logging
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import numpy as np

from nago.data import images
from nago.data.dataset import is_photo_size, usable_cores
from nago.data.listing import Listing
from nago.data.names import listed
from nago.data.split import checksum
from nago.errors import printable
from nago.sizes import Size

FACTS = np.dtype([("file", "u8"), ("pixels", "u8"), ("aspect", "f4"), ("is_deep", "?"), ("has_frames", "?")])
"""The checksums of a file's bytes and of its whole decoded image, and its long side over its short one. 0 if broken."""
LONG_PHOTO = 1.8
"""Evaluation sees less than half of a photograph that is longer than this."""
_CHUNK = 16
_SAMPLED = 32
Result = TypeVar("Result")
log = logging.getLogger(__name__)


def decoding(listing: Listing, read: Callable[[images.File], Result]) -> Iterator[Result | str]:
    """What `read` gives for each file, or why it is broken. Threads decode in rounds, and so never run far ahead."""

    def attempt(name: str) -> Result | str:
        try:
            return read(listing.file(name))
        except MemoryError:
            raise
        except Exception as error:  # Pillow's decoders raise many kinds.
            return images.why_broken(error)

    with ThreadPoolExecutor(cores := usable_cores()) as pool:
        for start in range(0, len(listing), step := 4 * cores * _CHUNK):
            chunks = [listing.names[at : at + _CHUNK] for at in range(start, start + step, _CHUNK)]
            for results in pool.map(lambda names: list(map(attempt, names)), chunks):
                yield from results


def _examine(path: images.File, strict: bool) -> tuple[int, int, float, bool, bool]:
    with images.open_image(path) as image:
        is_deep = images.is_deep(image)
        shown = images.shown(image, strict)
        exact = image if images.is_deep_grey(image) else shown
        pixels = checksum(str(shown.size).encode() + exact.tobytes())
        has_frames = images.has_frames(image)
    with images.open_bytes(path) as file:
        content = checksum(hashlib.file_digest(file, "sha256").digest())
    return content, pixels, max(shown.size) / min(shown.size), is_deep, has_frames


def survey(listing: Listing, on_file: Callable[[], object] | None = None) -> tuple[np.ndarray, dict[Path, str]]:
    """Decode every file in full. Gives their FACTS, and why each broken one is."""
    facts = np.zeros(len(listing), FACTS)
    broken = {}
    for row, result in enumerate(decoding(listing, lambda path: _examine(path, listing.is_strict))):
        if isinstance(result, str):
            broken[listing.folder / listing.names[row]] = result
        else:
            facts[row] = result
        if on_file:
            on_file()
    return facts, broken


def warn_of_losses(listing: Listing, image_size: Size, keeps_depth: bool) -> None:
    """Say what the network will not see of the images. A listing that was not surveyed is judged by a sample."""
    among = f"the {len(listing):,}"
    if listing.facts is None:
        sample = listing.sample(_SAMPLED)
        listing = replace(sample, facts=survey(sample)[0])
        among = f"a sample of {len(listing)}"
    assert listing.facts is not None
    aspects = listing.facts["aspect"]
    if not aspects.any():
        return
    is_small = keeps_depth or not is_photo_size(image_size)
    cropped = (
        f"are not square, and {'they are' if is_small else 'in evaluation they are'} cropped to the centre square, "
        f"which loses up to {1 - 1 / aspects.max():.0%} of an image. If their edges matter, give --image-size HxW"
    )
    deep = (
        "have more than 8 bits a channel, and are scaled to 256 levels from the full range of their type, so faint "
        "differences are lost: 12 bits in a 16-bit file keep 17 grey levels. "
        "To lose nothing, make all files grey and deep, or give arrays"
    )
    frames = "have several frames or pages, and only the first is used. Save each one that matters as a file"
    for marks, loss in (
        ((aspects > (1 if is_small else LONG_PHOTO)) & isinstance(image_size, int), cropped),
        (listing.facts["is_deep"] & (not keeps_depth), deep),
        (listing.facts["has_frames"], frames),
    ):
        if marks.any():
            example = listed([listing.names[int(marks.argmax())]])
            log.warning(printable(f"{marks.sum():,} of {among} images in {listing.folder}, such as {example}, {loss}."))
