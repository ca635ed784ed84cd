"""What a network learns to give: one class, several labels, or numbers. Each kind is a `Target`."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from nago.errors import ConfigError
from nago.registry import Registry, subclass_fault
from nago.targets.base import DEFAULT, Target
from nago.targets.classes import Classes
from nago.targets.labels import Labels
from nago.targets.numbers import Numbers

__all__ = [
    "CLASSES",
    "TARGETS",
    "Target",
    "accuracy_in",
    "loaded",
    "named",
    "of_labels",
    "of_metrics",
    "register_target",
]

_Class = TypeVar("_Class", bound=type)
TARGETS: Registry[type] = Registry(
    "target",
    "nago.targets",
    lambda new, name: subclass_fault(new, Target),
    {kind.name: kind for kind in (Classes, Labels, Numbers)},
)


def register_target(name: str) -> Callable[[_Class], _Class]:
    """Make a subclass of `Target` known as `--target name`. Most subclass `Classes`, `Labels` or `Numbers`."""
    return TARGETS.register(name)


@functools.cache
def _instance(kind: type, name: str) -> Target:
    target: Target = kind()
    target.name = name
    return target


def named(name: str | None) -> Target:
    found = TARGETS.resolve(name or DEFAULT)
    return _instance(TARGETS.entries[found], found)


CLASSES = named(DEFAULT)
"""The target of data that name none."""


def loaded() -> list[Target]:
    """The built-in targets, and then those of the plug-ins that have been loaded."""
    return list(map(named, TARGETS.entries))


def of_labels(labels: np.ndarray, name: str | None = None) -> Target:
    """The target whose labels have this shape and type: that of the `name` if it can be, and else the first."""
    if found := next((target for target in (named(name), *loaded()) if target.holds(labels)), None):
        return found
    raise ConfigError(
        f"labels must be whole numbers, or rows of booleans or floats, not {labels.dtype} {labels.shape}."
    )


def of_metrics(metrics: Mapping[str, Any]) -> Target:
    """The first target whose headline is among a run's test figures."""
    return next(target for target in loaded() if target.headline in metrics)


def accuracy_in(metrics: Mapping[str, Any]) -> float:
    if "test_accuracy" not in metrics:
        target = of_metrics(metrics)
        raise ConfigError(f"The target {target.name} has no accuracy. See metrics['{target.headline}'].")
    return float(metrics["test_accuracy"])
