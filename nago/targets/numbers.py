"""One number or several for each input. Labels are (inputs, outputs) floats."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from nago.errors import ConfigError, printable, show
from nago.targets.base import TRAIN, Criterion, Moments, Read, Rules, Target, moments
from nago.targets.cells import Cells
from nago.targets.scores import NumberScores

if TYPE_CHECKING:
    from torch import Tensor

_FEWEST_STEPS = 8
"""A type must have this many values within one deviation of a number. Its rounding then costs 0.001 of R²."""


def column_names(parts: Mapping[str, Cells], prefix: str) -> list[str]:
    """Those of the outputs, for cells with a column for each. Without names they are numbered after `prefix`."""
    train = parts[TRAIN]
    count = train.grid.shape[1]
    for cells in parts.values():
        if cells.grid.shape[1] != count:
            raise ConfigError(f"{cells.row(0)} has {cells.grid.shape[1]} columns, but {train.row(0)} {count}.")
    if train.vocabulary and len(train.vocabulary) != count:
        raise ConfigError(f"There are {len(train.vocabulary)} class names, but {train.row(0)} has {count} columns.")
    if train.vocabulary or len(train.columns) == count:
        return list(train.vocabulary or train.columns)
    return ["y"] if count == 1 else [f"{prefix}{column}" for column in range(count)]


def _float(text: object) -> float:
    try:
        return math.nan if "_" in str(text) else float(str(text))
    except ValueError:
        return math.nan


def _numbers(cells: Cells) -> np.ndarray:
    if cells.are_numbers:
        found = cells.grid.astype(np.float64)
    else:
        columns = (cells.distinct(column) for column in range(cells.grid.shape[1]))
        found = np.stack([np.array(list(map(_float, texts)))[indices] for indices, texts in columns], 1)
    if not (is_finite := np.isfinite(found)).all():
        row, column = map(int, np.unravel_index(is_finite.argmin(), found.shape))
        fault = ", which is no number. Leave out any unit, and fill in or remove what is missing."
        raise cells.error(row, cells.grid[row].tolist()[column], fault, column)
    return found


def _refuse_coarse(cells: Cells, numbers: np.ndarray, names: Sequence[str]) -> None:
    """Refuse numbers whose type has rounded their differences away, as float32 does near 1.7e9."""
    kind = cells.values.dtype if cells.values.dtype.kind == "f" else np.dtype(cells.precision)
    largest = np.abs(numbers).max(0)
    steps = np.spacing(largest.astype(kind)).astype(np.float64)
    for column in np.flatnonzero((np.ptp(numbers, axis=0) > 0) & (_FEWEST_STEPS * steps > numbers.std(0))).tolist():
        raise ConfigError(
            f"In {printable(cells.source)}, {show(names[column])} lies near {largest[column]:.4g} and varies by "
            f"{numbers[:, column].std():.3g}, but {kind} has steps of {steps[column]:.3g} there. Subtract an offset "
            "before you store it, or store it as float64."
        )


class Numbers(Target):
    """One number or several for each input, learned standardised by their squared error."""

    name = noun = "number"
    plural = "numbers"
    stored_as = np.float64
    figures = ("rmse", "mae", "r2")
    title = "RMSE"
    validation_metrics = ("val_error", "val_rmse", "val_mae", "val_r2", "val_loss")
    maximized = ("val_r2",)
    output_figure = "r2"
    error_meaning = "RMSE over the targets' deviation"
    has_rates = False
    takes_numbers = True
    safe_augment = "none"  # A number may be a position.
    idle_settings = ("class_weights", "label_smoothing")

    def read(self, parts: Mapping[str, Cells], rules: Rules) -> Read:
        parts = {part: cells.as_vectors() or cells for part, cells in parts.items()}
        read = Read({part: _numbers(cells) for part, cells in parts.items()}, column_names(parts, prefix="y"))
        if not rules.is_stored:
            _refuse_coarse(parts[TRAIN], read.labels[TRAIN], read.names)
        return read

    def holds(self, labels: np.ndarray) -> bool:
        return labels.ndim == 2 and labels.dtype.kind == "f"

    def units(self, labels: np.ndarray) -> Moments:
        return moments(labels)

    def places(self, names: Sequence[str], known: Sequence[str], source: str) -> np.ndarray:
        """A lone number may have any name, and none of several may be missing."""
        if len(names) == len(known) == 1:
            return np.zeros(1, np.int64)
        if len(names) < len(known):
            raise ConfigError(f"{printable(source)} has only {show(list(names))} of the numbers {show(list(known))}.")
        return super().places(names, known, source)

    def census(self, labels: Mapping[str, np.ndarray], names: Sequence[str]) -> dict[str, Any]:
        numbers = {
            name: {key: float(getattr(column, key)()) for key in ("min", "mean", "std", "max")}
            for name, column in zip(names, labels[TRAIN].T, strict=True)
        }
        return {"counts": {}, "numbers": numbers}

    def default_objective(self, outputs: int) -> str:
        """Several numbers may have several units. `val_error` divides each one's RMSE by its deviation."""
        return "val_rmse" if outputs == 1 else "val_error"

    def loss(self, smoothing: float, weights: "Tensor | None") -> Criterion:
        from nago.targets.losses import squared_error

        return squared_error

    def scores(
        self, labels: np.ndarray, condensed: np.ndarray, rows: np.ndarray, units: Moments | None
    ) -> NumberScores:
        assert units
        return NumberScores(labels, condensed, units[1], rows)

    def decoded(self, outputs: "Tensor", names: Sequence[str], top: int) -> Iterator[dict[str, Any]]:
        for numbers in outputs.tolist():
            yield {"numbers": dict(zip(names, numbers, strict=True))}

    def averaged(self, outputs: "Tensor") -> "Tensor":
        return outputs.sum(0) / len(outputs)

    def sentence(self, metrics: Mapping[str, Any], where: str) -> str:
        return (
            f"Test RMSE {metrics['test_rmse']:.4g} {where}. MAE {metrics['test_mae']:.4g}, R² {metrics['test_r2']:.3f}."
        )

    def without_learning(self, metrics: Mapping[str, Any]) -> str:
        return "Always predicting the mean would have an R² of 0."
