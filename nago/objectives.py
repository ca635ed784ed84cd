"""What a search optimises, and in which direction."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from nago import targets
from nago.trial import Score, Trial

MINIMIZE, MAXIMIZE = "minimize", "maximize"
_Trial = TypeVar("_Trial", bound=Trial)
_COSTS = ("params", "flops", "memory", "peak_memory", "latency", "train_seconds")
_PLAIN_ERROR = re.compile(r"([a-z][a-z\d]*[_ /])*(error|err|loss|rmse|mae|mse)", re.IGNORECASE)


def usual_direction(name: str) -> str | None:
    """That of one of NAGO's own metrics, or of a plain error or loss. No other can be told from its name."""
    if any(name in target.maximized for target in targets.loaded()):
        return MAXIMIZE
    is_negated = re.search(r"(^|[_ /])(neg|negative|minus|inv|inverse)[_ /]", name.lower())
    return MINIMIZE if name in _COSTS or (_PLAIN_ERROR.fullmatch(name) and not is_negated) else None


@dataclass(frozen=True)
class Objectives:
    """The metrics that a search optimises, each with its direction.

    Optimizers and rankings always minimise. They see a maximised `accuracy` as the further metric `-accuracy`.
    """

    names: tuple[str, ...]
    directions: tuple[str, ...]

    def is_maximized(self, name: str) -> bool:
        return (name, MAXIMIZE) in zip(self.names, self.directions, strict=True)

    def sign(self, name: str) -> int:
        """The factor that makes a metric one in which lower is better."""
        return -1 if self.is_maximized(name) else 1

    def losses(self, metrics: Mapping[str, Any]) -> list[float]:
        """One number for each objective, lower being better."""
        return [self.sign(name) * metrics[name] for name in self.names]

    @property
    def loss_names(self) -> tuple[str, ...]:
        """The metrics to minimise, among those that `with_losses` gives."""
        return tuple(f"-{name}" if self.is_maximized(name) else name for name in self.names)

    def with_losses(self, metrics: Mapping[str, Any]) -> dict[str, Any]:
        present = [name for name in self.names if isinstance(metrics.get(name), int | float)]
        return dict(metrics) | {f"-{name}": -metrics[name] for name in present if self.is_maximized(name)}

    def minimizing(self, trial: _Trial) -> _Trial:
        """`trial` as an optimizer hears it."""
        if MAXIMIZE not in self.directions:
            return trial
        changes: dict[str, Any] = {"metrics": self.with_losses(trial.metrics)}
        if isinstance(trial, Score):
            changes["samples"] = tuple(map(self.with_losses, trial.samples))
        return replace(trial, **changes)
