"""What a network learns to give: one class, several labels, or numbers. Each kind is a `Target`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from nago import values
from nago.errors import ConfigError
from nago.targets.base import Target
from nago.targets.classes import Classes
from nago.targets.labels import Labels
from nago.targets.numbers import Numbers

__all__ = ["CLASSES", "TARGETS", "Target", "accuracy_in", "named", "of_labels", "of_metrics"]

CLASSES = Classes()
"""The target of data that name none."""
TARGETS: dict[str, Target] = {target.name: target for target in (CLASSES, Labels(), Numbers())}


def named(name: str | None) -> Target:
    return TARGETS[values.choice("target", name or CLASSES.name, TARGETS)]


def of_labels(labels: np.ndarray) -> Target:
    """The target whose labels have this shape and type."""
    if found := next((target for target in TARGETS.values() if target.holds(labels)), None):
        return found
    raise ConfigError(
        f"labels must be whole numbers, or rows of booleans or floats, not {labels.dtype} {labels.shape}."
    )


def of_metrics(metrics: Mapping[str, Any]) -> Target:
    """The target that a run's test figures belong to."""
    return next(target for target in TARGETS.values() if target.headline in metrics)


def accuracy_in(metrics: Mapping[str, Any]) -> float:
    if "test_accuracy" not in metrics:
        target = of_metrics(metrics)
        raise ConfigError(f"The target {target.name} has no accuracy. See metrics['{target.headline}'].")
    return float(metrics["test_accuracy"])
