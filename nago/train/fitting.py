"""Train one network from start to result."""

import contextlib
import os
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch

from nago import files, ranks, values
from nago.architecture import Architecture
from nago.data import Dataset, describe_dataset, load_dataset, locate
from nago.data.sources import Source
from nago.errors import ConfigError, TrainingError
from nago.models import Network
from nago.train import device as devices
from nago.train import weights
from nago.train.board import Board
from nago.train.evaluation import check_fits, held_out, score
from nago.train.loop import Loop
from nago.train.run import CHECKPOINT, MANIFEST, WEIGHTS, Run, refer
from nago.train.settings import EXECUTION_KEYS, RECIPE_KEYS, Execution, Recipe, checked_recipe
from nago.train.team import Team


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
    split: str | None = None,
    train_size: int | None = None,
    seed: int = 0,
    output: Source | None = None,
    tensorboard: bool = False,
    on_epoch: Callable[[dict[str, Any]], object] | None = None,
    on_step: Callable[[int, int], object] | None = None,
    **settings: Any,
) -> Result:
    """Train `arch` on the training split, at its own image size, and score the last epoch on the test split.

    `settings` are the fields of `Recipe`, such as `epochs` and `batch_size`, and of `Execution`, such as `device`
    and `compile`. With `output`, every epoch is checkpointed there, and the same call again resumes. `on_epoch`
    gets each epoch's metrics once they are stored, and `on_step` the steps done and the steps in all.
    Under torchrun, all ranks train the one network, and `batch_size` is that of all together.
    Raises TrainingError if the run diverges or cannot fit in memory.
    """
    arch = arch if isinstance(arch, Architecture) else Architecture.load(arch)
    seed, run = values.seed(seed), None if output is None else Run(values.path("output", output))
    if run:
        files.refuse_foreign(run.folder, MANIFEST)
    if (logs := values.boolean("tensorboard", tensorboard)) and not run:
        raise ConfigError("tensorboard writes into the run's folder. Give an output.")
    board = Board(run) if logs and run else None
    data, recipe, execution = prepare(arch, dataset, data_dir, train_size, seed, split, **settings)
    device, source = devices.pick_device(execution.device), None if isinstance(dataset, Dataset) else locate(dataset)
    manifest = {
        "settings": asdict(recipe)
        | {"seed": seed, "split": data.split, "dataset": data.fingerprint, "train_size": len(data.train)},
        "dataset_name": data.name,
        "class_names": data.class_names,
        **dict(zip(("mean", "std"), data.normalisation, strict=True)),
        "centre_crop": data.centre_crop,
    }
    team = Team.join(device)

    def begin(run: Run) -> Result | None:
        held.enter_context(files.writing_to(run.folder))
        downloads = None if data_dir is None else values.path("data_dir", data_dir)
        run.begin(arch, manifest | {"dataset": refer(source, run.folder), "data_dir": refer(downloads, run.folder)})
        if (stored := run.metrics())["result"] and (run.folder / WEIGHTS).exists():
            if board:
                board.write(stored["history"], stored["result"])
            return Result(
                weights.load_model(run.folder, execution.tuned), stored["result"], stored["history"], run.folder
            )
        return None

    def store(run: Run, checkpoint: dict[str, Any], result: dict[str, Any] | None = None) -> None:
        if result:
            weights.save_weights(run, checkpoint["model"])
        else:
            weights.save_checkpoint(run, checkpoint)
        run.write_metrics(checkpoint["history"], result)
        if board:
            board.write(checkpoint["history"], result)

    with contextlib.ExitStack() as held:
        if board:
            held.callback(board.close)
        if run and (finished := team.by_leader(partial(begin, run))):
            return finished
        try:
            with devices.prepared(device, execution.tuned):
                loop = Loop(arch, data, recipe, execution, device, seed)
                if run and (checkpoint := team.by_leader(partial(weights.load_checkpoint, run))):
                    with files.intact(run.folder / CHECKPOINT):
                        loop.resume(checkpoint)
                while len(loop.checkpoint["history"]) < recipe.epochs:
                    epoch = loop.epoch(on_step or (lambda done, total: None))
                    if run:
                        team.by_leader(partial(store, run, loop.checkpoint))
                    if on_epoch:
                        on_epoch(dict(epoch))
                checkpoint, how = loop.checkpoint, loop.how()
                del loop  # Its memory on the device is free for the evaluation.
                model = weights.trained_model(arch, checkpoint["model"], manifest, execution.tuned)
                metrics = score(model, held_out(data), device, execution)
        except (RuntimeError, MemoryError) as error:
            if devices.is_out_of_memory(error):
                raise TrainingError(
                    f"Out of memory on {devices.device_name(device)}. Use --low-memory or a smaller network."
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
        metrics, history = team.by_leader(lambda: (metrics, history))  # Each rank has its own clock.
        if run:
            team.by_leader(partial(store, run, checkpoint, metrics))
    return Result(model.cpu(), metrics, history, run.folder if run else None)


def prepare(
    arch: Architecture,
    dataset: Source | Dataset = "digits",
    data_dir: Source | None = None,
    train_size: int | None = None,
    seed: int = 0,
    split: str | None = None,
    **settings: Any,
) -> tuple[Dataset, Recipe, Execution]:
    """Load the data and check all that `fit` would be given, the quick checks first."""
    settings = values.keywords("training setting", settings, RECIPE_KEYS + EXECUTION_KEYS)
    given, execution = checked_recipe(settings), Execution.among(settings)
    devices.pick_device(execution.device)
    if not isinstance(dataset, Dataset) and (name := locate(dataset)) in ("cifar10", "cifar100"):  # Before a download.
        check_fits(arch, describe_dataset(name, data_dir=data_dir, split=split), name)
    data = load_dataset(dataset, data_dir=data_dir, image_size=arch.image_size, split=split).subset(train_size, seed)
    check_fits(arch, data.info, data.name)
    held_out(data)
    recipe = Recipe.suited(given, data.augment, data.image_size, len(data.train))
    if recipe.batch_size < 2 * ranks.count():
        raise ConfigError(
            f"batch_size is {recipe.batch_size} for all {ranks.count()} ranks, and each needs 2. Raise it."
        )
    return data, recipe, execution
