"""Serve a split as normalised batches on a device, without making the host wait."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from nago import seeds
from nago.data import augment
from nago.data.dataset import Split

RESIDENT_BYTES = 2**30
"""A split up to this size is held on the device as uint8. A larger one is read batch by batch."""


class Batches:
    def __init__(
        self, split: Split, image_size: int, mean: Sequence[float], std: Sequence[float], device: torch.device
    ) -> None:
        self._split, self._size, self._device = split, image_size, device
        self._mean, self._std = torch.tensor(mean, device=device), torch.tensor(std, device=device)
        self._labels = torch.from_numpy(split.labels[split.rows]).to(device)
        fits = len(split) * split.images[0].nbytes <= RESIDENT_BYTES
        self._images = torch.from_numpy(split.images[split.rows]).to(device) if fits else None

    def _read(self, order: np.ndarray, batch_size: int) -> Iterator[tuple[Tensor, Tensor]]:
        for start, picks in enumerate(torch.from_numpy(order).to(self._device).split(batch_size)):
            if self._images is not None:
                images = self._images[picks]
            else:
                rows = self._split.rows[order[start * batch_size : (start + 1) * batch_size]]
                images = torch.from_numpy(self._split.images[rows])
                images = images.pin_memory() if self._device.type == "cuda" else images
            yield images.to(self._device, non_blocking=True) / 255, self._labels[picks]

    def _centre(self, x: Tensor) -> Tensor:
        margin = (x.shape[1] - self._size) // 2
        return x[:, margin : margin + self._size, margin : margin + self._size]

    def in_order(self, batch_size: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Every image once, as (images, channels, height, width), with its label."""
        for x, labels in self._read(np.arange(len(self._split)), batch_size):
            yield ((self._centre(x) - self._mean) / self._std).permute(0, 3, 1, 2), labels

    def shuffled(self, batch_size: int, kind: str, cutout: int, seed: int) -> Iterator[tuple[Tensor, Tensor]]:
        """One augmented epoch. The images that do not fill a last batch sit out, so that every step has one shape."""
        order = seeds.stream(seed, "order").permutation(len(self._split))
        generator = torch.Generator(self._device).manual_seed(seeds.derive(seed, "augment"))
        for x, labels in self._read(order[: len(order) // batch_size * batch_size], batch_size):
            if kind == "photo":
                x = augment.colour_jitter(augment.resized_crop(x, self._size, generator), generator)
            elif kind == "none":
                x = self._centre(x)
            else:
                x = augment.shift_and_flip(self._centre(x), self._size // 8 if kind == "crop" else 0, generator)
            x = (x - self._mean) / self._std
            yield (augment.cut_out(x, cutout, generator) if cutout else x).permute(0, 3, 1, 2), labels
