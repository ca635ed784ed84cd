"""Folds for cross-validation, by scikit-learn's splitters: stratified, with groups and near copies kept whole."""

import warnings
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nago.core.errors import ConfigError, printable
from nago.data.dataset import HELD_OUT, WHOLE, Dataset
from nago.data.split import Split


class Fold(NamedTuple):
    """The `number`, from 1, of so many folds."""

    number: int
    folds: int

    def __str__(self) -> str:
        return f"fold {self.number} of {self.folds}"


def fold_numbers(split: Split, folds: int, name: str) -> np.ndarray:
    """For each input, from 1. They follow from the inputs' content and groups, and not from their order or a seed."""
    from sklearn.model_selection import GroupKFold, StratifiedGroupKFold, StratifiedKFold

    order = np.argsort(split.keys, kind="stable")
    units, strata = np.unique(split.units, return_inverse=True)[1][order], split.strata[order]
    if (count := units.max() + 1) < folds:
        kind = "distinct inputs" if split.groups is None else "groups"
        raise ConfigError(
            printable(f"{name} has {count:,} {kind} to divide, too few for {folds} folds. Lower --folds.")
        )
    is_stratified = np.bincount(strata).max() >= folds and count > folds
    stratified = StratifiedKFold(folds) if count == len(units) else StratifiedGroupKFold(folds)
    with warnings.catch_warnings(action="ignore"):  # Of classes that are too small to be in every fold.
        parts = [held for _, held in stratified.split(units, strata, units)] if is_stratified else []
    if not parts or not all(map(len, parts)):
        parts = [held for _, held in GroupKFold(folds).split(units, strata, units)]
    numbers = np.empty(len(units), np.int64)
    for number, held in enumerate(parts, 1):
        numbers[order[held]] = number
    return numbers


def pooled(data: Dataset) -> Dataset:
    """With all inputs that folds divide as `train`. A test split that came with the data stays out."""
    if data.split != HELD_OUT or not data.test:
        return data
    if data.train.images is data.test.images:
        return replace(data, train=replace(data.train, rows=np.union1d(data.train.rows, data.test.rows)))
    everything = data.remade(data.version, for_scoring=True)
    return everything if everything.split == WHOLE else data


def folded(pool: Dataset, numbers: np.ndarray, fold: Fold) -> Dataset:
    """The `pool`, whose inputs have those `fold_numbers`, with that fold as its test split."""
    is_held = numbers == fold.number
    train, test = replace(pool.train.pick(~is_held), origin="the other folds"), pool.train.pick(is_held)
    return replace(pool, train=train, test=replace(test, origin=str(fold)), split=str(fold))


def validated_by(data: Dataset, fold: Fold, avoided: np.ndarray) -> Dataset:
    """With that fold of the training inputs as the validation split. Those with an `avoided` key are in no fold."""
    train = data.train
    is_held = ~np.isin(train.keys, avoided)
    is_held[is_held] = fold_numbers(train.pick(is_held), fold.folds, data.name) == fold.number
    return replace(data, train=train.pick(~is_held), validation=train.pick(is_held))
