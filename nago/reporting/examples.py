"""What a report takes from a run's test data: its worst mistakes as pictures, and figures that an old run lacks."""

import contextlib
import io
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image

from nago.core.errors import NagoError
from nago.data.dataset import Dataset
from nago.data.images import whole
from nago.data.loader import find_place
from nago.inference.evaluation import data_to_score, evaluate
from nago.reporting.parts import Example
from nago.reporting.subjects import Trained
from nago.train.run import Provenance

MOST_FLOPS = 5e12
"""A run that stored no mistakes is scored again, on the CPU, if its test split takes no more than this."""
_SIDE, _POINTS, _CHANNELS = 160, 400, 4


def _png(pixels: np.ndarray) -> bytes:
    """Without three channels it shows the first. Values that are not 8-bit are stretched from black to white."""
    pixels = pixels if pixels.shape[2] == 3 else pixels[..., 0]
    if pixels.dtype != np.uint8:
        pixels = pixels.astype(np.float64)
        pixels = (255 * (pixels - pixels.min()) / (np.ptp(pixels) or 1)).round().astype(np.uint8)
    image = Image.fromarray(np.ascontiguousarray(pixels))
    image.thumbnail((_SIDE, _SIDE))
    content = io.BytesIO()
    image.save(content, "png")
    return content.getvalue()


def _outline(channel: np.ndarray) -> list[float]:
    """A long signal becomes the lowest and highest value of each stretch, so that no spike is lost."""
    if len(channel) <= _POINTS:
        return list(map(float, channel))
    return [float(end) for part in np.array_split(channel, _POINTS // 2) for end in (part.min(), part.max())]


@dataclass(frozen=True)
class Tested:
    """A run beside the data that it was tested on. Those are read once, and never downloaded."""

    trained: Trained

    @cached_property
    def _loaded(self) -> Dataset | str:
        trained = self.trained
        if trained.manifest.dataset is None:
            return "It trained on arrays from Python, which a run does not keep."
        try:
            source = trained.run.data_source()
            place = find_place(source["dataset"], source["data_dir"])
            if place.folder is None and place.kind != "digits":
                return f"{place.name} is not on this machine."
            data, _ = data_to_score([Provenance.of_run(trained.run)], size=trained.image_size)
        except (NagoError, OSError) as error:
            return f"Its data cannot be read. {error}"
        is_as_large = data.test and len(data.test) >= trained.result["test_images"]
        if not data.test or not is_as_large or trained.test_split not in (None, data.test.fingerprint()):
            return "Its test split has changed since it was scored."
        return data

    @property
    def obstacle(self) -> str | None:
        """Why the test inputs cannot be shown."""
        return self._loaded if isinstance(self._loaded, str) else None

    @cached_property
    def result(self) -> dict[str, Any]:
        """The run's own, and where that is quick, the figures that its release did not store."""
        stored = self.trained.result
        flops = self.trained.costs.get("flops", 0) * stored["test_images"]
        if "test_mistakes" not in stored and flops <= MOST_FLOPS and isinstance(self._loaded, Dataset):
            with contextlib.suppress(NagoError):  # Its weights are gone, or it needs code of the user's.
                return evaluate(self.trained.run.folder, device="cpu", precision="float32") | stored
        return stored

    def file_names(self, rows: Sequence[int]) -> list[str]:
        """Those of these test images. There are none for arrays, or for data that cannot be read."""
        test = None if isinstance(self._loaded, str) else self._loaded.test
        return [test.names[row] for row in rows] if test and test.names else []

    def example(self, row: int, lines: Sequence[str]) -> Example:
        """The test input of that row above `lines`, or those alone."""
        if isinstance(self._loaded, str) or not (test := self._loaded.test):
            return Example(lines)
        images = test.images
        pixels = images[row] if isinstance(images, np.ndarray) else images.crop(row, whole, _SIDE)
        if pixels is None:
            return Example(lines)
        if self.trained.inputs == "signal":
            return Example(lines, signal=list(map(_outline, pixels[0].T[:_CHANNELS])))
        return Example(lines, _png(pixels))
