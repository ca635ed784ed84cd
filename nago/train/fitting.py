"""Train one network from start to result."""

import contextlib
import os
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from nago import files, values
from nago.architecture import Architecture
from nago.data import Dataset, describe_dataset, load_dataset, locate
from nago.data.sources import Source
from nago.errors import TrainingError
from nago.models import Network
from nago.train import device as devices
from nago.train import weights
from nago.train.evaluation import check_fits, held_out, score
from nago.train.loop import Loop
from nago.train.run import CHECKPOINT, MANIFEST, WEIGHTS, Run, refer
from nago.train.settings import EXECUTION_KEYS, RECIPE_KEYS, Execution, Recipe, checked_recipe


@dataclass(frozen=True)
class Result:
    """`metrics` describes the last epoch's network, and `history` has an entry an epoch. `model` is on the CPU."""

    model: Network = field(repr=False)
    metrics: dict[str, Any]
    history: list[dict[str, Any]] = field(repr=False)
    output: Path | None

    @property
    def test_accuracy(self) -> float:
        return float(self.metrics["test_accuracy"])

    @property
    def test_images(self) -> int:
        return int(self.metrics["test_images"])


def fit(
    arch: Architecture | str | os.PathLike[str],
    dataset: Source | Dataset = "digits",
    *,
    data_dir: Source | None = None,
    train_size: int | None = None,
    seed: int = 0,
    output: Source | None = None,
    on_epoch: Callable[[dict[str, Any]], object] | None = None,
    on_step: Callable[[int, int], object] | None = None,
    **settings: Any,
) -> Result:
    """Train `arch` on the training split, at its own image size, and score the last epoch on the test split.

    `settings` are the fields of `Recipe`, such as `epochs` and `batch_size`, and of `Execution`, such as `device`
    and `compile`. With `output`, every epoch is checkpointed there, and the same call again resumes. `on_epoch`
    gets each epoch's metrics once they are stored, and `on_step` the steps done and the steps in all.
    Raises TrainingError if the run diverges or cannot fit in memory.
    """
    arch = arch if isinstance(arch, Architecture) else Architecture.load(arch)
    seed, run = values.seed(seed), None if output is None else Run(values.path("output", output))
    if run:
        files.refuse_foreign(run.folder, MANIFEST)
    data, recipe, execution = prepare(arch, dataset, data_dir, train_size, seed, **settings)
    device, source = devices.pick_device(execution.device), None if isinstance(dataset, Dataset) else locate(dataset)
    manifest = {
        "settings": asdict(recipe) | {"seed": seed, "dataset": data.fingerprint, "train_size": len(data.train)},
        "class_names": data.class_names,
        **dict(zip(("mean", "std"), data.normalisation, strict=True)),
    }

    with files.writing_to(run.folder) if run else contextlib.nullcontext():
        if run:
            downloads = None if data_dir is None else values.path("data_dir", data_dir)
            run.begin(arch, manifest | {"dataset": refer(source, run.folder), "data_dir": refer(downloads, run.folder)})
            stored = run.metrics()
            if stored["result"] and (run.folder / WEIGHTS).exists():
                model = weights.load_model(run.folder, execution.tuned)
                return Result(model, stored["result"], stored["history"], run.folder)
        try:
            with devices.prepared(device, execution.tuned):
                checkpoint, how = _train(
                    Loop(arch, data, recipe, execution, device, seed), recipe, run, on_epoch, on_step
                )
                model = weights.trained_model(arch, checkpoint["model"], manifest, execution.tuned)
                metrics = score(model, held_out(data), device, devices.pick_dtype(execution, device))
        except (RuntimeError, MemoryError) as error:
            if devices.is_out_of_memory(error):
                raise TrainingError(
                    f"Out of memory on {devices.device_name(device)}. Use a smaller network."
                ) from error
            raise
        history = checkpoint["history"]
        metrics |= {
            "dataset": data.name,
            "split": data.split,
            "epochs": recipe.epochs,
            "train_loss": history[-1]["train_loss"],
            "train_seconds": sum(epoch["seconds"] for epoch in history),
            "batch_splits": checkpoint["batch_splits"],
            "device": devices.device_name(device),
            "torch": str(torch.__version__),
            **how,
        }
        if run:
            weights.save_weights(run, checkpoint["model"])
            run.write_metrics(history, metrics)
    return Result(model.cpu(), metrics, history, run.folder if run else None)


def prepare(
    arch: Architecture,
    dataset: Source | Dataset = "digits",
    data_dir: Source | None = None,
    train_size: int | None = None,
    seed: int = 0,
    **settings: Any,
) -> tuple[Dataset, Recipe, Execution]:
    """Load the data and check all that `fit` would be given, the quick checks first."""
    settings = values.keywords("training setting", settings, RECIPE_KEYS + EXECUTION_KEYS)
    given, execution = checked_recipe(settings), Execution.among(settings)
    devices.pick_device(execution.device)
    if not isinstance(dataset, Dataset) and isinstance(name := locate(dataset), str):  # Before a download.
        check_fits(arch, describe_dataset(name), name)
    data = load_dataset(dataset, data_dir=data_dir, image_size=arch.image_size).subset(train_size, seed)
    check_fits(arch, data.info, data.name)
    held_out(data)
    return data, Recipe.suited(given, data.augment, data.image_size, len(data.train)), execution


def _train(
    loop: Loop,
    recipe: Recipe,
    run: Run | None,
    on_epoch: Callable[[dict[str, Any]], object] | None,
    on_step: Callable[[int, int], object] | None,
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The last checkpoint, and how the steps were executed."""

    def report(done: int) -> None:
        if on_step:
            on_step(done, recipe.epochs * loop.steps_per_epoch)

    if run and (checkpoint := weights.load_checkpoint(run)):
        with files.intact(run.folder / CHECKPOINT):
            loop.resume(checkpoint)
    while len(loop.checkpoint["history"]) < recipe.epochs:
        metrics = loop.epoch(report)
        if run:
            weights.save_checkpoint(run, loop.checkpoint)
            run.write_metrics(loop.checkpoint["history"])
        if on_epoch:
            on_epoch(dict(metrics))
    precision = str(loop.dtype).removeprefix("torch.")
    return loop.checkpoint, {
        "precision": precision,
        "compiled": loop.model.is_compiled(),
        "cuda_graph": loop.is_replayed,
    }
