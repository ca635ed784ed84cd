"""What lets any nn.Module be trained and scored."""

import contextlib
import copy
import hashlib
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from nago.architecture import Architecture, Costs, count_costs
from nago.baselines.fusable import FusableNetwork
from nago.data import DataInfo
from nago.errors import ConfigError, message_of, show
from nago.models import Network, create_model
from nago.models.costs import measure_costs
from nago.operations.modules import POOL_IGNORES_PADDING
from nago.settings import Recipe
from nago.targets.base import Moments
from nago.train.spec import TrainingSpec
from nago.train.units import Units, set_units

Shape = tuple[int, ...]
log = logging.getLogger(__name__)


def costs_of(model: nn.Module, shape: Shape) -> Costs:
    """Counted for a sampled network, which is quicker, and measured for any other module."""
    return count_costs(model.arch) if isinstance(model, Network) else measure_costs(model, shape)


def outputs_of(output: Any) -> list[Tensor]:
    """The logits, and then those of any auxiliary heads."""
    return [x for x in output if x is not None] if isinstance(output, tuple | list) else [output]


def _try_step(model: nn.Module, shape: Shape, layout: torch.memory_format) -> list[Tensor]:
    """The outputs of a copy of `model` for two images, after a forward and a backward pass on the CPU."""
    trial = copy.deepcopy(model).cpu().to(memory_format=layout).train()
    with torch.random.fork_rng([]), torch.enable_grad():
        outputs = outputs_of(trial(torch.randn(2, *shape).contiguous(memory_format=layout)))
        torch.autograd.backward(outputs[0].sum())
    return outputs


class _PaddedPools(TorchFunctionMode):
    """Notes whether an average pool with padding was called."""

    seen = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.avg_pool2d:
            self.seen |= bool(np.any(args[3] if len(args) > 3 else kwargs.get("padding", 0)))
        return func(*args, **kwargs)


def memory_format(model: nn.Module, shape: Shape, tuned: bool, device: torch.device) -> torch.memory_format:
    """Channels-last, which is faster, if the module works in it. One that calls `view` on a map does not."""
    if isinstance(model, Network) or (isinstance(model, FusableNetwork) and len(shape) == 2):
        return torch.channels_last if model.tuned else torch.contiguous_format
    if not tuned or len(shape) == 2:
        return torch.contiguous_format
    pools = _PaddedPools()
    try:
        with pools if device.type == "cuda" and POOL_IGNORES_PADDING else contextlib.nullcontext():
            _try_step(model, shape, torch.channels_last)
    except RuntimeError:
        log.debug("The module does not run channels-last.", exc_info=True)
        return torch.contiguous_format
    return torch.contiguous_format if pools.seen else torch.channels_last


def frozen_parts(model: nn.Module) -> list[nn.Module]:
    """Those that the user has put in evaluation mode, where training must leave them.

    In a module that is in that mode as a whole, as a trained one is, they are the parts with only frozen parameters.
    """
    if model.training:
        return [part for part in model.modules() if not part.training]
    weights = ((part, list(part.parameters())) for part in model.modules())
    frozen = [part for part, own in weights if own and not any(weight.requires_grad for weight in own)]
    return list({inner: None for part in frozen for inner in part.modules() if not inner.training})


def describe_inputs(model: nn.Module, **attributes: tuple[Any, ...]) -> None:
    """Note on a trained module what it takes and gives, under those of the names that it does not use itself."""
    for name, value in attributes.items():
        if isinstance(getattr(model, name, ()), tuple) and not isinstance(getattr(type(model), name, None), property):
            setattr(model, name, value)


def describe_outputs(model: nn.Module, target: str, units: Moments | None) -> None:
    """Note what a trained module predicts, and have it give numbers in the data's own units."""
    model.nago_target = target  # type: ignore[assignment]
    set_units(model, units and Units(*units))


def target_of(model: nn.Module) -> str | None:
    return getattr(model, "nago_target", None)


def noted(model: nn.Module, name: str) -> tuple[Any, ...]:
    """What `describe_inputs` has noted under `name`, or else nothing."""
    value = getattr(model, name, ())
    return value if isinstance(value, tuple) else ()


def _layers(model: nn.Module) -> list[str]:
    shapes = [f"{name} {tuple(x.shape)}" for name, x in model.state_dict().items() if isinstance(x, Tensor)]
    return [*(f"{type(module).__name__}({module.extra_repr()})" for module in model.modules()), *shapes]


@dataclass(frozen=True)
class GivenModel:
    """A user's module, which is trained in place. `architecture` is set if it is an unchanged network of ours."""

    module: nn.Module
    architecture: Architecture | None = None

    @classmethod
    def of(cls, module: object) -> Self:
        if not isinstance(module, nn.Module):
            raise ConfigError(f"arch must be an Architecture, its file or an nn.Module, but is {show(module)}.")
        if isinstance(module, Network):
            with torch.random.fork_rng([]):
                if _layers(module) == _layers(create_model(module.arch, aux=module.aux is not None)):
                    return cls(module, module.arch)
        return cls(module)

    def __str__(self) -> str:
        return type(self.module).__name__

    @property
    def record(self) -> str:
        frozen = [name for name, weight in self.module.named_parameters() if not weight.requires_grad]
        return f"{self} {hashlib.sha256(repr((_layers(self.module), frozen)).encode()).hexdigest()[:12]}"

    def check(self, info: DataInfo, name: str) -> None:
        shape = info.input_shape
        try:
            if any(map(nn.parameter.is_lazy, self.module.parameters())):
                with torch.no_grad():
                    self.module.eval()(torch.zeros(2, *shape))
            logits = _try_step(self.module, shape, torch.contiguous_format)[0]
        except Exception as error:  # A user's module raises what it likes.
            raise ConfigError(
                f"{self} cannot be trained on the float32 images of {name}, whose shape is {shape}: "
                f"{type(error).__name__}: {message_of(error)}"
            ) from error
        if not info.kind.has_classes and logits.shape != (2, info.classes):
            raise ConfigError(
                f"{self} gives {tuple(logits.shape)} for 2 inputs, but {name} needs (2, {info.classes}), as it has "
                f"{info.kind.counted(info.classes)}. Change its last layer."
            )
        if logits.ndim != 2 or len(logits) != 2 or logits.shape[1] < info.classes:
            raise ConfigError(
                f"{self} gives {tuple(logits.shape)} for 2 images, but {name} needs (2, {info.classes}): a logit for "
                "each class. Change its last layer."
            )
        if logits.shape[1] > info.classes:
            log.warning("%s has %d outputs, and %s only %d classes.", self, logits.shape[1], name, info.classes)

    def check_recipe(self, recipe: Recipe, shape: Shape) -> None:
        if recipe.aux_weight and len(_try_step(self.module, shape, torch.contiguous_format)) < 2:
            raise ConfigError(f"aux_weight needs a second set of logits in training, which {self} does not give.")
        if recipe.drop_path and not hasattr(self.module, "set_drop_path"):
            raise ConfigError(f"drop_path needs a method set_drop_path(rate), which {self} lacks. Leave it out.")

    def create(self, spec: TrainingSpec) -> nn.Module:
        return self.module

    def restored(self, state: Mapping[str, Tensor], spec: TrainingSpec) -> nn.Module:
        self.module.load_state_dict(self.module.state_dict() | dict(state))
        self.module.zero_grad()
        return (
            self.module if isinstance(self.module, Network) else self.module.to(memory_format=torch.contiguous_format)
        )
