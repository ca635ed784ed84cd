"""Read the targets of arrays: classes, several labels, or numbers."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nago.data.names import listed
from nago.errors import ConfigError, show
from nago.targets import CLASS, LABELS

_OTHER_TARGETS = "For measurements give --target number, and for several labels --target labels."


def as_array(name: str, value: Any) -> np.ndarray:
    try:
        return np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{name} is no array of one shape and type: {error}") from error


def names_or_numbers(name: str, labels: np.ndarray, count: int) -> np.ndarray:
    """One entry for each of `count` inputs, as whole numbers or as text."""
    if labels.shape not in ((count,), (count, 1)):
        remedy = f" {_OTHER_TARGETS}" if labels.ndim == 2 and len(labels) == count else ""
        raise ConfigError(
            f"{name} has the shape {labels.shape}, and needs one entry for each of {count} inputs.{remedy}"
        )
    labels = labels.reshape(count)
    if labels.dtype.kind == "O":
        is_text = np.array([isinstance(label, str) for label in labels])
        if is_text.any() and not is_text.all():
            raise ConfigError(f"{name}[{is_text.argmin()}] is {show(labels[is_text.argmin()])}, but others are text.")
        labels = np.array(labels.tolist())
    if labels.dtype.kind in "US":
        return np.char.decode(labels, errors="replace") if labels.dtype.kind == "S" else labels
    if labels.dtype.kind not in "biuf":
        raise ConfigError(f"{name} must hold text or whole numbers, and not {labels.dtype}.")
    if labels.dtype.kind == "f" and not (is_whole := np.isfinite(labels) & (labels == labels.round())).all():
        row = is_whole.argmin()
        remedy = f" {_OTHER_TARGETS}" if np.isfinite(labels[row]) else ""
        raise ConfigError(f"{name}[{row}] is {labels[row]:g}. Give text or whole numbers.{remedy}")
    return labels.astype(np.int64)


def _is_one_hot(labels: np.ndarray) -> bool:
    if labels.ndim != 2 or labels.shape[1] < 2 or labels.dtype.kind not in "biuf":
        return False
    return bool(np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all())


def _indices(name: str, labels: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """The place of each label among the sorted `classes`."""
    if labels.dtype.kind != classes.dtype.kind:
        raise ConfigError(
            f"{name} must hold {'text' if classes.dtype.kind == 'U' else 'whole numbers'}, as classes do."
        )
    if (strange := ~np.isin(labels, classes)).any():
        row = strange.argmax()
        raise ConfigError(
            f"{name}[{row}] is {show(labels[row].item())}, but the classes are {listed(classes.tolist())}."
        )
    return np.searchsorted(classes, labels)


def _classes(
    given: Mapping[str, np.ndarray], counts: Mapping[str, int], names: Sequence[str] | None
) -> tuple[dict[str, np.ndarray], Sequence[str]]:
    labels = {
        part: names_or_numbers(f"y_{part}", y.argmax(1) if _is_one_hot(y) else y, counts[part])
        for part, y in given.items()
    }
    classes = np.unique(labels["train"]) if names is None else np.arange(len(names))
    if len(classes) < 2:
        raise ConfigError(f"y_train has only the class {listed(classes.tolist())}. Give at least two.")
    if names is None and len(classes) > max(20, counts["train"] / 2):
        raise ConfigError(
            f"y_train has {len(classes):,} different values in {counts['train']:,} rows, so they are hardly classes. "
            "For measurements give --target number. For classes, give class_names to nago.Dataset.from_arrays."
        )
    indices = {part: _indices(f"y_{part}", y, classes) for part, y in labels.items()}
    return indices, list(map(str, classes)) if names is None else names


def _columns(name: str, y: np.ndarray, count: int, target: str) -> np.ndarray:
    """(count, outputs): booleans for labels, and float64 for numbers."""
    if y.ndim not in (1, 2) or len(y) != count or not y.size:
        raise ConfigError(f"{name} has the shape {y.shape}, and needs one row for each of {count} inputs.")
    if y.dtype.kind not in "biuf":
        raise ConfigError(f"{name} must hold numbers for the target {target}, and not {y.dtype}.")
    y = y.reshape(count, -1)
    if not (is_fit := np.isin(y, (0, 1)) if target == LABELS else np.isfinite(y)).all():
        row, column = np.unravel_index(is_fit.argmin(), y.shape)
        rule = "Give a column for each label, with 0 or 1." if target == LABELS else "Fill it in, or remove the row."
        raise ConfigError(f"{name}[{row}] holds {y[row, column]:g}. {rule}")
    return y.astype(bool if target == LABELS else np.float64)


def read_targets(
    given: Mapping[str, np.ndarray], counts: Mapping[str, int], target: str, names: Sequence[str] | None
) -> tuple[dict[str, np.ndarray], Sequence[str]]:
    """The labels of each split as `Split` takes them, and the outputs' names. `counts` has each split's inputs."""
    if target == CLASS:
        return _classes(given, counts, names)
    found = {part: _columns(f"y_{part}", y, counts[part], target) for part, y in given.items()}
    outputs = found["train"].shape[1]
    for part, y in found.items():
        if y.shape[1] != outputs:
            raise ConfigError(f"y_{part} has {y.shape[1]} columns, but y_train {outputs}.")
    if names is not None and len(names) != outputs:
        raise ConfigError(f"class_names has {len(names)} entries, but y_train {outputs} columns.")
    prefix = "" if target == LABELS else "y"
    return found, names or (["y"] if outputs == 1 else [f"{prefix}{column}" for column in range(outputs)])
