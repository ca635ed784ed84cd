"""The figures of a network, from its predictions of a class, of several labels, or of numbers."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

MOST_LISTED = 10_000
MOST_IN_MATRIX = 200
"""Up to these numbers of classes, a result has the figures of each class, and the confusion matrix."""


@dataclass(frozen=True)
class Scores:
    """`labels` and `predictions` have an entry an image. `top5` counts images, and `loss` is a sum over them."""

    labels: np.ndarray
    predictions: np.ndarray
    top5: float
    loss: float

    def _counts(self, classes: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each class: its images, those of them that are right, and the images that are taken for it."""
        right = self.labels[self.labels == self.predictions]
        images, hits, taken = (
            np.bincount(x, minlength=classes)[:classes] for x in (self.labels, right, self.predictions)
        )
        return images, hits, taken

    def summary(self) -> dict[str, Any]:
        """Balanced accuracy is the mean recall of the classes that have images."""
        count = len(self.labels)
        images, hits, _ = self._counts(self.labels.max() + 1)
        return {
            "accuracy": int(hits.sum()) / count,
            "balanced_accuracy": float(np.mean(hits[images > 0] / images[images > 0])),
            "top5_accuracy": self.top5 / count,
            "loss": self.loss / count,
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
        classes = len(class_names)
        found: dict[str, Any] = {}
        if classes <= MOST_LISTED:
            counts = zip(class_names, *(x.tolist() for x in self._counts(classes)), strict=True)
            found["per_class"] = {
                name: {
                    "images": images,
                    "recall": hits / images if images else None,
                    "precision": hits / taken if taken else None,
                    "f1": 2 * hits / (images + taken) if images + taken else None,
                }
                for name, images, hits, taken in counts
            }
        if classes <= MOST_IN_MATRIX:
            cells = (self.labels * classes + self.predictions)[self.predictions < classes]
            found["confusion_matrix"] = np.bincount(cells, minlength=classes**2).reshape(classes, -1).tolist()
        return found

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
            "loss": float(np.logaddexp(0, np.where(self.labels, -self.logits, self.logits)).sum(1).mean()),
            "images": len(self.labels),
        }

    def validation(self) -> dict[str, Any]:
        found = self.summary()
        return {"error": 1 - found["mean_ap"]} | {key: found[key] for key in ("mean_ap", "f1", "loss")}

    def details(self, class_names: Sequence[str]) -> dict[str, Any]:
        rows = zip(class_names, self.labels.sum(0).tolist(), self._precisions, strict=True)
        per_label = {name: {"images": images, "average_precision": precision} for name, images, precision in rows}
        return {"per_label": per_label} if len(class_names) <= MOST_LISTED else {}


@dataclass(frozen=True)
class NumberScores:
    """`numbers` and `predictions` are (images, numbers). `std` has each one's deviation in the training split."""

    numbers: np.ndarray
    predictions: np.ndarray
    std: Sequence[float]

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
        return {"per_number": per_number} if len(class_names) <= MOST_LISTED else {}


AnyScores = Scores | LabelScores | NumberScores
