"""Make a data set of arrays, which may have come from a file or from a torch Dataset."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nago import targets, values
from nago.data import array_inputs, holdout, splitting
from nago.data.dataset import HELD_OUT, WHOLE, Dataset
from nago.data.groups import read_groups
from nago.data.listing import BY_CONTENT, DATA_VERSION
from nago.data.split import Split
from nago.errors import ConfigError
from nago.settings.recipe import AUGMENTS
from nago.targets.base import TRAIN, Rules
from nago.targets.cells import Cells
from nago.targets.names import distinct

PARTS = ("train", "val", "test")
NAMES = tuple(f"{kind}_{part}" for part in PARTS for kind in ("x", "y", "groups"))
GIVEN = "given"
_NARROWED_BYTES = 2**32
"""Larger arrays may be mapped, and are left as they are."""


def _inputs(arrays: Mapping[str, np.ndarray], layout: str | None) -> tuple[dict[str, np.ndarray], str]:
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
        layout = array_inputs.find_layout(x, first.shape, layout)
        found[part] = array_inputs.channels_last(x, arrays[x], layout)
        array_inputs.check_finite(x, found[part])
    if found[parts[0]].shape[1] > 1 and found[parts[0]].nbytes <= _NARROWED_BYTES:
        narrowed = {part: small for part, x in found.items() if (small := array_inputs.as_eight_bits(x)) is not None}
        found = narrowed if narrowed.keys() == found.keys() else found
    return found, str(layout)


@dataclass(frozen=True)
class Arrays:
    """The `splits` as they were given. A call divides them as that data version does."""

    splits: Mapping[str, Split]
    class_names: Sequence[str]
    name: str
    layout: str
    augment: str

    @classmethod
    def read(
        cls,
        given: Mapping[str, Any],
        name: str = "arrays",
        layout: str | None = None,
        target: str | None = None,
        class_names: Sequence[str] | None = None,
        augment: str | None = None,
        rules: Rules | None = None,
    ) -> "Arrays":
        """`given` has some of NAMES. `Dataset.from_arrays` describes the rest."""
        rules = replace(rules or Rules(), is_named=target is not None)
        augment = "" if augment is None else values.choice("augment", augment, AUGMENTS)
        kind = targets.named(target)
        arrays = {key: array_inputs.as_array(key, value) for key, value in given.items() if value is not None}
        inputs, layout = _inputs(arrays, layout)
        if TRAIN not in inputs and not rules.for_scoring:
            raise ConfigError("x_train is missing. Give both x_train and y_train.")

        def cells(array: str, vocabulary: Sequence[str] = ()) -> dict[str, Cells]:
            keys = {part: key for part in inputs if (key := f"{array}_{part}") in arrays}
            return {part: Cells.of_array(key, arrays[key], len(inputs[part]), vocabulary) for part, key in keys.items()}

        roles = dict(zip(inputs, [TRAIN, *list(inputs)[1:]], strict=True))
        named = cells("y", distinct(() if class_names is None else class_names))
        labels, names = kind.read({roles[part]: found for part, found in named.items()}, rules)
        splits = {
            part: Split(x, labels[roles[part]], origin=f"x_{part}", target=kind.name) for part, x in inputs.items()
        }
        if TRAIN in (grouped := cells("groups")):
            groups = read_groups(grouped, rules.is_stored)
            splits[TRAIN] = replace(splits[TRAIN], groups=groups.indices[TRAIN], group_names=groups.names)
        return cls(splits, names, name, layout, augment)

    def __call__(self, version: int = DATA_VERSION, for_scoring: bool = False) -> Dataset:
        splits = dict(self.splits)
        if "val" in splits and "test" not in splits:
            splits["test"] = splits.pop("val")
        split = GIVEN if "test" in splits else WHOLE if for_scoring else HELD_OUT
        copies = 0
        if for_scoring:
            splits = dict.fromkeys((TRAIN, "test"), splits["test" if split == GIVEN else TRAIN])
        elif split == HELD_OUT:
            whole = splits[TRAIN]
            if version >= BY_CONTENT:
                held = holdout.held_out_side(whole.labels, whole.keys, whole.group_keys)
            else:
                held = ~splitting.four_fifths(whole.strata, whole.copies(), whole.groups)
            splits = {TRAIN: whole.pick(~held), "test": whole.pick(held)}
        elif version >= BY_CONTENT:
            marks = holdout.are_copies({part: found.keys for part, found in splits.items()})
            splits = {part: found.pick(~marks[part]) for part, found in splits.items()}
            copies = sum(int(found.sum()) for found in marks.values())
        data = Dataset(
            splits[TRAIN],
            splits["test"] or None,
            self.class_names,
            self.name,
            split,
            augment=self.augment,
            validation=splits.get("val") or None,
            version=version,
            left_out=holdout.copies_note(copies),
            layout=self.layout,
        )
        return data.made_by(self)
