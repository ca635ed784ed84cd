"""Photographs that stay on the disk, and are cropped as they are read."""

import contextlib
import hashlib
import logging
import math
import threading
import weakref
from pathlib import Path
from typing import Protocol

import numpy as np
from PIL import Image

from nago.data import images
from nago.data.images import Window
from nago.data.listing import BY_CONTENT, STAMPED_UP_TO, Listing
from nago.errors import ConfigError, printable

CROP_DRAWS = 22
_SAMPLED = 256
log = logging.getLogger(__name__)


class Photos(Protocol):
    crops: bool
    """Whether evaluation sees the centre of a photograph, and not all of it."""

    def __len__(self) -> int: ...

    def crop(self, row: int, window: Window, side: int) -> np.ndarray | None:
        """uint8 (side, side, 3), or None for a broken file of stored work. Threads may call this at once."""


class Streamed:
    """Decodes the files themselves, each time."""

    def __init__(self, listing: Listing, crops: bool) -> None:
        self.crops = crops
        self._listing = listing
        self._broken = set[int]()

    def __len__(self) -> int:
        return len(self._listing)

    def fingerprint(self) -> bytes:
        """A hash of the files' names, of their sizes unless they are very many, and of an even sample's bytes."""
        digest = hashlib.sha256(self._listing.digest.encode())
        if len(self) <= STAMPED_UP_TO:
            digest.update(self._listing.stamps[:, 0].tobytes())
        for name in self._listing.sample(_SAMPLED).names:
            # A broken file is named when it is decoded.
            with contextlib.suppress(OSError), images.open_bytes(self._listing.file(name)) as file:
                digest.update(file.read())
        return digest.digest()

    def crop(self, row: int, window: Window, side: int) -> np.ndarray | None:
        name = self._listing.names[row]
        try:
            return images.decode(self._listing.file(name), side, window, self._listing.is_strict)
        except MemoryError:
            raise
        except Exception as error:  # Pillow's decoders raise many kinds.
            fault = f"{self._listing.folder / name}: {images.why_broken(error)}"
            if self._listing.version >= BY_CONTENT:
                raise ConfigError(
                    printable(f"Cannot read {fault}. It was sound when it was listed. Restore it.")
                ) from error
            if row not in self._broken:
                log.warning(printable(f"Left out {fault}. nago data check finds all such files."))
            self._broken.add(row)
            return None


class Reduced:
    """Reads small copies from one file of raw pixels. It is not mapped, and so takes none of our memory."""

    crops = True

    def __init__(self, path: Path, sizes: np.ndarray) -> None:
        """`sizes` is (count, 2): heights and widths."""
        self._sizes, self._starts = sizes, np.concatenate([[0], np.cumsum(3 * sizes.prod(1))]).tolist()
        self._path = path
        self._file = path.open("rb")
        self._turn = threading.Lock()
        weakref.finalize(self, self._file.close)

    def __reduce__(self) -> tuple[type, tuple[Path, np.ndarray]]:
        return Reduced, (self._path, self._sizes)

    def __len__(self) -> int:
        return len(self._sizes)

    def crop(self, row: int, window: Window, side: int) -> np.ndarray:
        (height, width), start = self._sizes[row].tolist(), self._starts[row]
        with self._turn:
            self._file.seek(start)
            content = self._file.read(self._starts[row + 1] - start)
        return images.cropped(Image.frombytes("RGB", (width, height), content), window, side)


def random_window(draws: list[float]) -> Window:
    """8% to 100% of the area, at an aspect from 3:4 to 4:3 (Szegedy et al., 2015), from CROP_DRAWS uniform numbers.

    After ten tries that do not fit, it is the largest such window in the middle.
    """

    def window(width: int, height: int) -> tuple[float, float, float, float]:
        across, down, *tries = draws
        for share, turn in zip(tries[::2], tries[1::2], strict=True):
            area, aspect = width * height * (0.08 + 0.92 * share), (4 / 3) ** (2 * turn - 1)
            if (wide := math.sqrt(area * aspect)) <= width and (high := math.sqrt(area / aspect)) <= height:
                break
        else:
            wide, high, across, down = min(width, height * 4 / 3), min(height, width * 4 / 3), 0.5, 0.5
        left, top = across * (width - wide), down * (height - high)
        return left, top, min(width, left + wide), min(height, top + high)

    return window
