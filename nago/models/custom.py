"""A module of the user's own as the model to train."""

import copy
import hashlib
import logging
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from nago.data import DataInfo
from nago.errors import ConfigError, message_of, show
from nago.models.network import Network, create_model
from nago.models.spec import ModelSpec, Shape
from nago.settings import Recipe

log = logging.getLogger(__name__)


def outputs_of(output: Any) -> list[Tensor]:
    """The logits, and then those of any auxiliary heads."""
    return [x for x in output if x is not None] if isinstance(output, tuple | list) else [output]


def try_step(model: nn.Module, shape: Shape, layout: torch.memory_format) -> list[Tensor]:
    """The outputs of a copy of `model` for two images, after a forward and a backward pass on the CPU."""
    trial = copy.deepcopy(model).cpu().to(memory_format=layout).train()
    with torch.random.fork_rng([]), torch.enable_grad():
        outputs = outputs_of(trial(torch.randn(2, *shape).contiguous(memory_format=layout)))
        torch.autograd.backward(outputs[0].sum())
    return outputs


def check_module(module: nn.Module, title: str, info: DataInfo, dataset: str) -> None:
    """Raise ConfigError unless it can be trained on the data, and has an output for each of theirs."""
    shape = info.input_shape
    try:
        if any(map(nn.parameter.is_lazy, module.parameters())):
            with torch.no_grad():
                module.eval()(torch.zeros(2, *shape))
        logits = try_step(module, shape, torch.contiguous_format)[0]
    except Exception as error:  # A user's module raises what it likes.
        raise ConfigError(
            f"{title} cannot be trained on the float32 images of {dataset}, whose shape is {shape}: "
            f"{type(error).__name__}: {message_of(error)}"
        ) from error
    if not info.kind.has_classes and logits.shape != (2, info.classes):
        raise ConfigError(
            f"{title} gives {tuple(logits.shape)} for 2 inputs, but {dataset} needs (2, {info.classes}), as it has "
            f"{info.kind.counted(info.classes)}. Change its last layer."
        )
    if logits.ndim != 2 or len(logits) != 2 or logits.shape[1] < info.classes:
        raise ConfigError(
            f"{title} gives {tuple(logits.shape)} for 2 images, but {dataset} needs (2, {info.classes}): a logit for "
            "each class. Change its last layer."
        )
    if logits.shape[1] > info.classes:
        log.warning("%s has %d outputs, and %s only %d classes.", title, logits.shape[1], dataset, info.classes)


def _layers(model: nn.Module) -> list[str]:
    shapes = [f"{name} {tuple(x.shape)}" for name, x in model.state_dict().items() if isinstance(x, Tensor)]
    return [*(f"{type(module).__name__}({module.extra_repr()})" for module in model.modules()), *shapes]


class GivenModel(ModelSpec):
    """It is trained in place. It has an `architecture` if it is an unchanged network of ours."""

    module: nn.Module

    def __init__(self, module: object) -> None:
        if not isinstance(module, nn.Module):
            raise ConfigError(f"arch must be an Architecture, its file or an nn.Module, but is {show(module)}.")
        super().__init__(type(module).__name__)
        self.module = module
        if isinstance(module, Network):
            with torch.random.fork_rng([]):
                if _layers(module) == _layers(create_model(module.arch, aux=module.aux is not None)):
                    self.architecture = module.arch
                    self.image_size = module.arch.image_size

    def build(self, shape: Shape, outputs: int) -> nn.Module:
        return self.module

    @property
    def record(self) -> str:
        frozen = [name for name, weight in self.module.named_parameters() if not weight.requires_grad]
        return f"{self} {hashlib.sha256(repr((_layers(self.module), frozen)).encode()).hexdigest()[:12]}"

    def check_recipe(self, recipe: Recipe, shape: Shape) -> None:
        if recipe.aux_weight and len(try_step(self.module, shape, torch.contiguous_format)) < 2:
            raise ConfigError(f"aux_weight needs a second set of logits in training, which {self} does not give.")
        if recipe.drop_path and not hasattr(self.module, "set_drop_path"):
            raise ConfigError(f"drop_path needs a method set_drop_path(rate), which {self} lacks. Leave it out.")

    def restored(self, state: Mapping[str, Tensor], shape: Shape, outputs: int, fused: bool) -> nn.Module:
        self.module.load_state_dict(self.module.state_dict() | dict(state))
        self.module.zero_grad()
        return (
            self.module if isinstance(self.module, Network) else self.module.to(memory_format=torch.contiguous_format)
        )
