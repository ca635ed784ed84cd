"""Score a trained network."""

import os
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F

from nago import files
from nago.architecture import Architecture, count_costs
from nago.data import DataInfo, Dataset, Split, load_dataset
from nago.data.batches import Batches
from nago.data.dataset import HELD_OUT, OFFICIAL
from nago.data.sources import Source, same_split
from nago.errors import ConfigError, TrainingError, show
from nago.models import Network
from nago.train import device as devices
from nago.train.run import MANIFEST, Run, follow
from nago.train.settings import Execution
from nago.train.team import Team
from nago.train.weights import load_model


def check_fits(arch: Architecture, info: DataInfo, name: object) -> None:
    if (arch.channels, arch.classes) != (info.channels, info.classes):
        raise ConfigError(
            f"The network takes {arch.channels} channels and gives {arch.classes} classes, but {name} has "
            f"{info.channels} and {info.classes}. Choose another --dataset, or sample for this one with "
            "nago sample --dataset."
        )


def held_out(data: Dataset) -> Split:
    if not data.test:
        raise ConfigError(f"{data.name} has no images to test on. Add a test folder, or more images to each class.")
    return data.test


def inference_batch(arch: Architecture) -> int:
    """As many images as take about 256 MiB."""
    return max(1, min(128, int(256 / count_costs(arch).peak_memory)))


def score(model: Network, split: Split, device: torch.device, execution: Execution) -> dict[str, Any]:
    """Top-1 and top-5 accuracy (0..1) and the mean loss. Under torchrun, each image is scored by one rank."""
    team, arch = Team.join(device), model.arch
    batches = Batches(split, arch.image_size, model.mean, model.std, device, execution.workers, (team.rank, team.size))
    totals = torch.zeros(4, dtype=torch.float64, device=device)
    model.to(device).eval()
    with torch.no_grad(), devices.autocast(device, devices.pick_dtype(execution, device)):
        for images, labels in batches.in_order(inference_batch(arch)):
            logits = model(images if model.tuned else images.contiguous())
            right, near = logits.argmax(1) == labels, logits.topk(min(5, arch.classes)).indices == labels[:, None]
            loss = F.cross_entropy(logits, labels, reduction="sum")
            totals[:3] += torch.stack([right.sum(), (right | near.any(1)).sum(), loss])
            totals[3] += len(labels)
    if not team.total(totals).isfinite().all():
        raise TrainingError("Training diverged: the network's outputs are not finite. Lower --learning-rate.")
    *sums, count = totals.tolist()
    if not count:
        raise ConfigError("No test image can be read. Run nago data check.")
    names = "test_accuracy", "test_top5_accuracy", "test_loss"
    return {name: total / count for name, total in zip(names, sums, strict=True)} | {"test_images": int(count)}


def evaluate(
    run: str | os.PathLike[str],
    dataset: Source | Dataset | None = None,
    *,
    data_dir: Source | None = None,
    split: str | None = None,
    device: str = "auto",
    precision: str = "auto",
) -> dict[str, Any]:
    """Score a run on the test split of `dataset`, by default the one it was trained on. Classes match by name."""
    execution, stored = Execution(device, precision), Run.existing(run)
    where, model, manifest = devices.pick_device(execution.device), load_model(run), stored.manifest()
    with files.intact(stored.folder / MANIFEST):
        dataset = dataset or follow(manifest["dataset"], stored.folder)
        data_dir = data_dir or follow(manifest["data_dir"], stored.folder)
        trained_on = manifest["dataset_name"], manifest["settings"]["split"]
    if dataset is None:
        raise ConfigError(f"{stored.folder} was trained on arrays. Give the dataset to score it on.")
    split = split or same_split(dataset, data_dir, *trained_on)
    data = load_dataset(dataset, data_dir=data_dir, image_size=model.arch.image_size, split=split)
    if data.name == trained_on[0] and {data.split, trained_on[1]} == {OFFICIAL, HELD_OUT}:
        raise ConfigError(
            f"The run trained on the {trained_on[1]} split, which holds test images of the {data.split} one."
        )
    labels = {name: label for label, name in enumerate(model.class_names)}
    if strange := [name for name in data.class_names if name not in labels]:
        raise ConfigError(
            f"{data.name} has the classes {show(strange)}, which the run does not know; it has "
            f"{show(list(labels))}. Choose another --dataset."
        )
    check_fits(model.arch, replace(data.info, classes=model.arch.classes), data.name)
    test = held_out(data)
    test = replace(test, labels=np.array([labels[name] for name in data.class_names])[test.labels])
    with devices.prepared(where, tuned=True):
        return score(model, test, where, execution) | {"dataset": data.name, "split": data.split}
