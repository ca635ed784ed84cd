"""timm's models with pretrained weights, from the Hugging Face hub or from a folder. timm is imported only for one."""

import hashlib
import statistics
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import safetensors

from nago.core import files, sizes, values
from nago.core.errors import ConfigError, message_of, need, printable, show
from nago.core.sizes import Shape
from nago.data.dataset import DataInfo
from nago.models.spec import ModelSpec
from nago.settings.recipe import FINETUNE
from nago.targets.base import Moments

if TYPE_CHECKING:
    from torch import nn

TIMM = "timm/"
PRETRAINED = "pretrained "
"""What comes before the name in a run's record of its model."""
CONFIG, TENSORS = "config.json", "model.safetensors"
RATE_WITHOUT_BATCH_NORM = 1e-4
"""Transformers and ConvNeXts lose what they have learnt at the rate that suits networks with BatchNorm."""
_KEPT = ("input_size", "fixed_input_size", "mean", "std", "num_classes", "first_conv", "classifier", "label_offset")


def holds_weights(folder: Path) -> bool:
    """Whether it seems to be a copy of a model from the hub."""
    return (folder / CONFIG).is_file() and any(any(folder.glob(f"*.{kind}")) for kind in ("safetensors", "bin", "pth"))


def _downloaded(name: str) -> Path:
    """From the hub's cache if it is there, which needs no network."""
    import huggingface_hub
    import timm

    config: Any = timm.models.get_pretrained_cfg(name.removeprefix(TIMM))
    if not config.hf_hub_id or config.hf_hub_filename:
        raise ConfigError(f"{name} is not on the hub as {TENSORS}. Choose another tag, or give a folder of weights.")
    if isinstance(cached := huggingface_hub.try_to_load_from_cache(config.hf_hub_id, TENSORS), str):
        return Path(cached)
    try:
        return Path(huggingface_hub.hf_hub_download(config.hf_hub_id, TENSORS))
    except Exception as error:  # The hub's client and its HTTP library raise many kinds.
        raise ConfigError(
            f"The weights of {name} cannot be downloaded ({type(error).__name__}). On a machine with a network, such "
            f"as a login node, run: hf download {config.hf_hub_id} {CONFIG} {TENSORS} --local-dir weights. Then give "
            "that folder in place of the name."
        ) from error


def _file(name: str) -> Path:
    path = Path(name) / TENSORS if Path(name).is_absolute() else _downloaded(name)
    if not path.is_file():
        raise ConfigError(printable(f"{name} has no {TENSORS}. NAGO reads no pickled weights, so convert or fetch it."))
    return path


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@dataclass(frozen=True)
class Weights:
    """Which pretrained weights a run began with, and all that builds their network again without them.

    `name` is timm/NAME.TAG or an absolute folder. `arguments` are those of timm's `architecture`, and `config` has some
    keys of its `pretrained_cfg`.
    """

    name: str
    sha256: str
    licence: str | None
    architecture: str
    arguments: Mapping[str, Any]
    config: Mapping[str, Any]
    has_batch_norm: bool
    has_depthwise: bool

    @classmethod
    def on_hub(cls, name: str) -> Self:
        import timm

        known = timm.list_pretrained(f"{name.removeprefix(TIMM).partition('.')[0]}.*") or timm.list_pretrained()
        found = values.choice("pretrained model", name.removeprefix(TIMM), known, "timm.list_pretrained() has all.")
        config: Any = timm.models.get_pretrained_cfg(found)
        return cls._of(TIMM + found, found.partition(".")[0], {}, config.to_dict())

    @classmethod
    def in_folder(cls, folder: Path) -> Self:
        need("timm", "A pretrained model", extra="pretrained")
        stored = files.read_json(folder / CONFIG)
        if not isinstance(stored, dict) or not {"architecture", "pretrained_cfg"} <= stored.keys():
            raise ConfigError(
                printable(f"{folder / CONFIG} is not timm's. Give a folder as timm saves it for the hub.")
            )
        with files.intact(folder / CONFIG):
            config = stored["pretrained_cfg"] | {key: stored[key] for key in ["num_classes"] if key in stored}
            return cls._of(str(folder.resolve()), stored["architecture"], dict(stored.get("model_args") or {}), config)

    @classmethod
    def _of(cls, name: str, architecture: str, arguments: Mapping[str, Any], config: Mapping[str, Any]) -> Self:
        path = _file(name)
        try:
            with safetensors.safe_open(path, "np") as file:
                shapes = {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118
        except safetensors.SafetensorError as error:
            raise ConfigError(printable(f"{path} is damaged ({error}). Fetch it again.")) from error
        kept = {key: config[key] for key in _KEPT if config.get(key) is not None}
        kept |= {key: list(config[key]) for key in ("input_size", "mean", "std")}
        return cls(
            name,
            _sha256(path),
            config.get("license"),
            architecture,
            arguments,
            kept,
            has_batch_norm=any(key.endswith("running_mean") for key in shapes),
            has_depthwise=any(len(shape) == 4 and shape[0] > shape[1] == 1 for shape in shapes.values()),
        )

    def __str__(self) -> str:
        return printable(f"{self.name} (licence: {self.licence or 'not stated'})")


class PretrainedModel(ModelSpec):
    """Its stem is never altered. That of a stored run has the run's size, and may have to do without the weights."""

    pretrained: Weights

    def __init__(self, weights: Weights, stored_size: sizes.Size | None = None) -> None:
        super().__init__(weights.name)
        self.pretrained = weights
        self.is_slow_in_bfloat16 = weights.has_depthwise
        self._is_stored = stored_size is not None
        self.image_size = stored_size or sizes.of_shape(tuple(weights.config["input_size"]))
        self.initial_weights = f"the pretrained {weights}, with a linear probe as the head"

    @property
    def record(self) -> str:
        return f"{PRETRAINED}{self.pretrained.architecture} {self.pretrained.sha256[:16]}"

    def recipe_defaults(self) -> Mapping[str, Any]:
        rate = {} if self.pretrained.has_batch_norm else {"learning_rate": RATE_WITHOUT_BATCH_NORM}
        return {**super().recipe_defaults(), "recipe": FINETUNE, **rate}

    def normalisation_for(self, info: DataInfo) -> Moments | None:
        """Other values than 8-bit pixels have no scale in common with those that it learnt from."""
        if not info.is_eight_bit:
            return None
        mean, std = (
            tuple(own) if len(own) == info.channels else (statistics.fmean(own),) * info.channels
            for own in (self.pretrained.config["mean"], self.pretrained.config["std"])
        )
        return mean, std

    def build(self, shape: Shape, outputs: int, tensors: Mapping[str, Any] | None = None) -> "nn.Module":
        """With the pretrained `tensors`, timm fits the first layer to the channels, and positions to the size."""
        need("timm", "A pretrained model", extra="pretrained")
        import timm

        from nago.models.modules import with_probe_head

        weights = self.pretrained
        if len(shape) == 2:
            raise ConfigError(f"{self} takes images, and these are signals. Use inceptiontime or speedrun.")
        if not timm.is_model(weights.architecture):
            raise ConfigError(f"timm {timm.__version__} has no architecture {show(weights.architecture)}. Upgrade it.")
        config = {key: weights.config[key] for key in _KEPT if key in weights.config}
        options = {**weights.arguments, "in_chans": shape[0], "num_classes": outputs}
        usual = timm.models.get_pretrained_cfg(weights.architecture)
        if config.get("fixed_input_size") or (usual and usual.fixed_input_size):
            options["img_size"] = shape[1:]  # ONNX cannot hold a network that resizes its positions in every call.
        overlay = config | {"source": None, "custom_load": False, "state_dict": tensors}
        model = timm.models.model_entrypoint(weights.architecture)(
            pretrained=tensors is not None, pretrained_cfg_overlay=overlay, **options
        )
        return with_probe_head(model, model.get_classifier())

    def check(self, info: DataInfo, dataset: str) -> None:
        super().check(info, dataset)
        if not self._is_stored:
            self._check_tensors()

    def _check_tensors(self) -> None:
        """timm would pass over missing tensors, once it has a head to replace. With the original head it is strict."""
        import torch

        config = self.pretrained.config
        with torch.random.fork_rng([]):
            self._loaded(tuple(config["input_size"]), config.get("num_classes", 0))

    def _loaded(self, shape: Shape, outputs: int) -> "nn.Module":
        from safetensors.torch import load_file

        path = _file(self.name)
        if _sha256(path) != self.pretrained.sha256:
            raise ConfigError(printable(f"The weights of {self} have changed since this work began. Restore them."))
        try:
            return self.build(shape, outputs, load_file(path))
        except RuntimeError as error:
            reason = " ".join(message_of(error).split())[:200]
            raise ConfigError(printable(f"{path} does not fit its {CONFIG}: {reason}")) from error

    def initialise(self, module: "nn.Module", shape: Shape, outputs: int) -> None:
        module.load_state_dict(self._loaded(shape, outputs).state_dict())
