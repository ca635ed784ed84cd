"""Any number of labels for each input. Labels are (inputs, outputs) booleans."""

import statistics
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from nago.core.errors import ConfigError, printable
from nago.targets.base import (
    MOST_LISTED,
    TRAIN,
    Criterion,
    Members,
    Moments,
    Read,
    Rules,
    Target,
    refuse_untrained,
    worst_mistakes,
)
from nago.targets.cells import MARKS, MISSING, SEPARATORS, WHOLE, Cells, Named, listed_in, numbered
from nago.targets.numbers import column_names

if TYPE_CHECKING:
    from torch import Tensor

_LABELS_NAMED = 5
MAX_ENTRIES = 10**9
"""Rows times labels."""
_Cell = str | tuple[str, ...]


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
            for place, row in worst_mistakes(self.losses, np.asarray(is_wrong.any(1)), self.rows)
        ]

    def doubt(self, class_names: Sequence[str]) -> None:
        """The mean average precision of a constant is as low as it should be."""


def binary_cross_entropy(smoothing: float) -> Criterion:
    from torch.nn import functional as F

    def summed(logits: "Tensor", targets: "Tensor") -> "Tensor":
        return F.binary_cross_entropy_with_logits(logits, targets * (1 - smoothing) + smoothing / 2, reduction="sum")

    return summed


def _marks(cells: Cells) -> np.ndarray:
    """A column for each label, of 1 and 0."""
    found = np.empty(cells.grid.shape, bool)
    for column in range(cells.grid.shape[1]):
        indices, texts = cells.distinct(column)
        marks = [MARKS.get(WHOLE.sub(r"\1", str(text)).lower()) for text in texts]
        if None in marks:
            row = int(np.argmax(indices == marks.index(None)))
            raise cells.error(row, texts[indices[row]], ". Write 1 or 0, in a column for each label.", column)
        found[:, column] = np.array(marks)[indices]
    return found


def _in_columns(parts: Mapping[str, Cells]) -> dict[str, Cells] | None:
    """The cells with a column for each label, if that is how they are given. Otherwise they list names."""
    if parts[TRAIN].are_numbers or parts[TRAIN].grid.shape[1] > 1:
        return dict(parts)
    vectors = {part: found for part, cells in parts.items() if (found := cells.as_vectors())}
    are_marks = vectors.keys() == parts.keys() and all(np.isin(one.values, (0, 1)).all() for one in vectors.values())
    return vectors if are_marks else None


def _at_separators(texts: Sequence[str]) -> dict[str, list[str]]:
    """Beside semicolons or bars, a comma is part of a name, unless it joins names that also stand alone."""

    def parts(text: str) -> list[str]:
        return [name for part in SEPARATORS.split(text) if (name := part.strip().strip("'\""))]

    if not any(";" in text or "|" in text for text in texts):
        return {text: parts(text) for text in texts}
    names = {text: [name.strip() for name in text.replace("|", ";").split(";") if name.strip()] for text in texts}
    alone = {name for found in names.values() for name in found}
    return {
        text: [one for name in found for one in (parts(name) if alone.intersection(parts(name)) else [name])]
        for text, found in names.items()
    }


def _lists(found: Mapping[str, Named], is_stored: bool) -> dict[_Cell, list[str]]:
    """The labels in each distinct cell. Spaces separate them only where nothing else does, and the words recur."""
    cells: dict[_Cell, Named] = {cell: named for named in found.values() for cell in named.names}
    lists = {cell: entries for cell in cells if (entries := listed_in(cell)) is not None}
    texts = [str(cell) for cell in cells if cell not in lists]
    lists |= _at_separators(texts).items()
    spaced = [text for text in texts if len(text.split()) > 1]
    if not spaced or any(map(SEPARATORS.search, texts)):
        return lists
    counts = Counter(word for text in texts for word in set(text.split()))
    recurs = {word: counts[word] > 1 or bool(WHOLE.fullmatch(word)) for text in spaced for word in text.split()}
    if is_stored or statistics.fmean(recurs.values()) >= 0.8:
        return lists | {text: text.split() for text in spaced}
    for text in spaced:
        if any(map(recurs.get, text.split())):
            raise cells[text].error(text, ", which may be one label or several. End each label with a semicolon.")
    return lists


def _listed(parts: Mapping[str, Cells], rules: Rules) -> Read:
    """Each cell lists the names of its labels."""
    whole = {}
    for part, cells in parts.items():
        indices, found = cells.distinct()
        whole[part] = Named(cells, np.arange(len(indices)), indices, found)
    lists = _lists(whole, rules.is_stored)
    are_marks = {name.lower() for names in lists.values() for name in names} <= MARKS.keys()
    named = {}
    for part, one in whole.items():
        for cell in one.names:
            if cell and MISSING.fullmatch(str(cell)) and not rules.is_stored:
                raise one.error(cell, ", which marks a missing value. Leave it empty for no label, or remove the row.")
            if are_marks and len(set(lists[cell])) < len(lists[cell]):
                raise one.error(cell, ", but other lists of 0 and 1 have another length. Give each label a place.")
        entries = [lists[one.names[index]] for index in one.indices.tolist()]
        places: dict[str, int] = {}
        indices = np.array([places.setdefault(name, len(places)) for names in entries for name in names], np.int64)
        named[part] = Named(one.cells, np.repeat(one.rows, list(map(len, entries))), indices, list(places))
    numbers = numbered(named, rules.is_stored)
    source = printable(parts[TRAIN].source)
    rows = sum(len(cells.values) for cells in parts.values())
    if not numbers.names:
        raise ConfigError(f"{source} holds no label. Fill its cells in.")
    if rows * len(numbers.names) > MAX_ENTRIES:
        found_size = f"{len(numbers.names):,} labels in {rows:,} rows"
        raise ConfigError(f"{source} has {found_size}. Their product may be at most {MAX_ENTRIES:,}.")
    for name in () if rules.is_stored or parts[TRAIN].vocabulary else numbers.fractions():
        raise numbers.error(name, ", a measurement. Give names or 0 and 1, or else --target number.")
    labels = {part: np.zeros((len(cells.values), len(numbers.names)), bool) for part, cells in parts.items()}
    for part, one in named.items():
        labels[part][one.rows, numbers.indices[part]] = True
    return Read(labels, numbers.names)


class Labels(Target):
    """Any number of labels for each input, learned by binary cross-entropy."""

    name = plural = "labels"
    noun = "label"
    stored_as = bool
    figures = ("mean_ap", "f1")
    title = "mean average precision"
    validation_metrics = ("val_error", "val_mean_ap", "val_f1", "val_loss")
    maximized = ("val_mean_ap", "val_f1")
    output_figure = "average_precision"
    error_meaning = "1 - mean average precision"
    idle_settings = ("class_weights",)

    def read(self, parts: Mapping[str, Cells], rules: Rules) -> Read:
        if columns := _in_columns(parts):
            read = Read({part: _marks(cells) for part, cells in columns.items()}, column_names(columns, prefix=""))
        else:
            read = _listed(parts, rules)
        if not rules.is_stored:
            refuse_untrained(parts, read, self)
        return read

    def holds(self, labels: np.ndarray) -> bool:
        return labels.ndim == 2 and labels.dtype == bool

    def members(self, labels: np.ndarray) -> Members:
        return Members(*np.nonzero(labels))

    def census(self, labels: Mapping[str, np.ndarray], names: Sequence[str]) -> dict[str, Any]:
        return {"counts": {part: dict(zip(names, one.sum(0).tolist(), strict=True)) for part, one in labels.items()}}

    def default_objective(self, outputs: int) -> str:
        return "val_mean_ap"

    def loss(self, smoothing: float, weights: "Tensor | None") -> Criterion:
        return binary_cross_entropy(smoothing)

    def scores(self, labels: np.ndarray, condensed: np.ndarray, rows: np.ndarray, units: Moments | None) -> LabelScores:
        return LabelScores(labels, condensed, rows)

    def decoded(self, outputs: "Tensor", names: Sequence[str], top: int) -> Iterator[dict[str, Any]]:
        for probabilities in outputs.sigmoid().tolist():
            named = dict(zip(names, probabilities, strict=True))
            yield {"labels": [name for name in names if named[name] > 0.5], "probabilities": named}

    def decisions(self, outputs: "Tensor") -> "Tensor":
        return outputs > 0

    def taught(self, outputs: "Tensor") -> "Tensor":
        return outputs.sigmoid()

    def averaged(self, outputs: "Tensor") -> "Tensor":
        """The logits of the mean probabilities."""
        from torch.nn.functional import logsigmoid

        return logsigmoid(outputs).logsumexp(0) - logsigmoid(-outputs).logsumexp(0)

    def sentence(self, metrics: Mapping[str, Any], where: str) -> str:
        return f"Test mean average precision {metrics['test_mean_ap']:.2%} {where}. F1 {metrics['test_f1']:.2%}."

    def without_learning(self, metrics: Mapping[str, Any]) -> str | None:
        if not (present := [one["images"] for one in metrics.get("test_per_label", {}).values() if one["images"]]):
            return None
        return f"The same scores for every input would reach {statistics.mean(present) / metrics['test_images']:.2%}."
