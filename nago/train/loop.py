"""The loops that train and score any nn.Module. Training pauses to be stored when its job is about to end."""

import contextlib
import gc
import inspect
import json
import logging
import math
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nago.core import files, machine, seeds
from nago.core.errors import ConfigError, TrainingError
from nago.core.sizes import Shape
from nago.data.augment import mixed
from nago.data.batches import Batches
from nago.data.dataset import Dataset
from nago.data.split import Split
from nago.models.modules import Units, costs_of, frozen_parts, memory_format, outputs_of, set_units
from nago.models.network import Network
from nago.settings import CustomCode, Execution, Recipe
from nago.targets.base import MOST_LISTED, Scores
from nago.targets.groups import GroupedScores
from nago.train import backends
from nago.train.device import (
    ProcessGroup,
    autocast,
    is_out_of_memory,
    out_of_memory_words,
    pick_device,
    pick_dtype,
    safe_dtype,
    seed_torch,
)
from nago.train.lesson import Lesson, TaughtBatches
from nago.train.maps import CachedViews, FrozenTrunk, views_of
from nago.train.step import Step, criterion

_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1", "SIGUSR2") if hasattr(signal, name)]
_AGREE_EVERY = 16
"""Ranks must store at one step. Agreeing on that makes them wait for each other, so they do it this seldom."""
Checkpoint = dict[str, Any]
"""All that is needed to go on after an epoch: the `Step`'s state, and the `history` of each epoch's metrics.

One that was stored `within` the next epoch has that epoch's steps, totals, seconds and random streams under that key.
"""
log = logging.getLogger(__name__)
Normalisation = tuple[Sequence[float], Sequence[float]]
_DIVERGED = "Training diverged: the network's outputs are not finite. Lower --learning-rate."
_UNREADABLE = "No image to score on can be read. Run nago data check."


@dataclass
class Pause:
    """`heard` has the signals that have come since the last checkpoint. `save` stores one."""

    save: Callable[[dict[str, Any]], None]
    heard: set[int] = field(default_factory=set)

    def is_asked(self, step: int, group: ProcessGroup) -> bool:
        if group.size > 1:
            if step % _AGREE_EVERY:
                return False
            agreed = set().union(*group.gathered(set(self.heard)))
            self.heard |= agreed
            return bool(agreed)
        return bool(self.heard)

    def store(self, checkpoint: dict[str, Any]) -> None:
        """After a warning, training goes on. After SIGTERM, the process ends here."""
        self.save(checkpoint)
        self.end_if_told()
        self.heard.difference_update(number for number in _SIGNALS if number != signal.SIGTERM)

    def end_if_told(self) -> None:
        if signal.SIGTERM in self.heard:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)


@contextlib.contextmanager
def listening(save: Callable[[dict[str, Any]], None], is_stored: bool) -> Iterator[Pause | None]:
    """Hear those of the signals that the program does not handle itself. Only the main thread can."""
    if not is_stored:
        yield None
        return
    pause = Pause(save)
    is_main = threading.current_thread() is threading.main_thread()
    free = {signal.SIG_DFL, signal.SIG_IGN}
    earlier = {number: signal.getsignal(number) for number in _SIGNALS if is_main and signal.getsignal(number) in free}
    if earlier.get(signal.SIGTERM) == signal.SIG_IGN:
        del earlier[signal.SIGTERM]
    for number in earlier:
        signal.signal(number, lambda number, _: pause.heard.add(number))
    try:
        yield pause
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
        pause.end_if_told()


@dataclass(frozen=True)
class Streams:
    """The random streams that one rank draws from within an epoch."""

    augmenting: torch.Generator
    mixing: np.random.Generator

    @property
    def _dropout(self) -> list[torch.Generator]:
        device = self.augmenting.device
        on_gpu = [torch.cuda.default_generators[device.index or 0]] if device.type == "cuda" else []
        return [torch.default_generator, *on_gpu]

    def state(self) -> dict[str, Any]:
        return {
            "torch": [generator.get_state() for generator in (self.augmenting, *self._dropout)],
            "mixing": json.dumps(self.mixing.bit_generator.state),
        }

    def restore(self, states: list[dict[str, Any]], group: ProcessGroup) -> None:
        """`states` has one for each rank. With other ranks or another kind of device, the streams stay as they are."""
        generators = [self.augmenting, *self._dropout]
        if len(states) == group.size and len(states[0]["torch"]) == len(generators):
            for generator, state in zip(generators, states[group.rank]["torch"], strict=True):
                generator.set_state(state)
            self.mixing.bit_generator.state = json.loads(states[group.rank]["mixing"])


class Pace:
    """Spreads a schedule over what is left of `seconds` at its first step, and at least over half of them."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._end = time.perf_counter() + seconds
        self._first: tuple[int, float] | None = None

    def due(self, step: int, total: int) -> int:
        """The step that should be next by the clock."""
        now = time.perf_counter()
        first, started = self._first = self._first or (step, now)
        return first + int((total - first) * (now - started) / max(self._end - started, self._seconds / 2))


@dataclass(frozen=True)
class Phase:
    """Some epochs of a training, which follow `earlier` ones. Forward passes run within any `mode`.

    With a `trunk`, `model` takes its maps and not the images. Behind its `pace`, it leaves batches and epochs out.
    A model that `is_exposed` is the user's own object, which callbacks may change at any step.
    """

    model: nn.Module
    recipe: Recipe
    execution: Execution
    seed: int
    mode: contextlib.AbstractContextManager[object] | None = None
    trunk: FrozenTrunk | None = None
    earlier: int = 0
    lesson: Lesson | None = None
    pace: Pace | None = None
    is_exposed: bool = False

    @property
    def last_epoch(self) -> int:
        return self.earlier + self.recipe.epochs

    def dtype(self, data: Dataset, device: torch.device) -> torch.dtype:
        """That of its feature maps."""
        return safe_dtype(pick_dtype(self.execution, device), self.model, (self.trunk or data).shape, device)


def train(
    phase: Phase,
    data: Dataset,
    checkpoint: Checkpoint | None = None,
    on_step: Callable[[int, int], object] | None = None,
    own: CustomCode | None = None,
    pause: Pause | None = None,
) -> Iterator[Checkpoint]:
    """Train in place, from the present weights or from those of `checkpoint`. Yields a checkpoint after each epoch.

    If a batch does not fit in memory, the epoch starts again with the batch in twice as many parts. When `pause`
    asks, it is given a checkpoint within the epoch.
    """
    model, execution, trunk = phase.model, phase.execution, phase.trunk
    # A study sets its recipe before whole groups decide how many inputs are left to train.
    recipe = replace(phase.recipe, batch_size=min(phase.recipe.batch_size, len(data.train)))
    own = own or CustomCode()
    device = pick_device(execution.device)
    group = ProcessGroup.join(device)
    batches = _batches(phase, data, own, device, group)
    steps_per_epoch = len(data.train) // recipe.batch_size
    if isinstance(batches, TaughtBatches):
        steps_per_epoch = batches.steps(recipe.batch_size)
    total_steps = recipe.epochs * steps_per_epoch
    shape = trunk.shape if trunk else data.shape
    layout = memory_format(model, shape, execution.fused, device)
    frozen = set(frozen_parts(model))
    set_units(model, None)
    standardised = Units(*data.units).standardised(device) if data.units else None
    model.to(device).to(memory_format=layout)
    loss_of = criterion(recipe, data, own.loss, device)
    step = Step(model, recipe, device, phase.dtype(data, device), group.size, layout, execution.fused, loss_of)
    step.mode = phase.mode or step.mode
    step.code += [own.loss, data.kind]
    if not checkpoint or checkpoint.keys() == {"history"}:
        checkpoint = {**step.state(), "history": [], "batch_splits": 1, **(checkpoint or {})}
    with files.intact("The run's checkpoint"):
        step.restore(checkpoint)
        step.splits = min(checkpoint["batch_splits"], step.most_splits)
    if device.type == "cpu":
        _split_to_fit(step, costs_of(model, shape).memory * (0.75 if execution.low_memory else 1.5))
    backend: backends.Backend | None = None

    while (epoch := epochs_done(checkpoint) - phase.earlier) < recipe.epochs:
        within = checkpoint.get("within", {})
        if phase.pace and backend and not within:
            epoch = min(recipe.epochs - 1, max(epoch, phase.pace.due(0, total_steps) // steps_per_epoch))
        epoch = within.get("epoch", epoch)
        started = time.perf_counter() - within.get("seconds", 0)
        epoch_seed = seeds.derive(phase.seed, "epoch", epoch)
        first = epoch * steps_per_epoch
        steps = done = within.get("steps", 0)
        skipped = 0
        step.check_not_thawed()
        frozen.update(frozen_parts(model) if model.training else ())  # A callback may have frozen more.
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
                    images = trunk(images) if trunk else images
                if recipe.mixup or recipe.cutmix:
                    outputs = len(data.class_names)
                    images, labels = mixed(images, labels, outputs, recipe.mixup, recipe.cutmix, streams.mixing)
                if index == first + done:
                    step.set_drop_path(recipe.drop_path * epoch / recipe.epochs)
                may_have_changed = index == first + done or (on_step and phase.is_exposed)
                if backend is None or (may_have_changed and backend.is_outdated(step)):
                    backend = None  # The memory of one graph is free before the next is captured.
                    before = time.perf_counter()
                    totals = step.totals.clone()
                    with torch.random.fork_rng([device] if device.type == "cuda" else []):
                        backend = backends.choose(step, images, labels, execution)
                    step.totals.copy_(totals)
                    started += time.perf_counter() - before  # The set-up does not count as training time.
                if index == first:
                    seed_torch(device, seeds.derive(epoch_seed, "dropout", group.rank))
                left = first + steps_per_epoch - 1 - index
                if phase.pace:
                    skipped = min(left, max(skipped, phase.pace.due(index, total_steps) - index))
                step.set_rate(recipe.rate_at(index + skipped, steps_per_epoch))
                backend.run(images, labels)
                steps += 1
                step.update_average(index)
                if on_step:
                    on_step(index + skipped + 1, total_steps)
                if skipped == left:
                    break
                if pause and pause.is_asked(index, group):
                    so_far = _so_far(step, group, streams, index + 1 - first, time.perf_counter() - started)
                    so_far["within"]["epoch"] = epoch
                    pause.store(so_far | {"history": checkpoint["history"]})
        if attempt.message:
            backend = step.executor = None
            step.release()
            gc.collect()
            torch.cuda.empty_cache()
            step.restore(checkpoint)
            _split_further(step, attempt.message)
            continue

        images_seen = steps * recipe.batch_size
        _average_statistics(step, group)
        loss, accuracy = (group.total(step.totals) / images_seen).tolist()  # The epoch's one wait for the device.
        seconds = time.perf_counter() - started
        state = step.state()
        if not math.isfinite(loss) or not all(x.isfinite().all() for x in model.parameters()):
            raise TrainingError(f"Training diverged in epoch {phase.earlier + epoch + 1}. Lower --learning-rate.")
        metrics = {
            "epoch": phase.earlier + epoch + 1,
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


class _Mapped:
    """The interface of `Batches`, for the maps that a `trunk` computes of them as they come."""

    def __init__(self, batches: Batches, trunk: FrozenTrunk) -> None:
        self._batches = batches
        self._trunk = trunk
        self.generator = batches.generator

    def shuffled(self, *arguments: Any) -> Iterator[tuple[Tensor, Tensor]]:
        return ((self._trunk(images), labels) for images, labels in self._batches.shuffled(*arguments))


def _batches(
    phase: Phase, data: Dataset, own: CustomCode, device: torch.device, group: ProcessGroup
) -> Batches | CachedViews | _Mapped | TaughtBatches:
    """A user's transform needs the images, so with one a trunk is applied afterwards."""
    trunk = None if own.transform else phase.trunk

    def of(split: Split) -> Batches | CachedViews | _Mapped:
        if cached := trunk and trunk.cached(split, views_of(phase.recipe)):
            return cached
        images = Batches(split, data.image_size, *data.normalisation, device, phase.execution.workers, group.share)
        return _Mapped(images, trunk) if trunk else images

    return TaughtBatches(phase.lesson, data, of, device) if phase.lesson else of(data.train)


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


def epochs_done(checkpoint: Checkpoint) -> int:
    """The number of its last epoch, which counts those that were left out."""
    history = checkpoint.get("history")
    return int(history[-1]["epoch"]) if history else 0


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
    """Catches that error, keeps its `message`, and drops its traceback, which holds the failed step's activations.

    Under torchrun it is not `tolerated`, since the other ranks would not start again.
    """

    def __init__(self, tolerated: bool) -> None:
        self._tolerated = tolerated
        self.message = ""

    def __enter__(self) -> "_OutOfMemory":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if self._tolerated and error is not None and is_out_of_memory(error):
            self.message = out_of_memory_words(error)
        return bool(self.message)


def _split_to_fit(step: Step, mib_per_image: float) -> None:
    """Linux kills a process that takes too much memory, and raises no error to react to."""
    needed = mib_per_image * 2**20 * 2 * step.most_splits * machine.rank_count(local=True)
    while needed / step.splits > machine.free_bytes():
        _split_further(step)


def _split_further(step: Step, cause: str = "") -> None:
    if step.splits >= step.most_splits:
        advice = "Out of memory, even for two images at once. Use --low-memory or a smaller network."
        raise TrainingError(f"{advice} {cause}".strip())
    step.splits = min(2 * step.splits, step.most_splits)
    log.warning("A batch does not fit in memory. Running it in %d parts.", step.splits)


def inference_batch(model: nn.Module, shape: Shape) -> int:
    """As many images as take about 256 MiB."""
    return max(1, min(128, int(256 / costs_of(model, shape).peak_memory)))


def outputs_for(
    model: nn.Module,
    data: Dataset,
    split: Split,
    normalisation: Normalisation,
    execution: Execution,
    trunk: FrozenTrunk | None = None,
) -> Iterator[tuple[Tensor, Tensor]]:
    """For each batch of this rank's share of the split, the model's outputs and the rows that they are for."""
    device = pick_device(execution.device)
    group = ProcessGroup.join(device)
    numbered = split.numbered()
    cached = trunk and trunk.cached(numbered)
    batches = cached or Batches(numbered, data.image_size, *normalisation, device, execution.workers, group.share)
    shape = trunk.shape if trunk else data.shape
    batch_size = inference_batch(model, shape)
    is_fused = isinstance(model, Network) and model.tuned
    dtype = torch.float32 if data.units else pick_dtype(execution, device)  # 16 bits would round numbers.
    dtype = safe_dtype(dtype, model.to(device).eval(), shape, device)
    for images, rows in batches.in_order(batch_size):
        images = trunk(images) if trunk and not cached else images
        with torch.no_grad(), autocast(device, dtype):
            outputs = outputs_of(model(images if is_fused else images.contiguous()))[0]
        yield outputs.to(torch.promote_types(outputs.dtype, torch.float32)), rows


def score(
    model: nn.Module,
    data: Dataset,
    split: Split,
    normalisation: Normalisation,
    execution: Execution,
    trunk: FrozenTrunk | None = None,
) -> Scores:
    """A model's predictions for a split of `data`, or for the `trunk`'s maps of it. One rank scores each image."""
    batches = outputs_for(model, data, split, normalisation, execution, trunk)
    return scores_of(batches, data, split, pick_device(execution.device))


def scores_of(batches: Iterable[tuple[Tensor, Tensor]], data: Dataset, split: Split, device: torch.device) -> Scores:
    """From this rank's batches of outputs, each with its rows."""
    group = ProcessGroup.join(device)
    labels = torch.tensor(split.labels, device=device)
    parts = [(data.kind.condensed(outputs, labels[rows]).double(), rows) for outputs, rows in batches]
    own = [[torch.cat(column).cpu().numpy() for column in zip(*parts, strict=True)]] if parts else []  # One wait.
    if not (found := [pair for share in group.gathered(own) for pair in share]):
        raise ConfigError(_UNREADABLE)
    condensed, scored = map(np.concatenate, zip(*found, strict=True))
    if not np.isfinite(condensed).all():
        raise TrainingError(_DIVERGED)

    def of(part: Any) -> Scores:
        return data.kind.scores(split.labels[scored[part]], condensed[part], scored[part], data.deviations)

    if split.groups is None:
        return of(slice(None))
    numbers, groups, counts = np.unique(split.groups[scored], return_inverse=True, return_counts=True)
    members = np.split(np.argsort(groups, kind="stable"), np.cumsum(counts)[:-1])
    figures = (of(part).summary() for part in members[:MOST_LISTED])
    kept = ({key: found[key] for key in ("images", data.kind.figures[0])} for found in figures)
    return GroupedScores(
        of(slice(None)), groups, dict(zip(map(split.group_name, numbers.tolist()), kept, strict=False))
    )


def test_metrics(scores: Scores, class_names: Sequence[str]) -> dict[str, Any]:
    """All figures on a test split."""
    if doubt := scores.doubt(class_names):
        logging.getLogger(__name__).warning("%s", doubt)
    found = scores.summary() | scores.details(class_names) | {"mistakes": scores.mistakes(class_names)}
    return {f"test_{name}": value for name, value in found.items()}
