"""What `predict` is given, as the values that a run was trained on: image files, tables of them, and arrays."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from nago import sizes, values
from nago.data import array_files, array_inputs, images
from nago.data.array_targets import as_array
from nago.data.listing import list_images
from nago.data.names import listed
from nago.data.places import TABLES, read_table
from nago.errors import ConfigError, printable
from nago.settings import FileSettings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Inputs:
    """`read` gives a slice of them as (count, height, width, channels). `keys` say which each one is."""

    keys: Sequence[dict[str, Any]]
    read: Callable[[slice], np.ndarray]


@dataclass(frozen=True)
class Reader:
    """Prepares inputs for the run that has this `manifest`, as those of its test split were."""

    manifest: Mapping[str, Any]
    shape: tuple[int, ...]
    settings: FileSettings

    @property
    def _size(self) -> sizes.Size:
        return sizes.of_shape(self.shape)

    @property
    def _is_eight_bit(self) -> bool:
        return bool(self.manifest.get("is_eight_bit", True))

    def all_of(self, given: Any) -> Iterator[Inputs]:
        """From an array, a path, or a list of paths or of rows."""
        entries = [given] if isinstance(given, str) or hasattr(given, "shape") else values.items(given)
        if not all(isinstance(entry, str | os.PathLike) for entry in entries):
            array = as_array("The input", given)
            if array.dtype.kind in "UO":
                yield from self.all_of([values.path("image", entry) for entry in array.tolist()])
            else:
                yield self._array("The input", array, {})
            return
        found: list[tuple[str, images.File]] = []
        for entry in entries:
            path = values.path("image", entry)
            typed = values.as_typed(path, entry)
            if path.is_dir():
                found += [(str(typed / name), path / name) for name in list_images(path, write=False, flat=True).names]
            elif not path.exists():
                raise ConfigError(f"There is no image {path}. Check the path.")
            elif path.name.lower().endswith(TABLES):
                found += self._listed_in(path)
            elif path.suffix.lower() in array_files.SUFFIXES:
                yield from self._files(found)
                found = []
                yield self._array(printable(typed), _stored_array(path), {"file": str(typed)} if entries[1:] else {})
            else:
                found.append((str(typed), path))
        yield from self._files(found)

    def _listed_in(self, path: Path) -> list[tuple[str, images.File]]:
        from nago.data.label_files import image_paths

        table = read_table(path, self.settings, has_targets=False)
        return [(name, table.packed.get(name, path.parent / name)) for name in image_paths(table, path.parent)]

    def _files(self, found: Sequence[tuple[str, images.File]]) -> Iterator[Inputs]:
        if not found:
            return
        if len(self.shape) == 2 or self.shape[0] not in (1, 3):
            raise ConfigError(f"The network takes {self.shape}, and image files have 1 or 3 channels. Give arrays.")
        yield Inputs(
            [{"image": name} for name, _ in found], lambda rows: np.stack([self._decoded(*one) for one in found[rows]])
        )

    def _decoded(self, name: str, file: images.File) -> np.ndarray:
        try:
            with images.open_image(file) as image:
                is_deep = images.is_deep_grey(image)
            if is_deep and not self._is_eight_bit:
                return images.decode_deep(file, self._size).repeat(self.shape[0], 2)
            pixels = images.decode(file, self._size, images.window_for(self._size, self.manifest["centre_crop"]))
        except Exception as error:  # Pillow's decoders raise many kinds.
            raise ConfigError(f"Cannot read {name}: {images.why_broken(error)}. Replace it or leave it out.") from error
        if self.shape[0] == 1:
            pixels = np.asarray(Image.fromarray(pixels).convert("L"))[..., None]
        return pixels / 255 if self._is_eight_bit else pixels

    def _array(self, name: str, array: np.ndarray, source: dict[str, Any]) -> Inputs:
        view = array_inputs.channels_last(name, array, self._layout(name, array.shape))
        array_inputs.check_finite(name, view)
        is_resized = view.shape[1:3] != sizes.sides(self._size)
        is_signal = sizes.is_signal(self._size) or view.shape[1] == 1
        if not self._has_channels(view.shape[3]) or (is_resized and is_signal):
            raise ConfigError(f"{name} has the shape {array.shape}, but the network takes rows of {self.shape}.")
        if is_resized:
            log.warning(f"{name} has the shape {array.shape}, and is resized to {sizes.text(self._size)}.")
        is_0_to_255 = self._is_eight_bit and (view.dtype == np.uint8 or view.max() > 1)

        def read(rows: slice) -> np.ndarray:
            part = np.stack([images.resampled(row, self._size) for row in view[rows]]) if is_resized else view[rows]
            return np.broadcast_to(part / 255 if is_0_to_255 else part, (*part.shape[:3], self.shape[0]))

        return Inputs([source | {"row": row} for row in range(len(view))], read)

    def _has_channels(self, channels: int) -> bool:
        """Grey files trained as three channels."""
        return channels == self.shape[0] or (channels, self.shape[0], len(self.shape)) == (1, 3, 3)

    def _layout(self, name: str, shape: tuple[int, ...]) -> str:
        """The one that is given, or that fits the network. Where several do, it is that of the training arrays."""

        def fits(layout: str) -> bool:
            axes = dict(zip(layout, shape, strict=True))
            sides = axes.get("h", 1), axes.get("w", axes.get("l"))
            return sides == sizes.sides(self._size) and self._has_channels(axes.get("c", 1))

        fitting = list(filter(fits, array_inputs.possible_layouts(shape)))
        stored = self.manifest.get("reading", {}).get("layout")
        if self.settings.layout or stored in fitting:
            return str(self.settings.layout or stored)
        is_one = len(fitting) == 1 or (fitting and self.shape[0] == 1)
        if is_one:
            return fitting[0]
        if not fitting and (len(self.shape) == 2 or len(shape) < 3):
            raise ConfigError(f"{name} has the shape {shape}, but the network takes rows of {self.shape}.")
        return array_inputs.find_layout(name, shape, stored if stored and len(stored) == len(shape) else None)


def reader_for(manifest: Mapping[str, Any], shape: tuple[int, ...], settings: FileSettings) -> Reader:
    column = settings.path_column or manifest.get("reading", {}).get("path_column")
    return Reader(manifest, shape, replace(settings, path_column=column))


def _stored_array(path: Path) -> np.ndarray:
    """That of an .npy. Of an .npz, x_test, or else its only array, or its only one of inputs."""
    if path.suffix.lower() == ".npy":
        return array_files.read_npy(path)
    keys = array_files.npz_names(path)
    tests = [key for key in keys if values.find(key, ["x_test"])]
    found = tests or [key for key in keys if key.lower().startswith("x")] or keys
    if len(found) != 1:
        raise ConfigError(f"{printable(path)} holds {listed(keys)}. Name the array to predict for x_test.")
    log.info(printable(f"Predicting for {found[0]} of {path.name}."))
    return array_files.read_npz(path, found)[0]
