"""The figures of a network, from its predictions of a class, of several labels, or of numbers.

Those that every trial computes need NumPy alone, since scikit-learn takes a worker a second to import.
"""

import statistics
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from nago.errors import show

MOST_LISTED = 10_000
MOST_IN_MATRIX = 200
"""Up to these numbers of classes, a result has the figures of each class, and the confusion matrix."""
WORST = 12
"""How many mistakes a result lists. Each names its `row` in the images that the split was taken from."""
_LABELS_NAMED, _CALIBRATED, _GROUPS = 5, 4, 10


def _worst(losses: np.ndarray, is_wrong: np.ndarray, rows: np.ndarray | None) -> list[tuple[int, int]]:
    """The place and row of the wrong images with the highest loss. Without `rows`, the two are the same."""
    rows = np.arange(len(losses)) if rows is None else rows
    order = np.lexsort((rows, -losses))
    return [(place, int(rows[place])) for place in order[is_wrong[order]][:WORST]]


@dataclass(frozen=True)
class ClassScores:
    """The arrays have an entry an image, and `probabilities` are those of the `predictions`. `top5` counts images."""

    labels: np.ndarray
    predictions: np.ndarray
    top5: float
    losses: np.ndarray
    probabilities: np.ndarray
    rows: np.ndarray | None = None

    def summary(self) -> dict[str, Any]:
        """Balanced accuracy is the mean recall of the classes that have images."""
        count = len(self.labels)
        images = np.bincount(self.labels)
        hits = np.bincount(self.labels[self.labels == self.predictions], minlength=len(images))
        return {
            "accuracy": int(hits.sum()) / count,
            "balanced_accuracy": float(np.mean(hits[images > 0] / images[images > 0])),
            "top5_accuracy": self.top5 / count,
            "loss": float(self.losses.mean(dtype=np.float64)),
            "images": count,
        }

    def validation(self) -> dict[str, Any]:
        found = self.summary()
        return {
            "error": 1 - found["accuracy"],
            "accuracy": found["accuracy"],
            "balanced_error": 1 - found["balanced_accuracy"],
            "loss": found["loss"],
            "predicts_one_class": self.only_class() is not None,
        }

    def details(self, class_names: Sequence[str]) -> dict[str, Any]:
        """`per_class` figures, and a `confusion_matrix` whose rows are the true classes. 0 / 0 is None."""
        from sklearn.metrics import confusion_matrix, precision_recall_fscore_support

        pair = self.labels, self.predictions
        classes = np.arange(len(class_names))
        found: dict[str, Any] = {}
        with warnings.catch_warnings(action="ignore"):  # It takes a small test split for a regression.
            if len(classes) <= MOST_LISTED:
                figures = precision_recall_fscore_support(*pair, labels=classes, zero_division=np.nan)
                precision, recall, f1, images = ([None if np.isnan(x) else x for x in one.tolist()] for one in figures)
                found["per_class"] = {
                    name: {"images": int(images[i] or 0), "recall": recall[i], "precision": precision[i], "f1": f1[i]}
                    for i, name in enumerate(class_names)
                }
            if len(classes) <= MOST_IN_MATRIX:
                found["confusion_matrix"] = confusion_matrix(*pair, labels=classes).tolist()
        return found

    def mistakes(self, class_names: Sequence[str]) -> list[dict[str, Any]]:
        """Those that gave the true class the least probability. A module may have more outputs than names."""
        names = dict(enumerate(class_names))
        return [
            {
                "row": row,
                "true": names[self.labels[place]],
                "predicted": names.get(self.predictions[place], f"output {self.predictions[place]}"),
                "probability": float(self.probabilities[place]),
            }
            for place, row in _worst(self.losses, self.labels != self.predictions, self.rows)
        ]

    def doubt(self, class_names: Sequence[str]) -> str | None:
        if (label := self.only_class()) is None:
            return None
        return (
            f"The network predicts only the class {show(class_names[label] if label < len(class_names) else label)}, "
            "so its accuracy is just that class's share. Train it for longer, or if that is the commonest class, use "
            "--class-weights balanced."
        )

    def only_class(self) -> int | None:
        """The class that is predicted for nearly every image, even for 98% of the other classes' images."""
        commonest = int(np.bincount(self.predictions).argmax())
        others = self.predictions[self.labels != commonest]
        return commonest if len(others) and np.mean(others == commonest) >= 0.98 else None


def average_precision(is_present: np.ndarray, scores: np.ndarray) -> float:
    """The mean precision at each present image's score, with tied scores counted together."""
    present = np.sort(scores[is_present])
    hits = len(present) - np.searchsorted(present, present)
    taken = len(scores) - np.searchsorted(np.sort(scores), present)
    return float(np.mean(hits / taken))


@dataclass(frozen=True)
class LabelScores:
    """`labels` and `logits` are (images, labels). A label that no image has is left out of the mean."""

    labels: np.ndarray
    logits: np.ndarray
    rows: np.ndarray | None = None

    @cached_property
    def losses(self) -> np.ndarray:
        return np.asarray(np.logaddexp(0, np.where(self.labels, -self.logits, self.logits)).sum(1))

    @cached_property
    def _precisions(self) -> list[float | None]:
        columns = zip(self.labels.T, self.logits.T, strict=True)
        return [average_precision(present, scores) if present.any() else None for present, scores in columns]

    def summary(self) -> dict[str, Any]:
        """F1 counts all labels together, and takes those with a probability above a half."""
        taken = self.logits > 0
        return {
            "mean_ap": statistics.fmean([value for value in self._precisions if value is not None] or [0]),
            "f1": float(2 * (taken & self.labels).sum() / max(1, taken.sum() + self.labels.sum())),
            "loss": float(self.losses.mean()),
            "images": len(self.labels),
        }

    def validation(self) -> dict[str, Any]:
        found = self.summary()
        return {"error": 1 - found["mean_ap"]} | {key: found[key] for key in ("mean_ap", "f1", "loss")}

    def details(self, class_names: Sequence[str]) -> dict[str, Any]:
        rows = zip(class_names, self.labels.sum(0).tolist(), self._precisions, strict=True)
        per_label = {name: {"images": images, "average_precision": precision} for name, images, precision in rows}
        return {"per_label": per_label} if len(class_names) <= MOST_LISTED else {}

    def mistakes(self, class_names: Sequence[str]) -> list[dict[str, Any]]:
        """Each has a few of the labels that were `missed`, and of those `added` wrongly. The surest come first."""
        is_wrong = (self.logits > 0) != self.labels

        def named(place: int, is_present: bool) -> list[str]:
            order = np.argsort(-abs(self.logits[place]), kind="stable")
            is_listed = is_wrong[place] & (self.labels[place] == is_present)
            return [class_names[label] for label in order[is_listed[order]][:_LABELS_NAMED]]

        return [
            {"row": row, "missed": named(place, True), "added": named(place, False)}
            for place, row in _worst(self.losses, np.asarray(is_wrong.any(1)), self.rows)
        ]

    def doubt(self, class_names: Sequence[str]) -> None:
        """The mean average precision of a constant is as low as it should be."""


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
            for place, row in _worst(self.losses, self.losses > 0, self.rows)
        ]

    def doubt(self, class_names: Sequence[str]) -> None:
        """The R² of a constant is as low as it should be."""
