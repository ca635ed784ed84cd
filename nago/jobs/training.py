"""The job that trains one network."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from nago.engines import EngineSetup
from nago.engines.base import Outcome, failure
from nago.errors import SearchError, TrainingError
from nago.settings import Execution
from nago.train.run import Run
from nago.train.spec import TrainingSpec

_MOST_STEPS = 2**40
"""More than any epoch has."""


@dataclass(frozen=True)
class TrainingJob:
    """Runs `spec`, which has a folder. Its value is the run's result. Callbacks are for the driver's own process."""

    spec: TrainingSpec
    on_epoch: Callable[[dict[str, Any]], object] | None = None
    on_step: Callable[[int, int], object] | None = None
    imports: ClassVar = ("nago.train.fitting",)

    @property
    def run(self) -> Run:
        assert self.spec.folder
        return Run(self.spec.folder)

    def progress(self) -> int:
        stored = self.run.metrics()
        return len(stored.history) * _MOST_STEPS + stored.steps

    def __call__(self) -> Outcome:
        try:  # A full disk or a damaged file is no fault of the network, so that passes.
            return self.outcome()
        except SearchError:
            raise
        except TrainingError as error:
            return Outcome(error=str(error))
        except (RuntimeError, MemoryError) as error:
            return failure(error)

    def outcome(self) -> Outcome:
        return Outcome(self.train())

    def train(self) -> dict[str, Any]:
        from nago.train.fitting import run_training

        return run_training(self.spec, self.on_epoch, self.on_step).metrics


def describe_device(execution: Execution, engine: EngineSetup) -> str:
    """Where jobs will train. Raises ConfigError if that is a device which this machine should have, and lacks."""
    if engine.is_remote:
        return f"{execution.device}, on the workers of the {engine.name} engine"
    from nago.train.device import describe, for_training

    for_training(execution.device)
    return f"{describe(execution)}; engine: {engine.name}"
