"""Models by name: our baselines, torchvision's, timm's and those of plug-ins. PyTorch is imported only to build one."""

import importlib.util
import os
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

from nago.core import sizes, values
from nago.core.errors import ConfigError, show, unknown
from nago.core.registry import Registry, subclass_fault
from nago.core.sizes import Shape
from nago.data.dataset import DataInfo, Dataset
from nago.models.pretrained import PretrainedModel
from nago.models.spec import ModelSpec
from nago.models.weights import TIMM, described, fetched, holds_weights
from nago.settings import Execution, Recipe

if TYPE_CHECKING:
    from torch import Tensor, nn

SPEEDRUN = "speedrun"
INCEPTION_TIME = "inceptiontime"
RESNET_DEPTHS = {f"resnet{depth}": depth for depth in (20, 32, 44, 56, 110)}
_SAMPLE_PIXELS = 2**20
_OWN = {
    SPEEDRUN: "Six convolutions behind a whitening layer, after Jordan's CIFAR-10 speed runs (2024). Also for signals.",
    **{name: f"CIFAR's ResNet of {depth} layers (He et al., 2016)." for name, depth in RESNET_DEPTHS.items()},
    INCEPTION_TIME: "For signals: one network of InceptionTime's five (Ismail Fawaz et al., 2020).",
}
_NO_TIMM = "timm is not installed. For its models, install NAGO's extra 'pretrained'"
_Class = TypeVar("_Class", bound=type)


def _refuse_signals(name: str, shape: Shape) -> None:
    if len(shape) == 2:
        raise ConfigError(f"The baseline {name} takes images. For signals, use {INCEPTION_TIME} or {SPEEDRUN}.")


class HandMade(ModelSpec):
    """One of NAGO's own baselines."""

    def build(self, shape: Shape, outputs: int, images: "Tensor | None" = None, compile: bool = False) -> "nn.Module":
        """`speedrun` computes its whitening layer from `images`, which are normalised NCHW training images.

        Leave them out only if weights will be loaded. Neither they nor `compile` change the module's structure.
        """
        from nago.models.baselines.networks import CifarResNet, InceptionTime, SignalSpeedrun, Speedrun

        is_signal = len(shape) == 2
        if self.name == SPEEDRUN:
            return SignalSpeedrun(shape, outputs, compile) if is_signal else Speedrun(shape, outputs, images, compile)
        if self.name in RESNET_DEPTHS:
            _refuse_signals(self.name, shape)
            return CifarResNet(RESNET_DEPTHS[self.name], shape, outputs, compile)
        if not is_signal:
            raise ConfigError(f"The baseline {self.name} takes signals. For images, use {SPEEDRUN} or a ResNet.")
        return InceptionTime(shape, outputs)

    def check(self, info: DataInfo, dataset: str) -> None:
        self.untrained(info.input_shape, info.classes)

    def create(self, data: Dataset, recipe: Recipe, execution: Execution) -> "nn.Module":
        import torch

        from nago.data.batches import Batches

        count = max(2, _SAMPLE_PIXELS // sizes.area(data.image_size))
        sample = replace(data.train, rows=data.train.rows[:: -(-len(data.train) // count)])
        images, _ = next(Batches(sample, data.image_size, *data.normalisation, torch.device("cpu")).in_order(count))
        return self.build(data.shape, len(data.class_names), images, bool(execution.fused and execution.compile))


class TorchvisionModel(ModelSpec):
    def build(self, shape: Shape, outputs: int) -> "nn.Module":
        from nago.models.baselines import libraries

        _refuse_signals(self.name, shape)
        return libraries.torchvision_model(self.name, shape, outputs)

    def check(self, info: DataInfo, dataset: str) -> None:
        self.untrained(info.input_shape, info.classes)


class TimmModel(TorchvisionModel):
    """Any model of timm: with a .TAG pretrained, and without one random, with a finer stem for small images."""

    def __init__(self, name: str) -> None:
        if not _has_timm():
            raise ConfigError(f"The baseline {show(name)} cannot be built: {_NO_TIMM}")
        remedy = "timm.list_models() gives them all."
        super().__init__(TIMM + values.choice("timm model", name.removeprefix(TIMM), _timm_names(), remedy))
        self.initial_weights = f"random. For pretrained ones add a tag, as in {self.name}.TAG"

    @classmethod
    def named(cls, name: str) -> ModelSpec:
        return PretrainedModel(fetched(described(name))) if "." in name and _has_timm() else cls(name)

    def build(self, shape: Shape, outputs: int) -> "nn.Module":
        from nago.models.baselines import libraries

        _refuse_signals(self.name, shape)
        return libraries.timm_model(self.name.removeprefix(TIMM), shape, outputs)


MODEL_SOURCES: Registry[type] = Registry(
    "source of models", "nago.models", lambda new, name: subclass_fault(new, ModelSpec), {"timm": TimmModel}
)


def register_model_source(name: str) -> Callable[[_Class], _Class]:
    """Make a subclass of `ModelSpec` the source of all models that are called `name/...`."""
    return MODEL_SOURCES.register(name)


def _has_timm() -> bool:
    return importlib.util.find_spec("timm") is not None


def _torchvision_names() -> list[str]:
    from torchvision import models

    return list(models.list_models(models))


def _timm_names() -> list[str]:
    import timm

    return list(timm.list_models())


def find_model(name: str) -> ModelSpec:
    """`source/...` is a model of that source. A bare name is ours, or else torchvision's, or else timm's.

    A folder of pretrained weights comes before any name.
    """
    if isinstance(name, str | os.PathLike) and holds_weights(folder := values.path("model", name)):
        return PretrainedModel(fetched(described(folder)))
    if found := values.find(name, _OWN):
        return HandMade(found)
    if isinstance(name, str):
        if name.lower().removeprefix(TIMM).startswith(("hf-hub:", "hf_hub:", "local-dir:")):
            raise ConfigError(
                f"The baseline {show(name)} names a stored model in timm's own way. Give timm/NAME.TAG, or the path "
                "of a folder of weights."
            )
        prefix, slash, rest = name.partition("/")
        if slash:
            source = MODEL_SOURCES.resolve(prefix)
            model: ModelSpec = MODEL_SOURCES.entries[source].named(f"{source}/{rest}")  # type: ignore[attr-defined]
            return model
    if found := values.find(name, _torchvision_names()):
        return TorchvisionModel(found)
    if _has_timm() and (found := values.find(name, _timm_names())):
        return TimmModel(found)
    hint = "timm's models are named timm/NAME." if _has_timm() else _NO_TIMM
    raise unknown("baseline", name, [*_OWN, *_torchvision_names()], hint)


def list_baselines() -> list[dict[str, str]]:
    """The `name` and `summary` of each baseline. The models of a source share one row."""
    summaries = _OWN | dict.fromkeys(_torchvision_names(), "torchvision's, with a finer stem for small images.")
    for source in MODEL_SOURCES.names():
        summaries[f"{source}/NAME"] = (MODEL_SOURCES.get(source).__doc__ or "").strip().partition("\n")[0]
    summaries |= {} if _has_timm() else {f"{TIMM}NAME": _NO_TIMM}
    return [{"name": name, "summary": summary} for name, summary in summaries.items()]
