"""Score a trained network on inputs that neither it nor an ancestor has seen."""

import contextlib
import copy
import functools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from nago import targets
from nago.core import sizes
from nago.core.errors import ConfigError, message_of, show
from nago.core.sizes import Size
from nago.data.dataset import HELD_OUT, OFFICIAL, Dataset, held_out
from nago.data.folds import fold_numbers, folded, pooled
from nago.data.formats.base import Loader, Source
from nago.data.formats.published import DOWNLOADED
from nago.data.loader import find_place, load_as, load_dataset, split_name
from nago.data.splitting import DATA_VERSION
from nago.inference.onnx_file import OnnxFile, is_onnx
from nago.models.modules import noted, outputs_of, target_of
from nago.settings import Execution
from nago.train import inheritance
from nago.train.device import pick_device, prepared
from nago.train.loop import score, test_metrics
from nago.train.run import Provenance, Run, Seen
from nago.train.storage import Runs, load_model


def _source(
    runs: Sequence[Run], dataset: Any, data_dir: Source | None, split: str | None, reading: Mapping[str, Any]
) -> dict[str, Any]:
    """The arguments of `load_dataset`, by default for the runs' own data."""
    manifests = map(Run.manifest, runs)
    splits = {(one.dataset_name, "folds" if one.settings.fold else one.settings.split) for one in manifests}
    if len(splits) > 1 and (dataset is None or len({name for name, _ in splits}) < len(splits)):
        raise ConfigError(f"The runs trained on different data or splits, {show(sorted(splits))}. Score each alone.")
    source = runs[0].data_source(dataset, data_dir, split) if runs else {"dataset": dataset, "data_dir": data_dir}
    if source["dataset"] is None:
        what = (
            f"{runs[0].folder} was trained on arrays, or in a search" if runs else "The network does not know its data"
        )
        raise ConfigError(f"{what}. Give the dataset to score it on.")
    return {"split": split} | source | dict(reading)


def _as_new(first: Provenance, source: Mapping[str, Any], size: Size | None) -> Dataset:
    """Data that are not the network's own: their test split, or else all of them, prepared as its own were."""
    if isinstance(source["dataset"], Dataset):
        return load_dataset(**source, image_size=size).remade(DATA_VERSION, for_scoring=True)
    reading = {key: value for key, value in source.items() if key != "split"}
    loader = Loader(find_place(**reading), split_name(source["split"]), size, cropped=bool(first.form.centre_crop))
    return loader(DATA_VERSION, for_scoring=not source["split"])


def _as_trained(
    first: Provenance, source: Mapping[str, Any], size: Size | None, seen: Seen, is_alone: bool
) -> Dataset | None:
    """The data as the network's training split them, if they are its own: by their path, or by their test split."""
    if first.run and first.run.is_own(source["dataset"], source["data_dir"]):
        data = load_as(first.data_version, **source, image_size=size)
        if is_alone and (fold := first.run.manifest().settings.fold):
            pool = pooled(data)
            return folded(pool, fold_numbers(pool.train, fold.folds, pool.name), fold)
        return data
    if not first.run or isinstance(source["dataset"], Dataset):
        with contextlib.suppress(ConfigError):
            data = load_as(first.data_version, **source, image_size=size)
            return data if seen.unseen(held_out(data), data.name).fingerprint() == first.tested_on else None
    return None


def data_to_score(
    provenances: Sequence[Provenance],
    dataset: Any = None,
    data_dir: Source | None = None,
    split: str | None = None,
    size: Size | None = None,
    **reading: Any,
) -> tuple[Dataset, int]:
    """Data whose `test` is to be scored, and how many inputs are left out of it for having been seen."""
    runs = [run for one in provenances if (run := one.run)]
    source = _source(runs, dataset, data_dir, split, reading)
    if not provenances:
        return load_dataset(**source, image_size=size), 0
    first = provenances[0]
    recalled = [inheritance.recall_seen(one, source) for one in provenances]
    seen = functools.reduce(operator.or_, (one.seen for one in recalled if one.seen), Seen())
    own = recalled[0].own or _as_trained(first, source, size, seen, len(provenances) == 1)
    data = own or _as_new(first, source, size)
    for run in runs[:1]:
        name, used = run.manifest().dataset_name, run.manifest().settings.split
        if data.name == name and {data.split, used} == {OFFICIAL, HELD_OUT}:
            raise ConfigError(f"The run trained on the {used} split, which holds test images of the {data.split} one.")
    if data.is_sound != first.form.is_sound:
        raise ConfigError(f"Of the network and {data.name}, only one is for sound. Choose another --dataset.")
    test = held_out(data)
    for provenance, one in zip(provenances, recalled, strict=True):
        if not one.seen and not one.own and not (own and not provenance.run):
            inheritance.refuse_if_risky(provenance, data)
        if not own and not (provenance.is_eight_bit and test.is_eight_bit):
            provenance.input_range.check(data.name, test.some_values(), provenance.is_eight_bit)
    unseen = seen.unseen(test, data.name)
    return replace(data, test=unseen, train=unseen if data.train is test else data.train), len(test) - len(unseen)


def trained_model(run: Runs | nn.Module) -> tuple[Any, list[Provenance]]:
    """A module to do with as one likes, or an OnnxFile; and what is known of its trainings."""
    entries = run if isinstance(run, list | tuple) else [run]
    if any(map(is_onnx, entries)):
        if len(entries) > 1:
            raise ConfigError("An ONNX file cannot be part of an ensemble. Export the runs together, or give them.")
        return (file := OnnxFile.load(entries[0])), file.provenances
    model = copy.deepcopy(run) if isinstance(run, nn.Module) else load_model(run)
    return model, Provenance.all_in(model)


def _in_terms_of(model: object, data: Dataset) -> Dataset:
    """With the labels of the network's own outputs."""
    if (target := target_of(model)) not in (None, data.target):
        raise ConfigError(f"The network's target is {target}, but that of {data.name} is {data.target}.")
    known = noted(model, "class_names") or data.class_names
    places = data.kind.places(data.class_names, known, data.name)
    parts = dict.fromkeys(filter(None, (data.train, data.validation, held_out(data))))
    own = {part: replace(part, labels=data.kind.relabelled(part.labels, places, len(known))) for part in parts}
    test, validation = (own[part] if part else None for part in (data.test, data.validation))
    return replace(data, train=own[data.train], test=test, validation=validation, class_names=known)


def _with_target(model: object, dataset: Any, reading: Mapping[str, Any]) -> dict[str, Any]:
    is_needed = targets.named(target_of(model)).stored_name and not isinstance(dataset, Dataset)
    return ({"target": target_of(model)} if is_needed else {}) | dict(reading)


def data_beside(
    model: nn.Module,
    size: Size,
    dataset: Any = None,
    data_dir: Source | None = None,
    split: str | None = None,
    **reading: Any,
) -> Dataset:
    """Data whose `test` is what `evaluate` scores, with training and validation inputs that are none of those."""
    provenances, reading = Provenance.all_in(model), _with_target(model, dataset, reading)
    source = _source([run for one in provenances if (run := one.run)], dataset, data_dir, split, reading)
    if (
        dataset is None
        and source["dataset"] in DOWNLOADED
        and not find_place(source["dataset"], source["data_dir"]).folder
    ):
        raise ConfigError(f"{source['dataset']} is not on this machine. Give it as --dataset to download it.")
    data, _ = data_to_score(provenances, dataset, data_dir, split, size, **reading)
    if data.train is data.test:
        whole = load_dataset(**source, image_size=size)
        train, validation = (
            part and part.pick(~np.isin(part.keys, data.train.keys)) for part in (whole.train, whole.validation)
        )
        data = replace(whole, train=train, validation=validation or None, test=data.test) if train else whole
    _check_outputs(model, data, len(noted(model, "class_names") or data.class_names))
    return _in_terms_of(model, data)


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
    """Score a run, its .onnx file or any nn.Module, on inputs that it never saw. `test_seen` counts those left out.

    By default that is the test split of the run's own data. Of another `dataset` it is the test split, or without one
    all inputs. Classes match by name. A module that `fit` did not train is scored on the test split, with the classes
    and the scaling of the data set. It is left as it was. Several runs, or their folder, are scored as an ensemble.
    `reading` is `layout`, `target` and the names of columns, as in `load_dataset`.
    """
    execution = Execution(device, precision)
    where = pick_device(execution.device)
    model, provenances = trained_model(run)
    size = sizes.of_shape(shape) if (shape := noted(model, "input_shape")) else None
    data, seen = data_to_score(provenances, dataset, data_dir, split, size, **_with_target(model, dataset, reading))
    data = _in_terms_of(model, replace(data, validation=None))
    if isinstance(model, OnnxFile):
        if data.shape != model.input_shape:
            raise ConfigError(f"The file takes inputs of {model.input_shape}, and {data.name} has {data.shape}.")
        found = model.score(data, held_out(data))
    else:
        _check_outputs(model, data, len(data.class_names))
        mean, std = noted(model, "mean"), noted(model, "std")
        with prepared(where, fused=True):
            found = score(model, data, held_out(data), (mean, std) if mean and std else data.normalisation, execution)
    metrics = test_metrics(found, data.class_names) | {"dataset": data.name, "split": data.split}
    return metrics | ({"test_seen": seen} if seen else {})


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
