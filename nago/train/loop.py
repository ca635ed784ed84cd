"""Train a network epoch by epoch, from its start or from a checkpoint."""

import gc
import logging
import math
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nago import ranks, seeds
from nago.architecture import Architecture, count_costs
from nago.data import Dataset
from nago.data.batches import Batches
from nago.errors import TrainingError
from nago.models import create_model
from nago.train import replay
from nago.train.device import free_host_memory, is_out_of_memory, pick_dtype, seed_torch
from nago.train.settings import Execution, Recipe
from nago.train.step import Step
from nago.train.team import Team

COMPILE_FROM_MIB = 4_000
"""The activations, summed over a run, from which compiling on a CPU is the default. Two cores save the build's time."""
log = logging.getLogger(__name__)


class Loop:
    """`checkpoint` is all that is needed to go on after the last finished epoch."""

    def __init__(
        self, arch: Architecture, data: Dataset, recipe: Recipe, execution: Execution, device: torch.device, seed: int
    ) -> None:
        self._recipe, self._device, self._seed, self._team = recipe, device, seed, Team.join(device)
        self._own_images = recipe.batch_size // self._team.size
        self.steps_per_epoch = len(data.train) // recipe.batch_size
        self.dtype, memory = pick_dtype(execution, device), count_costs(arch).memory
        repays = device.type == "cpu" and memory * len(data.train) * recipe.epochs >= COMPILE_FROM_MIB

        seed_torch(device, seeds.derive(seed, "weights"))
        self.model = create_model(
            *(arch, execution.tuned, recipe.aux_weight > 0, recipe.drop_path),
            compile=repays if execution.compile is None else execution.compile,
            low_memory=execution.low_memory,
        ).to(device)
        for module in self.model.modules():
            if isinstance(module, torch.nn.BatchNorm2d):  # A run of few steps must still forget the initial statistics.
                module.momentum = min(1.0, max(0.1, 8 / (recipe.epochs * self.steps_per_epoch)))
        share = self._team.rank, self._team.size
        self._batches = Batches(data.train, data.image_size, *data.normalisation, device, execution.workers, share)
        self._step = Step(self.model, recipe, device, self.dtype, self._team.size)
        self._run: Callable[[Tensor, Tensor], None] | None = None
        self.checkpoint: dict[str, Any] = self._step.state() | {"history": [], "batch_splits": 1}
        # Linux kills a process that takes too much memory, and raises no error to react to.
        self._needed = (
            memory * 2**20 * self._own_images * ranks.count(local=True) * (0.75 if execution.low_memory else 1.5)
        )

    def resume(self, checkpoint: dict[str, Any]) -> None:
        self._step.restore(checkpoint)
        self._step.splits = min(checkpoint["batch_splits"], self._own_images // 2)
        self.checkpoint = checkpoint

    def epoch(self, on_step: Callable[[int, int], object]) -> dict[str, Any]:
        """Run the next epoch. If a batch does not fit, start that epoch again with the batch in twice the parts."""
        while (
            self._run is None and self._device.type == "cpu" and self._needed / self._step.splits > free_host_memory()
        ):
            self._split_further()
        while True:
            try:
                metrics = self._try_epoch(len(self.checkpoint["history"]), on_step)
                break
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error) or self._team.size > 1:  # The other ranks would not start again.
                    raise
            # Outside the handler, whose traceback holds the failed step's activations.
            self._run = None
            self._step.release()
            gc.collect()
            torch.cuda.empty_cache()
            self._step.restore(self.checkpoint)
            self._split_further()
        state = self._step.state()
        if not (math.isfinite(metrics["train_loss"]) and all(x.isfinite().all() for x in state["model"].values())):
            raise TrainingError(f"Training diverged in epoch {metrics['epoch']}. Lower --learning-rate.")
        self.checkpoint = state | {"history": [*self.checkpoint["history"], metrics], "batch_splits": self._step.splits}
        return metrics

    def _split_further(self) -> None:
        most = self._own_images // 2
        if self._step.splits >= most:
            raise TrainingError("Out of memory, even for two images at once. Use --low-memory or a smaller network.")
        self._step.splits = min(2 * self._step.splits, most)
        log.warning(
            "A batch of %d does not fit in memory. Running it in %d parts.", self._recipe.batch_size, self._step.splits
        )

    def _try_epoch(self, epoch: int, on_step: Callable[[int, int], object]) -> dict[str, Any]:
        recipe, step, started = self._recipe, self._step, time.perf_counter()
        seed, first = seeds.derive(self._seed, "epoch", epoch), epoch * self.steps_per_epoch
        self.model.train()
        step.totals.zero_()
        batches = self._batches.shuffled(recipe.batch_size, recipe.augment, recipe.cutout, seed)
        for index, (images, labels) in enumerate(batches, first):
            if self._run is None:
                self._run = self._runner(images, labels)
            if index == first:
                seed_torch(self._device, seeds.derive(seed, "dropout", self._team.rank))
                self.model.set_drop_path(recipe.drop_path * epoch / recipe.epochs)
            step.set_rate(recipe.rate_at(index, self.steps_per_epoch))
            self._run(images, labels)
            on_step(index + 1, recipe.epochs * self.steps_per_epoch)
        images_seen = self.steps_per_epoch * recipe.batch_size
        self._team.average_statistics(self.model)
        loss, accuracy = (self._team.total(step.totals) / images_seen).tolist()  # The epoch's one wait for the device.
        seconds = time.perf_counter() - started
        return {
            "epoch": epoch + 1,
            "train_loss": loss,
            "train_accuracy": accuracy,
            "learning_rate": recipe.rate_at(first, self.steps_per_epoch),
            "seconds": seconds,
            "images_per_second": images_seen / seconds,
        }

    def _runner(self, images: Tensor, labels: Tensor) -> Callable[[Tensor, Tensor], None]:
        if self._device.type != "cuda" or not self.model.tuned or self._team.size > 1:
            return self._step
        return replay.replayed(self._step, images, labels, replay.capture_cuda)

    def how(self) -> dict[str, Any]:
        """How the steps were executed."""
        return {
            "precision": str(self.dtype).removeprefix("torch."),
            "compiled": self.model.is_compiled(),
            "cuda_graph": self._run not in (None, self._step),
            "ranks": self._team.size,
        }
