"""Predict with a trained run. Image files, tables and arrays are first made the values that it trained on."""

import logging
import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from nago import targets
from nago.core import files, sizes, values
from nago.core.errors import ConfigError, printable
from nago.data import images, lengths, sound, splitting
from nago.data.arrays import as_array, channels_last, check_finite
from nago.data.formats.base import Signals
from nago.data.loader import format_of
from nago.inference.evaluation import trained_model
from nago.inference.onnx_file import OnnxFile
from nago.models.modules import noted, outputs_of, target_of
from nago.settings import Execution, FileSettings
from nago.settings.training import LAYOUTS
from nago.train.device import pick_device
from nago.train.loop import inference_batch
from nago.train.run import InputForm, Provenance
from nago.train.storage import Runs

_CHECKED_AT_ONCE = 2**20
log = logging.getLogger(__name__)
Row = dict[str, Any]


@dataclass(frozen=True)
class Rows:
    """The network takes inputs of this `shape`. `trained_as` is the layout of its training arrays, if it had any."""

    shape: tuple[int, ...]
    trained_as: str | None

    def _misfit(self, layout: str, shape: tuple[int, ...]) -> tuple[bool, bool] | None:
        """Whether the rows must be resized, and whether grey must become colour. None if they cannot serve."""
        axes = dict(zip(layout, shape, strict=True))
        is_signal = len(self.shape) == 2
        sides = axes.get("h", 1), axes.get("w", axes.get("l"))
        is_resized = sides != sizes.sides(sizes.of_shape(self.shape))
        is_grey = axes.get("c", 1) != self.shape[0]
        if is_grey and (axes.get("c", 1), self.shape[0], is_signal) != (1, 3, False):
            return None
        return None if (is_resized and (is_signal or 1 in sides)) else (is_resized, is_grey)

    def of(self, name: str, array: np.ndarray, given: str | None) -> np.ndarray:
        """A view as (count, height, width, channels), by the layout that is `given` or that fits best.

        An array that fits without its first axis is one row. Where several fit alike, that of training decides.
        """
        misfits = {
            (layout, is_one): misfit
            for layout in ([given] if given else LAYOUTS)
            for is_one in (False, True)
            if len(layout) == array.ndim + is_one
            and (misfit := self._misfit(layout, (1,) * is_one + array.shape)) is not None
        }
        if not misfits:
            raise ConfigError(f"{name} has the shape {array.shape}, but the network takes rows of {self.shape}.")
        best = [reading for reading, misfit in misfits.items() if misfit == min(misfits.values())]
        best = [reading for reading in best if reading[0] == self.trained_as] or best
        views = [channels_last(name, array[None] if is_one else array, layout) for layout, is_one in best]
        if len({_order(view) for view in views}) > 1:
            raise ConfigError(
                f"{name} has the shape {array.shape}, which could be read as "
                f"{' or '.join(layout for layout, _ in best)}. Give --layout, or layout= in Python."
            )
        return views[0]


def _order(view: np.ndarray) -> tuple[tuple[int, int], ...]:
    """What two views of one array share if they hold the same."""
    return tuple((length, stride * (length > 1)) for length, stride in zip(view.shape, view.strides, strict=True))


@dataclass(frozen=True)
class Inputs:
    """`read` gives a slice of them as (count, height, width, channels). `keys` say which each one is."""

    keys: Sequence[dict[str, Any]]
    read: Callable[[slice], np.ndarray]
    waveform: Callable[[int], np.ndarray] | None = None


@dataclass(frozen=True)
class Reader:
    """Prepares inputs as those of the test split were.

    They must lie in the range of the inputs that each of the networks, by its `provenances`, trained on.
    """

    shape: tuple[int, ...]
    settings: FileSettings
    provenances: Sequence[Provenance]

    @property
    def _size(self) -> sizes.Size:
        return sizes.of_shape(self.shape)

    @property
    def _form(self) -> InputForm:
        return self.provenances[0].form

    @property
    def _is_eight_bit(self) -> bool:
        return self.provenances[0].is_eight_bit

    @property
    def _window(self) -> images.Window:
        return images.window_for(self._size, self._form.centre_crop)

    def _check_range(self, name: str, count: int, read: Callable[[slice], np.ndarray]) -> None:
        step = max(1, _CHECKED_AT_ONCE // math.prod(self.shape))
        for one in self.provenances:
            one.input_range.check(name, (read(slice(at, at + step)) for at in range(0, count, step)), one.is_eight_bit)

    def all_of(self, given: Any) -> Iterator[Inputs]:
        """From an array, a path, or a list of paths or of rows."""
        if lengths.is_ragged(given):
            yield self._signals("The input", lengths.checked_signals("The input", given), {})
            return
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
            if not path.exists():
                raise ConfigError(f"There is no image {path}. Check the path.")
            inputs = format_of(path).inputs(path, typed, self.settings)
            if isinstance(inputs, np.ndarray | Signals):
                yield from self._files(found)
                found = []
                read: Any = self._signals if isinstance(inputs, Signals) else self._array
                yield read(printable(typed), inputs, {"file": str(typed)} if entries[1:] else {})
            else:
                found += inputs
        yield from self._files(found)

    def _files(self, found: Sequence[tuple[str, images.File]]) -> Iterator[Inputs]:
        if not found:
            return
        if self._form.is_sound:
            yield self._sounds(found)
            return
        is_signal = len(self.shape) == 2 and self._form.is_files is False
        if is_signal or self.shape[0] not in (1, 3):
            raise ConfigError(f"The network trained on arrays of {self.shape}, which no image file holds. Give arrays.")

        def read(rows: slice) -> np.ndarray:
            return np.stack([self._decoded(*one) for one in found[rows]])

        if not self._is_eight_bit:
            self._check_range(found[0][0] if len(found) == 1 else "The list of images", len(found), read)
        yield Inputs([{"image": name} for name, _ in found], read)

    def _sounds(self, found: Sequence[tuple[str, images.File]]) -> Inputs:
        sound.need_soundfile()

        def waveform(row: int) -> np.ndarray:
            name, file = found[row]
            try:
                return sound.waveform(file)
            except (OSError, ValueError) as error:
                raise ConfigError(printable(f"Cannot read {name}: {images.why_broken(error, file)}.")) from error

        def read(rows: slice) -> np.ndarray:
            return np.stack([sound.spectrogram(waveform(row), self._size) for row in range(len(found))[rows]])

        return Inputs([{"image": name} for name, _ in found], read, waveform)

    def _signals(self, name: str, rows: Sequence[np.ndarray], source: dict[str, Any]) -> Inputs:
        """Each is (channels, length). Only a network that trained on unequal lengths takes any."""
        for index, row in enumerate(rows):
            if (
                len(self.shape) != 2
                or len(row) != self.shape[0]
                or not (row.shape == self.shape or self._form.is_stretched)
            ):
                raise ConfigError(
                    f"Row {index} of {name} has the shape {row.shape}, but the network takes {self.shape}."
                )
        view = lengths.stretched(rows, self.shape[1])
        self._check_range(name, len(view), view.__getitem__)
        return Inputs([source | {"row": row} for row in range(len(view))], view.__getitem__)

    def _decoded(self, name: str, file: images.File) -> np.ndarray:
        try:
            with images.open_image(file) as image:
                is_deep = images.is_deep_grey(image)
            if is_deep and not self._is_eight_bit:
                return images.decode_deep(file, self._size, self._window).repeat(self.shape[0], 2)
            if self._form.is_files and not self._is_eight_bit:
                raise ValueError("it is no grey image of 16 bits or more, as the training images are")
            pixels = images.decode(file, self._size, self._window)
        except Exception as error:  # Pillow's decoders raise many kinds.
            raise ConfigError(
                f"Cannot read {name}: {images.why_broken(error, file)}. Replace it or leave it out."
            ) from error
        if self.shape[0] == 1:
            pixels = np.asarray(Image.fromarray(pixels).convert("L"))[..., None]
        return pixels / 255 if self._is_eight_bit else pixels

    def _array(self, name: str, array: np.ndarray, source: dict[str, Any]) -> Inputs:
        if self._form.is_sound:
            raise ConfigError(f"{name} is an array, and the network takes sound files. Its model takes waveforms.")
        if self._form.is_stretched and not self.settings.layout and array.size and array.ndim:
            rows = array if array.ndim > 1 + (self.shape[0] > 1) else array[None]
            return self._signals(name, lengths.checked_signals(name, list(rows)), source)
        view = Rows(self.shape, self._form.layout).of(name, array, self.settings.layout)
        check_finite(name, view)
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
        parts = [part for _, part in splitting.chunks(view)]
        are_levels = all(((part >= 0) & (part <= 255) & (part % 1 == 0)).all() for part in parts)
        above, at = (sum(int(test(part, 1).sum()) for part in parts) for test in (np.greater, np.equal))
        return are_levels and above > at


def _outputs(model: Any, inputs: Inputs, device: torch.device) -> Iterator[Tensor]:
    is_file = isinstance(model, OnnxFile)
    if is_file and inputs.waveform:
        yield from (model(inputs.waveform(row)[None, None]) for row in range(len(inputs.keys)))
        return
    size = model.batch_size if is_file else inference_batch(model, model.input_shape)
    for start in range(0, len(inputs.keys), size):
        normalised = (inputs.read(slice(start, start + size)) - np.array(model.mean)) / np.array(model.std)
        x = normalised.transpose(0, 3, 1, 2).reshape(-1, *model.input_shape)
        with torch.no_grad():
            outputs = model(x) if is_file else outputs_of(model(torch.from_numpy(x).float().contiguous().to(device)))[0]
        yield outputs


def flat_row(result: Row) -> Row:
    """A prediction as the cells of a table."""
    row = {key: value for key, value in result.items() if key in ("image", "file", "row", "class", "probability")}
    if "labels" in result:
        row["labels"] = ";".join(result["labels"])
    for place, (name, probability) in enumerate(list(result.get("top", {}).items())[1:], 2):
        row |= {f"class_{place}": name, f"probability_{place}": probability}
    outputs = result.get("numbers") or result.get("probabilities", {})
    return row | {f"predicted {name}" if name in row else name: value for name, value in outputs.items()}


def _checked_output(output: object, given: Any) -> Path:
    path = values.path("output", output)
    if path.is_dir() or path.suffix.lower() != ".csv":
        raise ConfigError(f"The output must be a file that ends in .csv, but is {path}.")
    entries = given if isinstance(given, list | tuple) else [given]
    if any(
        isinstance(one, str | os.PathLike) and values.path("image", one).resolve() == path.resolve() for one in entries
    ):
        raise ConfigError(f"{path} is also an input. Choose another output.")
    return path


def predict(
    run: Runs | nn.Module,
    paths: Any,
    *,
    top: int = 5,
    device: str = "auto",
    output: str | os.PathLike[str] | None = None,
    layout: str | None = None,
    path_column: str | None = None,
) -> list[Row]:
    """A dict for each `image`, or each `row` of an array. With `output`, they are also written to that CSV file.

    `paths` is an array, or folders, tables, or files of images, sounds or arrays. They are prepared as the
    test split was, and refused if their values are on another scale than the training inputs'. One input needs no axis
    for the rows. A dict has the likeliest `class` and the `top` classes' probabilities; or the `labels` that are
    likelier than not and all `probabilities`; or the `numbers`. Several runs, or their folder, are an ensemble.
    `run` may also be an exported .onnx file, or a module that `fit` has trained.
    """
    where = pick_device(Execution(device).device)
    top = values.integer("top", top, 1)
    table = None if output is None else _checked_output(output, paths)
    model, provenances = trained_model(run)
    if not provenances or not all(noted(model, name) for name in ("input_shape", "class_names", "mean", "std")):
        raise ConfigError(f"predict needs a module that nago.fit has trained, and this {type(model).__name__} is none.")
    if not isinstance(model, OnnxFile):
        model.to(where).eval()
    settings = FileSettings(layout, path_column=path_column or provenances[0].form.path_column)
    reader = Reader(model.input_shape, settings, provenances)
    target = targets.named(target_of(model))
    results: list[Row] = []
    for inputs in list(reader.all_of(paths)):
        batches = _outputs(model, inputs, where)
        rows = [row for outputs in batches for row in target.decoded(outputs, model.class_names, top)]
        results += (key | row for key, row in zip(inputs.keys, rows, strict=True))
    if table:
        from nago.core.sheets import for_spreadsheets

        files.write_bytes(table, for_spreadsheets(list(map(flat_row, results))))
    return results
