"""Train several final networks, on any engine, and report their mean and spread."""

import contextlib
import logging
import os
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from nago import files, ranks, values
from nago.architecture import Architecture
from nago.engines import ENGINE_KEYS, Dispatcher, EngineSettings, Outcome
from nago.errors import ConfigError, TrainingError
from nago.study.jobs import FitJob, portable
from nago.train.run import MANIFEST
from nago.train.settings import Execution

SUMMARY, VERSION = "summary.json", 1
log = logging.getLogger(__name__)


def fit_many(
    archs: Mapping[str, Architecture] | Sequence[Architecture],
    dataset: Any = "digits",
    *,
    output: str | os.PathLike[str],
    seed: int = 0,
    on_epoch: Callable[[dict[str, Any]], object] | None = None,
    on_step: Callable[[int, int], object] | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Train each network as a run, with the seeds from `seed` on. The same call again resumes.

    `settings` are those of `fit` and of an engine. Each run is a folder of `output` under its name, or `output` itself
    if there is only one. Returns the mean `test_accuracy`, `test_accuracy_std`, `count`, the metrics of the `runs`,
    and why others `failed`. `on_epoch` and `on_step` hear only of the inline engine's runs.
    """
    from nago.train.fitting import prepare

    named = dict(archs) if isinstance(archs, Mapping) else {f"sample-{i}": arch for i, arch in enumerate(archs)}
    if not named or any(Path(name).name != name or name in ("..", files.JOBS, SUMMARY) for name in named):
        raise ConfigError(f"archs must hold networks under plain folder names other than {files.JOBS!r}.")
    folder, seed, several = values.path("output", output), values.seed(seed), len(named) > 1
    engine = EngineSettings(settings, folder, Execution.among(settings).device)
    settings = {key: value for key, value in settings.items() if key not in ENGINE_KEYS}
    settings |= {"dataset": dataset, "device": engine.device}
    if ranks.count() > 1 and not engine.is_in_process:
        raise ConfigError("torchrun and an engine both place the training. Use one of them.")
    files.refuse_foreign(folder, SUMMARY if several else MANIFEST)
    if several or not engine.is_in_process:
        checked = {key: value for key, value in settings.items() if key != "tensorboard"}
        checked["device"] = "cpu" if engine.is_remote else checked["device"]
        for arch in {(arch.image_size, arch.channels, arch.classes): arch for arch in named.values()}.values():
            prepare(arch, **checked)
    settings = settings | {"on_epoch": on_epoch, "on_step": on_step} if engine.is_in_process else portable(settings)
    places = [folder / name if several else folder for name in named]
    jobs = [
        FitJob(arch.to_dict(), place if engine.is_in_process else place.resolve(), settings | {"seed": seed + index})
        for index, (arch, place) in enumerate(zip(named.values(), places, strict=True))
    ]

    writes = several and ranks.rank() == 0
    with files.writing_to(folder) if writes else contextlib.nullcontext():
        if writes and not (folder / SUMMARY).exists():
            files.write_json(folder / SUMMARY, files.stamp("summary", VERSION) | {"count": 0})
        outcomes: dict[int, Any] = {}
        for index, outcome in _in_turn(jobs) if engine.is_in_process else _dispatched(jobs, folder, engine):
            outcomes[index] = outcome
            if several:
                log.info("%s %s", places[index], f"failed: {outcome.error}" if outcome.error else "is trained.")
        runs = [outcomes[i].value | {"output": str(place)} for i, place in enumerate(places) if not outcomes[i].error]
        failed = {name: outcomes[i].error for i, name in enumerate(named) if outcomes[i].error}
        if not runs:
            raise TrainingError(f"{f'All {len(named)} runs failed. ' * several}{outcomes[0].error}")
        summary = _summary(runs) | {"failed": failed}
        if writes:
            names = [name for name in named if name not in failed]
            files.write_json(folder / SUMMARY, files.stamp("summary", VERSION) | summary | {"runs": names})
    return summary | {"runs": runs}


def _in_turn(jobs: Sequence[FitJob]) -> Iterator[tuple[int, Outcome]]:
    return ((index, job()) for index, job in enumerate(jobs))


def _dispatched(jobs: Sequence[FitJob], folder: Path, engine: EngineSettings) -> Iterator[tuple[int, Outcome]]:
    waiting = list(enumerate(jobs))
    with Dispatcher.open(folder, engine) as dispatcher:
        while waiting or dispatcher:
            while waiting and dispatcher.has_room:
                index, job = waiting.pop(0)
                dispatcher.forget(index, only_if_done=True)  # The run has its result too, and checks the settings.
                dispatcher.start(index, job)
            yield from dispatcher.outcomes()


def _summary(runs: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    accuracies = [run["test_accuracy"] for run in runs]
    return {
        "test_accuracy": statistics.fmean(accuracies),
        "test_accuracy_std": statistics.stdev(accuracies) if len(runs) > 1 else None,
        "test_top5_accuracy": statistics.fmean(run["test_top5_accuracy"] for run in runs),
        "count": len(runs),
        **{key: runs[0][key] for key in ("test_images", "dataset", "split")},
    }
