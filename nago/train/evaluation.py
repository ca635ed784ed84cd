"""Score a trained network."""

import copy
import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nago import files, sizes
from nago.data import Dataset, Split, load_dataset, match_classes
from nago.data.batches import Batches
from nago.data.dataset import HELD_OUT, OFFICIAL
from nago.data.places import Source
from nago.data.sources import same_split
from nago.errors import ConfigError, TrainingError, message_of, show
from nago.models import Network
from nago.settings import Execution
from nago.targets import CLASS, NUMBER
from nago.train import device as devices
from nago.train.metrics import AnyScores, LabelScores, NumberScores, Scores
from nago.train.modules import Shape, costs_of, noted, outputs_of, target_of
from nago.train.process_group import ProcessGroup
from nago.train.run import MANIFEST, Run, carried_reading, follow
from nago.train.weights import Runs, load_model

Normalisation = tuple[Sequence[float], Sequence[float]]
_DIVERGED = "Training diverged: the network's outputs are not finite. Lower --learning-rate."
_UNREADABLE = "No image to score on can be read. Run nago data check."
log = logging.getLogger(__name__)


def held_out(data: Dataset) -> Split:
    if not data.test:
        raise ConfigError(f"{data.name} has no images to test on. Add a test folder, or more images to each class.")
    return data.test


def inference_batch(model: nn.Module, shape: Shape) -> int:
    """As many images as take about 256 MiB."""
    return max(1, min(128, int(256 / costs_of(model, shape).peak_memory)))


def score(
    model: nn.Module, data: Dataset, split: Split, normalisation: Normalisation, execution: Execution
) -> AnyScores:
    """A model's predictions for a split of `data`. Under torchrun, each image is scored by one rank."""
    device = devices.pick_device(execution.device)
    group = ProcessGroup.join(device)
    numbered = replace(split, labels=np.arange(len(split.labels)))  # So a batch says which rows it holds.
    batches = Batches(numbered, data.image_size, *normalisation, device, execution.workers, group.share)
    batch_size = inference_batch(model, data.shape)
    is_tuned = isinstance(model, Network) and model.tuned
    pairs = (
        (outputs_of(model(images if is_tuned else images.contiguous()))[0], rows)
        for images, rows in batches.in_order(batch_size)
    )
    dtype = torch.float32 if data.units else devices.pick_dtype(execution, device)  # 16 bits would round numbers.
    model.to(device).eval()
    with torch.no_grad(), devices.autocast(device, dtype):
        if data.target == CLASS:
            return _class_scores(pairs, split.labels, group, device)
        outputs, rows = _gathered(pairs, group)
    labels = split.labels[rows]
    return NumberScores(labels, outputs, data.units[1], rows) if data.units else LabelScores(labels, outputs, rows)


def _gathered(pairs: Iterable[tuple[Tensor, Tensor]], group: ProcessGroup) -> tuple[np.ndarray, np.ndarray]:
    """The outputs and the rows of all ranks."""
    own = [(outputs.double().cpu().numpy(), rows.cpu().numpy()) for outputs, rows in pairs]
    if not (found := [pair for share in group.gathered(own) for pair in share]):
        raise ConfigError(_UNREADABLE)
    outputs, rows = map(np.concatenate, zip(*found, strict=True))
    if not np.isfinite(outputs).all():
        raise TrainingError(_DIVERGED)
    return outputs, rows


def _class_scores(
    pairs: Iterable[tuple[Tensor, Tensor]], labels: np.ndarray, group: ProcessGroup, device: torch.device
) -> Scores:
    """Only four figures of each image are kept, since there may be very many logits. The host waits once."""
    on_device = torch.tensor(labels, device=device)
    figures = []
    all_rows = []
    for logits, rows in pairs:
        truths = on_device[rows]
        predictions = logits.argmax(1)
        near = (logits.topk(min(5, logits.shape[1])).indices == truths[:, None]).any(1) | (predictions == truths)
        losses = F.cross_entropy(logits.float(), truths, reduction="none")
        columns = predictions, near, losses, logits.float().softmax(1).amax(1)
        figures.append(torch.stack([column.double() for column in columns], 1))
        all_rows.append(rows)
    found, scored = _gathered([(torch.cat(figures), torch.cat(all_rows))] if figures else [], group)
    predicted, is_near, loss, probability = found.T
    return Scores(labels[scored], predicted.astype(np.int64), float(is_near.sum()), loss, probability, scored)


def test_metrics(scores: AnyScores, class_names: Sequence[str]) -> dict[str, Any]:
    """All figures on a test split. It warns of a network that has learned only to name one class."""
    if isinstance(scores, Scores) and (label := scores.only_class()) is not None:
        log.warning(
            "The network predicts only the class %s, so its accuracy is just that class's share. Train it for longer, "
            "or if that is the commonest class, use --class-weights balanced.",
            show(class_names[label] if label < len(class_names) else label),
        )
    found = scores.summary() | scores.details(class_names) | {"mistakes": scores.mistakes(class_names)}
    return {f"test_{name}": value for name, value in found.items()}


def data_for_runs(runs: list[Run], dataset: Any, data_dir: Source | None, split: str | None, **options: Any) -> Dataset:
    """By default the data set that the runs trained on, and split as it was."""
    run = runs[0]
    manifest = run.manifest()
    splits = {(one["dataset_name"], one["settings"]["split"]) for one in map(Run.manifest, runs)}
    if len(splits) > 1 and (dataset is None or len({name for name, _ in splits}) < len(splits)):
        raise ConfigError(f"The runs trained on different data or splits, {show(sorted(splits))}. Score each alone.")
    with files.intact(run.folder / MANIFEST):
        own = follow(manifest["dataset"], run.folder)
        dataset = dataset or own
        options = carried_reading(manifest.get("reading", {}), own, dataset) | options
        data_dir = data_dir or follow(manifest["data_dir"], run.folder)
        name, used = manifest["dataset_name"], manifest["settings"]["split"]
    if dataset is None:
        raise ConfigError(f"{run.folder} was trained on arrays. Give the dataset to score it on.")
    split = split or same_split(dataset, data_dir, name, used)
    version = manifest["settings"]["data_version"]
    data = load_dataset(dataset, data_dir=data_dir, split=split, data_version=version, **options)
    if data.name == name and {data.split, used} == {OFFICIAL, HELD_OUT}:
        raise ConfigError(f"The run trained on the {used} split, which holds test images of the {data.split} one.")
    return data


def _labelled_as(data: Dataset, known: Sequence[str]) -> Split:
    """The test split, with the labels that a model gives to the same class names."""
    if data.target == NUMBER and len(known) == len(data.class_names) == 1:
        return held_out(data)
    matches = match_classes(data.class_names, known)
    if strange := [name for name in data.class_names if name not in matches]:
        raise ConfigError(
            f"{data.name} has the classes {show(strange)}, which the network does not know; it has "
            f"{show(list(known))}. Choose another --dataset."
        )
    places = {name: label for label, name in enumerate(known)}
    labels = np.array([places[matches[name]] for name in data.class_names])
    test = held_out(data)
    if data.target == CLASS:
        return replace(test, labels=labels[test.labels])
    if data.target == NUMBER and len(labels) < len(known):
        raise ConfigError(f"{data.name} has only {show(data.class_names)} of the numbers {show(list(known))}.")
    columns = np.zeros((len(test.labels), len(known)), test.labels.dtype)
    columns[:, labels] = test.labels
    return replace(test, labels=columns)


def evaluate(
    run: Runs | nn.Module,
    dataset: Source | Dataset | None = None,
    *,
    data_dir: Source | None = None,
    split: str | None = None,
    device: str = "auto",
    precision: str = "auto",
    **reading: Any,
) -> dict[str, Any]:
    """Score a run, or any nn.Module, on the test split of `dataset`. A run's default is the one it was trained on.

    Classes match by name. A module without the `class_names`, `mean`, `std` and `input_shape` that `fit` notes on it
    gets those of the data set. It is left as it was. Several runs, or their folder, are scored as an ensemble.
    `reading` is `layout`, `target` and the names of columns, as in `load_dataset`.
    """
    execution = Execution(device, precision)
    where = devices.pick_device(execution.device)
    model = copy.deepcopy(run) if isinstance(run, nn.Module) else load_model(run)
    size = sizes.of_shape(shape) if (shape := noted(model, "input_shape")) else None
    target = target_of(model)
    if target not in (None, CLASS) and not isinstance(dataset, Dataset):
        reading = {"target": target} | reading
    if not isinstance(run, nn.Module):
        data = data_for_runs(Run.all_in(run), dataset, data_dir, split, image_size=size, **reading)
    elif dataset is None:
        raise ConfigError("A module does not know its data. Give the dataset to score it on.")
    else:
        data = load_dataset(dataset, data_dir=data_dir, split=split, image_size=size, **reading)
    if target not in (None, data.target):
        raise ConfigError(f"The network's target is {target}, but that of {data.name} is {data.target}.")
    known = noted(model, "class_names") or data.class_names
    test = _labelled_as(data, known)
    _check_outputs(model, data, len(known))
    mean, std = noted(model, "mean"), noted(model, "std")
    with devices.prepared(where, tuned=True):
        found = score(model, data, test, (mean, std) if mean and std else data.normalisation, execution)
    return test_metrics(found, known) | {"dataset": data.name, "split": data.split}


def _check_outputs(model: nn.Module, data: Dataset, classes: int) -> None:
    images = torch.zeros(2, *data.shape)
    try:
        with torch.no_grad():
            shape = tuple(outputs_of(model.cpu().eval()(images))[0].shape)
    except Exception as error:  # A user's module raises what it likes.
        raise ConfigError(
            f"The network cannot take the images of {data.name}, which have {data.train.channels} channels and "
            f"{sizes.text(data.image_size)}: {message_of(error)}. Choose another --dataset."
        ) from error
    if len(shape) != 2 or shape[1] < classes or (data.target != CLASS and shape[1] > classes):
        raise ConfigError(f"The network gives {shape} for 2 images, but there are {classes} classes.")
