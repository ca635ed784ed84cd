"""What each file of a listing holds, whatever size it trains at: checksums, copies, and what decoding loses."""

import hashlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import numpy as np

from nago.data import images
from nago.data.dataset import usable_cores
from nago.data.keys import checksum, image_key
from nago.data.listing import Listing

FACTS = np.dtype([("file", "u8"), ("pixels", "u8"), ("deep_levels", "u2"), ("has_frames", "?")])
"""The checksum of a file's bytes and the key of its whole image, both 0 if it is broken.

For a file of more than 8 bits, `deep_levels` are those that it spans once it has 8, or if it is flat, reaches.
"""
_FEWEST_LEVELS = 65
"""14 bits in a file of 16 span one less."""
_CHUNK = 16
Result = TypeVar("Result")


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


def _examine(path: images.File, strict: bool) -> tuple[int, int, int, bool]:
    with images.open_image(path) as image:
        is_deep = images.is_deep(image)
        shown = images.shown(image, strict)
        exact = image if images.is_deep_grey(image) else shown
        pixels = image_key(*shown.size, exact.tobytes())
        has_frames = images.has_frames(image)
    with images.open_bytes(path) as file:
        content = checksum(hashlib.file_digest(file, "sha256").digest())
    levels = np.asarray(shown) if is_deep else None
    return content, pixels, 0 if levels is None else int(np.ptp(levels) or levels.max()) + 1, has_frames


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


def losses(listing: Listing, keeps_depth: bool) -> dict[Path, str]:
    """The files of a surveyed listing that decoding would lose much of, each with the reason and a remedy.

    One dark file says nothing of its depth, so the deep ones are judged together.
    """
    assert listing.facts is not None
    levels = listing.facts["deep_levels"]
    is_faint = (levels > 0) & (levels < _FEWEST_LEVELS)
    is_faint &= not keeps_depth and 2 * is_faint.sum() > np.count_nonzero(levels)
    found = {
        row: f"it has more than 8 bits, of which {levels[row]} levels would remain. Scale it to its type's full range, "
        "make all files grey and deep, or give arrays."
        for row in np.flatnonzero(is_faint).tolist()
    }
    frames = "it has several frames or pages. Save each one that matters as a file."
    found |= dict.fromkeys(np.flatnonzero(listing.facts["has_frames"]).tolist(), frames)
    return {listing.folder / listing.names[row]: found[row] for row in sorted(found)}
