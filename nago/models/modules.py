"""What lets any nn.Module be checked, trained, measured and exported, and leaves a user's own as it was."""

import contextlib
import copy
import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from nago.architecture.measuring import measure
from nago.architecture.modules import POOL_IGNORES_PADDING
from nago.architecture.network import MIB_PER_FLOAT, Costs, architecture_costs
from nago.core import sizes, values
from nago.core.errors import ConfigError, message_of, show
from nago.core.sizes import Shape
from nago.data import sound
from nago.data.dataset import DataInfo
from nago.models.network import FusableNetwork, Network
from nago.targets.base import Moments

_FLOAT32_REACH = 2**14
"""Up to this many deviations from 0, float32 rounds a number by under a thousandth of one."""
log = logging.getLogger(__name__)


def input_shape(model: object, shape: Sequence[int] | None) -> tuple[int, ...]:
    """The shape of one input: `shape`, or else the module's `input_shape`."""
    if not isinstance(model, nn.Module):
        raise ConfigError(f"Expected an Architecture or an nn.Module, but got {show(model)}. See Architecture.load.")
    given = getattr(model, "input_shape", None) if shape is None else shape
    if given is None:
        raise ConfigError(
            f"The {type(model).__name__} has no input_shape. Give shape=(channels, height, width), such as (3, 32, 32)."
        )
    return tuple(values.integer("Each of shape", size, 1) for size in values.items(given, ",x"))


@contextlib.contextmanager
def working_copy(model: nn.Module, shape: Sequence[int], purpose: str) -> Iterator[nn.Module]:
    """A copy of `model` in float32 and evaluation mode on the CPU. Torch's random state is put back afterwards.

    An error in the block becomes a ConfigError which says that the model cannot be `purpose`, such as "exported".
    """
    # Pruning and weight_norm leave computed weights on a module, which deepcopy refuses.
    attributes = [value for module in model.modules() for value in vars(module).values()]
    computed = {id(x): x.detach().clone() for x in attributes if isinstance(x, Tensor) and not x.is_leaf}
    try:
        with torch.random.fork_rng([]), torch.inference_mode(False):
            yield copy.deepcopy(model, computed).cpu().float().eval()
    except ConfigError:
        raise
    except Exception as error:
        raise ConfigError(
            f"The {type(model).__name__} cannot be {purpose} on inputs of shape {tuple(shape)}. "
            f"{type(error).__name__}: {message_of(error)[:500]}"
        ) from error


def measure_costs(model: nn.Module, shape: Sequence[int] | None = None) -> Costs:
    """The costs of one input of `shape`, by default the module's `input_shape`. Frozen parameters count too."""
    shape = input_shape(model, shape)
    with working_copy(model, shape, "measured") as copy:
        for module in list(copy.modules()):
            if isinstance(module, Network):
                module.strip_training_aids()
        costs, output_size = measure(copy, shape)
        params = sum(weight.numel() for weight in copy.parameters())
    input_size = math.prod(shape)
    kept = costs.kept + costs.keeps_input * input_size + costs.keeps_output * output_size
    peak = input_size + costs.scratch + output_size
    return Costs(params, costs.flops, kept * MIB_PER_FLOAT, peak * MIB_PER_FLOAT)


def is_far(means: Sequence[float], stds: Sequence[float]) -> bool:
    """Whether such values lie too far from 0 for float32."""
    return any(abs(mean) > _FLOAT32_REACH * std for mean, std in zip(means, stds, strict=True))


@dataclass(frozen=True)
class Units:
    """The mean and deviation of each number in the training split. A call is the hook, and gives float64 if needed."""

    mean: Sequence[float]
    std: Sequence[float]

    def __call__(self, module: nn.Module, inputs: Any, outputs: Any) -> Any:
        if isinstance(outputs, tuple | list):
            return tuple(x if x is None else self(module, inputs, x) for x in outputs)
        least = torch.float64 if is_far(self.mean, self.std) else torch.float32
        outputs = outputs.to(torch.promote_types(outputs.dtype, least))
        return outputs * outputs.new_tensor(self.std) + outputs.new_tensor(self.mean)

    def standardised(self, device: torch.device) -> "Standardise":
        return Standardise(*(torch.tensor(x, dtype=torch.float64, device=device) for x in (self.mean, self.std)))


@dataclass(frozen=True)
class Standardise:
    mean: Tensor
    std: Tensor

    def __call__(self, numbers: Tensor) -> Tensor:
        return ((numbers - self.mean) / self.std).float()


def set_units(model: nn.Module, units: Units | None) -> None:
    """With None, the module gives standardised numbers again, as training needs."""
    for key in [key for key, hook in model._forward_hooks.items() if isinstance(hook, Units)]:
        del model._forward_hooks[key]
    if units:
        model.register_forward_hook(units)


def _front_end(model: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor | None:
    """Waveforms become standardised spectrograms. Those pass as they are."""
    if inputs[0].ndim == 4:
        return None
    size = sizes.of_shape(noted(model, "input_shape"))
    found = np.stack([sound.spectrogram(row, size) for row in inputs[0].detach().flatten(1).cpu().float().numpy()])
    return inputs[0].new_tensor((found - noted(model, "mean")) / noted(model, "std")).permute(0, 3, 1, 2).contiguous()


def set_front_end(model: nn.Module, is_sound: bool) -> None:
    if is_sound and _front_end not in model._forward_pre_hooks.values():
        model.register_forward_pre_hook(_front_end)


def costs_of(model: nn.Module, shape: Shape) -> Costs:
    """Counted for a sampled network, which is quicker, and measured for any other module."""
    return architecture_costs(model.arch) if isinstance(model, Network) else measure_costs(model, shape)


class _PaddedPools(TorchFunctionMode):
    """Notes whether an average pool with padding was called."""

    seen = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.avg_pool2d:
            self.seen |= bool(np.any(args[3] if len(args) > 3 else kwargs.get("padding", 0)))
        return func(*args, **kwargs)


def memory_format(model: nn.Module, shape: Shape, fused: bool, device: torch.device) -> torch.memory_format:
    """Channels-last, which is faster, if the module works in it. One that calls `view` on a map does not."""
    if isinstance(model, Network) or (isinstance(model, FusableNetwork) and len(shape) == 2):
        return torch.channels_last if model.tuned else torch.contiguous_format
    if not fused or len(shape) == 2:
        return torch.contiguous_format
    pools = _PaddedPools()
    try:
        with pools if device.type == "cuda" and POOL_IGNORES_PADDING else contextlib.nullcontext():
            try_step(model, shape, torch.channels_last)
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


def target_of(model: object) -> str | None:
    return getattr(model, "nago_target", None)


def noted(model: object, name: str) -> tuple[Any, ...]:
    """What `describe_inputs` has noted under `name`, or else nothing."""
    value = getattr(model, name, ())
    return value if isinstance(value, tuple) else ()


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
