"""Find timm's pretrained weights, on the Hugging Face hub or in a folder, and build their networks.

timm is imported only for that.
"""

import hashlib
import statistics
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import safetensors

from nago.architecture.trunk import Weights
from nago.core import files, values
from nago.core.errors import ConfigError, message_of, need, printable, show
from nago.core.sizes import Shape

if TYPE_CHECKING:
    from torch import nn

TIMM = "timm/"
CONFIG, TENSORS = "config.json", "model.safetensors"
_HUB_SECONDS = 4
_KEPT = ("input_size", "fixed_input_size", "mean", "std", "num_classes", "first_conv", "classifier", "label_offset")


class NotDownloaded(ConfigError):
    """The hub is out of reach, or lacks the `repositories`."""

    def __init__(self, *repositories: str) -> None:
        super().__init__(*repositories)
        self.repositories = repositories

    def __str__(self) -> str:
        commands = "; ".join(f"hf download {name} {CONFIG} {TENSORS}" for name in self.repositories)
        return (
            f"The weights of {', '.join(self.repositories)} cannot be downloaded. On a machine with a network, such as "
            f"a login node, run: {commands}. That fills the hub's cache. If the machines do not share one, add "
            "--local-dir FOLDER, and give that folder in place of the name."
        )


def holds_weights(folder: Path) -> bool:
    """Whether it seems to be a copy of a model from the hub."""
    return (folder / CONFIG).is_file() and any(any(folder.glob(f"*.{kind}")) for kind in ("safetensors", "bin", "pth"))


def _repository(name: str) -> str:
    import timm

    config: Any = timm.models.get_pretrained_cfg(name.removeprefix(TIMM))
    if not config.hf_hub_id or config.hf_hub_filename:
        raise ConfigError(f"{name} is not on the hub as {TENSORS}. Choose another tag, or give a folder of weights.")
    return str(config.hf_hub_id)


def is_on_disk(weights: Weights) -> bool:
    import huggingface_hub

    if not weights.name.startswith(TIMM):
        return True
    return isinstance(huggingface_hub.try_to_load_from_cache(_repository(weights.name), TENSORS), str)


def _downloaded(name: str) -> Path:
    """From the hub's cache if it is there, which needs no network."""
    import huggingface_hub

    repository = _repository(name)
    if isinstance(cached := huggingface_hub.try_to_load_from_cache(repository, TENSORS), str):
        return Path(cached)
    try:
        # A download would try a hub that is out of reach again and again, for minutes.
        huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(repository, TENSORS), timeout=_HUB_SECONDS)
        return Path(huggingface_hub.hf_hub_download(repository, TENSORS))
    except Exception as error:  # The hub's client and its HTTP library raise many kinds.
        raise NotDownloaded(repository) from error


def _file(name: str) -> Path:
    need("timm", "A pretrained model", extra="pretrained")
    path = _downloaded(name) if name.startswith(TIMM) else Path(name) / TENSORS
    if not path.is_file():
        raise ConfigError(printable(f"{name} has no {TENSORS}. NAGO reads no pickled weights, so convert or fetch it."))
    return path


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def described(name: object) -> Weights:
    """Those of timm/NAME.TAG or of a folder, without what only their file tells. Nothing is downloaded."""
    need("timm", "A pretrained model", extra="pretrained")
    import timm

    if holds_weights(folder := values.path("model", name)):
        stored = files.read_json(folder / CONFIG)
        if not isinstance(stored, dict) or not {"architecture", "pretrained_cfg"} <= stored.keys():
            raise ConfigError(
                printable(f"{folder / CONFIG} is not timm's. Give a folder as timm saves it for the hub.")
            )
        with files.intact(folder / CONFIG):
            config = stored["pretrained_cfg"] | {key: stored[key] for key in ["num_classes"] if key in stored}
            return _of(str(folder.resolve()), stored["architecture"], dict(stored.get("model_args") or {}), config)
    bare = str(name).removeprefix(TIMM)
    known = timm.list_pretrained(f"{bare.partition('.')[0]}.*") or timm.list_pretrained()
    remedy = f"timm.list_pretrained() has all. A folder needs {CONFIG} and {TENSORS}."
    found = values.choice("pretrained model", bare, known, remedy)
    listed: Any = timm.models.get_pretrained_cfg(found)
    return _of(TIMM + found, found.partition(".")[0], {}, listed.to_dict())


def _of(name: str, architecture: str, arguments: Mapping[str, Any], config: Mapping[str, Any]) -> Weights:
    kept = {key: config[key] for key in _KEPT if config.get(key) is not None}
    kept |= {key: list(config[key]) for key in ("input_size", "mean", "std")}
    kept = {key: list(value) if isinstance(value, tuple) else value for key, value in kept.items()}
    return Weights(name, "", config.get("license"), architecture, arguments, kept)


def fetched(weights: Weights) -> Weights:
    """With what their file tells, which is downloaded if it must be."""
    path = _file(weights.name)
    try:
        with safetensors.safe_open(path, "pt") as file:
            shapes = {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118
            matrices = (file.get_tensor(key).float() for key, shape in shapes.items() if len(shape) in (2, 4))
            scales = [float(x.square().mean().sqrt()) for x in matrices]
    except safetensors.SafetensorError as error:
        raise ConfigError(printable(f"{path} is damaged ({error}). Fetch it again.")) from error
    return replace(
        weights,
        sha256=_sha256(path),
        has_batch_norm=any(key.endswith("running_mean") for key in shapes),
        has_depthwise=any(len(shape) == 4 and shape[0] > shape[1] == 1 for shape in shapes.values()),
        scale=float(f"{statistics.median(scales or [0]):.3g}"),
    )


def has_fixed_size(weights: Weights) -> bool:
    """Whether its network is built for one size of image, as a transformer is."""
    import timm

    usual = timm.models.get_pretrained_cfg(weights.architecture)
    return bool(weights.config.get("fixed_input_size") or (usual and usual.fixed_input_size))


def network(weights: Weights, shape: Shape, outputs: int, tensors: Mapping[str, Any] | None = None) -> Any:
    """Without `tensors` it is random. With them, timm fits the first layer to the channels, positions to the size."""
    need("timm", "A pretrained model", extra="pretrained")
    import timm

    if len(shape) == 2:
        raise ConfigError(printable(f"{weights.name} takes images, and these are signals. Train them from scratch."))
    if not timm.is_model(weights.architecture):
        raise ConfigError(f"timm {timm.__version__} has no architecture {show(weights.architecture)}. Upgrade it.")
    config = {key: weights.config[key] for key in _KEPT if key in weights.config}
    options = {**weights.arguments, "in_chans": shape[0], "num_classes": outputs}
    if has_fixed_size(weights):
        options["img_size"] = shape[1:]  # ONNX cannot hold a network that resizes its positions in every call.
    overlay = config | {"source": None, "custom_load": False, "state_dict": tensors}
    return timm.models.model_entrypoint(weights.architecture)(
        pretrained=tensors is not None, pretrained_cfg_overlay=overlay, **options
    )


def pretrained_network(weights: Weights, shape: Shape, outputs: int) -> "nn.Module":
    """It leaves torch's generator as it was. Raises ConfigError if the file is no longer that of the record."""
    import torch
    from safetensors.torch import load_file

    path = _file(weights.name)
    if _sha256(path) != weights.sha256:
        raise ConfigError(printable(f"The weights of {weights.name} have changed since this work began. Restore them."))
    try:
        with torch.random.fork_rng([]):
            model: nn.Module = network(weights, shape, outputs, load_file(path))
    except RuntimeError as error:
        reason = " ".join(message_of(error).split())[:200]
        raise ConfigError(printable(f"{path} does not fit its {CONFIG}: {reason}")) from error
    return model


def check_file(weights: Weights) -> None:
    """timm would pass over missing tensors, once it has a head to replace. With the original head it is strict."""
    pretrained_network(weights, tuple(weights.config["input_size"]), weights.config.get("num_classes", 0))
