"""A run's metrics for TensorBoard."""

import shutil
from collections.abc import Mapping, Sequence
from typing import Any

from nago.errors import need
from nago.train.run import Run


class Board:
    """It starts the logs afresh from the run's history, so that a resumed run has neither gaps nor repeats."""

    def __init__(self, run: Run) -> None:
        need("tensorboard", "Logging", extra="tensorboard")
        self._folder, self._logged = run.folder / "tensorboard", 0
        self._writer: Any = None

    def write(self, history: Sequence[Mapping[str, Any]], result: Mapping[str, Any] | None) -> None:
        from torch.utils.tensorboard import SummaryWriter

        if self._writer is None:
            shutil.rmtree(self._folder, ignore_errors=True)
            self._writer = SummaryWriter(str(self._folder))
        scores = {
            name: value
            for name, value in (result or {}).items()
            if name.startswith("test_") and isinstance(value, float)
        }
        for metrics in *history[self._logged :], scores | {"epoch": len(history)}:
            for name in metrics.keys() - {"epoch"}:
                self._writer.add_scalar(name, metrics[name], metrics["epoch"])
        self._logged = len(history)
        self._writer.flush()

    def close(self) -> None:
        if self._writer:
            self._writer.close()
