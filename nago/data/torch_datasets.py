"""Read torch Datasets of (input, target) pairs into arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from nago.data.array_inputs import as_array
from nago.data.images import is_deep_grey, shown
from nago.errors import ConfigError, show
from nago.targets.names import distinct, match_classes

_Classes = tuple[str, ...]


def _pixels(name: str, image: Any) -> np.ndarray:
    if not isinstance(image, Image.Image):
        return as_array(name, image)
    return np.asarray(image if image.mode == "L" or is_deep_grey(image) else shown(image, strict=False))


def _items(part: str, dataset: Any) -> tuple[list[np.ndarray], list[np.ndarray]]:
    is_indexed = hasattr(dataset, "__len__") and not hasattr(dataset, "__iter__")
    images: list[np.ndarray] = []
    labels = []
    for row, item in enumerate(map(dataset.__getitem__, range(len(dataset))) if is_indexed else dataset):
        if not isinstance(item, tuple | list) or len(item) != 2:
            raise ConfigError(f"{part}[{row}] must be a pair of an input and a target, but is {show(item)}.")
        images.append(_pixels(f"{part}[{row}]", item[0]))
        labels.append(as_array(f"{part}[{row}]", item[1]))
        for found in images, labels:
            if found[row].shape != found[0].shape:
                raise ConfigError(f"{part}[{row}] has the shape {found[row].shape}, but {part}[0] {found[0].shape}.")
    return images, labels


def _classes_by_row(dataset: Any, count: int) -> list[_Classes]:
    """For each item, the `classes` that its target indexes, also within a Subset or a ConcatDataset."""
    if hasattr(dataset, "classes"):
        return [tuple(distinct(dataset.classes))] * count
    if hasattr(dataset, "dataset") and hasattr(dataset, "indices"):
        inner = _classes_by_row(dataset.dataset, len(dataset.dataset))
        return [inner[int(index)] for index in dataset.indices]
    if hasattr(dataset, "datasets") and hasattr(dataset, "cumulative_sizes"):
        return [classes for part in dataset.datasets for classes in _classes_by_row(part, len(part))]
    return [()] * count


def _in_one_order(labels: dict[str, list[np.ndarray]], classes: Mapping[str, list[_Classes]]) -> list[str]:
    """Renumber `labels` by name, where the Datasets number their classes differently. Gives the classes then."""
    lists = {id(own): own for rows in classes.values() for own in rows if own}
    if len(set(lists.values())) < 2:
        return []
    names: list[str] = []
    places = {}
    for key, own in lists.items():
        matches = match_classes(own, names)
        names += [name for name in own if name not in matches]
        indices = {name: index for index, name in enumerate(names)}
        places[key] = [indices[matches.get(name, name)] for name in own]
    for part, rows in classes.items():
        for row, (own, label) in enumerate(zip(rows, labels[part], strict=True)):
            if label.size != 1 or label.dtype.kind not in "iu" or not 0 <= label.item() < len(own):
                raise ConfigError(
                    f"The Datasets have different classes, and the target of {part}[{row}] is no index of its own "
                    "Dataset's. Give them all the same classes."
                )
            labels[part][row] = np.array(places[id(own)][label.item()])
    return names


def read(datasets: Mapping[str, Any]) -> tuple[dict[str, Any], Sequence[str]]:
    """The arrays of each split, and the classes that all of their targets index, if those are known."""
    items = {part: _items(part, dataset) for part, dataset in datasets.items()}
    labels = {part: found for part, (_, found) in items.items()}
    classes = {part: _classes_by_row(datasets[part], len(found)) for part, found in labels.items()}
    names = _in_one_order(labels, classes) or getattr(datasets["train"], "classes", [])
    arrays = {f"x_{part}": images for part, (images, _) in items.items()}
    return arrays | {f"y_{part}": found for part, found in labels.items()}, list(names)
