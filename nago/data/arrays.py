"""Read inputs and groups that come as arrays or as torch Datasets: images or signals in any layout, without a copy."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from nago.architecture.plan import MAX_CHANNELS
from nago.core import sizes, values
from nago.core.errors import ConfigError, printable, show
from nago.core.values import distinct
from nago.data.images import is_deep_grey, shown
from nago.data.splitting import chunks
from nago.settings.training import LAYOUTS
from nago.targets.base import TRAIN
from nago.targets.cells import FRACTION, WHOLE, Cells, Named, Numbered, match_classes, numbered, text_of

_FEW_CHANNELS = 4
NONE = "none"
"""The group_column of data that have no groups."""
_OF_GROUPS = re.compile(
    r"\b(id|group|patient|subject|subj|speaker|participant|person|user|writer|author|donor|animal|site|hospital|"
    r"session|video|clip|track|scene|study|case|lesion|slide|recording|pid)s?(id)?\b"
)
_MANY_NAMES = 10
_Classes = tuple[str, ...]
PARTS = ("train", "val", "test")
NAMES = tuple(f"{kind}_{part}" for part in PARTS for kind in ("x", "y", "groups"))
_NARROWED_BYTES = 2**32
"""Larger arrays may be mapped, and are left as they are."""


def as_array(name: str, value: Any) -> np.ndarray:
    """From an array, a tensor or a list. A masked entry is missing, and is refused by its row."""
    rows = value if isinstance(value, list | tuple) else []
    masked = [row for row, entry in enumerate(rows) if np.ma.is_masked(entry)]
    if np.ma.is_masked(value):
        mask = np.atleast_1d(value.mask)
        masked = [int(np.unravel_index(mask.argmax(), mask.shape)[0])]
    if masked:
        raise ConfigError(f"{name}[{masked[0]}] is masked, so it is missing. Fill it in, or remove the row.")
    try:
        return np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{name} is no array of one shape and type: {error}") from error


def possible_layouts(shape: tuple[int, ...]) -> list[str]:
    return [layout for layout in LAYOUTS if len(layout) == len(shape)]


def find_layout(name: str, shape: tuple[int, ...], layout: str | None) -> str:
    """`layout`, or else the only likely one: with channels on the one short axis, or without them if it is square."""
    if layout is not None:
        return values.choice("layout", layout, LAYOUTS)
    possible = possible_layouts(shape)
    if not possible:
        raise ConfigError(
            f"{name} has the shape {shape}, but images and signals have 2 to 4 axes, with the rows first."
        )
    likely = [one for one in possible if "c" in one and shape[one.index("c")] <= _FEW_CHANNELS]
    if len(shape) == 2 or (len(shape) == 3 and shape[1] == shape[2] > _FEW_CHANNELS):
        likely = [one for one in possible if "c" not in one]
    if len(likely) != 1:
        raise ConfigError(
            f"{name} has the shape {shape}, which could be read as {' or '.join(possible)}: n counts the rows, c the "
            "channels, h and w an image's sides, and l a signal's length. Give --layout, or layout= in Python."
        )
    return likely[0]


def channels_last(name: str, inputs: np.ndarray, layout: str) -> np.ndarray:
    """A view of the shape (count, height, width, channels). Signals have a height of 1."""
    if inputs.dtype.kind not in "biuf":
        raise ConfigError(f"{name} must hold real numbers, and not {inputs.dtype}.")
    if inputs.ndim != len(layout) or not inputs.size:
        raise ConfigError(f"{name} has the shape {inputs.shape}, which does not hold inputs as {layout}.")
    view = np.moveaxis(inputs, layout.index("c"), -1) if "c" in layout else inputs[..., None]
    view = view[:, None] if "l" in layout else view
    if "l" in layout and view.shape[2] == 1:
        raise ConfigError(f"As {layout}, {name} of the shape {inputs.shape} has signals of length 1. Check the layout.")
    sizes.checked(f"{name}, read as {layout},", view.shape[1:3])
    values.integer(f"The channels of {name}, read as {layout},", view.shape[3], 1, MAX_CHANNELS)
    return view


def check_finite(name: str, inputs: np.ndarray) -> None:
    for start, chunk in chunks(inputs) if inputs.dtype.kind == "f" else ():
        if not (is_finite := np.isfinite(chunk)).all():
            place = np.unravel_index(is_finite.argmin(), chunk.shape)
            raise ConfigError(f"{name}[{start + place[0]}] holds {chunk[place]}. Fill it in, or remove the row.")


def as_eight_bits(images: np.ndarray) -> np.ndarray | None:
    """The uint8 images that give these floats when divided by 255, as torchvision's ToTensor does. Or else None."""
    if images.dtype.kind != "f":
        return None
    parts = []
    for _, chunk in chunks(images):
        parts.append((chunk.clip(0, 1).astype(np.float32) * 255).round().astype(np.uint8))
        if not np.allclose((parts[-1] / 255).astype(chunk.dtype), chunk, rtol=2e-7, atol=0):
            return None
    return np.concatenate(parts)


def means_no_groups(group_column: str | None) -> bool:
    return values.find(group_column, [NONE]) is not None


def read_groups(parts: Mapping[str, Cells], is_stored: bool) -> Numbered:
    """The group of each row of each split. One that lies in two splits is refused."""
    for cells in parts.values():
        if cells.grid.shape[1] > 1:
            raise ConfigError(f"{cells.source} has the shape {cells.values.shape}, and needs one entry for each input.")
    found = numbered({part: Named.one_a_row(cells) for part, cells in parts.items()}, is_stored)
    homes = np.full(len(found.names), "", object)
    for part, groups in found.indices.items():
        if (is_twice := homes[groups] != "").any():
            row = int(is_twice.argmax())
            fault = f"the group {show(found.names[groups[row]])} is in {part}, and also in {homes[groups[row]]}"
            raise ConfigError(printable(f"{parts[part].row(row)}: {fault}. Move it into one split."))
        homes[groups] = part
    return found


def refuse_unnamed_groups(source: str, unused: Mapping[str, np.ndarray], labels: np.ndarray) -> None:
    """Refuse while one of the `unused` columns may hold groups, which a split by rows would tear apart.

    Its values repeat, and do not just restate the `labels`. Either its name says so, or they are many names.
    """
    for name, column in unused.items():
        texts = np.array([str(text_of(cell)) for cell in column.tolist()], object)
        filled = texts != ""
        names, places = np.unique(texts[filled], return_inverse=True)
        if not 1 < len(names) < filled.sum():
            continue
        classes = np.unique(labels[filled], axis=0, return_inverse=True)[1].ravel()
        restates = len(np.unique(places * (classes.max() + 1) + classes)) == len(names) <= classes.max() + 1
        words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W\d_]+", " ", name).lower()
        are_names = not any(WHOLE.fullmatch(text) or FRACTION.fullmatch(text) for text in names)
        is_by_name = bool(_OF_GROUPS.search(words))
        if (is_by_name and (not restates or labels.dtype.kind == "f")) or (
            are_names and not restates and _MANY_NAMES <= len(names) <= filled.sum() / 2
        ):
            raise ConfigError(
                printable(f"In {source}, {show(name)} has {len(names):,} values that repeat, so it may name groups, ")
                + f"such as patients. To keep each group in one split, give --group-column {show(name)}. If the rows "
                f"are independent, give --group-column {NONE}."
            )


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


def read_torch_datasets(datasets: Mapping[str, Any]) -> tuple[dict[str, Any], Sequence[str]]:
    """The arrays of each split, and the classes that all of their targets index, if those are known."""
    items = {part: _items(part, dataset) for part, dataset in datasets.items()}
    labels = {part: found for part, (_, found) in items.items()}
    classes = {part: _classes_by_row(datasets[part], len(found)) for part, found in labels.items()}
    names = _in_one_order(labels, classes) or getattr(datasets["train"], "classes", [])
    arrays = {f"x_{part}": images for part, (images, _) in items.items()}
    return arrays | {f"y_{part}": found for part, found in labels.items()}, list(names)


def inputs_by_split(arrays: Mapping[str, np.ndarray], layout: str | None) -> tuple[dict[str, np.ndarray], str]:
    """The inputs of each split that is given, channels-last, and their layout. The first split's decide that."""
    parts = [part for part in PARTS if f"x_{part}" in arrays or f"y_{part}" in arrays] or [TRAIN]
    found = {}
    for part in parts:
        x, y = f"x_{part}", f"y_{part}"
        if lacking := [name for name in (x, y) if name not in arrays]:
            raise ConfigError(f"{lacking[0]} is missing. Give both {x} and {y}.")
        first = arrays[f"x_{parts[0]}"]
        if arrays[x].shape[1:] != first.shape[1:]:
            raise ConfigError(f"{x} has the shape {arrays[x].shape}, but x_{parts[0]} {first.shape}.")
        if (arrays[x].dtype == np.uint8) != (first.dtype == np.uint8):
            raise ConfigError(
                f"{x} holds {arrays[x].dtype}, but x_{parts[0]} {first.dtype}. Give them one type, since only uint8 "
                "is divided by 255."
            )
        layout = find_layout(x, first.shape, layout)
        found[part] = channels_last(x, arrays[x], layout)
        check_finite(x, found[part])
    if found[parts[0]].shape[1] > 1 and found[parts[0]].nbytes <= _NARROWED_BYTES:
        narrowed = {part: small for part, x in found.items() if (small := as_eight_bits(x)) is not None}
        found = narrowed if narrowed.keys() == found.keys() else found
    return found, str(layout)
