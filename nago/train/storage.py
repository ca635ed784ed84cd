"""What a training writes into its run's folder, and reads from it to go on or to load the trained network."""

import contextlib
import copy
import hashlib
import io
import logging
import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from nago import targets
from nago.core import files
from nago.core.errors import ConfigError, need, show
from nago.models.modules import describe_inputs, describe_outputs, noted, outputs_of, set_front_end, target_of
from nago.train.device import ProcessGroup
from nago.train.loop import Checkpoint
from nago.train.run import (
    CHECKPOINT,
    SEEN,
    VERSION,
    WEIGHTS,
    FrozenSettings,
    Provenance,
    Run,
    RunManifest,
    RunMetrics,
    refer,
)
from nago.train.spec import TrainingSpec

Runs = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
History = list[dict[str, Any]]
log = logging.getLogger(__name__)


class Board:
    """It starts the logs anew from the run's history, so that a resumed run has neither gaps nor repeats."""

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


class Ensemble(nn.Module):
    """Gives the logits of its members' mean probabilities, or their mean numbers, in the first member's terms."""

    scales: Tensor
    shifts: Tensor
    orders: Tensor

    def __init__(self, members: Sequence[nn.Module]) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)
        self.class_names = noted(members[0], "class_names")
        self.mean = noted(members[0], "mean")
        self.std = noted(members[0], "std")
        self.input_shape = noted(members[0], "input_shape")
        self.nago_target = targets.named(target_of(members[0])).name
        if len(set(map(target_of, members))) > 1:
            raise ConfigError("The runs of an ensemble must have one target: class, labels or number.")
        orders = []
        for member in members:
            names = noted(member, "class_names")
            if noted(member, "input_shape") != self.input_shape or sorted(names) != sorted(self.class_names):
                raise ConfigError(
                    f"An ensemble needs one shape of image and one set of classes, but has {self.input_shape} with "
                    f"{show(self.class_names)}, and {noted(member, 'input_shape')} with {show(names)}."
                )
            places = {name: place for place, name in enumerate(names)}
            orders.append([places[name] for name in self.class_names])
        shape = len(members), -1, *[1] * (len(self.input_shape[1:]) or 2)
        means, stds = (
            torch.tensor([noted(member, name) for member in members], dtype=torch.float64).view(shape)
            for name in ("mean", "std")
        )
        self.register_buffer("scales", (stds[0] / stds).float())
        self.register_buffer("shifts", ((means[0] - means) / stds).float())
        self.register_buffer("orders", torch.tensor(orders))

    def forward(self, images: Tensor) -> Tensor:
        found = []
        for index, member in enumerate(self.members):
            logits = outputs_of(member(images * self.scales[index] + self.shifts[index]))[0]
            logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
            found.append(logits.index_select(1, self.orders[index]))
        return targets.named(self.nago_target).averaged(torch.stack(found))


def save_checkpoint(run: Run, checkpoint: Mapping[str, Any]) -> None:
    buffer = io.BytesIO()  # Written by us, so that a full disk is an OSError and not an error of torch's zip writer.
    torch.save(files.stamp("checkpoint", VERSION) | dict(checkpoint), buffer)
    files.write_bytes(run.folder / CHECKPOINT, buffer.getvalue())


def load_checkpoint(run: Run) -> dict[str, Any] | None:
    path = run.folder / CHECKPOINT
    if not path.exists():
        return None
    try:
        stored = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        raise ConfigError(
            f"{path} is damaged, or holds more than tensors ({type(error).__name__}). "
            "Restore it, or delete it to train from the start."
        ) from error
    return files.unstamp(stored, "checkpoint", VERSION, path)


def save_weights(run: Run, model: nn.Module) -> None:
    state = {name: x.cpu().contiguous().clone() for name, x in model.state_dict().items() if isinstance(x, Tensor)}
    stamp = {key: str(value) for key, value in files.stamp("weights", VERSION).items()}
    files.write_bytes(run.folder / WEIGHTS, safetensors.torch.save(state, stamp))


def load_weights(run: Run) -> dict[str, Tensor]:
    path = run.folder / WEIGHTS
    if not path.exists():
        raise ConfigError(f"{run.folder} has no {WEIGHTS}. Run its training command again to finish it.")
    try:
        with safetensors.safe_open(path, "pt") as file, files.intact(path):
            stamp = file.metadata()
            files.unstamp(stamp | {"version": int(stamp["version"])}, "weights", VERSION, path)
            return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ConfigError(f"{path} is damaged ({error}). Restore it.") from error


def load_model(run: Runs, tuned: bool = True, *, model: nn.Module | None = None) -> Any:
    """The trained network of a run, on the CPU and in evaluation mode.

    It takes `(values - model.mean) / model.std`, with uint8 pixels as 0..1, in batches of `model.input_shape`. It gives
    logits, or numbers in the data's units. A run stores no code: if it trained a module of your own, pass one like it
    as `model`, which gets the weights. Several runs, or their folder, give an ensemble that averages them. A network
    for sound also takes waveforms at 16 kHz, as (batch, samples).
    """
    runs = Run.all_in(run)
    if len(runs) == 1:
        return _load(runs[0], tuned, model)
    if len({one.manifest().centre_crop or 1 for one in runs}) > 1:
        raise ConfigError("The runs of an ensemble must crop their images alike.")
    ensemble = Ensemble([_load(one, tuned, copy.deepcopy(model)) for one in runs]).eval()
    set_front_end(ensemble, runs[0].manifest().is_sound)
    return ensemble


def _load(stored: Run, tuned: bool, model: nn.Module | None) -> nn.Module:
    manifest, state = stored.manifest(), load_weights(stored)
    shape = manifest.input_shape or stored.architecture().input_shape
    try:
        if model is not None:
            own = {name: x for name, x in model.state_dict().items() if not isinstance(x, Tensor)}
            model.load_state_dict(own | state)
        else:
            model = stored.model().restored(state, shape, len(manifest.class_names), tuned)
    except RuntimeError as error:
        reason = " ".join(str(error).split())[:200]
        raise ConfigError(f"{stored.folder / WEIGHTS} does not fit the network ({reason}). Restore it.") from error
    describe_inputs(model, class_names=manifest.class_names, mean=manifest.mean, std=manifest.std, input_shape=shape)
    describe_outputs(model, manifest.target, manifest.units)
    Provenance.of_run(stored).note(model)
    set_front_end(model, manifest.is_sound)
    return model.cpu().eval()


@dataclass(frozen=True)
class Progress:
    """How far a training has come. It has a `result` once all epochs are done, which may still need its scores."""

    checkpoint: Checkpoint = field(default_factory=dict)
    result: dict[str, Any] | None = None
    is_scored: bool = False


class Storage:
    """The run of a TrainingSpec. Without a folder it keeps nothing, and under torchrun only the first rank writes."""

    def __init__(self, spec: TrainingSpec, device: torch.device) -> None:
        self._spec = spec
        self._run = Run(spec.folder) if spec.folder else None
        self._board = Board(self._run) if self._run and spec.tensorboard else None
        self._group = ProcessGroup.join(device)
        self._held = contextlib.ExitStack()

    def _scored_on(self) -> str:
        data = self._spec.data.chosen
        return " ".join(split.fingerprint() for split in (data.test, data.validation) if split)

    def _manifest(self, run: Run) -> RunManifest:
        spec, data = self._spec, self._spec.data.chosen
        settings = FrozenSettings(
            recipe=spec.recipe,
            model=spec.model.record,
            seed=spec.seed,
            split=data.split,
            dataset=data.identity(),
            data_version=data.version,
            train_size=len(data.train),
            val_size=len(data.validation) if data.validation and not spec.data.for_search else None,
            keep_best=spec.keep_best or None,
            tune_epochs=spec.tuning.epochs if spec.tuning else None,
            init_from=spec.warm_start.digest if spec.warm_start else None,
            lesson=spec.lesson.record if spec.lesson else None,
            fold=None if spec.data.for_search else spec.data.fold,
            code=spec.code.record(),
        )
        return RunManifest(
            settings=settings,
            dataset_name=data.name,
            dataset=refer(None if spec.data.for_search else spec.data.source, run.folder),
            data_dir=refer(spec.data.settings.data_dir, run.folder),
            reading=spec.data.reading.given(),
            target=data.target,
            units=data.units,
            is_eight_bit=data.train.is_eight_bit,
            class_names=tuple(data.class_names),
            mean=data.normalisation[0],
            std=data.normalisation[1],
            input_shape=data.shape,
            centre_crop=data.centre_crop,
            input_range=data.input_range,
            layout=data.layout,
            is_files=data.is_files,
            chosen=dict(spec.chosen),
            initial_weights=None if spec.model.module is None else _digest(spec.model.module),
            pretrained=spec.model.pretrained,
            cut=spec.model.cut,
            is_sound=data.is_sound,
            is_stretched=data.is_stretched,
            library=spec.model.library(data.shape),
        )

    def open(self) -> Progress:
        """Take the folder, check that it holds this very training, and say how far that has come."""
        return self._group.by_leader(lambda: self._open(self._run) if self._run else Progress())

    def _open(self, run: Run) -> Progress:
        self._held.enter_context(files.writing_to(run.folder))
        manifest = self._manifest(run)
        run.begin(self._spec.model.architecture, manifest)
        stored = run.metrics()
        if stored.history and run.manifest().initial_weights != manifest.initial_weights:
            log.warning("%s began with other weights. Its stored ones replace those of the module.", run.folder)
        if not stored.result or not run.is_finished:
            return Progress(load_checkpoint(run) or {})
        if self._board:
            self._board.write(stored.history, stored.result)
        checkpoint = {"model": load_weights(run), "history": stored.history}
        return Progress(checkpoint, stored.result, is_scored=stored.scored_on == self._scored_on())

    def save(self, checkpoint: Checkpoint) -> None:
        def write() -> None:
            if self._run:
                save_checkpoint(self._run, checkpoint)
                steps = checkpoint.get("within", {}).get("steps", 0)
                self._run.write_metrics(RunMetrics(checkpoint["history"], steps=steps))
            if self._board:
                self._board.write(checkpoint["history"], None)

        self._group.by_leader(write)

    def finish(self, model: nn.Module, result: dict[str, Any], history: History) -> tuple[dict[str, Any], History]:
        """Store the weights and the result. Returns the first rank's figures, since each rank has its own clock."""

        def write() -> tuple[dict[str, Any], History]:
            if self._run:
                if (seen := self._spec.seen_after) and not self._run.is_finished:
                    seen.save(self._run.folder / SEEN)
                save_weights(self._run, model)
                self._run.write_metrics(RunMetrics(history, result, self._scored_on()))
            if self._board:
                self._board.write(history, result)
            return result, history

        return self._group.by_leader(write)

    def close(self) -> None:
        with self._held:
            if self._board:
                self._board.close()


def _digest(module: nn.Module) -> str:
    digest = hashlib.sha256()
    for weight in module.parameters():
        digest.update(weight.detach().cpu().float().numpy().tobytes())
    return digest.hexdigest()[:16]
