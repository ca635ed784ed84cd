"""Train and score what stands on a frozen trunk, from the trunk's cached maps of a few views of each image."""

import copy
import hashlib
import importlib.util
import itertools
import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nago.architecture.trunk import Trunk
from nago.core import seeds
from nago.core.errors import ConfigError
from nago.data import maps
from nago.data.batches import Batch, Batches, epoch_order
from nago.data.split import Split
from nago.models.exporter import INPUT, checked_graph, random_batches, session_of
from nago.settings import Execution, Recipe
from nago.settings.recipe import MIRRORING_AUGMENTS
from nago.train.device import ProcessGroup, pick_device
from nago.train.spec import DataSpec

VERSION = 1
"""Of the way in which a view is made. It is part of every key."""
PLAIN, MIRRORED = "plain", "mirrored"
EPOCHS_A_VIEW, MOST_VIEWS = 8, 8
_IMAGES_AT_ONCE, _PIXELS_AT_ONCE = 128, 2**20
LEAST_EXPORTED_FLOPS = 1e10
"""Of one pass over the training split. Below this, ONNX Runtime would not win back the time that an export takes."""
_PIXELS_IN_CACHE = 2**15
_MOST_SESSIONS = 8
_sessions: dict[object, Any] = {}
log = logging.getLogger(__name__)
_LARGEST = float(np.finfo(maps.DTYPE).max)


def views_of(recipe: Recipe) -> list[str]:
    """The images, their mirror images if the recipe mirrors, and draws of its augmentation, more in a longer run."""
    fixed = [PLAIN, MIRRORED] if recipe.augment in MIRRORING_AUGMENTS else [PLAIN]
    if recipe.augment in ("none", "flip") and not recipe.cutout:
        return fixed
    count = min(MOST_VIEWS, max(2, 1 + recipe.epochs // EPOCHS_A_VIEW))
    return fixed + [f"{recipe.augment} {recipe.cutout} {draw}" for draw in range(count - len(fixed))]


class CachedViews:
    """The interface of `Batches`, for maps. In each epoch, an image is in one of its `views`, by chance.

    `places` has the index into those of each image of `split`.
    """

    def __init__(self, views: Sequence[np.ndarray], places: np.ndarray, split: Split, device: torch.device) -> None:
        self._views = views
        self._places = places
        self._labels = torch.from_numpy(split.labels[split.rows])
        self._device = device
        group = ProcessGroup.join(device)
        self._own = slice(group.rank, None, group.size)

    def _batch(self, picks: np.ndarray, views: Iterable[int]) -> Batch:
        stacked = np.stack([self._views[view][place] for place, view in zip(self._places[picks], views, strict=True)])
        found = torch.from_numpy(stacked).to(self._device).float().permute(0, 3, 1, 2)
        return found, self._labels[picks].to(self._device)

    def generator(self, seed: int) -> torch.Generator:
        return torch.Generator(self._device).manual_seed(seed)

    def shuffled(self, batch_size: int, kind: str, cutout: int, seed: int, start: int, _: object) -> Iterator[Batch]:
        views = seeds.stream(seed, "views").integers(len(self._views), size=len(self._labels))
        for picks in epoch_order(len(self._labels), batch_size, seed)[start:, self._own]:
            yield self._batch(picks, views[picks])

    def in_order(self, batch_size: int) -> Iterator[Batch]:
        own = np.arange(len(self._labels))[self._own]
        for start in range(0, len(own), batch_size):
            yield self._batch(picks := own[start : start + batch_size], [0] * len(picks))


class FrozenTrunk:
    """The `module` of a trunk, for the images of `data`. A call gives the maps of a batch, in float32."""

    def __init__(self, module: nn.Module, trunk: Trunk, data: DataSpec, execution: Execution) -> None:
        self._trunk = trunk
        self._data = data.chosen
        self._pool = data.whole.train
        self._execution = execution
        self._device = pick_device(execution.device)
        self._module = module
        self._bound = execution.map_cache * 2**30
        self.shape = trunk.width, *trunk.sides

    def __call__(self, images: Tensor) -> Tensor:
        if self._is_exported and images.shape[1:] == self._trunk.input_shape and (session := self._session):
            parts = images.contiguous().split(max(1, _PIXELS_IN_CACHE // images[0, 0].numel()))
            return torch.cat([torch.from_numpy(session.run(None, {INPUT: part.numpy()})[0]) for part in parts])
        module = self._module if images.is_cpu else self._module.to(self._device)
        with torch.no_grad():
            found: Tensor = module(images.contiguous(memory_format=torch.channels_last))
        return found

    @cached_property
    def _is_exported(self) -> bool:
        """Whether ONNX Runtime computes the maps. It folds BatchNorm, and gains nothing on a transformer.

        No clock decides this, so that a run repeats exactly.
        """
        return (
            self._device.type == "cpu"
            and len(self._pool) * self._trunk.flops >= LEAST_EXPORTED_FLOPS
            and any(isinstance(layer, nn.BatchNorm2d) for layer in self._module.modules())
            and all(map(importlib.util.find_spec, ("onnx", "onnxruntime")))
        )

    @cached_property
    def _session(self) -> Any:
        """None if the graph does not agree with the module. The trainings of one process share it."""
        key = self._weights_key, self._trunk, torch.get_num_threads()
        if key not in _sessions:
            shape = self._trunk.input_shape
            try:
                graph = checked_graph(copy.deepcopy(self._module), shape, random_batches(shape))
                _sessions[key] = session_of(graph.SerializeToString())
            except ConfigError as error:
                log.debug("PyTorch computes the maps. %s", error)
                _sessions[key] = None
            if len(_sessions) > _MOST_SESSIONS:
                del _sessions[next(iter(_sessions))]
        return _sessions[key]

    @cached_property
    def _weights_key(self) -> str:
        digest = hashlib.sha256()
        for name, x in self._module.state_dict().items():
            digest.update(name.encode() + x.cpu().contiguous().numpy().tobytes())
        return digest.hexdigest()

    @cached_property
    def _key(self) -> str:
        """All that the maps depend on, but for the images and the view."""
        data = self._data
        names = "timm", "torch", "PIL", *["onnxruntime"] * self._is_exported
        libraries = [importlib.import_module(name).__version__ for name in names]
        inputs = data.normalisation, data.centre_crop, data.version
        return repr((VERSION, libraries, self._weights_key, asdict(self._trunk), inputs))

    def _shape(self, split: Split) -> tuple[int, ...]:
        return len(split), *self._trunk.sides, self._trunk.width

    def _computed(self, split: Split, view: str) -> Iterator[np.ndarray]:
        data = self._data
        batches = Batches(split, data.image_size, *data.normalisation, self._device, self._execution.workers)
        count = min(_IMAGES_AT_ONCE, max(1, _PIXELS_AT_ONCE // math.prod(data.shape[1:])))
        if view in (PLAIN, MIRRORED):
            found = batches.in_order(count)
        else:
            kind, cutout, _ = view.split()
            found = batches.augmented_in_order(count, kind, int(cutout), seeds.derive(0, view))
        for images, _labels in found:
            computed = self(images.flip(3) if view == MIRRORED else images).clamp(-_LARGEST, _LARGEST)
            yield computed.permute(0, 2, 3, 1).half().cpu().numpy()

    def _view(self, split: Split, content: str, view: str) -> np.ndarray | None:
        key = hashlib.sha256(f"{self._key} {content} {view}".encode()).hexdigest()[:32]
        return maps.cached(key, self._shape(split), self._bound, lambda: self._computed(split, view))

    def _stored_with(self, split: Split) -> Split:
        """The whole training split, if most of it is in use. Other subsets, as of a final training, then share it."""
        is_most = split.images is self._pool.images and 2 * len(self._data.train) > len(self._pool)
        return self._pool if is_most and np.isin(split.rows, self._pool.rows).all() else split

    def cached(self, split: Split, views: Sequence[str] = (PLAIN,)) -> CachedViews | None:
        """As many of the `views` as fit the bound, beside any other maps of this training. None if too few do.

        One view would be no augmentation at all, so then the maps are better computed as they are needed.
        """
        stored = self._stored_with(split)
        room = self._bound
        if split.rows is self._data.train.rows and self._data.validation:
            other = self._stored_with(self._data.validation)
            room -= 0 if other is stored else maps.bytes_of(self._shape(other))
        fitting = views[: max(0, int(room // maps.bytes_of(self._shape(stored))))]
        if len(fitting) < min(2, len(views)):
            return None
        content = stored.content_key()
        arrays = (self._view(stored, content, view) for view in fitting)
        found: list[Any] = list(itertools.takewhile(lambda array: array is not None, arrays))
        if len(found) < min(2, len(views)):
            return None
        order = np.argsort(stored.rows)
        return CachedViews(found, order[np.searchsorted(stored.rows, split.rows, sorter=order)], split, self._device)
