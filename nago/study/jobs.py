"""The jobs that train a network. They hold plain values, so a worker needs neither the study nor its plug-ins."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from nago import values
from nago.architecture import Architecture
from nago.data import Dataset, load_dataset, locate
from nago.engines.base import Outcome, failure
from nago.errors import ConfigError, SearchError, TrainingError
from nago.train.run import Run


def portable(source: Mapping[str, Any]) -> dict[str, Any]:
    """Settings with `dataset` and `data_dir` such that they mean the same in any working folder."""
    found = dict(source)
    if isinstance(source.get("dataset"), str | os.PathLike) and isinstance(folder := locate(source["dataset"]), Path):
        found["dataset"] = folder.resolve()
    if source.get("data_dir") is not None:
        found["data_dir"] = values.path("data_dir", source["data_dir"]).resolve()
    return found


@dataclass(frozen=True)
class SearchData:
    """How a worker loads the study's data for itself. `sizes` is the arguments of `Dataset.for_search`."""

    source: Mapping[str, Any]
    sizes: tuple[int, int, int]
    fingerprint: str

    def load(self) -> Dataset:
        data = load_dataset(**self.source, test=False)
        if data.fingerprint != self.fingerprint:
            raise ConfigError(f"{self.source['dataset']} differs from the data that the study began with. Restore it.")
        return data.for_search(*self.sizes)


@dataclass(frozen=True)
class FitJob:
    """`fit` with these `settings`, as a run in `folder`. Its value is the run's metrics."""

    arch: Mapping[str, Any]
    folder: Path
    settings: Mapping[str, Any]
    imports: ClassVar = ("nago.train.fitting",)

    def progress(self) -> int:
        return len(Run(self.folder).metrics()["history"])

    def __call__(self) -> Outcome:
        try:  # A full disk or a damaged file is no fault of the network, so that passes.
            return self._train(Architecture.from_dict(self.arch))
        except SearchError:
            raise
        except TrainingError as error:
            return Outcome(error=str(error))
        except (RuntimeError, MemoryError) as error:
            return failure(error)

    def _train(self, arch: Architecture) -> Outcome:
        from nago.train.fitting import fit

        return Outcome(fit(arch, output=self.folder, **self.settings).metrics)


@dataclass(frozen=True)
class TrialJob(FitJob):
    """Its value is a trial's metrics. The `test` of `data` holds the validation images."""

    data: Dataset | SearchData
    on_step: Callable[[int, int], object] | None

    def _train(self, arch: Architecture) -> Outcome:
        from nago.inference.latency import measure_latency
        from nago.train.device import pick_device
        from nago.train.fitting import fit

        earlier = Run(self.folder).metrics()
        if not (result := earlier["result"]):
            data = self.data.load() if isinstance(self.data, SearchData) else self.data
            settings = dict(self.settings)
            if settings["compile"] is None:  # On a CPU one build serves every trial, so even short ones repay it.
                settings["compile"] = pick_device(settings["device"]).type == "cpu"
            result = fit(arch, data, output=self.folder, on_step=self.on_step, **settings).metrics
        metrics = {"val_error": 1 - result["test_accuracy"], "val_loss": result["test_loss"]}
        metrics |= {"latency": measure_latency(arch, self.settings["device"])}
        metrics |= {key: result[key] for key in ("train_seconds", "batch_splits")}
        return Outcome(metrics, seconds=result["train_seconds"] if earlier["history"] else None)
