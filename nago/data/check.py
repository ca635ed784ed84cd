"""Read every file of a data set, and say what is there."""

import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from nago import targets
from nago.data.dataset import HELD_OUT
from nago.data.image_files import ImageFiles
from nago.data.layouts import Catalog, Reading
from nago.data.listing import Listing
from nago.data.places import Place, Source
from nago.data.published import DOWNLOADED
from nago.data.sources import checked_version, load_dataset, split_name
from nago.data.splitting import copy_groups
from nago.data.survey import losses, survey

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

    `copies` counts the images that repeat another, and `copies_across_splits` the validation and test images that an
    earlier split was given too. `images` is without the `copies_left_out` for that. Training would refuse the files in
    `refused`. `on_image` gets the files read so far and the files in all. Nothing is written.
    `reading` is as in `load_dataset`. For numbers, `counts` is empty, and `numbers` has their range in training.
    """
    place = Place.of(dataset, data_dir, **reading)
    version = checked_version(data_version)
    files: dict[str, Any] = {
        "skipped": {},
        "other_images": [],
        "broken": {},
        "refused": {},
        "unused": [],
        "copy_groups": [],
    }
    if place.kind == "digits" or place.kind in DOWNLOADED or place.is_arrays:
        data = load_dataset(dataset, data_dir=data_dir, split=split, data_version=version, **reading)
        names = data.class_names
        head = {"split": data.split, "image_size": data.image_size, "channels": data.train.channels}
        splits = {
            key: part for key, part in (("train", data.train), ("val", data.validation), ("test", data.test)) if part
        }
        labels = {key: part.labels[part.rows] for key, part in splits.items()}
        copies = [part.keys if data.split == HELD_OUT else part.content.all() for part in splits.values()]
        left_out = sum(map(len, copies)) - sum(map(len, splits.values()))
    else:
        source = ImageFiles(place, Reading(split_name(split), False, version))
        given, broken = _surveyed(source.catalog, on_image)
        catalog = source.divide(given)
        parts = catalog.parts(with_test=True)
        names = catalog.train.class_names
        head = {"split": catalog.split, "image_size": source.size, "channels": 3}
        labels = {key: part.labels[part.copies != 0] for key, part in parts.items()}
        listings = list((given if given.test else catalog).parts(with_test=True).values())
        copies = [part.copies for part in listings]
        left_out = catalog.copies
        lost = [losses(part, source.is_deep) for part in given.parts(True).values()] if source.is_by_content else []
        refused = {place.shown(path): reason for found in lost for path, reason in found.items()}
        files = _files(place, listings, broken) | {"refused": refused, "unused": list(catalog.unused)}
    target = targets.of_labels(labels["train"])
    known = [keys[keys != 0] for keys in copies]
    across = [np.isin(known[index], np.concatenate(known[:index])).sum() for index in range(1, len(known))]
    return {
        "dataset": place.name,
        **head,
        "classes": list(names),
        "images": {key: len(found) for key, found in labels.items()},
        "target": target.name,
        **target.census(labels, names),
        "copies": sum(map(len, known)) - len(np.unique(np.concatenate(known))),
        "copies_across_splits": int(sum(across)),
        "copies_left_out": left_out,
        **files,
    }


def _surveyed(catalog: Catalog, on_image: OnImage | None) -> tuple[Catalog, dict[Path, str]]:
    """The catalog with the facts of each split, and the broken files. The cache is not asked."""
    parts = catalog.parts(with_test=True)
    total = sum(map(len, parts.values()))
    done = itertools.count(1)
    broken: dict[Path, str] = {}
    for key, part in parts.items():
        facts, failures = survey(part, lambda: on_image and on_image(next(done), total))
        parts[key] = replace(part, facts=facts)
        broken |= failures
    test = (lambda: parts["test"]) if catalog.test else None
    return replace(catalog, train=parts["train"], validation=parts.get("val"), test=test), broken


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
