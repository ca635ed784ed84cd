"""Serve a split as normalised batches on a device, without making the host wait."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from nago.core import seeds, sizes
from nago.core.errors import ConfigError
from nago.core.machine import usable_cores
from nago.core.sizes import Size
from nago.data import augment
from nago.data.augment import trivial_augment
from nago.data.dataset import stored_size, usual_augment
from nago.data.images import centre, whole
from nago.data.listing import CROP_DRAWS, Photos, random_window
from nago.data.split import Split
from nago.data.splitting import chunks

RESIDENT_BYTES = 2**30
"""Arrays up to this size are held on a GPU, or normalised once. Larger ones are read batch by batch."""
_AHEAD = 3
Batch = tuple[Tensor, Tensor]


def epoch_order(count: int, batch_size: int, seed: int) -> np.ndarray:
    """(steps, batch_size): the places of each batch. Those that do not fill a last one sit out."""
    order = seeds.stream(seed, "order").permutation(count)
    return order[: count // batch_size * batch_size].reshape(-1, batch_size)


class Batches:
    """`workers` threads decode photographs. `share` is (rank, ranks): each rank gets its own part of every batch."""

    def __init__(
        self,
        split: Split,
        image_size: Size,
        mean: Sequence[float],
        std: Sequence[float],
        device: torch.device,
        workers: int | None = None,
        share: tuple[int, int] = (0, 1),
    ) -> None:
        self._split, self._size, self._device = split, image_size, device
        self._workers, (self._rank, self._ranks) = workers or usable_cores(), share
        self._moments = np.array(mean), np.array(std)
        self._mean, self._std = torch.tensor(mean, device=device), torch.tensor(std, device=device)
        self._labels = torch.from_numpy(split.labels[split.rows]).to(device)
        value_bytes = 1 if split.is_eight_bit else 4
        fits = not split.is_photos and len(split) * split.array[0].size * value_bytes <= RESIDENT_BYTES
        fits &= not (split.is_eight_bit and device.type == "cpu")  # A copy would be no quicker to read from.
        self._images = torch.from_numpy(self._read(split.rows)).to(device) if fits else None

    def _read(self, rows: np.ndarray) -> np.ndarray:
        """uint8 as it is. Other values are normalised before they become float32, which keeps their fine steps."""
        array = self._split.array
        if self._split.is_eight_bit:
            return np.ascontiguousarray(array[rows])
        mean, std = self._moments
        result = np.empty((len(rows), *array.shape[1:]), np.float32)
        for start, part in chunks(result):
            part[:] = (array[rows[start : start + len(part)]] - mean) / std
        return result

    def _send(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array)
        return (tensor.pin_memory() if self._device.type == "cuda" else tensor).to(self._device, non_blocking=True)

    def _arrays(self, picks: Sequence[np.ndarray]) -> Iterator[Batch]:
        on_device = torch.from_numpy(np.concatenate(picks)).to(self._device).split(list(map(len, picks)))
        for chosen, indices in zip(picks, on_device, strict=True):
            held = self._images
            images = self._send(self._read(self._split.rows[chosen])) if held is None else held[indices]
            yield images / 255 if self._split.is_eight_bit else images, self._labels[indices]

    def _photos(self, picks: Iterable[np.ndarray], rng: np.random.Generator | None, fill: bool) -> Iterator[Batch]:
        """Random crops and flips with an `rng`, and else what evaluation sees.

        Stored work may meet a broken file, which is left out. To `fill` its place, other images of the batch are
        repeated.
        """
        photos: Photos = self._split.images  # type: ignore[assignment]
        side = sizes.side(self._size)
        middle = centre(side / sizes.side(stored_size(side))) if photos.crops else whole

        def load(row: int, draws: list[float] | None) -> np.ndarray | None:
            pixels = photos.crop(row, random_window(draws[1:]) if draws else middle, side)
            return (
                np.asarray(ImageOps.mirror(Image.fromarray(pixels)))
                if draws and draws[0] < 0.5 and pixels is not None
                else pixels
            )

        def finish(rows: np.ndarray, futures: list[Future[np.ndarray | None]]) -> Iterator[Batch]:
            found = [future.result() for future in futures]
            if not (good := [index for index, pixels in enumerate(found) if pixels is not None]):
                if fill:
                    raise ConfigError("No image of a whole batch can be read. Run nago data check.")
                return
            good = np.resize(good, len(found)).tolist() if fill else good
            images = np.stack([pixels for index in good if (pixels := found[index]) is not None])
            yield self._send(images) / 255, self._send(self._split.labels[rows[good]])

        pool, queue = ThreadPoolExecutor(self._workers), deque[tuple[np.ndarray, list[Future[np.ndarray | None]]]]()
        try:
            for chosen in picks:
                rows = self._split.rows[chosen]
                draws = rng.random((len(rows), 1 + CROP_DRAWS)).tolist() if rng else [None] * len(rows)
                queue.append((rows, [pool.submit(load, *job) for job in zip(rows.tolist(), draws, strict=True)]))
                if len(queue) > _AHEAD:
                    yield from finish(*queue.popleft())
            while queue:
                yield from finish(*queue.popleft())
        finally:
            pool.shutdown(cancel_futures=True)

    def _centre(self, x: Tensor) -> Tensor:
        height, width = sizes.sides(self._size)
        top = (x.shape[1] - height) // 2
        left = (x.shape[2] - width) // 2
        return x[:, top : top + height, left : left + width]

    def _channels_first(self, x: Tensor) -> Tensor:
        return x[:, 0].permute(0, 2, 1) if sizes.is_signal(self._size) else x.permute(0, 3, 1, 2)

    def _shifted(self, x: Tensor, kind: str, generator: torch.Generator) -> Tensor:
        """A signal's ends are repeated, since a step to 0 would be a feature."""
        share = {"flip": 0, "light": 1 / 16}.get(kind, 1 / 8)
        height, width = ((round if kind == "light" else int)(share * side) for side in sizes.sides(self._size))
        mode = "replicate" if sizes.is_signal(self._size) else "reflect" if kind == "light" else "constant"
        return augment.shift_and_flip(x, (height, width), generator, 0 if kind == "shift" else 0.5, mode)

    def _normalised(self, x: Tensor) -> Tensor:
        """By whole rows of pixels, since a few channels do not fill a vector."""
        if not self._split.is_eight_bit:
            return x
        mean, std = (own.expand(x.shape[2:]).flatten() for own in (self._mean, self._std))
        return (x.flatten(2) - mean).div_(std).view(x.shape)

    def in_order(self, batch_size: int) -> Iterator[Batch]:
        """Every image once among all ranks, with its label. A batch has the shape that a model takes."""
        own = np.arange(len(self._split))[self._rank :: self._ranks]
        if picks := [own[start : start + batch_size] for start in range(0, len(own), batch_size)]:
            for x, labels in self._photos(picks, None, fill=False) if self._split.is_photos else self._arrays(picks):
                yield self._channels_first(self._normalised(self._centre(x))), labels

    def generator(self, seed: int) -> torch.Generator:
        """What augments the epoch with that seed."""
        return torch.Generator(self._device).manual_seed(seeds.derive(seed, "augment", self._rank))

    def shuffled(
        self,
        batch_size: int,
        kind: str,
        cutout: int,
        seed: int,
        start: int = 0,
        generator: torch.Generator | None = None,
    ) -> Iterator[Batch]:
        """One augmented epoch. The images that do not fill a last batch sit out, so that every step has one shape.

        `kind` is none, flip, shift (a padded crop), crop (both), photo (a resized crop, a flip and colour jitter),
        light (a small shift and a flip), turn (light, and right angles), or strong: crop or photo, as is usual for the
        image size, and then TrivialAugment. For signals it may also be mask (the cutout alone) or warp, and for
        spectrograms sound.

        To go on within an epoch, give the batch to `start` at, and the `generator` as it then stood.
        """
        picks = list(epoch_order(len(self._split), batch_size, seed)[:, self._rank :: self._ranks])
        return self._augmented(picks, kind, cutout, seed, start, generator or self.generator(seed))

    def augmented_in_order(self, batch_size: int, kind: str, cutout: int, seed: int) -> Iterator[Batch]:
        """Every image once, augmented as in `shuffled`."""
        picks = np.split(np.arange(len(self._split)), range(batch_size, len(self._split), batch_size))
        return self._augmented(picks, kind, cutout, seed, 0, self.generator(seed))

    def _augmented(
        self, picks: list[np.ndarray], kind: str, cutout: int, seed: int, start: int, generator: torch.Generator
    ) -> Iterator[Batch]:
        is_strong = kind == "strong"
        if is_strong:
            kind = usual_augment(self._size)
        is_photos = self._split.is_photos
        crops = np.random.default_rng(seeds.derive(seed, "augment", self._rank)) if kind == "photo" else None
        if crops:
            crops.bit_generator.advance(sum(map(len, picks[:start])) * (1 + CROP_DRAWS))  # type: ignore[attr-defined]
        picks = picks[start:]
        for x, labels in self._photos(picks, crops, fill=True) if is_photos else self._arrays(picks):
            if kind == "photo":
                x = augment.colour_jitter(x if is_photos else augment.resized_crop(x, self._size, generator), generator)
            elif kind in ("none", "mask"):
                x = self._centre(x)
            elif kind == "turn":
                x = augment.turned(self._shifted(self._centre(x), "light", generator), generator)
            elif kind == "sound":
                x = augment.vary_sound(x, generator)
            elif kind == "warp":
                x = augment.warp(self._centre(x), generator)
            else:
                x = self._shifted(self._centre(x), kind, generator)
            if is_strong:
                x = trivial_augment(x, generator)
            x = self._normalised(x)
            yield self._channels_first(augment.cut_out(x, cutout, generator) if cutout else x), labels
