"""The training loop, for any nn.Module."""

import contextlib
import gc
import inspect
import logging
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from nago import files, memory, ranks, seeds
from nago.data import Dataset
from nago.data.batches import Batches
from nago.data.mixing import mixed
from nago.errors import ConfigError, TrainingError
from nago.settings import Execution, OwnCode, Recipe
from nago.train import backends
from nago.train.device import is_out_of_memory, pick_device, pick_dtype, seed_torch
from nago.train.losses import criterion
from nago.train.modules import costs_of, frozen_parts, memory_format
from nago.train.pausing import Pause, Streams
from nago.train.process_group import ProcessGroup
from nago.train.step import Step
from nago.train.units import Units, set_units

Checkpoint = dict[str, Any]
"""All that is needed to go on after an epoch: the `Step`'s state, and the `history` of each epoch's metrics.

One that was stored `within` the next epoch has that epoch's steps, totals, seconds and random streams under that key.
"""
log = logging.getLogger(__name__)


def train(
    model: nn.Module,
    data: Dataset,
    recipe: Recipe,
    execution: Execution,
    seed: int,
    checkpoint: Checkpoint | None = None,
    on_step: Callable[[int, int], object] | None = None,
    own: OwnCode | None = None,
    pause: Pause | None = None,
) -> Iterator[Checkpoint]:
    """Train `model` in place, from its present weights or from `checkpoint`. Yields a checkpoint after each epoch.

    If a batch does not fit in memory, the epoch starts again with the batch in twice as many parts. When `pause`
    asks, it is given a checkpoint within the epoch.
    """
    device = pick_device(execution.device)
    group = ProcessGroup.join(device)
    steps_per_epoch = len(data.train) // recipe.batch_size
    total_steps = recipe.epochs * steps_per_epoch
    batches = Batches(data.train, data.image_size, *data.normalisation, device, execution.workers, group.share)
    layout = memory_format(model, data.shape, execution.fused, device)
    frozen = frozen_parts(model)
    set_units(model, None)
    standardised = Units(*data.units).standardised(device) if data.units else None
    model.to(device).to(memory_format=layout)
    own = own or OwnCode()
    loss_of = criterion(recipe, data, own.loss, device)
    step = Step(model, recipe, device, pick_dtype(execution, device), group.size, layout, execution.fused, loss_of)
    checkpoint = checkpoint or step.state() | {"history": [], "batch_splits": 1}
    with files.intact("The run's checkpoint"):
        step.restore(checkpoint)
        step.splits = min(checkpoint["batch_splits"], step.most_splits)
    if device.type == "cpu":
        _split_to_fit(step, costs_of(model, data.shape).memory * (0.75 if execution.low_memory else 1.5))
    backend: backends.Backend | None = None

    while (epoch := len(checkpoint["history"])) < recipe.epochs:
        within = checkpoint.get("within", {})
        started = time.perf_counter() - within.get("seconds", 0)
        epoch_seed = seeds.derive(seed, "epoch", epoch)
        first = epoch * steps_per_epoch
        done = within.get("steps", 0)
        model.train()
        for part in frozen:
            part.training = False
        step.totals.copy_(within["totals"] / group.size if within else torch.zeros(2))
        with _quick_statistics(model, total_steps), _OutOfMemory(tolerated=group.size == 1) as attempt:
            streams = Streams(batches.generator(epoch_seed), seeds.stream(epoch_seed, "mixing", group.rank))
            seed_torch(device, seeds.derive(epoch_seed, "transform", group.rank))
            if within:
                streams.restore(within["streams"], group)
            shuffled = batches.shuffled(
                recipe.batch_size, recipe.augment, recipe.cutout, epoch_seed, done, streams.augmenting
            )
            for index, (images, labels) in enumerate(shuffled, first + done):
                if labels.ndim == 2:
                    labels = standardised(labels) if standardised else labels.float()
                if own.transform:
                    images, labels = _transformed(own.transform, images, labels)
                if recipe.mixup or recipe.cutmix:
                    outputs = len(data.class_names)
                    images, labels = mixed(images, labels, outputs, recipe.mixup, recipe.cutmix, streams.mixing)
                if backend is None:  # Its set-up does not count as training time.
                    before = time.perf_counter()
                    totals = step.totals.clone()
                    with torch.random.fork_rng([device] if device.type == "cuda" else []):
                        backend = backends.choose(step, images, labels, execution)
                    step.totals.copy_(totals)
                    started += time.perf_counter() - before
                if index == first:
                    seed_torch(device, seeds.derive(epoch_seed, "dropout", group.rank))
                if index == first + done:
                    step.set_drop_path(recipe.drop_path * epoch / recipe.epochs)
                step.set_rate(recipe.rate_at(index, steps_per_epoch))
                backend.run(images, labels)
                step.update_average(index)
                if on_step:
                    on_step(index + 1, total_steps)
                if pause and index + 1 < first + steps_per_epoch and pause.is_asked(index, group):
                    so_far = _so_far(step, group, streams, index + 1 - first, time.perf_counter() - started)
                    pause.store(so_far | {"history": checkpoint["history"]})
        if attempt.ran_out:
            backend = step.executor = None
            step.release()
            gc.collect()
            torch.cuda.empty_cache()
            step.restore(checkpoint)
            _split_further(step)
            continue

        images_seen = steps_per_epoch * recipe.batch_size
        _average_statistics(step, group)
        loss, accuracy = (group.total(step.totals) / images_seen).tolist()  # The epoch's one wait for the device.
        seconds = time.perf_counter() - started
        state = step.state()
        if not math.isfinite(loss) or not all(x.isfinite().all() for x in model.parameters()):
            raise TrainingError(f"Training diverged in epoch {epoch + 1}. Lower --learning-rate.")
        metrics = {
            "epoch": epoch + 1,
            "train_loss": loss,
            **({"train_accuracy": accuracy} if data.kind.has_classes else {}),
            "learning_rate": recipe.rate_at(first, steps_per_epoch),
            "seconds": seconds,
            "images_per_second": images_seen / seconds,
        }
        history = [*checkpoint["history"], metrics]
        assert backend is not None
        checkpoint = state | {"history": history, "batch_splits": step.splits} | backend.record()
        yield checkpoint


def _average_statistics(step: Step, group: ProcessGroup) -> None:
    for tensors in dict(step.model.named_buffers()), step.average:
        group.average_statistics(tensors)


def _so_far(step: Step, group: ProcessGroup, streams: Streams, steps: int, seconds: float) -> Checkpoint:
    _average_statistics(step, group)
    within = {
        "steps": steps,
        "seconds": seconds,
        "totals": group.total(step.totals.clone()).cpu(),
        "streams": group.gathered(streams.state()),
    }
    return step.state() | {"batch_splits": step.splits, "within": within}


def weights_of(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """The weights that an epoch ends with: the averaged ones, if the recipe averages."""
    return {**checkpoint["model"], **checkpoint.get("average", {})}


def _transformed(transform: Callable[..., Any], images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """A transform with one parameter gets the images alone, and any may return the images alone."""
    try:
        inspect.signature(getattr(transform, "forward", transform)).bind(images, labels)
    except TypeError:
        result = transform(images)
    else:
        result = transform(images, labels)
    images, labels = result if isinstance(result, tuple | list) and len(result) == 2 else (result, labels)
    if not isinstance(images, Tensor) or not isinstance(labels, Tensor) or len(images) != len(labels):
        raise ConfigError("transform must return the batch's images and labels, as tensors of one length.")
    return images, labels


@contextlib.contextmanager
def _quick_statistics(model: nn.Module, total_steps: int) -> Iterator[None]:
    """Raise BatchNorm's momentum in a run of few steps, which must still forget the initial statistics."""
    norms = [norm for norm in model.modules() if isinstance(norm, nn.BatchNorm1d | nn.BatchNorm2d)]
    own = {norm: norm.momentum for norm in norms if norm.momentum}
    for norm, momentum in own.items():
        norm.momentum = min(1.0, max(momentum, 8 / total_steps))
    try:
        yield
    finally:
        for norm, momentum in own.items():
            norm.momentum = momentum


class _OutOfMemory:
    """Catches that error, and drops its traceback, which holds the failed step's activations.

    Under torchrun it is not `tolerated`, since the other ranks would not start again.
    """

    def __init__(self, tolerated: bool) -> None:
        self._tolerated = tolerated
        self.ran_out = False

    def __enter__(self) -> "_OutOfMemory":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        self.ran_out = self._tolerated and error is not None and is_out_of_memory(error)
        return self.ran_out


def _split_to_fit(step: Step, mib_per_image: float) -> None:
    """Linux kills a process that takes too much memory, and raises no error to react to."""
    needed = mib_per_image * 2**20 * 2 * step.most_splits * ranks.count(local=True)
    while needed / step.splits > memory.free_bytes():
        _split_further(step)


def _split_further(step: Step) -> None:
    if step.splits >= step.most_splits:
        raise TrainingError("Out of memory, even for two images at once. Use --low-memory or a smaller network.")
    step.splits = min(2 * step.splits, step.most_splits)
    log.warning("A batch does not fit in memory. Running it in %d parts.", step.splits)
