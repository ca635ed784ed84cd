"""A run's tensors on disk: the checkpoint to resume from, and the final weights."""

import copy
import io
import os
from collections.abc import Mapping, Sequence
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from nago import files
from nago.errors import ConfigError
from nago.train.ensemble import Ensemble
from nago.train.modules import describe_inputs, describe_outputs
from nago.train.provenance import Provenance
from nago.train.run import CHECKPOINT, VERSION, WEIGHTS, Run

Runs = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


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
    as `model`, which gets the weights. Several runs, or their folder, give an ensemble that averages them.
    """
    runs = Run.all_in(run)
    if len(runs) == 1:
        return _load(runs[0], tuned, model)
    if len({one.manifest().centre_crop or 1 for one in runs}) > 1:
        raise ConfigError("The runs of an ensemble must crop their images alike.")
    return Ensemble([_load(one, tuned, copy.deepcopy(model)) for one in runs]).eval()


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
    return model.cpu().eval()
