"""Train several final networks, on any engine, and report their mean and spread."""

import contextlib
import copy
import logging
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from nago import targets
from nago.core import files, machine, values
from nago.core.errors import ConfigError, TrainingError, announce
from nago.data.folds import Fold
from nago.engines.base import Outcome
from nago.engines.dispatch import Dispatcher, EngineSetup
from nago.generators.plugins import load_plugin
from nago.models.spec import ModelSpec
from nago.settings import FIT_MANY, CommonSettings, EngineSettings, Execution, FoldSettings
from nago.study.tasks import TrainingJob, describe_device
from nago.targets.groups import effective_count
from nago.train.inheritance import parent_run
from nago.train.run import RUN_FILE, SUMMARY, Run
from nago.train.spec import TrainingSpec, model_spec

if TYPE_CHECKING:
    from nago.settings.keywords import FitManyKeywords

VERSION = 1
log = logging.getLogger(__name__)


@FIT_MANY.document
def fit_many(
    archs: Mapping[str, Any] | Sequence[Any],
    dataset: Any = None,
    *,
    on_epoch: Callable[[dict[str, Any]], object] | None = None,
    on_step: Callable[[int, int], object] | None = None,
    **settings: Unpack["FitManyKeywords"],
) -> dict[str, Any]:
    """Train each network as a run, with the seeds from `seed` on. The same call again resumes.

    Each run is a folder of `output` under its name, or `output` itself if there is only one. Returns the mean
    `test_accuracy`, `test_accuracy_std`, `count`, the metrics of the `runs`, and why others `failed`. Labels have
    `test_mean_ap` in place of the accuracy, and numbers `test_rmse`. `on_epoch` and `on_step` hear only of the inline
    engine's runs. `dataset` is as in `fit`. With `folds`, each network trains once for each fold, and the result also
    has `folds`: a list with the test figure and the held-out `groups` of each run.
    """
    named = dict(archs) if isinstance(archs, Mapping) else {f"sample-{i}": arch for i, arch in enumerate(archs)}
    if not named or any(Path(name).name != name or name in ("..", files.JOBS, SUMMARY) for name in named):
        raise ConfigError(f"archs must hold networks under plain folder names other than {files.JOBS!r}.")
    given = FIT_MANY.read({**settings, "dataset": dataset})
    common = CommonSettings.among(given)
    if not (folder := common.output):
        raise ConfigError("fit_many needs an output: the folder for its runs.")
    execution = Execution.among(given)
    engine = EngineSetup(EngineSettings.among(given), folder, execution.device)
    if machine.rank_count() > 1 and not engine.is_in_process:
        raise ConfigError("torchrun and an engine both place the training. Use one of them.")
    count = FoldSettings.among(given).folds
    folds: list[Fold | None] = [Fold(number, count) for number in range(1, count + 1)] if count else [None]
    parent = parent_run(named.values(), given)
    planned = {
        _run_name(name if len(named) > 1 or not fold else "", fold): (copy.deepcopy(arch) if fold else arch, seed, fold)
        for seed, (name, arch) in enumerate(named.items(), common.seed)
        for fold in folds
    }
    several = len(planned) > 1
    files.refuse_foreign(folder, SUMMARY if several else RUN_FILE)
    device = describe_device(execution, engine)
    for plugin in common.plugins:
        load_plugin(plugin)
    models = {
        folder / name if several else folder: (model_spec(arch), seed, fold)
        for name, (arch, seed, fold) in planned.items()
    }
    specs = _plan(models, folder, given, parent, replace(execution, device=engine.device or "auto"))
    announce([f"Training {', '.join(dict.fromkeys(str(spec.model) for spec in specs))}.", *specs[0].describe(device)])

    writes = several and machine.rank() == 0
    with files.writing_to(folder) if writes else contextlib.nullcontext():
        if writes:
            mark_as_several(folder)
        outcomes: dict[int, Any] = {}
        places = [str(values.as_typed(place, FIT_MANY.named(settings)["output"])) for place in models]
        ended = _in_turn(specs, on_epoch, on_step) if engine.is_in_process else _dispatched(specs, folder, engine)
        for index, outcome in ended:
            outcomes[index] = outcome
            if several:
                log.info("%s %s", places[index], f"failed: {outcome.error}" if outcome.error else "is trained.")
        runs = [outcomes[i].value | {"output": place} for i, place in enumerate(places) if not outcomes[i].error]
        failed = {name: outcomes[i].error for i, name in enumerate(planned) if outcomes[i].error}
        if not runs:
            raise TrainingError(f"{f'All {len(planned)} runs failed. ' * several}{outcomes[0].error}")
        summary = _summary(runs) | (_of_folds(runs, count) if count else {}) | {"failed": failed}
        if writes:
            names = [name for name in planned if name not in failed]
            files.write_json(folder / SUMMARY, files.stamp("summary", VERSION) | summary | {"runs": names})
    return summary | {"runs": runs}


def mark_as_several(folder: Path) -> None:
    """As the folder of several runs."""
    if not (folder / SUMMARY).exists():
        files.write_json(folder / SUMMARY, files.stamp("summary", VERSION) | {"count": 0})


def _run_name(name: str, fold: Fold | None) -> str:
    return f"{name}-fold-{fold.number}".removeprefix("-") if fold else name


def _plan(
    models: Mapping[Path, tuple[ModelSpec, int, Fold | None]],
    folder: Path,
    given: dict[str, Any],
    parent: Run | None,
    execution: Execution,
) -> list[TrainingSpec]:
    """A checked spec for each run."""
    from nago.train.fit import plan_training

    sibling = next((Run(path.parent) for path in sorted(folder.glob(f"*/{RUN_FILE}"))), None)
    specs: list[TrainingSpec] = []
    for place, (model, seed, fold) in models.items():
        own = given | {"seed": seed, "output": place, "device": "cpu"}  # The device may be another machine's.
        spec = plan_training(model, own, parent, sibling, loaded=specs[-1].data if specs else None, fold=fold)
        specs.append(replace(spec, execution=execution))
    return specs


def _in_turn(specs: Sequence[TrainingSpec], on_epoch: Any, on_step: Any) -> Iterator[tuple[int, Outcome]]:
    return ((index, TrainingJob(spec, on_epoch, on_step)()) for index, spec in enumerate(specs))


def _dispatched(specs: Sequence[TrainingSpec], folder: Path, engine: EngineSetup) -> Iterator[tuple[int, Outcome]]:
    waiting = list(enumerate(specs))
    with Dispatcher.open(folder, engine) as dispatcher:
        while waiting or dispatcher:
            while waiting and dispatcher.has_room:
                index, spec = waiting.pop(0)
                dispatcher.forget(index, only_if_done=True)  # The run has its result too, and checks the settings.
                dispatcher.start(index, TrainingJob(spec), key=f"{spec.model} {spec.recipe} {spec.seed}")
            yield from dispatcher.outcomes()


def _summary(runs: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    names = [f"test_{name}" for name in targets.of_metrics(runs[0]).figures]
    return {
        **{name: statistics.fmean(run[name] for run in runs) for name in names},
        f"{names[0]}_std": statistics.stdev(run[names[0]] for run in runs) if len(runs) > 1 else None,
        "count": len(runs),
        **{key: runs[0][key] for key in ("test_images", "dataset", "split")},
    }


def _of_folds(runs: Sequence[Mapping[str, Any]], count: int) -> dict[str, Any]:
    """Each fold's figure. For classes, also the interval of the mean, in which each input or group counts once."""
    target = targets.of_metrics(runs[0])
    kept = target.headline, "test_images", "output"
    folds = [{key: run[key] for key in kept} | {"groups": list(run.get("test_per_group", ()))} for run in runs]
    once = list({run["split"]: run for run in runs}.values())
    found = {"folds": folds, "split": f"{count} folds", "test_images": sum(run["test_images"] for run in once)}
    if groups := {name: one for run in once for name, one in run.get("test_per_group", {}).items()}:
        found |= {"test_per_group": groups, "test_group_count": len(groups), "test_effective_images": len(groups)}
    if groups and target.has_classes:
        sizes, shares = (np.array([one[key] for one in groups.values()]) for key in ("images", "accuracy"))
        mean = sizes @ shares / sizes.sum()
        found["test_effective_images"] = effective_count(sizes, sizes * shares, mean * (1 - mean))
    return found
