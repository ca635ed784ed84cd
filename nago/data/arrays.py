"""Make a data set of arrays, which may have come from a file or from a torch Dataset."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from nago import values
from nago.data import array_inputs, splitting
from nago.data.array_targets import as_array, names_or_numbers, read_targets
from nago.data.dataset import HELD_OUT, Dataset
from nago.data.images import is_deep_grey, shown
from nago.data.split import Split
from nago.errors import ConfigError, show
from nago.settings.recipe import AUGMENTS
from nago.targets import CLASS, TARGETS

PARTS = ("train", "val", "test")
NAMES = tuple(f"{kind}_{part}" for part in PARTS for kind in "xy")
_NARROWED_BYTES = 2**32
"""Larger arrays may be mapped, and are left as they are."""


def _inputs(arrays: Mapping[str, np.ndarray], layout: str | None) -> dict[str, np.ndarray]:
    """The inputs of each split that is given, channels-last. The training inputs decide the layout."""
    found = {}
    for part in PARTS:
        x, y = f"x_{part}", f"y_{part}"
        if part != "train" and x not in arrays and y not in arrays:
            continue
        if lacking := [name for name in (x, y) if name not in arrays]:
            raise ConfigError(f"{lacking[0]} is missing. Give both {x} and {y}.")
        first = arrays["x_train"]
        if arrays[x].shape[1:] != first.shape[1:]:
            raise ConfigError(f"{x} has the shape {arrays[x].shape}, but x_train {first.shape}.")
        if (arrays[x].dtype == np.uint8) != (first.dtype == np.uint8):
            raise ConfigError(
                f"{x} holds {arrays[x].dtype}, but x_train {first.dtype}. Give them one type, since only uint8 is "
                "divided by 255."
            )
        found[part] = array_inputs.channels_last(x, arrays[x], array_inputs.find_layout(x, first.shape, layout))
        array_inputs.check_finite(x, found[part])
    if found["train"].shape[1] == 1 or found["train"].nbytes > _NARROWED_BYTES:
        return found
    narrowed = {part: small for part, x in found.items() if (small := array_inputs.as_eight_bits(x)) is not None}
    return narrowed if narrowed.keys() == found.keys() else found


def from_arrays(
    given: Mapping[str, Any],
    name: str = "arrays",
    layout: str | None = None,
    target: str | None = None,
    groups: Any = None,
    class_names: Sequence[str] | None = None,
    augment: str | None = None,
) -> Dataset:
    """`given` has some of NAMES. `Dataset.from_arrays` describes the rest."""
    augment = "" if augment is None else values.choice("augment", augment, AUGMENTS)
    target = values.choice("target", target or CLASS, TARGETS)
    arrays = {key: as_array(key, value) for key, value in given.items() if value is not None}
    inputs = _inputs(arrays, layout)
    counts = {part: len(x) for part, x in inputs.items()}
    names = None if class_names is None else list(class_names)
    labels, outputs = read_targets({part: arrays[f"y_{part}"] for part in inputs}, counts, target, names)
    if groups is not None:
        named = names_or_numbers("groups", as_array("groups", groups), counts["train"])
        groups = np.unique(named, return_inverse=True)[1]
    splits = {
        part: Split(x, labels[part], origin=f"x_{part}", groups=groups if part == "train" else None)
        for part, x in inputs.items()
    }
    train = splits.pop("train")
    if splits:
        test = splits.pop("test" if "test" in splits else "val")
        split = "given"
    else:
        kept = splitting.four_fifths(train.strata, train.copies(), groups)
        train, test = train.pick(kept), train.pick(~kept)
        split = HELD_OUT
    return Dataset(
        train, test or None, outputs, name, split, augment=augment, validation=splits.get("val"), is_known=bool(augment)
    )


def _pixels(name: str, image: Any) -> np.ndarray:
    if not isinstance(image, Image.Image):
        return as_array(name, image)
    return np.asarray(image if image.mode == "L" or is_deep_grey(image) else shown(image, strict=False))


def drawn(part: str, dataset: Any) -> dict[str, Any]:
    """The arrays of one split, from a torch Dataset of (input, target) pairs."""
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
    return {f"x_{part}": images, f"y_{part}": labels}
