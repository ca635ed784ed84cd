"""`fit`: the training loop with its checks, its stored run and its final score."""

import contextlib
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

import torch
from torch import nn

from nago import files, ranks, seeds
from nago.architecture import Architecture, count_costs
from nago.data import Dataset
from nago.data.sources import Source
from nago.errors import ConfigError, TrainingError, announce
from nago.generators import load_plugin
from nago.models import Network
from nago.models.costs import measure_costs
from nago.settings import FIT, CommonSettings, Execution, Recipe
from nago.settings.recipe import WITHOUT_REGULARIZERS
from nago.train import device as devices
from nago.train.evaluation import held_out, score
from nago.train.loop import Checkpoint, train
from nago.train.modules import describe_inputs
from nago.train.run import MANIFEST, Run
from nago.train.spec import DataSpec, ModelSpec, TrainingSpec, model_spec
from nago.train.storage import Progress, Storage

if TYPE_CHECKING:
    from nago.settings.keywords import FitKeywords

OnEpoch = Callable[[dict[str, Any]], object]
OnStep = Callable[[int, int], object]


@dataclass(frozen=True)
class Result:
    """A finished training. `metrics` describe `model`, which is on the CPU, and `history` has an entry an epoch."""

    model: Any = field(repr=False)
    metrics: dict[str, Any]
    history: list[dict[str, Any]] = field(repr=False)
    output: Path | None

    @property
    def test_accuracy(self) -> float:
        return float(self.metrics["test_accuracy"])

    @property
    def test_images(self) -> int:
        return int(self.metrics["test_images"])


@FIT.document
def fit(
    arch: Architecture | nn.Module | str | os.PathLike[str],
    dataset: Source | Dataset = "digits",
    *,
    on_epoch: OnEpoch | None = None,
    on_step: OnStep | None = None,
    **settings: Unpack["FitKeywords"],
) -> Result:
    """Train a network on the training split, and score its last epoch on the test split.

    `arch` is an Architecture, its file, or any nn.Module from images to logits, which is trained in place. With
    `output`, every epoch is checkpointed there, and the same call again resumes. `on_epoch` gets each epoch's metrics
    once they are stored, and `on_step` the steps done and the steps in all. Under torchrun, all ranks train the one
    network, and `batch_size` is that of all together. Raises TrainingError if the run diverges or cannot fit in memory.

    >>> nago.fit(torchvision.models.resnet18(num_classes=10), "cifar10", epochs=5).test_accuracy
    """
    given = FIT.read({**settings, "dataset": dataset})
    for plugin in given.get("plugins", ()):
        load_plugin(plugin)
    spec = plan_training(model_spec(arch), given)
    announce([f"Training {spec.model}.", *spec.describe(devices.describe(spec.execution))])
    return run_training(spec, on_epoch, on_step)


def plan_training(model: ModelSpec, given: Mapping[str, Any], loaded: DataSpec | None = None) -> TrainingSpec:
    """Check what a training is given, and load its data unless `loaded` has them. Nothing is written."""
    common = CommonSettings.among(given)
    execution = Execution.among(given)
    devices.pick_device(execution.device)
    defaults: dict[str, Any] = dict(WITHOUT_REGULARIZERS) if model.record else {}
    if model.architecture:
        defaults["image_size"] = model.architecture.image_size
    if common.output:
        files.refuse_foreign(common.output, MANIFEST)
        defaults |= Run(common.output).lasting_settings()
    elif given.get("tensorboard"):
        raise ConfigError("tensorboard writes into the run's folder. Give an output.")
    given = defaults | dict(given)

    data = DataSpec.of(given, common.seed)
    if loaded and loaded.settings == data.settings:
        data = loaded.with_seed(common.seed)
    elif data.is_downloaded:
        model.check(data.describe(), str(data.source))
    info = data.chosen.info
    model.check(info, data.chosen.name)
    held_out(data.chosen)
    recipe = Recipe.suited(given, info.augment, info.image_size, info.train_images)
    if recipe.batch_size < 2 * ranks.count():
        raise ConfigError(f"batch_size is {recipe.batch_size} for {ranks.count()} ranks, and each needs 2. Raise it.")
    return TrainingSpec(model, data, recipe, execution, common.seed, common.output, given.get("tensorboard", False))


def run_training(spec: TrainingSpec, on_epoch: OnEpoch | None = None, on_step: OnStep | None = None) -> Result:
    """Train and score, from the start or from the run's checkpoint. A finished run is only scored, if it must be."""
    device = devices.pick_device(spec.execution.device)
    try:
        with contextlib.closing(Storage(spec, device)) as storage, devices.prepared(device, spec.execution.tuned):
            stored = storage.open()
            if stored.result is None:
                stored = _train(spec, storage, stored.checkpoint, on_epoch, on_step)
            model = spec.model.restored(stored.checkpoint["model"], spec).eval()
            data = spec.data.chosen
            mean, std = data.normalisation
            describe_inputs(model, class_names=tuple(data.class_names), mean=mean, std=std, input_shape=data.shape)
            metrics, history = dict(stored.result or {}), stored.checkpoint["history"]
            if not stored.is_scored:
                metrics, history = storage.finish(model, metrics | _scores(model, spec), history)
    except (RuntimeError, MemoryError) as error:
        if devices.is_out_of_memory(error):
            name = devices.device_name(device)
            raise TrainingError(f"Out of memory on {name}. Use --low-memory or a smaller network.") from error
        raise
    return Result(model.cpu(), metrics, history, spec.folder)


def _train(
    spec: TrainingSpec, storage: Storage, start: Checkpoint, on_epoch: OnEpoch | None, on_step: OnStep | None
) -> Progress:
    """The last checkpoint, and how it came about. The training's memory on the device is free afterwards."""
    device = devices.pick_device(spec.execution.device)
    devices.seed_torch(device, seeds.derive(spec.seed, "weights"))
    model = spec.model.create(spec)
    checkpoint = start
    for checkpoint in train(model, spec.data.chosen, spec.recipe, spec.execution, spec.seed, start, on_step):
        storage.save(checkpoint)
        if on_epoch:
            on_epoch(dict(checkpoint["history"][-1]))
    result = {
        "epochs": spec.recipe.epochs,
        "train_loss": checkpoint["history"][-1]["train_loss"],
        "train_seconds": sum(epoch["seconds"] for epoch in checkpoint["history"]),
        "batch_splits": checkpoint["batch_splits"],
        "device": devices.device_name(device),
        "torch": str(torch.__version__),
        "precision": str(devices.pick_dtype(spec.execution, device)).removeprefix("torch."),
        "compiled": isinstance(model, Network) and model.is_compiled(),
        "cuda_graph": checkpoint.get("cuda_graph", False),
        "ranks": ranks.count(),
    }
    return Progress(checkpoint, result)


def _scores(model: nn.Module, spec: TrainingSpec) -> dict[str, Any]:
    data = spec.data.chosen
    metrics: dict[str, Any] = {}
    for prefix, split in ("test", data.test), ("val", data.validation):
        if split:
            found = score(model, split, data.image_size, data.normalisation, spec.execution)
            metrics |= {f"{prefix}_{name}": value for name, value in found.items()}
    arch = spec.model.architecture
    costs = count_costs(arch) if arch else measure_costs(model, data.shape)
    return metrics | {"dataset": data.name, "split": data.split, "params": costs.params, "flops": costs.flops}
