"""Inputs without labels, for a teacher to label. None is an input of the data set itself."""

import itertools
import logging
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from nago.core import seeds, sizes
from nago.core.errors import ConfigError, printable
from nago.core.machine import usable_cores
from nago.data import images, lengths, sound, splitting
from nago.data.arrays import channels_last, check_finite
from nago.data.cache import content_key
from nago.data.dataset import Dataset
from nago.data.formats.base import Signals
from nago.data.loader import format_of
from nago.data.split import Split
from nago.data.splitting import Keys
from nago.settings import FileSettings
from nago.settings.training import LAYOUTS

MAX_UNLABELLED = 1_000_000
_MOST_BYTES = 2**32
"""They are held in memory. So many are used as take this much at the size of a photograph, or at a larger own one."""
_PHOTO_PIXELS = 224**2
log = logging.getLogger(__name__)


def _inputs(path: Path, path_column: str | None, data: Dataset) -> np.ndarray | list[images.File]:
    if not path.exists():
        raise ConfigError(printable(f"unlabelled is {path}, which does not exist. Give images or an array."))
    found = format_of(path).inputs(path, path, FileSettings(path_column=path_column))
    if len(found) > MAX_UNLABELLED:
        raise ConfigError(printable(f"{path} has more than {MAX_UNLABELLED:,} unlabelled inputs. Give fewer."))
    if isinstance(found, Signals):
        length = sizes.sides(data.image_size)[1]
        if not data.is_stretched and {row.shape[1] for row in found} != {length}:
            raise ConfigError(
                printable(f"The signals of {path} must have the length {length:,}, as those of the data.")
            )
        return lengths.stretched(found, length)
    if isinstance(found, np.ndarray):
        return _as_the_data(printable(path), found, data)
    if not data.is_files and (data.train.channels != 3 or not data.train.is_eight_bit):
        raise ConfigError(printable(f"{data.name} holds arrays, and {path} image files. Give both in one form."))
    return [file for _, file in found]


def _as_the_data(name: str, array: np.ndarray, data: Dataset) -> np.ndarray:
    """(count, height, width, channels), with values on the scale of the training inputs."""
    layouts = [data.layout] if data.layout else LAYOUTS[:1]
    view = channels_last(name, array, layouts[0]) if array.ndim == len(layouts[0]) else None
    if view is None or view.shape[3] != data.train.channels:
        raise ConfigError(
            f"{name} has the shape {array.shape}, but needs the axes {layouts[0]} and {data.train.channels} channels, "
            "as the training inputs have."
        )
    check_finite(name, view)
    if (view.dtype == np.uint8) != data.train.is_eight_bit:
        own = "uint8" if data.train.is_eight_bit else str(data.train.array.dtype)
        raise ConfigError(f"{name} holds {view.dtype}, and the training inputs {own}. Save both in one type.")
    if not data.train.is_eight_bit:
        data.input_range.check(name, (part for _, part in splitting.chunks(view)), is_eight_bit=False)
    return view


def _key(file: images.File, is_sound: bool) -> int:
    try:
        return content_key(file, is_sound)
    except MemoryError:
        raise
    except Exception:  # Pillow's decoders raise many kinds.
        return splitting.UNKNOWN


@dataclass(frozen=True, eq=False)
class Unlabelled:
    """The `rows` of the inputs at `path` that are in use, in a random order, and the `keys` of their content.

    `known` others were left out as inputs of the data set.
    """

    path: Path
    path_column: str | None
    rows: np.ndarray
    keys: np.ndarray
    known: int
    _splits: dict[sizes.Size, Split] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def beside(cls, path: Path, data: Dataset, seed: int, path_column: str | None = None) -> Self:
        """`data` must have its test split."""
        inputs = _inputs(path, path_column, data)
        if isinstance(inputs, np.ndarray):
            keys = splitting.of_array(inputs)
        else:
            with ThreadPoolExecutor(usable_cores()) as pool:
                keys = np.array(list(pool.map(_key, inputs, itertools.repeat(data.is_sound))), np.uint64)
        if broken := np.flatnonzero(keys == splitting.UNKNOWN).tolist():
            first = inputs[broken[0]]
            named = printable(f", such as {first}") if isinstance(first, Path) else ""
            log.warning(f"Left out {len(broken):,} unlabelled files that cannot be read{named}.")
        own = [part.content.all() for part in (data.train, data.validation, data.test) if part]
        is_known = np.isin(keys, np.concatenate(own)) & (keys != splitting.UNKNOWN)
        rows = np.unique(keys, return_index=True)[1]
        rows = rows[~is_known[rows] & (keys[rows] != splitting.UNKNOWN)]
        if not len(rows):
            raise ConfigError(
                printable(f"{path} has no input that can be read and that {data.name} lacks. Leave unlabelled out.")
            )
        pixels = max(_PHOTO_PIXELS, sizes.area(data.image_size))
        most = _MOST_BYTES // (pixels * data.train.channels * (1 if data.train.is_eight_bit else 4))
        rows = seeds.stream(seed, "unlabelled").permutation(rows)[:most]
        return cls(path, path_column, rows, keys[rows], int(is_known.sum()))

    def __len__(self) -> int:
        return len(self.rows)

    def __reduce__(self) -> tuple[Any, tuple[Any, ...]]:
        return type(self), (self.path, self.path_column, self.rows, self.keys, self.known)

    def first(self, count: int) -> Self:
        return replace(self, rows=self.rows[:count], keys=self.keys[:count])

    def split(self, data: Dataset) -> Split:
        """At the size of `data`, and shown as those are in evaluation. Each label is the number of its row."""
        size = data.image_size
        if size not in self._splits:
            inputs = _inputs(self.path, self.path_column, data)
            window = images.window_for(size, data.centre_crop)
            shape = *sizes.sides(size), data.train.channels
            pixels = np.empty((len(self), *shape), np.uint8 if data.train.is_eight_bit else np.float32)

            def read(place: int) -> None:
                one = inputs[self.rows[place]]
                if isinstance(one, np.ndarray):
                    is_same = math.prod(one.shape) == math.prod(shape) and one.shape[0] == shape[0]
                    pixels[place] = one if is_same else images.resampled(one, size, window)
                elif data.is_sound:
                    pixels[place] = sound.spectrogram(sound.waveform(one), size)
                else:
                    pixels[place] = (images.decode if data.train.is_eight_bit else images.decode_deep)(
                        one, size, window
                    )

            with ThreadPoolExecutor(usable_cores()) as pool:
                list(pool.map(read, range(len(self))))
            self._splits.clear()
            self._splits[size] = Split(pixels, np.arange(len(self)), content=Keys(pixels, self.keys))
        return self._splits[size]
