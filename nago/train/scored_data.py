"""Find the inputs to score a trained network on: none that it or an ancestor has seen."""

import contextlib
import functools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from nago.data import DATA_VERSION, Dataset, Split, load_dataset
from nago.data.dataset import HELD_OUT, OFFICIAL
from nago.data.formats import Loader, Source
from nago.data.sources import find_place, load_as, split_name
from nago.errors import ConfigError, show
from nago.sizes import Size
from nago.train import older_runs
from nago.train.provenance import Provenance
from nago.train.run import Run
from nago.train.seen import Seen


def held_out(data: Dataset) -> Split:
    if not data.test:
        raise ConfigError(f"{data.name} has no images to test on. Add a test folder, or more images to each class.")
    return data.test


def _source(
    runs: Sequence[Run], dataset: Any, data_dir: Source | None, split: str | None, reading: Mapping[str, Any]
) -> dict[str, Any]:
    """The arguments of `load_dataset`, by default for the runs' own data."""
    splits = {(one.dataset_name, one.settings.split) for one in map(Run.manifest, runs)}
    if len(splits) > 1 and (dataset is None or len({name for name, _ in splits}) < len(splits)):
        raise ConfigError(f"The runs trained on different data or splits, {show(sorted(splits))}. Score each alone.")
    source = runs[0].data_source(dataset, data_dir, split) if runs else {"dataset": dataset, "data_dir": data_dir}
    if source["dataset"] is None:
        what = f"{runs[0].folder} was trained on arrays, or in a search" if runs else "A module does not know its data"
        raise ConfigError(f"{what}. Give the dataset to score it on.")
    return {"split": split} | source | dict(reading)


def _as_new(first: Provenance, source: Mapping[str, Any], size: Size | None) -> Dataset:
    """Data that are not the network's own: their test split, or else all of them, prepared as its own were."""
    if isinstance(source["dataset"], Dataset):
        return load_dataset(**source, image_size=size).remade(DATA_VERSION, for_scoring=True)
    reading = {key: value for key, value in source.items() if key != "split"}
    loader = Loader(find_place(**reading), split_name(source["split"]), size, cropped=first.is_cropped)
    return loader(DATA_VERSION, for_scoring=not source["split"])


def _as_trained(first: Provenance, source: Mapping[str, Any], size: Size | None, seen: Seen) -> Dataset | None:
    """The data as the network's training split them, if they are its own: by their path, or by their test split."""
    if first.run and first.run.is_own(source["dataset"], source["data_dir"]):
        return load_as(first.data_version, **source, image_size=size)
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
    recalled = [older_runs.recall(one, source) for one in provenances]
    seen = functools.reduce(operator.or_, (one.seen for one in recalled if one.seen), Seen())
    own = recalled[0].own or _as_trained(first, source, size, seen)
    data = own or _as_new(first, source, size)
    for run in runs[:1]:
        name, used = run.manifest().dataset_name, run.manifest().settings.split
        if data.name == name and {data.split, used} == {OFFICIAL, HELD_OUT}:
            raise ConfigError(f"The run trained on the {used} split, which holds test images of the {data.split} one.")
    test = held_out(data)
    for provenance, one in zip(provenances, recalled, strict=True):
        if not one.seen and not one.own:
            older_runs.refuse_if_risky(provenance, data)
        if not own and not (provenance.is_eight_bit and test.is_eight_bit):
            provenance.input_range.check(data.name, test.some_values(), provenance.is_eight_bit)
    unseen = seen.unseen(test, data.name)
    return replace(data, test=unseen, train=unseen if data.train is test else data.train), len(test) - len(unseen)
