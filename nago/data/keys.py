"""A 64-bit key for each input, which follows from its content alone. Copies share it, whatever their format."""

import hashlib
from collections.abc import Iterator, Sequence

import numpy as np

from nago.data.array_inputs import chunks

UNKNOWN = 0
"""The key of a file that is broken, or was never decoded."""


def checksum(content: bytes) -> int:
    """64 bits of a hash, by which files and images are told apart."""
    return int.from_bytes(hashlib.sha256(content).digest()[:8])


def image_key(width: int, height: int, pixels: bytes) -> int:
    return checksum(str((width, height)).encode() + pixels)


def _plain_rows(chunk: np.ndarray) -> Iterator[np.ndarray]:
    """Each row as uint8 if it holds 8-bit levels, whole or divided by 255, and otherwise as float64."""
    if chunk.dtype == np.uint8:
        yield from chunk
        return
    exact = chunk.astype(np.float64, order="C") + 0.0  # No negative zero.
    tolerance = max(2e-7, np.finfo(chunk.dtype).eps / 2) if chunk.dtype.kind == "f" else 0
    for row, low, high in zip(exact, exact.min((1, 2, 3)), exact.max((1, 2, 3)), strict=True):
        if low >= 0 and high <= 255:
            scaled = 255 * row if high <= 1 and tolerance else row
            levels = scaled.round()
            if (np.abs(scaled - levels) <= (tolerance if scaled is not row else 0) * levels).all():
                row = levels.astype(np.uint8)
        yield row


def of_array(inputs: np.ndarray) -> np.ndarray:
    """For (count, height, width, channels). 8-bit images get the keys that they would have as files."""
    _, height, width, channels = inputs.shape
    keys = np.empty(len(inputs), np.uint64)
    for start, chunk in chunks(inputs, share=1 if inputs.dtype == np.uint8 else 1 / 8):
        for index, row in enumerate(_plain_rows(chunk), start):
            is_grey = channels == 1 and row.dtype == np.uint8
            keys[index] = image_key(width, height, (row.repeat(3, 2) if is_grey else row).tobytes())
    return keys


def of_groups(groups: np.ndarray, names: Sequence[str]) -> np.ndarray:
    """For each row the key of its group's name. Without names, the numbers in `groups` are those."""
    found, places = np.unique(groups, return_inverse=True)
    spelled = (names[number] if names else str(number) for number in found.tolist())
    return np.array([checksum(name.encode(errors="surrogatepass")) for name in spelled], np.uint64)[places]


class Keys:
    """Those of all `inputs`, which are computed when they are first asked for, unless they are `known`."""

    def __init__(self, inputs: object, known: np.ndarray | None = None) -> None:
        self.inputs = inputs
        self._known = known

    def all(self) -> np.ndarray:
        if self._known is None:
            assert isinstance(self.inputs, np.ndarray)
            self._known = of_array(self.inputs)
        return self._known
