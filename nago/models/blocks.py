"""The modules of a network, which hold the weights, and the two ways to execute them: plain and fused."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from nago.architecture.layers import Layers
from nago.architecture.modules import (
    BlurredMaxPool,
    BlurredMaxPool1d,
    ChannelsFirstAvgPool2d,
    CosineFilters,
    SqueezeExcite,
)
from nago.architecture.plan import MEAN, Node, NodePlan, PluggedLayer
from nago.models.kernels import native
from nago.models.kernels.pytorch import PLAIN_TENSORS, Kernels, torch_compiled

MASK_EPSILON = 1e-4
RESIDUAL_SCALE = 0.5
"""The first scale of a residual operation's last BatchNorm, so that a deep network starts near a shallow one."""
_ACTIVATIONS: dict[type, Callable[[Tensor], Tensor]] = {nn.ReLU: torch.relu, nn.SiLU: nn.functional.silu}


def build(layers: Layers) -> nn.Sequential:
    return nn.Sequential(*(layer.module(nn) for layer in layers))


def auxiliary_head(width: int, classes: int) -> nn.Sequential:
    return nn.Sequential(
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(2),
        nn.Conv2d(width, 128, 1, bias=False),
        nn.BatchNorm2d(128),
        nn.ReLU(),
        nn.Conv2d(128, 768, 2, bias=False),
        nn.BatchNorm2d(768),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(768, classes),
    )


def drop_path_scales(inputs: int, images: int, rate: Tensor) -> Tensor:
    """(inputs, images): 0 where an input is dropped, and else what makes its expectation 1. One always stays."""
    draws = torch.rand(inputs, images, device=rate.device)
    kept = (draws >= rate) | (draws == draws.amax(0))
    return kept / (1 - rate + rate**inputs / inputs)


def _scaled(maps: Sequence[Tensor], weights: Tensor) -> list[Tensor]:
    """Each map times its row of `weights`. The rows are indexed, since torch.fx cannot iterate over a tensor."""
    rows = weights.unbind()
    return [x * rows[index].to(x.dtype).view(-1, 1, 1, 1) for index, x in enumerate(maps)]


def _total(terms: Sequence[Tensor]) -> Tensor:
    return functools.reduce(torch.add, terms)


class NodeModule(nn.Module):
    """One node: an adapter for each input, the merge, and the operation."""

    def __init__(self, node: Node, plan: NodePlan) -> None:
        super().__init__()
        self.merge = node.merge
        # Attention's first input is the mask. It carries no signal, so DropPath leaves it alone.
        self.droppable = len(node.inputs) - (node.merge == "attention")
        self.adapters = nn.ModuleDict({str(i): build(layers) for i, layers in enumerate(plan.adapters) if layers})
        self.gates = nn.Parameter(torch.ones(plan.gates)) if plan.gates else None
        self.body = build(plan.body)
        self.is_plugged = any(isinstance(layer, PluggedLayer) for layer in plan.body)
        self.shortcut = None if plan.shortcut is None else build(plan.shortcut)
        if self.shortcut is not None:
            for norm in [layer for layer in self.body if isinstance(layer, nn.BatchNorm2d)][-1:]:
                nn.init.constant_(norm.weight, RESIDUAL_SCALE)

    def weights(self, keep: Tensor | None, device: torch.device) -> Tensor:
        """(inputs, 1) or (inputs, images): the factor of each input of a sum or a mean."""
        if self.gates is not None:
            weights = self.gates.sigmoid()[:, None]
            return weights if keep is None else weights * keep
        if keep is None:
            return torch.full((self.droppable, 1), 1 / self.droppable, dtype=torch.float64, device=device)
        return keep.double() * (1 / self.droppable)

    def merged(self, inputs: Sequence[Tensor], keep: Tensor | None) -> Tensor:
        if len(inputs) == 1:
            return inputs[0]
        if self.merge == "concat":
            return torch.cat(list(inputs) if keep is None else _scaled(inputs, keep), dim=1)
        if self.merge == MEAN and keep is None:
            return _total(inputs) / len(inputs)
        if self.merge != "attention":
            return _total(_scaled(inputs, self.weights(keep, inputs[0].device)))
        gates = self.weights(None, inputs[0].device)
        others = _total(_scaled(inputs[1:], gates[1:] if keep is None else gates[1:] * keep))
        low = inputs[0].amin((1, 2, 3), keepdim=True)
        high = inputs[0].amax((1, 2, 3), keepdim=True)
        mask = (inputs[0] - low) / (high - low + MASK_EPSILON)
        return (gates[0, 0] + mask) * others

    def forward(self, inputs: Sequence[Tensor], keep: Tensor | None = None) -> Tensor:
        """`keep` is this merge's `drop_path_scales`."""
        adapted = [self.adapters[str(i)](x) if str(i) in self.adapters else x for i, x in enumerate(inputs)]
        merged = self.merged(adapted, keep)
        del adapted
        result: Tensor = self.body(merged)
        return result if self.shortcut is None else result + self.shortcut(merged)


# Fused execution of the same modules: BatchNorm's affine map, the weighted sum and ReLU become one step.
#
# A BatchNorm only measures its input. The result stays *pending*, as the raw map with a scale and a shift, until a
# convolution or a pool needs real numbers. So neither normalised maps nor partial sums are written or kept.


def _dense(x: Tensor, dtype: torch.dtype) -> Tensor:
    return (x if x.dtype is dtype else x.to(dtype)).contiguous(memory_format=torch.channels_last)


class _Normalize(torch.autograd.Function):
    """Returns `z` itself and its affine. The gradient that comes back for it is that of the *normalised* map."""

    @staticmethod
    def forward(ctx: Any, z: Tensor, gamma: Tensor, beta: Tensor, norm: Any, kernels: Kernels) -> tuple[Tensor, Tensor]:
        affine = kernels.measure(z, norm)
        ctx.kernels, ctx.width = kernels, len(gamma)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(z, affine)
        ctx.mark_non_differentiable(affine)
        return z.view_as(z), affine

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, _: None) -> tuple[Tensor | None, ...]:
        z, affine = ctx.saved_tensors
        d_z, d_gamma, d_beta = ctx.kernels.normalize_backward(_dense(grad, z.dtype), z, affine)
        return d_z, d_gamma[: ctx.width], d_beta[: ctx.width], None, None


class _Mix(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, kernels: Kernels, activation: type | None, affines: Any, weights: Tensor | None, *xs: Tensor
    ) -> Tensor:
        relu = activation is nn.ReLU
        ctx.kernels, ctx.affines, ctx.silu = kernels, affines, activation is nn.SiLU
        result = kernels.mix(xs, affines, weights, relu, ctx.silu)
        ctx.save_for_backward(result if relu else None, weights, *xs)
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rectified, weights, *xs = ctx.saved_tensors
        grads, d_weights = ctx.kernels.mix_backward(
            _dense(grad, xs[0].dtype), rectified, xs, ctx.affines, weights, ctx.silu
        )
        return None, None, None, d_weights, *grads


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, kernels: Any) -> Any:
        ctx.kernels = kernels
        ctx.save_for_backward(x, weight)
        return kernels.convolve(x, weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        return *ctx.kernels.convolve_backward(_dense(grad, x.dtype), x, weight), None


class _Pool(torch.autograd.Function):
    """It keeps no indices: the backward pass finds the maxima again."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, blurred: bool, kernels: Kernels) -> Tensor:
        ctx.kernels, ctx.blurred = kernels, blurred
        ctx.save_for_backward(x)
        return kernels.pool(x, blurred)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        [x] = ctx.saved_tensors
        return ctx.kernels.pool_backward(_dense(grad, x.dtype), x, ctx.blurred), None, None


class Pending:
    """A weighted sum of maps, each with an affine or None, that has not been computed yet.

    The channels beyond `width` are padding. `mark` says on which stream the maps are made.
    """

    def __init__(
        self, terms: Sequence[tuple[Tensor, Tensor | None]], weights: Tensor | None = None, width: int | None = None
    ) -> None:
        self.terms = terms
        self.weights = weights
        self.width = width or terms[0][0].shape[1]
        self.computed: dict[Hashable, Tensor] = {}  # By the activation that followed. Siblings share these.
        self.mark: Any = None


def _has_hooks(module: nn.Module) -> bool:
    hooks = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return bool(hooks) or "forward" in module.__dict__


def _is_standard(module: Any, dtype: torch.dtype) -> bool:
    """Whether `module` has no hooks, works out of place, and holds only plain tensors of `dtype`, and counters."""
    if _has_hooks(module) or module.__dict__.get("inplace"):
        return False
    for tensors in module._parameters, module._buffers:
        for x in tensors.values():
            if x is not None and (type(x) not in PLAIN_TENSORS or x.dtype not in (dtype, torch.int64)):
                return False
    return True


def _is_standard_sequence(layers: nn.Module, dtype: torch.dtype) -> bool:
    if type(layers) is not nn.Sequential or _has_hooks(layers):
        return False
    return all(_is_known(layer) and _is_standard(layer, dtype) for layer in layers)


def _is_known(layer: nn.Module) -> bool:
    if type(layer) in (BlurredMaxPool, BlurredMaxPool1d, ChannelsFirstAvgPool2d, CosineFilters, SqueezeExcite):
        return True
    return type(layer).__module__.startswith("torch.nn.modules.") and not layer._modules


def can_fuse(sequences: list[nn.Module], nodes: Iterable[nn.Module], dtype: torch.dtype) -> bool:
    """Whether fused execution, which bypasses modules' calls, gives the result of parts that users may change."""
    if nn.modules.module._has_any_global_hook():
        return False
    for node in nodes:
        if type(node) is not NodeModule or not _is_standard(node, dtype):
            return False
        sequences.extend(node.adapters.values())
        if not node.is_plugged:
            sequences.append(node.body)
        if node.shortcut is not None:
            sequences.append(node.shortcut)
    return all(_is_standard_sequence(layers, dtype) for layers in sequences)


def _is_fusable_norm(layer: nn.Module) -> bool:
    """Whether `layer` is a BatchNorm that is not frozen, and has all its weights and statistics."""
    if type(layer) is not nn.BatchNorm2d or not (layer.training and layer.track_running_stats):
        return False
    parts = layer.momentum, *layer._parameters.values(), *layer._buffers.values()
    return all(part is not None for part in parts)


def _has_statistics(value: Pending) -> bool:
    """Whether it is a map with more than one number a channel."""
    x = value.terms[0][0]
    return x.ndim == 4 and x.numel() > x.shape[1]


def _is_slow_in_bfloat16(layer: nn.Module, x: Tensor) -> bool:
    """The gradient of a strided depthwise convolution, as in the stem for photographs, takes 6 times as long."""
    is_strided_depthwise = type(layer) is nn.Conv2d and layer.groups > 1 and layer.stride != (1, 1)
    return is_strided_depthwise and x.is_cpu and x.dtype is torch.bfloat16


class Fused:
    """Runs modules on pending maps. `dtype` is that of the feature maps."""

    def __init__(self, kernels: Kernels, dtype: torch.dtype) -> None:
        self._kernels = kernels
        self._dtype = dtype
        self._exact = torch.promote_types(dtype, torch.float32)
        self._constants: dict[Hashable, Tensor] = {}

    def wrap(self, x: Tensor) -> Pending:
        return Pending([(x, None)])

    def unwrap(self, value: Pending) -> Tensor:
        return self._computed(value)

    def _key(self, what: Hashable) -> Hashable:
        """Under which a tensor is kept for use again."""
        return what

    def _computed(self, value: Pending, activation: type | None = None) -> Tensor:
        if (key := self._key(activation)) not in value.computed:
            x, affine = value.terms[0]
            if value.weights is None and affine is None:
                value.computed[key] = _ACTIVATIONS[activation](x) if activation else x
            else:
                xs = [_dense(x, self._dtype) for x, _ in value.terms]
                affines = [self._identity(x) if affine is None else affine for x, affine in value.terms]
                value.computed[key] = _Mix.apply(self._kernels, activation, affines, value.weights, *xs)
        return value.computed[key]

    def _constant(self, what: Hashable, make: Callable[[], Tensor]) -> Tensor:
        if (key := self._key(what)) not in self._constants:
            self._constants[key] = make()
        return self._constants[key]

    def _identity(self, x: Tensor) -> Tensor:
        width = x.shape[1]
        return self._constant(width, lambda: torch.eye(4, 1, dtype=self._exact, device=x.device).repeat(1, width))

    def _equal_weights(self, count: int, each: float, device: torch.device) -> Tensor:
        return self._constant((count, each), lambda: torch.full((count, 1), each, dtype=self._exact, device=device))

    def layers(self, layers: Iterable[nn.Module], value: Pending) -> Pending:
        for layer in layers:
            if type(layer) in _ACTIVATIONS:
                value = Pending([(self._computed(value, type(layer)), None)], width=value.width)
            elif _is_fusable_norm(layer) and _has_statistics(value) and value.width == layer.num_features:
                z = _dense(self._computed(value), self._dtype)
                term = _Normalize.apply(z, layer.weight, layer.bias, layer, self._kernels)
                value = Pending([term], width=value.width)
            else:
                value = self._layer(layer, value)
        return value

    def _layer(self, layer: Any, value: Pending) -> Pending:
        x = self._computed(value)
        if x.dtype == self._dtype and self._kernels.convolves(layer, x):
            return self.wrap(_Convolve.apply(_dense(x, self._dtype), layer.weight, self._kernels))
        if x.dtype == self._dtype and self._kernels.pools(layer, x):
            return self.wrap(_Pool.apply(_dense(x, self._dtype), type(layer) is BlurredMaxPool, self._kernels))
        if _is_slow_in_bfloat16(layer, x):
            with torch.autocast("cpu", enabled=False):
                return self.wrap(layer(x.float()).to(x.dtype))
        return self.wrap(layer(x))

    def node(self, module: NodeModule, inputs: Sequence[Pending], keep: Tensor | None) -> Pending:
        adapters: Any = module.adapters
        device = inputs[0].terms[0][0].device
        inputs = [self.layers(adapters[str(i)], x) if str(i) in adapters else x for i, x in enumerate(inputs)]
        if len(inputs) == 1:
            merged = inputs[0]
        elif module.merge in ("sum", MEAN) and len({(x.terms[0][0].shape, x.width) for x in inputs}) == 1:
            merged = self._sum(inputs, self._weights(module, keep, device))
        else:
            merged = self.wrap(module.merged([self.unwrap(x) for x in inputs], keep))
        result = self.wrap(module.body(self.unwrap(merged))) if module.is_plugged else self.layers(module.body, merged)
        if module.shortcut is None:
            return result
        return self._sum([result, self.layers(module.shortcut, merged)], self._equal_weights(2, 1, device))

    def _weights(self, module: NodeModule, keep: Tensor | None, device: torch.device) -> Tensor:
        if module.gates is None and keep is None:
            return self._equal_weights(module.droppable, 1 / module.droppable, device)
        return module.weights(keep, device).to(self._exact).contiguous()

    def _sum(self, inputs: Sequence[Pending], weights: Tensor) -> Pending:
        most = self._kernels.most_terms or len(inputs)
        if len(inputs) > most:
            parts = [self._sum(inputs[at : at + most], weights[at : at + most]) for at in range(0, len(inputs), most)]
            return self._sum(parts, self._equal_weights(len(parts), 1, weights.device))
        terms = [x.terms[0] if x.weights is None else (self._computed(x), None) for x in inputs]
        return Pending(terms, weights, inputs[0].width)


class Plain:
    """The interface of `Fused`, by ordinary module calls."""

    def wrap(self, x: Tensor) -> Tensor:
        return x

    def unwrap(self, value: Tensor) -> Tensor:
        return value

    def layers(self, layers: nn.Sequential, value: Tensor) -> Any:
        return layers(value)

    def node(self, module: NodeModule, inputs: Sequence[Tensor], keep: Tensor | None) -> Any:
        return module(inputs, keep)


Executor = Callable[[torch.dtype], Fused | Plain]
"""Starts a forward pass whose feature maps have that type."""


_executor: ContextVar[Executor | None] = ContextVar("executor", default=None)


@contextlib.contextmanager
def executing(executor: Executor | None) -> Iterator[None]:
    """Within this, a model that can run fused runs by `executor`, if there is one."""
    token = _executor.set(executor)
    try:
        yield
    finally:
        _executor.reset(token)


def can_compile(device: torch.device) -> bool:
    """Whether compiled steps can be had on `device`. For a CPU, this builds the native kernels."""
    return device.type == "cuda" or native.load() is not None


def choose_execution(
    images: Tensor, stored: torch.dtype, compiled: bool, can_fuse: Callable[[], bool]
) -> Fused | Plain:
    """Fused steps where they are possible and faster. `stored` is the dtype of the module's weights."""
    traced = torch.compiler.is_compiling() or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
    if traced or type(images) not in PLAIN_TENSORS:
        return Plain()
    device = images.device.type
    # Uncompiled on a GPU, cuDNN's BatchNorm needs fewer launches than our steps.
    executor = _executor.get()
    repays = executor or device == "cpu" or (device == "cuda" and compiled)
    if not repays or stored not in (torch.float32, torch.float64) or torch._C._are_functorch_transforms_active():
        return Plain()
    if not can_fuse():
        return Plain()
    mixed = torch.is_autocast_enabled(device) and stored == torch.float32
    dtype = torch.get_autocast_dtype(device) if mixed else stored
    if executor:
        return executor(dtype)
    if device == "cuda":
        return Fused(torch_compiled(), dtype)
    return Fused((compiled and dtype in native.DTYPES and native.load()) or Kernels(), dtype)
