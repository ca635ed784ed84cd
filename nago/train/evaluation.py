"""Score a trained network."""

import copy
import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from nago import sizes, targets
from nago.data import Dataset, Split
from nago.data.batches import Batches
from nago.data.formats import Source
from nago.errors import ConfigError, TrainingError, message_of
from nago.models.custom import outputs_of
from nago.models.network import Network
from nago.models.spec import Shape
from nago.settings import Execution
from nago.targets.base import Scores
from nago.train import device as devices
from nago.train.modules import costs_of, noted, target_of
from nago.train.process_group import ProcessGroup
from nago.train.provenance import Provenance
from nago.train.scored_data import data_to_score, held_out
from nago.train.weights import Runs, load_model

Normalisation = tuple[Sequence[float], Sequence[float]]
_DIVERGED = "Training diverged: the network's outputs are not finite. Lower --learning-rate."
_UNREADABLE = "No image to score on can be read. Run nago data check."
log = logging.getLogger(__name__)


def inference_batch(model: nn.Module, shape: Shape) -> int:
    """As many images as take about 256 MiB."""
    return max(1, min(128, int(256 / costs_of(model, shape).peak_memory)))


def score(model: nn.Module, data: Dataset, split: Split, normalisation: Normalisation, execution: Execution) -> Scores:
    """A model's predictions for a split of `data`. Under torchrun, each image is scored by one rank."""
    device = devices.pick_device(execution.device)
    group = ProcessGroup.join(device)
    numbered = replace(split, labels=np.arange(len(split.labels)))  # So a batch says which rows it holds.
    batches = Batches(numbered, data.image_size, *normalisation, device, execution.workers, group.share)
    batch_size = inference_batch(model, data.shape)
    is_fused = isinstance(model, Network) and model.tuned
    labels = torch.tensor(split.labels, device=device)
    dtype = torch.float32 if data.units else devices.pick_dtype(execution, device)  # 16 bits would round numbers.
    model.to(device).eval()
    parts = []
    with torch.no_grad():
        for images, rows in batches.in_order(batch_size):
            with devices.autocast(device, dtype):
                outputs = outputs_of(model(images if is_fused else images.contiguous()))[0]
            parts.append((data.kind.condensed(outputs, labels[rows]).double(), rows))
    own = [[torch.cat(column).cpu().numpy() for column in zip(*parts, strict=True)]] if parts else []  # One wait.
    if not (found := [pair for share in group.gathered(own) for pair in share]):
        raise ConfigError(_UNREADABLE)
    condensed, scored = map(np.concatenate, zip(*found, strict=True))
    if not np.isfinite(condensed).all():
        raise TrainingError(_DIVERGED)
    return data.kind.scores(split.labels[scored], condensed, scored, data.deviations)


def test_metrics(scores: Scores, class_names: Sequence[str]) -> dict[str, Any]:
    """All figures on a test split."""
    if doubt := scores.doubt(class_names):
        log.warning("%s", doubt)
    found = scores.summary() | scores.details(class_names) | {"mistakes": scores.mistakes(class_names)}
    return {f"test_{name}": value for name, value in found.items()}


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
    """Score a run, or any nn.Module, on inputs that it and its ancestors never saw. `test_seen` counts those left out.

    By default that is the test split of the run's own data. Of another `dataset` it is the test split, or without one
    all inputs. Classes match by name. A module that `fit` did not train is scored on the test split, with the classes
    and the scaling of the data set. It is left as it was. Several runs, or their folder, are scored as an ensemble.
    `reading` is `layout`, `target` and the names of columns, as in `load_dataset`.
    """
    execution = Execution(device, precision)
    where = devices.pick_device(execution.device)
    model = copy.deepcopy(run) if isinstance(run, nn.Module) else load_model(run)
    size = sizes.of_shape(shape) if (shape := noted(model, "input_shape")) else None
    target = target_of(model)
    if targets.named(target).stored_name and not isinstance(dataset, Dataset):
        reading = {"target": target} | reading
    data, seen = data_to_score(Provenance.all_in(model), dataset, data_dir, split, size, **reading)
    if target not in (None, data.target):
        raise ConfigError(f"The network's target is {target}, but that of {data.name} is {data.target}.")
    known = noted(model, "class_names") or data.class_names
    places = data.kind.places(data.class_names, known, data.name)

    def relabelled(part: Split) -> Split:
        return replace(part, labels=data.kind.relabelled(part.labels, places, len(known)))

    test = relabelled(held_out(data))
    _check_outputs(model, data, len(known))
    mean, std = noted(model, "mean"), noted(model, "std")
    train = test if data.train is data.test else relabelled(data.train)
    data = replace(data, train=train, test=test, validation=None, class_names=known)
    with devices.prepared(where, fused=True):
        found = score(model, data, test, (mean, std) if mean and std else data.normalisation, execution)
    return (
        test_metrics(found, known) | {"dataset": data.name, "split": data.split} | ({"test_seen": seen} if seen else {})
    )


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
    if len(shape) != 2 or shape[1] < classes or (not data.kind.has_classes and shape[1] > classes):
        raise ConfigError(f"The network gives {shape} for 2 images, but there are {classes} classes.")
