"""What `predict` is given, as the values that a run was trained on: image files, tables of them, and arrays."""

import logging
import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from PIL import Image

from nago import sizes, values
from nago.data import array_inputs, images
from nago.data.sources import format_of
from nago.errors import ConfigError, printable
from nago.inference.array_rows import Rows
from nago.settings import FileSettings
from nago.train.provenance import Provenance
from nago.train.run import RunManifest

_CHECKED_AT_ONCE = 2**20
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Inputs:
    """`read` gives a slice of them as (count, height, width, channels). `keys` say which each one is."""

    keys: Sequence[dict[str, Any]]
    read: Callable[[slice], np.ndarray]


@dataclass(frozen=True)
class Reader:
    """Prepares inputs for the run that has this `manifest`, as those of its test split were.

    They must lie in the range of the inputs that each of the networks, by its `provenances`, trained on.
    """

    manifest: RunManifest
    shape: tuple[int, ...]
    settings: FileSettings
    provenances: Sequence[Provenance]

    @property
    def _size(self) -> sizes.Size:
        return sizes.of_shape(self.shape)

    @property
    def _is_eight_bit(self) -> bool:
        return self.provenances[0].is_eight_bit

    @property
    def _window(self) -> images.Window:
        return images.window_for(self._size, self.manifest.centre_crop)

    def _check_range(self, name: str, count: int, read: Callable[[slice], np.ndarray]) -> None:
        step = max(1, _CHECKED_AT_ONCE // math.prod(self.shape))
        for one in self.provenances:
            one.input_range.check(name, (read(slice(at, at + step)) for at in range(0, count, step)), one.is_eight_bit)

    def all_of(self, given: Any) -> Iterator[Inputs]:
        """From an array, a path, or a list of paths or of rows."""
        entries = [given] if isinstance(given, str) or hasattr(given, "shape") else values.items(given)
        if not all(isinstance(entry, str | os.PathLike) for entry in entries):
            array = array_inputs.as_array("The input", given)
            if array.dtype.kind in "UO":
                yield from self.all_of([values.path("image", entry) for entry in array.tolist()])
            else:
                yield self._array("The input", array, {})
            return
        found: list[tuple[str, images.File]] = []
        for entry in entries:
            path = values.path("image", entry)
            typed = values.as_typed(path, entry)
            if not path.exists():
                raise ConfigError(f"There is no image {path}. Check the path.")
            inputs = format_of(path).inputs(path, typed, self.settings)
            if isinstance(inputs, np.ndarray):
                yield from self._files(found)
                found = []
                yield self._array(printable(typed), inputs, {"file": str(typed)} if entries[1:] else {})
            else:
                found += inputs
        yield from self._files(found)

    def _files(self, found: Sequence[tuple[str, images.File]]) -> Iterator[Inputs]:
        if not found:
            return
        is_signal = len(self.shape) == 2 and self.manifest.is_files is False
        if is_signal or self.shape[0] not in (1, 3):
            raise ConfigError(f"The network trained on arrays of {self.shape}, which no image file holds. Give arrays.")

        def read(rows: slice) -> np.ndarray:
            return np.stack([self._decoded(*one) for one in found[rows]])

        if not self._is_eight_bit:
            self._check_range(found[0][0] if len(found) == 1 else "The list of images", len(found), read)
        yield Inputs([{"image": name} for name, _ in found], read)

    def _decoded(self, name: str, file: images.File) -> np.ndarray:
        try:
            with images.open_image(file) as image:
                is_deep = images.is_deep_grey(image)
            if is_deep and not self._is_eight_bit:
                return images.decode_deep(file, self._size, self._window).repeat(self.shape[0], 2)
            if self.manifest.is_files and not self._is_eight_bit:
                raise ValueError("it is no grey image of 16 bits or more, as the training images are")
            pixels = images.decode(file, self._size, self._window)
        except Exception as error:  # Pillow's decoders raise many kinds.
            raise ConfigError(f"Cannot read {name}: {images.why_broken(error)}. Replace it or leave it out.") from error
        if self.shape[0] == 1:
            pixels = np.asarray(Image.fromarray(pixels).convert("L"))[..., None]
        return pixels / 255 if self._is_eight_bit else pixels

    def _array(self, name: str, array: np.ndarray, source: dict[str, Any]) -> Inputs:
        trained_as = self.manifest.layout or self.manifest.reading.get("layout")
        view = Rows(self.shape, trained_as).of(name, array, self.settings.layout)
        array_inputs.check_finite(name, view)
        is_pixels = self._is_eight_bit and self._holds_levels(view)
        if not is_pixels:
            self._check_range(name, len(view), view.__getitem__)
        if is_resized := view.shape[1:3] != sizes.sides(self._size):
            log.info(f"{name} has the shape {array.shape}, and is resized to {sizes.text(self._size)}.")

        def read(rows: slice) -> np.ndarray:
            part = view[rows]
            if is_resized:
                part = np.stack([images.resampled(row, self._size, self._window) for row in part])
            return np.broadcast_to(part / 255 if is_pixels else part, (*part.shape[:3], self.shape[0]))

        return Inputs([source | {"row": row} for row in range(len(view))], read)

    def _holds_levels(self, view: np.ndarray) -> bool:
        """Whether it is uint8, or else that in another type: whole numbers up to 255, more often above 1 than at it."""
        if view.dtype == np.uint8:
            return True
        parts = [part for _, part in array_inputs.chunks(view)]
        are_levels = all(((part >= 0) & (part <= 255) & (part % 1 == 0)).all() for part in parts)
        above, at = (sum(int(test(part, 1).sum()) for part in parts) for test in (np.greater, np.equal))
        return are_levels and above > at


def reader_for(
    manifest: RunManifest, shape: tuple[int, ...], settings: FileSettings, provenances: Sequence[Provenance]
) -> Reader:
    column = settings.path_column or manifest.reading.get("path_column")
    return Reader(manifest, shape, replace(settings, path_column=column), provenances)
