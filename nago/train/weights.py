"""A run's tensors on disk: the checkpoint to resume from, and the final weights."""

import io
import os
from collections.abc import Mapping
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from nago import files
from nago.architecture import Architecture
from nago.errors import ConfigError
from nago.models import Network, create_model
from nago.train.run import CHECKPOINT, MANIFEST, VERSION, WEIGHTS, Run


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


def _without_tower(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: x for name, x in state.items() if not name.startswith("aux.")}


def save_weights(run: Run, state: Mapping[str, Tensor]) -> None:
    stamp = {key: str(value) for key, value in files.stamp("weights", VERSION).items()}
    files.write_bytes(run.folder / WEIGHTS, safetensors.torch.save(_without_tower(state), stamp))


def trained_model(arch: Architecture, state: Mapping[str, Tensor], manifest: Mapping[str, Any], tuned: bool) -> Network:
    with torch.random.fork_rng([]):
        model = create_model(arch, tuned)
    model.load_state_dict(_without_tower(state))
    model.class_names, model.mean, model.std = (tuple(manifest[key]) for key in ("class_names", "mean", "std"))
    return model.eval()


def load_model(run: str | os.PathLike[str], tuned: bool = True) -> Network:
    """The trained network of a run, on the CPU and in evaluation mode.

    It takes `(pixels in 0..1 - model.mean) / model.std` as (images, channels, height, width).
    """
    stored = Run.existing(run)
    manifest, path = stored.manifest(), stored.folder / WEIGHTS
    if not path.exists():
        raise ConfigError(f"{stored.folder} has no {WEIGHTS}. Run its training command again to finish it.")
    arch = stored.architecture()
    try:
        with safetensors.safe_open(path, "pt") as file, files.intact(path):
            stamp = file.metadata()
            files.unstamp(stamp | {"version": int(stamp["version"])}, "weights", VERSION, path)
            state = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        with files.intact(stored.folder / MANIFEST):
            return trained_model(arch, state, manifest, tuned)
    except (safetensors.SafetensorError, RuntimeError) as error:
        reason = " ".join(str(error).split())[:200]
        raise ConfigError(f"{path} is damaged, or does not fit the architecture ({reason}). Restore it.") from error
