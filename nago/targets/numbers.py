"""One number or several for each input. Labels are (inputs, outputs) floats."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from nago.core.errors import ConfigError, printable, show
from nago.targets.base import MOST_LISTED, TRAIN, Criterion, Moments, Read, Rules, Target, moments, worst_mistakes
from nago.targets.cells import Cells

if TYPE_CHECKING:
    from torch import Tensor

_CALIBRATED, _GROUPS = 4, 10
_FEWEST_STEPS = 8
"""A type must have this many values within one deviation of a number. Its rounding then costs 0.001 of R²."""


def squared_error(outputs: "Tensor", targets: "Tensor") -> "Tensor":
    """Its mean over the numbers, so that predicting their means costs 1 an image."""
    return (outputs - targets).square().mean(1).sum()


@dataclass(frozen=True)
class NumberScores:
    """`numbers` and `predictions` are (images, numbers). `std` has each one's deviation in the training split."""

    numbers: np.ndarray
    predictions: np.ndarray
    std: Sequence[float]
    rows: np.ndarray | None = None

    @cached_property
    def _squares(self) -> np.ndarray:
        """In deviations."""
        return np.asarray(np.square((self.predictions - self.numbers) / self.std))

    @property
    def losses(self) -> np.ndarray:
        return np.asarray(self._squares.mean(1))

    @cached_property
    def _columns(self) -> dict[str, np.ndarray]:
        """A constant number has the R2 0."""
        errors = self.predictions - self.numbers
        squares = np.square(errors).mean(0)
        is_varied = np.ptp(self.numbers, axis=0) > 0
        unexplained = np.divide(squares, self.numbers.var(0), out=np.ones_like(squares), where=is_varied)
        return {"rmse": np.sqrt(squares), "mae": np.abs(errors).mean(0), "r2": 1 - unexplained}

    def summary(self) -> dict[str, Any]:
        """RMSE and MAE pool all numbers, in their own units. R2 is the mean of theirs."""
        columns = self._columns
        return {
            "rmse": float(np.sqrt(np.square(columns["rmse"]).mean())),
            "mae": float(columns["mae"].mean()),
            "r2": float(columns["r2"].mean()),
            "loss": float(np.square(columns["rmse"] / self.std).mean()),
            "images": len(self.numbers),
        }

    def validation(self) -> dict[str, Any]:
        """The error is the RMSE in deviations, so that predicting the mean gives about 1."""
        found = self.summary()
        return {"error": found["loss"] ** 0.5} | {key: found[key] for key in ("rmse", "mae", "r2", "loss")}

    def details(self, class_names: Sequence[str]) -> dict[str, Any]:
        per_number = {
            name: {key: float(column[index]) for key, column in self._columns.items()}
            for index, name in enumerate(class_names[:MOST_LISTED])
        }
        calibration = {name: self._calibration(index) for index, name in enumerate(class_names[:_CALIBRATED])}
        return ({"per_number": per_number} if len(class_names) <= MOST_LISTED else {}) | {"calibration": calibration}

    def _calibration(self, column: int) -> list[dict[str, float]]:
        """For each tenth of the images by their true number: its mean, and the predictions' mean, 5% and 95%."""
        true = self.numbers[:, column]
        predicted = self.predictions[:, column]
        return [
            {
                "true": float(true[group].mean()),
                "predicted": float(predicted[group].mean()),
                "low": float(np.quantile(predicted[group], 0.05)),
                "high": float(np.quantile(predicted[group], 0.95)),
            }
            for group in np.array_split(np.argsort(true, kind="stable"), min(_GROUPS, len(true)))
        ]

    def mistakes(self, class_names: Sequence[str]) -> list[dict[str, Any]]:
        """The images that are furthest off, in deviations. Each names the `number` that is furthest off."""
        columns = self._squares.argmax(1)
        return [
            {
                "row": row,
                "number": class_names[columns[place]],
                "true": float(self.numbers[place, columns[place]]),
                "predicted": float(self.predictions[place, columns[place]]),
            }
            for place, row in worst_mistakes(self.losses, self.losses > 0, self.rows)
        ]

    def doubt(self, class_names: Sequence[str]) -> None:
        """The R² of a constant is as low as it should be."""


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
