"""`fit`: the training loop with its checks, its stored run and its final score."""

import contextlib
import copy
import os
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

import torch
from torch import nn

from nago import targets
from nago.architecture.network import Architecture, architecture_costs
from nago.core import files, machine, seeds
from nago.core.errors import ConfigError, TrainingError, announce
from nago.data.dataset import Dataset, held_out
from nago.data.folds import Fold
from nago.data.formats.base import Source
from nago.data.split import Split
from nago.generators.plugins import load_plugin
from nago.models.heads import ProbeHead
from nago.models.kernels import native
from nago.models.kernels.substitutes import Substitutes
from nago.models.modules import describe_inputs, describe_outputs, measure_costs, set_front_end
from nago.models.network import Network
from nago.models.spec import ModelSpec
from nago.models.trunk import PooledTrunk
from nago.settings import FIT, CommonSettings, CustomCode, Execution, Recipe, RunSettings
from nago.settings.recipe import trunk_epochs
from nago.settings.training import TRITON
from nago.targets.base import Scores
from nago.train import backends, inheritance
from nago.train.device import (
    ProcessGroup,
    describe_execution,
    device_name,
    is_out_of_memory,
    out_of_memory_words,
    pick_device,
    prepared,
    seed_torch,
    training_device,
)
from nago.train.inheritance import WarmStart
from nago.train.loop import (
    Checkpoint,
    Pace,
    Phase,
    epochs_done,
    listening,
    outputs_for,
    score,
    test_metrics,
    train,
    weights_of,
)
from nago.train.maps import FrozenTrunk
from nago.train.probe import fit_head
from nago.train.run import RUN_FILE, Provenance, Run
from nago.train.spec import DataSpec, RecipeChoices, TrainingSpec, model_spec, resolve_recipe, tuning_recipe
from nago.train.step import criterion
from nago.train.storage import Progress, Storage

if TYPE_CHECKING:
    from nago.settings.keywords import FitKeywords

OnEpoch = Callable[[dict[str, Any]], object]
OnStep = Callable[[int, int], object]
FROZEN_SHARE = 0.4
"""Of a training's seconds, the most that go to the frozen trunk's epochs if tuning follows."""
_LEAST_SHARE = 0.25
"""Of them, what a phase has at the least, however long the set-up took."""


@dataclass(frozen=True)
class Result:
    """A finished training. `metrics` describe `model`, which is on the CPU, and `history` has an entry an epoch."""

    model: Any = field(repr=False)
    metrics: dict[str, Any]
    history: list[dict[str, Any]] = field(repr=False)
    output: Path | None

    @property
    def test_accuracy(self) -> float:
        return targets.accuracy_in(self.metrics)

    @property
    def test_images(self) -> int:
        return int(self.metrics["test_images"])


@FIT.document
def fit(
    arch: Architecture | nn.Module | str | os.PathLike[str],
    dataset: Source | Dataset | None = None,
    *,
    on_epoch: OnEpoch | None = None,
    on_step: OnStep | None = None,
    **settings: Unpack["FitKeywords"],
) -> Result:
    """Train a network on the training split, and score its last epoch on the test split.

    `arch` is an Architecture, its file, a baseline's name, timm/NAME.TAG or a folder of pretrained weights, or any
    nn.Module from images to logits, which is trained in place. `dataset` is by default that of the run which `arch` or
    `init_from` names, or else the digits. With `val_size`, every epoch is validated, and `keep_best` scores the best
    one in place of the last. With `output`, every epoch is checkpointed there, and the same call again resumes.
    `on_epoch` gets each epoch's metrics once they are stored, and `on_step` the steps done and the steps in all. Under
    torchrun, all ranks train the one network, and `batch_size` is that of all together. Raises TrainingError if the run
    diverges or cannot fit in memory.

    >>> nago.fit(torchvision.models.resnet18(num_classes=10), "cifar10", epochs=5).test_accuracy
    """
    given = FIT.read({**settings, "dataset": dataset})
    for plugin in given.get("plugins", ()):
        load_plugin(plugin)
    spec = plan_training(model_spec(arch), given, inheritance.parent_run([arch], given))
    announce([f"Training {spec.model}.", *spec.describe(describe_execution(spec.execution))])
    return run_training(spec, on_epoch, on_step)


def plan_training(
    model: ModelSpec,
    given: Mapping[str, Any],
    parent: Run | None = None,
    sibling: Run | None = None,
    loaded: DataSpec | None = None,
    fold: Fold | None = None,
) -> TrainingSpec:
    """Check what a training is given, and load its data unless `loaded` has them. Nothing is written.

    What is not given is as in the run that resumes, or else as in a `sibling` in its folder, or as in the `parent` run.
    """
    common = CommonSettings.among(given)
    execution = Execution.among(given)
    training_device(execution.device)
    code = CustomCode.among(given)
    run = RunSettings.among(given)
    if common.output:
        files.refuse_foreign(common.output, RUN_FILE)
    elif run.tensorboard:
        raise ConfigError("tensorboard writes into the run's folder. Give an output.")
    stored = Run(common.output) if common.output and Run(common.output).exists else sibling
    defaults: dict[str, Any] = {"image_size": size} if (size := model.size_for(given.get("dataset"))) else {}
    defaults |= stored.splits() if stored else {}
    data = DataSpec.of(inheritance.with_data_of(parent, defaults | dict(given)), common.seed)
    if loaded and loaded.has_inputs_of(data):
        data = loaded.changed(seed=common.seed, seen=None, scaling=None)
    elif data.is_downloaded and not run.init_from:
        model.check(data.describe(), str(data.source))
    data = data.in_fold(fold) if fold else data
    data = inheritance.descended_from(_ancestors(model, run.init_from, common.output), data).scaled_for(model)
    if run.tune_epochs and not model.trunk:
        raise ConfigError(f"tune_epochs has no effect on {model}, which has no frozen trunk. Leave it out.")
    tune_epochs = trunk_epochs(len(data.chosen.train)) if run.tune_epochs is None and model.trunk else run.tune_epochs
    data = data.validating() if tune_epochs else data
    info = data.chosen.info
    if run.init_from:
        model = model.with_outputs(info.classes)
    elif not (common.output and Run(common.output).is_finished):
        model.check_weights()
    model.check(info, data.chosen.name)
    held_out(data.chosen)
    choices = RecipeChoices(
        Recipe.checked(given),
        inheritance.chosen_before(parent, data.chosen, given),
        stored.manifest().settings.recipe if stored else None,
        has_custom_loss=code.loss is not None,
        is_fine_tuning=run.init_from is not None,
    )
    recipe = resolve_recipe(choices, info, model.recipe_defaults(info))
    if recipe.batch_size < 2 * machine.rank_count():
        raise ConfigError(
            f"batch_size is {recipe.batch_size} for {machine.rank_count()} ranks, and each needs 2. Raise it."
        )
    model.check_recipe(recipe, data.chosen.shape)
    criterion(recipe, data.chosen, code.loss, torch.device("cpu"))
    spec = TrainingSpec(
        model, data, recipe, execution, common.seed, common.output, run.tensorboard, run.keep_best, code=code
    )
    tuning = tuning_recipe(recipe, tune_epochs, info, model.pretrained) if tune_epochs and model.pretrained else None
    spec = replace(spec, chosen={**choices.inherited, **choices.given}, tuning=tuning)
    return replace(spec, warm_start=_warm_start(spec, run.init_from)) if run.init_from else spec


def _ancestors(model: ModelSpec, init_from: Path | None, output: Path | None) -> list[Provenance]:
    """The trainings that the initial weights come from. A run that began before runs knew of those goes on without."""
    if output and Run(output).exists and not Run(output).manifest().input_range:
        return []
    if init_from:
        return [Provenance.of_run(Run.existing(init_from))]
    return [] if model.module is None else Provenance.inherited_by(model.module)


def _warm_start(spec: TrainingSpec, source: Path) -> WarmStart:
    """The weights of a run, once they are seen to fit."""
    if spec.folder and spec.folder.resolve() == source.resolve():
        raise ConfigError(f"{source} cannot hold its own fine-tuning. Choose another --output.")
    start = WarmStart.of(source, spec.data.whole)
    with torch.random.fork_rng([]):
        start.load_into(copy.deepcopy(spec.create_model()))
    return start


def run_training(spec: TrainingSpec, on_epoch: OnEpoch | None = None, on_step: OnStep | None = None) -> Result:
    """Train and score, from the start or from the run's checkpoint. A finished run is only scored, if it must be."""
    device = training_device(spec.execution.device)
    backends.selftests_for(spec.execution, device)  # Now, since a GPU in exclusive mode admits one process at a time.
    try:
        with contextlib.closing(Storage(spec, device)) as storage, prepared(device, spec.execution.fused):
            stored = storage.open()
            if stored.result is None:
                stored = _train(spec, storage, stored.checkpoint, on_epoch, on_step)
            data = spec.data.chosen
            weights = stored.checkpoint["model"]
            model = spec.model.restored(weights, data.shape, len(data.class_names), spec.execution.fused).eval()
            mean, std = data.normalisation
            describe_inputs(model, class_names=tuple(data.class_names), mean=mean, std=std, input_shape=data.shape)
            describe_outputs(model, data.target, data.units)
            set_front_end(model, data.is_sound)
            Provenance.of_data(data, spec.seen_after, spec.folder).note(model)
            metrics, history = dict(stored.result or {}), stored.checkpoint["history"]
            if not stored.is_scored:
                metrics, history = storage.finish(model, metrics | _scores(model, spec), history)
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            advice = f"Out of memory on {device_name(device)}. Use --low-memory or a smaller network."
            raise TrainingError(f"{advice} {out_of_memory_words(error)}") from error
        raise
    return Result(model.cpu(), metrics, history, spec.folder)


def _train(
    spec: TrainingSpec, storage: Storage, start: Checkpoint, on_epoch: OnEpoch | None, on_step: OnStep | None
) -> Progress:
    """The last checkpoint, and how it came about. The training's memory on the device is free afterwards."""
    began = time.perf_counter()
    device = pick_device(spec.execution.device)
    seed_torch(device, seeds.derive(spec.seed, "weights"))
    model = spec.create_model()
    if not start or spec.model.trunk:  # A checkpoint does not hold a trunk that is frozen.
        _initialise(model, spec, device)
    data = spec.data.chosen
    frozen = {
        name: x.clone() for name, x in model.state_dict().items() if spec.model.trunk and name.startswith("trunk.")
    }
    checkpoint = start
    best = start.get("best")

    def save(checkpoint: Checkpoint) -> None:
        storage.save(checkpoint | {"best": best})

    with listening(save, is_stored=spec.folder is not None) as pause:
        for phase in _phases(model, spec):
            done = epochs_done(checkpoint)
            if done >= phase.last_epoch:
                continue
            if done == phase.earlier > 0 and "within" not in checkpoint:
                model.load_state_dict(frozen | weights_of(checkpoint))
                checkpoint = {"history": checkpoint["history"]}
            if spec.seconds:
                phase = replace(phase, pace=_pace(phase, spec.seconds, spec, start, time.perf_counter() - began))
            validator = _validator(phase, spec)
            for checkpoint in train(phase, data, checkpoint, on_step, spec.code, pause):  # noqa: B020
                metrics = checkpoint["history"][-1]
                is_judged = not spec.data.for_search or spec.has_curve or metrics["epoch"] == phase.last_epoch
                if validator is not None and is_judged:
                    validator.load_state_dict(weights_of(checkpoint), strict=False)
                    metrics |= _validation(validator, spec, phase.trunk)
                may_be_kept = spec.keep_best or (
                    spec.tuning and data.validation and metrics["epoch"] == phase.last_epoch
                )
                if may_be_kept and (best is None or _rank(metrics, spec) < best["rank"]):
                    weights = frozen | weights_of(checkpoint)
                    best = {"rank": _rank(metrics, spec), "epoch": metrics["epoch"], "model": weights}
                save(checkpoint)
                if pause:
                    pause.end_if_told()
                if on_epoch:
                    on_epoch(dict(metrics))
    result = {
        "epochs": len(checkpoint["history"]),
        "train_loss": checkpoint["history"][-1]["train_loss"],
        "train_seconds": sum(epoch["seconds"] for epoch in checkpoint["history"]),
        "batch_splits": checkpoint["batch_splits"],
        "device": device_name(device),
        "torch": str(torch.__version__),
        "precision": str(phase.dtype(data, device)).removeprefix("torch."),
        "compiled": bool(getattr(model, "is_compiled", bool)()) or checkpoint.get("backend") == TRITON,
        "backend": checkpoint.get("backend"),
        "backend_verdicts": checkpoint.get("backend_verdicts", {}),
        "cuda_graph": checkpoint.get("cuda_graph", False),
        "ranks": machine.rank_count(),
    }
    if best:
        result["best_epoch"] = best["epoch"]
    if spec.model.trunk:
        result["trunk_tuned"] = (best["epoch"] if best else epochs_done(checkpoint)) > spec.recipe.epochs
    weights = best["model"] if best else frozen | weights_of(checkpoint)
    return Progress({"model": weights, "history": checkpoint["history"]}, result)


def _pace(phase: Phase, seconds: float, spec: TrainingSpec, start: Checkpoint, elapsed: float) -> Pace:
    """For a training that went on from `start`, so many seconds ago."""
    stored = sum(epoch["seconds"] for epoch in start.get("history", ())) + start.get("within", {}).get("seconds", 0)
    allowed = seconds * (FROZEN_SHARE if spec.tuning and not phase.earlier else 1) - stored
    return Pace(max(allowed - elapsed, _LEAST_SHARE * allowed, 1e-3))


def _execution(spec: TrainingSpec) -> Execution:
    """For pretrained layers. On a CPU, depthwise convolutions take several times as long in bfloat16 as in float32."""
    execution, weights = spec.execution, spec.model.pretrained
    is_slow = weights and weights.has_depthwise and pick_device(execution.device).type == "cpu"
    return replace(execution, precision="float32") if is_slow and execution.precision == "auto" else execution


def _mode(model: nn.Module, spec: TrainingSpec) -> contextlib.AbstractContextManager[object] | None:
    """The stages on a trunk have fused steps of their own, which take their BatchNorms."""
    is_wanted = spec.model.pretrained and spec.execution.fused and pick_device(spec.execution.device).type == "cpu"
    kernels = native.load() if is_wanted and spec.compiles else None
    return Substitutes(model.get_submodule("trunk") if spec.model.trunk else model, kernels) if kernels else None


def _first_phase(model: nn.Module, spec: TrainingSpec) -> Phase:
    phase = Phase(model, spec.recipe, _execution(spec), spec.seed, _mode(model, spec), lesson=spec.lesson)
    phase = replace(phase, is_exposed=spec.model.module is not None)
    if not spec.model.trunk:
        return phase
    assert isinstance(model, Network | PooledTrunk) and model.trunk is not None
    trunk = FrozenTrunk(model.trunk, spec.model.trunk, spec.data, spec.execution)
    return replace(phase, model=model.without_trunk(), trunk=trunk)


def _phases(model: nn.Module, spec: TrainingSpec) -> Iterator[Phase]:
    """On a trunk, a second one may tune the whole network. The trunk thaws only once the first has been taken."""
    yield (first := _first_phase(model, spec))
    if spec.tuning:
        model.requires_grad_().train()
        if isinstance(model, Network):
            model.set_drop_path(0)
        seed = seeds.derive(spec.seed, "tuning")
        yield replace(first, model=model, recipe=spec.tuning, seed=seed, trunk=None, earlier=spec.recipe.epochs)


def _validator(phase: Phase, spec: TrainingSpec) -> nn.Module | None:
    """A copy of the model to take each epoch's weights, if each is validated."""
    data = spec.data.chosen
    if not data.validation or (spec.data.for_search and not spec.has_curve and not spec.tuning):
        return None
    validator = copy.deepcopy(phase.model)
    describe_outputs(validator, data.target, data.units)
    return validator


def _initialise(model: nn.Module, spec: TrainingSpec, device: torch.device) -> None:
    """Give a new module the weights of an earlier run, or any pretrained ones."""
    data = spec.data.chosen
    if spec.warm_start:
        spec.warm_start.load_into(model)
        return
    spec.model.initialise(model, data.shape, len(data.class_names))
    if spec.model.pretrained and (head := next((x for x in model.modules() if isinstance(x, ProbeHead)), None)):

        def probed() -> dict[str, torch.Tensor]:
            phase = _first_phase(model, spec)
            fit_head(phase.model, head, spec, device, phase.trunk)
            return dict(model.cpu().state_dict())

        model.load_state_dict(ProcessGroup.join(device).by_leader(probed))


def _rank(metrics: Mapping[str, Any], spec: TrainingSpec) -> list[float]:
    """Lower is better. With class weights, the balanced error counts.

    Whether to keep a tuned trunk goes by the loss alone, since a few images tell that better than they do the error.
    """
    if not spec.keep_best:
        return [metrics["val_loss"]]
    error = "val_error" if spec.recipe.class_weights == "none" else "val_balanced_error"
    return [metrics[error], metrics["val_loss"]]


def _validation(model: nn.Module, spec: TrainingSpec, trunk: FrozenTrunk | None = None) -> dict[str, Any]:
    data = spec.data.chosen
    if not data.validation:
        return {}
    scores = score(model, data, data.validation, data.normalisation, spec.execution, trunk)
    return {f"val_{name}": value for name, value in scores.validation().items()}


def _frozen_part(model: nn.Module, spec: TrainingSpec) -> tuple[nn.Module, FrozenTrunk | None]:
    """What to run in place of the trained `model`. A trunk that has stayed frozen has its maps cached."""
    if spec.model.trunk and not spec.tuning:
        phase = _first_phase(model, spec)
        return phase.model, phase.trunk
    return model, None


def outputs_on(model: nn.Module, spec: TrainingSpec, split: Split) -> torch.Tensor:
    """Those of the trained `model`, for the inputs of `split` in their order."""
    top, trunk = _frozen_part(model, spec)
    data = spec.data.chosen
    return torch.cat([x.cpu() for x, _ in outputs_for(top, data, split, data.normalisation, spec.execution, trunk)])


def scores_on(model: nn.Module, spec: TrainingSpec, split: Split) -> Scores:
    top, trunk = _frozen_part(model, spec)
    return score(top, spec.data.chosen, split, spec.data.chosen.normalisation, spec.execution, trunk)


def _scores(model: nn.Module, spec: TrainingSpec) -> dict[str, Any]:
    data = spec.data.chosen
    top, trunk = _frozen_part(model, spec) if spec.data.for_search else (model, None)
    metrics = _validation(top, spec, trunk)
    if data.test:
        scores = score(model, data, data.test, data.normalisation, spec.execution)
        metrics |= test_metrics(scores, data.class_names)
    arch = spec.model.architecture
    costs = architecture_costs(arch) if arch else measure_costs(model, data.shape)
    metrics |= {"pretrained": weights.name} if (weights := spec.model.pretrained) else {}
    metrics |= {"teacher": spec.lesson.teacher} if spec.lesson else {}
    return metrics | {"dataset": data.name, "split": data.split, "params": costs.params, "flops": costs.flops}
