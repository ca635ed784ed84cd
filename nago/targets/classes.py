"""One class for each input. Labels are (inputs,) indices."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from nago.core.errors import ConfigError, printable, show
from nago.targets.base import (
    MOST_LISTED,
    TRAIN,
    Criterion,
    Moments,
    Read,
    Rules,
    Target,
    refuse_untrained,
    worst_mistakes,
)
from nago.targets.cells import SEPARATORS, Cells, Named, Numbered, listed_in, numbered

if TYPE_CHECKING:
    from torch import Tensor

MOST_IN_MATRIX = 200
"""Up to this many classes, it has the confusion matrix."""
_OTHER_TARGETS = "For measurements give --target number, and for several labels --target labels."
_FEW_CLASSES = 20
_TEMPERATURE = 1.5
"""It softens a teacher's probabilities, so that its student learns which classes are alike."""


@dataclass(frozen=True)
class ClassScores:
    """The arrays have an entry an image, and `probabilities` are those of the `predictions`. `top5` counts images.

    What every trial computes needs NumPy alone, since scikit-learn takes a worker a second to import.
    """

    labels: np.ndarray
    predictions: np.ndarray
    top5: float
    losses: np.ndarray
    probabilities: np.ndarray
    rows: np.ndarray | None = None

    @property
    def errors(self) -> np.ndarray:
        return np.asarray(self.labels != self.predictions)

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
            for place, row in worst_mistakes(self.losses, self.labels != self.predictions, self.rows)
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


def cross_entropy(smoothing: float, weights: "Tensor | None" = None) -> Criterion:
    from torch.nn import functional as F

    def summed(logits: "Tensor", targets: "Tensor") -> "Tensor":
        def widened(x: "Tensor") -> "Tensor":
            """A module may have more outputs than there are classes."""
            return F.pad(x, (0, logits.shape[1] - x.shape[-1]))

        targets = targets if targets.ndim == 1 else widened(targets)
        weight = None if weights is None else widened(weights)
        if weight is None or not smoothing:
            return F.cross_entropy(logits, targets, weight, reduction="sum", label_smoothing=smoothing)
        # PyTorch would weigh the smoothed share by class too, which pulls every image towards the rare classes.
        own = weight[targets] if targets.ndim == 1 else targets @ weight
        return (own * F.cross_entropy(logits, targets, reduction="none", label_smoothing=smoothing)).sum()

    return summed


def _one_a_row(cells: Cells) -> Named:
    """A one-hot row stands for the number of its 1."""
    if len(cells.columns) > 1:
        raise ConfigError(f"A class has one column, not {len(cells.columns)}. {_OTHER_TARGETS}")
    if (vectors := cells.as_vectors()) and np.isin(vectors.values, (0, 1)).all():
        cells = vectors
    if (grid := cells.grid).shape[1] > 1:
        is_one_hot = np.isin(grid, (0, 1)).all(1) & (grid.sum(1) == 1) if cells.are_numbers else np.zeros(1, bool)
        if not is_one_hot.all():
            row = int(is_one_hot.argmin())
            raise cells.error(row, grid[row].tolist(), f", and a class is one entry. {_OTHER_TARGETS}")
        cells = replace(cells, values=grid.argmax(1))
    return Named.one_a_row(cells)


def _refuse_other_targets(found: Numbered, train: Cells) -> None:
    """Refuse what looks like measurements or like lists of labels."""
    rows = len(train.values)
    if len(found.names) > max(_FEW_CLASSES, rows / 2):
        raise ConfigError(
            f"{printable(train.source)} has {len(found.names):,} different targets in {rows:,} training rows, so they "
            "are hardly classes. For measurements give --target number, and for classes --target class."
        )
    known = set(found.names)
    for name in found.names:
        entries = listed_in(name)
        parts = entries or [part.strip() for part in SEPARATORS.split(name)]
        if len(parts) > 1 and (entries or known.intersection(parts)):
            raise found.error(name, ", which may be several labels. Give --target labels or --target class.")


class Classes(Target):
    """One class for each input, learned by cross-entropy."""

    name = noun = "class"
    plural = "classes"
    stored_as = np.int64
    figures = ("accuracy", "top5_accuracy", "balanced_accuracy")
    title = "accuracy"
    validation_metrics = ("val_error", "val_accuracy", "val_balanced_error", "val_loss")
    maximized = ("val_accuracy",)
    output_figure = "f1"
    has_classes = True

    def read(self, parts: Mapping[str, Cells], rules: Rules) -> Read:
        found = numbered({part: _one_a_row(cells) for part, cells in parts.items()}, rules.is_stored)
        train = parts[TRAIN]
        read = Read(found.indices, found.names)
        if not train.vocabulary and not rules.is_stored:
            for name in found.fractions():
                raise found.error(name, f", a measurement. Give text or whole numbers. {_OTHER_TARGETS}")
            if not rules.is_named and not rules.for_scoring:
                _refuse_other_targets(found, train)
        if not rules.is_stored:
            refuse_untrained(parts, read, self)
        if len(read.names) < 2 and not rules.for_scoring:
            raise ConfigError(f"{printable(train.source)} has only the class {show(read.names[0])}. Give at least two.")
        return read

    def holds(self, labels: np.ndarray) -> bool:
        return labels.ndim == 1 and labels.dtype.kind in "iu"

    def check(self, labels: np.ndarray, outputs: int) -> None:
        if not 0 <= labels.min() <= labels.max() < outputs:
            raise ConfigError(f"Labels must lie from 0 to {outputs - 1}, one for each class name.")

    def strata(self, labels: np.ndarray) -> np.ndarray:
        return labels

    def relabelled(self, labels: np.ndarray, places: np.ndarray, outputs: int) -> np.ndarray:
        return np.asarray(places[labels])

    def census(self, labels: Mapping[str, np.ndarray], names: Sequence[str]) -> dict[str, Any]:
        counts = {part: np.bincount(found, minlength=len(names)).tolist() for part, found in labels.items()}
        return {"counts": {part: dict(zip(names, found, strict=True)) for part, found in counts.items()}}

    def recipe_defaults(self, augment: str | None) -> dict[str, Any]:
        return {}

    def default_objective(self, outputs: int) -> str:
        return "val_error"

    def loss(self, smoothing: float, weights: "Tensor | None") -> Criterion:
        return cross_entropy(smoothing, weights)

    def condensed(self, outputs: "Tensor", labels: "Tensor") -> "Tensor":
        """Four figures of each input, since there may be very many logits."""
        logits = outputs.float()
        predictions = logits.argmax(1)
        near = (logits.topk(min(5, logits.shape[1])).indices == labels[:, None]).any(1) | (predictions == labels)
        found = logits.new_empty(len(logits), 4)
        found[:, 0] = predictions
        found[:, 1] = near
        found[:, 2] = -logits.log_softmax(1).gather(1, labels[:, None])[:, 0]
        found[:, 3] = logits.softmax(1).amax(1)
        return found

    def scores(self, labels: np.ndarray, condensed: np.ndarray, rows: np.ndarray, units: Moments | None) -> ClassScores:
        predictions, is_near, losses, probabilities = condensed.T
        return ClassScores(labels, predictions.astype(np.int64), float(is_near.sum()), losses, probabilities, rows)

    def decoded(self, outputs: "Tensor", names: Sequence[str], top: int) -> Iterator[dict[str, Any]]:
        best = outputs.softmax(1).topk(min(top, len(names)))
        for probabilities, labels in zip(best.values.tolist(), best.indices.tolist(), strict=True):
            named = {names[label]: probability for label, probability in zip(labels, probabilities, strict=True)}
            yield {"class": names[labels[0]], "label": labels[0], "probability": probabilities[0], "top": named}

    def decisions(self, outputs: "Tensor") -> "Tensor":
        return outputs.argmax(1)

    def taught(self, outputs: "Tensor") -> "Tensor":
        return (outputs / _TEMPERATURE).softmax(1)

    def averaged(self, outputs: "Tensor") -> "Tensor":
        """The logits of the mean probabilities."""
        return outputs.log_softmax(2).logsumexp(0).log_softmax(1)

    def sentence(self, metrics: Mapping[str, Any], where: str) -> str:
        score = f"Test accuracy {metrics['test_accuracy']:.2%} (top-5 {metrics['test_top5_accuracy']:.2%}) {where}."
        balanced = metrics.get("test_balanced_accuracy")  # A run of version 1 has none.
        return score if balanced is None else f"{score} Balanced accuracy {balanced:.2%}."

    def without_learning(self, metrics: Mapping[str, Any]) -> str | None:
        if not (classes := metrics.get("test_per_class")):
            return None
        share = max(one["images"] for one in classes.values()) / metrics["test_images"]
        return f"Always naming the commonest class would reach {share:.2%}."
