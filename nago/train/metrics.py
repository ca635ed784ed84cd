"""The figures of a classifier, from its predictions."""

from collections.abc import Sequence
from dataclasses import dataclass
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
