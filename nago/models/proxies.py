"""Zero-cost proxies: scores of an untrained nn.Module, where higher predicts better.

Each works on a copy of the model, on the model's device, and leaves torch's random state as it was. `shape` is that
of one input. Layers are recognised by the functions that they call, so functional code counts too.
"""

import copy
import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from nago.architecture.network import Architecture
from nago.core import values
from nago.core.errors import ConfigError
from nago.models.network import create_model

_SIDE = 64
_RECTIFIERS = ("relu", "relu6", "leaky_relu", "prelu", "elu", "gelu", "silu", "mish", "hardswish")
_BATCH_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm
_WEIGHTED = nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Linear
Watcher = Callable[[str, Any, Any], None]


class _Watching(TorchFunctionMode):
    """Shows `watcher` the name, first argument and result of each torch function. ReLU6's module calls hardtanh."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), getattr(func, "__name__", "").rstrip("_")
        self._watcher("relu6" if name == "hardtanh" else name, args[0] if args else None, result)
        return result


def _copy(model: nn.Module, batch_statistics: bool) -> nn.Module:
    """Without dropout or DropPath."""
    if not isinstance(model, nn.Module) or next(model.parameters(), None) is None:
        raise ConfigError(f"A proxy needs an nn.Module with parameters, not {type(model).__name__}. See create_model.")
    model = copy.deepcopy(model).eval()
    for module in model.modules():
        module.training = batch_statistics and isinstance(module, _BATCH_NORMS)
    return model


def _noise(model: nn.Module, shape: Sequence[int], rng: torch.Generator) -> Tensor:
    return torch.randn(tuple(shape), generator=rng).to(next(model.parameters()))


def _features(model: nn.Module, x: Tensor) -> tuple[Tensor, float]:
    """The last map before global pooling, or else the output, and the sum of ln(deviation) over the BatchNorms."""
    last: list[Tensor] = []
    logs: list[Tensor] = []

    def watch(name: str, first: Any, result: Any) -> None:
        if name == "batch_norm":
            logs.append((first.var([0, *range(2, first.ndim)], correction=0).mean() + 1e-12).log() / 2)
        if isinstance(result, Tensor) and result.ndim > 2 and len(result) == len(x) and result[0, 0].numel() > 1:
            last[:] = [result]

    with _Watching(watch):
        output = model(x)
    return last[0] if last else output, float(sum(logs))


@torch.no_grad()
def zen_score(
    model: nn.Module,
    shape: Sequence[int],
    *,
    batch_size: int = 16,
    repeats: int = 1,
    gamma: float = 0.01,
    seed: int = 0,
) -> float:
    """Zen-Score (Lin et al., 2021): how far a small step in the input moves the last feature map, as a logarithm.

    Weights are drawn anew from N(0, 1), and each BatchNorm's scaling is counted back in by the variance of the batch.
    Residual links stay. It is minus infinity if the input does not reach the output.
    """
    model, rng, scores = _copy(model, True), torch.Generator().manual_seed(values.seed(seed)), []
    size, gamma = (values.integer("batch_size", batch_size, 2), *shape), values.positive("gamma", gamma)
    for _ in range(values.integer("repeats", repeats, 1)):
        for module in model.modules():
            if isinstance(module, _WEIGHTED + _BATCH_NORMS) and module.weight is not None:
                drawn = isinstance(module, _WEIGHTED)
                module.weight.copy_(_noise(model, module.weight.shape, rng) if drawn else torch.ones(()))
                if module.bias is not None:
                    module.bias.zero_()
        x = _noise(model, size, rng)
        (first, scaling), (second, _) = _features(model, x), _features(model, x + gamma * _noise(model, size, rng))
        scores.append(float((first - second).abs().sum().div(len(x)).log()) + scaling)
    return statistics.fmean(scores)


@torch.no_grad()
def naswot(model: nn.Module, shape: Sequence[int] | Tensor, *, batch_size: int = 16, seed: int = 0) -> float:
    """NASWOT (Mellor et al., 2021): how differently the inputs of a batch switch the rectifiers on.

    It is the log determinant of the matrix that counts, for two inputs, the units on which they agree. `shape` may be
    a batch of real images; otherwise they are noise.
    """
    model, rng = _copy(model, True), torch.Generator().manual_seed(values.seed(seed))
    if isinstance(shape, Tensor):
        x = shape.to(next(model.parameters()))
    else:
        x = _noise(model, (values.integer("batch_size", batch_size, 2), *shape), rng)
    agreements = torch.zeros(len(x), len(x), dtype=torch.float64)

    def watch(name: str, _: Any, result: Any) -> None:
        if name in _RECTIFIERS and len(result) == len(x):
            signs = (result > 0).flatten(1).float().mul_(2).sub_(1)
            agreements.add_((signs @ signs.T).cpu().double().add(signs.shape[1]), alpha=0.5)

    with _Watching(watch):
        model(x)
    if not agreements.any():
        raise ConfigError(f"NASWOT needs a model that calls one of {', '.join(_RECTIFIERS)}. Use another proxy.")
    sign, logarithm = torch.linalg.slogdet(agreements)
    return float(logarithm) if sign > 0 else -math.inf


def synflow(model: nn.Module, shape: Sequence[int]) -> float:
    """SynFlow (Tanaka et al., 2020): the sum of weight times gradient, with absolute weights and an input of ones.

    It is not a logarithm. Hundreds of layers in a row can take it past float64, and then it is infinite.
    """
    with torch.inference_mode(False), torch.enable_grad():
        model = _copy(model, False).double()
        weights = [weight.requires_grad_(False).abs_().requires_grad_() for weight in model.parameters()]
        total = model(weights[0].new_ones(1, *shape)).sum()
        gradients = torch.autograd.grad(total, weights, materialize_grads=True)
    flow = sum(float((weight.detach() * grad).abs().sum()) for weight, grad in zip(weights, gradients, strict=True))
    return math.inf if math.isnan(flow) else flow


def for_proxies(arch: Architecture) -> tuple[nn.Module, tuple[int, ...]]:
    """The network without any trunk, and the shape of an input that is small enough to be quick."""
    width, sides = arch.frame.stem_input
    shape = (min(sides[1], _SIDE**2),) if arch.frame.taps else tuple(min(side, _SIDE) for side in sides)
    return create_model(arch, tuned=False, pretrained=False).without_trunk(), (width, *shape)


def score(name: str, build: Callable[[], tuple[nn.Module, Sequence[int]]]) -> float:
    """The proxy `name` of a network that is built with a fixed seed."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        proxies: dict[str, Callable[..., float]] = {"naswot": naswot, "zen": zen_score, "synflow": synflow}
        return proxies[name](*build())
