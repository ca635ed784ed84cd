"""Which side of a split an input lies on follows from its content or its group, so other inputs do not move it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from nago import targets
from nago.data import splitting
from nago.data.keys import UNKNOWN
from nago.errors import ConfigError

_FIFTH = np.uint64(2**64 // 5)


def held_out_side(labels: np.ndarray, keys: np.ndarray, groups: np.ndarray | None = None) -> np.ndarray:
    """Marks the inputs whose key lies in the lowest fifth of all possible keys, or else whose group's key does.

    Chance may leave a small class on one side. So each keeps at least half for training, and gets a test input if it
    can spare one. Only there can one input move another.
    """
    from scipy import sparse

    known = np.flatnonzero(keys != UNKNOWN)
    marks = np.zeros(len(keys), bool)
    if not len(known):
        return marks
    units = _units(keys[known], None if groups is None else groups[known])
    unit_keys, places = np.unique(units, return_inverse=True)
    rows, classes = targets.of_labels(labels).members(labels[known])
    rows = np.concatenate([rows, np.arange(len(known))])
    classes = np.concatenate([classes + 1, np.zeros(len(known), np.int64)])  # The first column counts all inputs.
    counts = sparse.csr_array((np.ones(len(rows), np.int64), (places[rows], classes)))
    held = _balanced(counts, unit_keys < _FIFTH)
    if groups is not None and not held.any():
        raise ConfigError(splitting.no_group_to_hold(len(unit_keys)))
    marks[known] = held[places]
    return marks


def _units(keys: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    """For each input, the key that decides its side. Groups that share a copy go by the largest of theirs."""
    if groups is None:
        return keys
    joined = splitting.joined(groups, keys)
    largest = np.zeros(joined.max() + 1, np.uint64)
    np.maximum.at(largest, joined, groups)
    return np.asarray(largest[joined])


def _balanced(counts: Any, held: np.ndarray) -> np.ndarray:
    """`counts` is a sparse (units, classes), with the units in the order of their keys."""
    by_unit, by_class = counts.tocsr(), counts.tocsc()
    totals = by_unit.sum(0)
    taken = by_unit.T @ held.astype(np.int64)

    def of_unit(unit: int) -> tuple[np.ndarray, np.ndarray]:
        span = slice(by_unit.indptr[unit], by_unit.indptr[unit + 1])
        return by_unit.indices[span], by_unit.data[span]

    def of_class(label: int) -> np.ndarray:
        return np.sort(by_class.indices[by_class.indptr[label] : by_class.indptr[label + 1]])

    def move(unit: int) -> None:
        classes, inputs = of_unit(unit)
        taken[classes] += -inputs if held[unit] else inputs
        held[unit] = not held[unit]

    def take_first(units: np.ndarray, most: np.ndarray) -> None:
        for unit in units:
            classes, inputs = of_unit(unit)
            if (taken[classes] + inputs <= most[classes]).all():
                return move(unit)

    halves = totals // 2
    for label in np.flatnonzero(taken > halves).tolist():
        for unit in of_class(label)[::-1]:
            if held[unit] and taken[label] > halves[label]:
                move(unit)
    for label in np.flatnonzero((taken == 0) & (halves > 0))[::-1].tolist():
        if not taken[label]:
            take_first(of_class(label), halves)
    if not held.any():
        take_first(of_class(0), totals - 1)
    return held


def are_copies(keys: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Marks the training inputs that val or test holds too, and those of val that test does."""
    marks = {}
    scored = np.empty(0, np.uint64)
    for part in "test", "val", "train":
        if part in keys:
            marks[part] = np.isin(keys[part], scored) & (keys[part] != UNKNOWN)
            scored = scored if part == "train" else np.concatenate([scored, keys[part]])
    if (marks["train"] | (keys["train"] == UNKNOWN)).all() and marks["train"].any():
        raise ConfigError(
            "Every training input is a copy of a test or validation input, so none is left to train on. Give splits "
            "that differ, or only one, of which a fifth is then held out."
        )
    return marks


def copies_note(count: int) -> tuple[str, ...]:
    """For `Dataset.left_out`."""
    return (f"{count:,} copies of test or validation inputs",) if count else ()


def validation_side(
    labels: np.ndarray, keys: np.ndarray, groups: np.ndarray | None, count: int, seed: int, avoided: np.ndarray
) -> np.ndarray:
    """Marks about `count` inputs, none with an `avoided` key. Copies and groups stay whole, and every class trains."""
    target = targets.of_labels(labels)
    strata = target.strata(labels)
    units = keys if groups is None else splitting.joined(groups, keys)

    def drawn(allowed: np.ndarray) -> np.ndarray:
        if groups is not None:
            return splitting.whole_groups(strata, groups, keys, count, seed, allowed)
        held = allowed.copy()
        if allowed.sum() > count:
            held[allowed] = splitting.validation_split(strata[allowed], keys[allowed], count, seed)
        return held

    held = drawn(np.ones(len(keys), bool))
    if (held & (is_avoided := np.isin(units, units[np.isin(keys, avoided)]))).any():
        held = ~is_avoided if is_avoided.all() else drawn(~is_avoided)
    rows, classes = target.members(labels)
    is_lost = ~np.isin(classes, classes[~held[rows]])
    held[rows[is_lost][np.unique(classes[is_lost], return_index=True)[1]]] = False
    is_divided = np.isin(units, units[~held]) & ((keys != UNKNOWN) | (groups is not None))
    return np.asarray(held & ~is_divided)
