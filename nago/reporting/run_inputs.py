"""What a report takes from a run's test data: its worst mistakes as pictures, and figures that an old run lacks."""

import contextlib
import io
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image

from nago.data import Dataset, cache
from nago.data.images import centre
from nago.data.layouts import Reading
from nago.data.places import Place
from nago.data.sources import held_out, same_split
from nago.errors import ConfigError, NagoError
from nago.reporting.parts import Example
from nago.reporting.runs import Trained
from nago.train.evaluation import data_for_runs, evaluate
from nago.train.run import follow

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
    def _sources(self) -> list[Any]:
        return [follow(self.trained.manifest[key], self.trained.run.folder) for key in ("dataset", "data_dir")]

    @cached_property
    def _place(self) -> Place:
        return Place.of(*self._sources, **self.trained.manifest.get("reading", {}))

    @cached_property
    def _loaded(self) -> Dataset | str:
        trained = self.trained
        if self._sources[0] is None:
            return "It trained on arrays from Python, which a run does not keep."
        try:
            if self._place.folder is None and self._place.kind != "digits":
                return f"{self._place.name} is not on this machine."
            data = data_for_runs([trained.run], None, None, None, image_size=trained.image_size)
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
                return evaluate(self.trained.run.folder, self._loaded, device="cpu", precision="float32") | stored
        return stored

    def file_names(self, rows: Sequence[int]) -> list[str]:
        """Those of these test images. There are none for arrays, or for data that cannot be read."""
        data = self._loaded
        if isinstance(data, str) or not data.test or (data.test.facts is None and not data.test.is_photos):
            return []
        with contextlib.suppress(ConfigError):
            dataset, data_dir = self._sources
            split = same_split(dataset, data_dir, data.name, data.split)
            catalog = held_out(self._place.catalog(Reading(split, False, data.version)), write=False)
            listing = catalog.parts(with_test=True)["test"]
            names = listing.names
            if len(names) != len(data.test.labels) and (facts := cache.surveyed(listing, False).facts) is not None:
                names = [name for name, pixels in zip(names, facts["pixels"], strict=True) if pixels]  # Not broken.
            if len(names) == len(data.test.labels):
                return [names[row] for row in rows]
        return []

    def example(self, row: int, lines: Sequence[str]) -> Example:
        """The test input of that row above `lines`, or those alone."""
        if isinstance(self._loaded, str) or not (test := self._loaded.test):
            return Example(lines)
        images = test.images
        pixels = images[row] if isinstance(images, np.ndarray) else images.crop(row, centre(), _SIDE)
        if pixels is None:
            return Example(lines)
        if self.trained.inputs == "signal":
            return Example(lines, signal=list(map(_outline, pixels[0].T[:_CHANNELS])))
        return Example(lines, _png(pixels))
