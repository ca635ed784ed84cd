"""Read every file of a data set, and say what is there."""

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from nago import targets
from nago.data import cache
from nago.data.layouts import Catalog, Reading
from nago.data.listing import Listing
from nago.data.places import Place, Source
from nago.data.published import DOWNLOADED
from nago.data.sources import checked_version, held_out, load_dataset, split_name
from nago.data.splitting import copy_groups
from nago.data.survey import survey, warn_of_losses
from nago.targets import CLASS, NUMBER

OnImage = Callable[[int, int], object]


def check_dataset(
    dataset: Source,
    *,
    data_dir: Source | None = None,
    split: str | None = None,
    on_image: OnImage | None = None,
    data_version: int | str | None = None,
    **reading: Any,
) -> dict[str, Any]:
    """The classes, the usable images of each split and class, the copies, and what is skipped, broken or unused.

    `copies` counts the images that repeat another, and `copies_across_splits` the validation and test images that
    an earlier split holds too. `on_image` gets the files read so far and the files in all. Nothing is written.
    `reading` is as in `load_dataset`. For numbers, `counts` is empty, and `numbers` has their range in training.
    """
    place = Place.of(dataset, data_dir, **reading)
    version = checked_version(data_version)
    files: dict[str, Any] = {"skipped": {}, "other_images": [], "broken": {}, "unused": [], "copy_groups": []}
    if place.kind == "digits" or place.kind in DOWNLOADED or place.is_arrays:
        data = load_dataset(dataset, data_dir=data_dir, split=split, data_version=version, **reading)
        names = data.class_names
        head = {"split": data.split, "image_size": data.image_size, "channels": data.train.channels}
        splits = {
            key: part for key, part in (("train", data.train), ("val", data.validation), ("test", data.test)) if part
        }
        labels = {key: part.labels[part.rows] for key, part in splits.items()}
        copies = [part.copies() for part in splits.values()]
    else:
        catalog = place.catalog(Reading(split_name(split), False, version))
        parts, broken = _surveyed(catalog, on_image)
        names = catalog.train.class_names
        size = place.image_size(parts["train"], write=False)
        head = {"split": catalog.split, "image_size": size, "channels": 3}
        copies = [part.copies for part in parts.values()]
        labels = {key: part.labels[part.copies != 0] for key, part in parts.items()}
        is_deep = cache.are_deep(parts["train"])
        for part in parts.values():
            warn_of_losses(part, size, is_deep)
        files = _files(place, list(parts.values()), broken) | {"unused": list(catalog.unused)}
    known = [keys[keys != 0] for keys in copies]
    across = [np.isin(known[index], np.concatenate(known[:index])).sum() for index in range(1, len(known))]
    return {
        "dataset": place.name,
        **head,
        "classes": list(names),
        "images": {key: len(found) for key, found in labels.items()},
        **_targets(labels, names),
        "copies": sum(map(len, known)) - len(np.unique(np.concatenate(known))),
        "copies_across_splits": int(sum(across)),
        **files,
    }


def _targets(labels: dict[str, np.ndarray], names: Sequence[str]) -> dict[str, Any]:
    target = targets.of_labels(labels["train"])
    if target == NUMBER:
        numbers = {
            name: {key: float(getattr(column, key)()) for key in ("min", "mean", "std", "max")}
            for name, column in zip(names, labels["train"].T, strict=True)
        }
        return {"target": target, "counts": {}, "numbers": numbers}
    counts = {}
    for key, found in labels.items():
        totals = np.bincount(found, minlength=len(names)) if target == CLASS else found.sum(0)
        counts[key] = dict(zip(names, totals.tolist(), strict=True))
    return {"target": target, "counts": counts}


def _surveyed(catalog: Catalog, on_image: OnImage | None) -> tuple[dict[str, Listing], dict[Path, str]]:
    """The listing of each split with its facts, and the broken files. The cache is not asked."""
    parts = catalog.parts(with_test=True)
    total = sum(map(len, parts.values()))
    done = itertools.count(1)
    broken: dict[Path, str] = {}
    for key, part in parts.items():
        facts, failures = survey(part, lambda: on_image and on_image(next(done), total))
        parts[key] = replace(part, facts=facts)
        broken |= failures
    if catalog.test is None:
        parts = held_out(replace(catalog, train=parts["train"]), write=False).parts(with_test=True)
    return parts, broken


def _files(place: Place, parts: list[Listing], broken: dict[Path, str]) -> dict[str, Any]:
    skipped = Counter[str]()
    others = []
    for part in {part.folder: part for part in parts}.values():
        skipped.update(part.skipped)
        others += [place.shown(part.folder / name) for name in part.other_images]
    entries = [(part.folder, name) for part in parts for name in part.names]
    groups = copy_groups(np.concatenate([part.copies for part in parts]))
    return {
        "skipped": dict(skipped),
        "other_images": others,
        "broken": {place.shown(path): reason for path, reason in broken.items()},
        "copy_groups": [[place.shown(Path(*entries[row])) for row in group] for group in groups],
    }
