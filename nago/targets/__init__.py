"""What a network learns to give: one class, several labels, or numbers. Each kind is a `Target`."""

from nago.targets.base import (
    DEFAULT,
    TARGETS,
    Target,
    accuracy_in,
    loaded,
    named,
    of_labels,
    of_metrics,
    register_target,
)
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


TARGETS.entries.update({kind.name: kind for kind in (Classes, Labels, Numbers)})


CLASSES = named(DEFAULT)
"""The target of data that name none."""
