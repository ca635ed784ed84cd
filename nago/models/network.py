"""The network as an nn.Module, which can recompute its activations to save memory; and our baselines' base."""

import contextlib
import copy
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self, cast

import numpy as np
import torch
import torch.fx
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

from nago.architecture.modules import BlurredMaxPool, ChannelsFirstAvgPool2d, SqueezeExcite
from nago.architecture.network import Architecture
from nago.architecture.plan import STEM
from nago.core import values
from nago.core.errors import ConfigError, show
from nago.core.sizes import Shape
from nago.models.blocks import (
    Fused,
    NodeModule,
    Plain,
    auxiliary_head,
    build,
    can_compile,
    can_fuse,
    choose_execution,
    drop_path_scales,
)
from nago.models.trunk import TrunkModule, create_trunk

Segment = Callable[..., tuple[Tensor, ...]]
_DETERMINISTIC = {
    NodeModule,
    BlurredMaxPool,
    ChannelsFirstAvgPool2d,
    SqueezeExcite,
    nn.ModuleDict,
    nn.Sequential,
    nn.Conv2d,
    nn.BatchNorm2d,
    nn.ReLU,
    nn.SiLU,
    nn.AvgPool2d,
    nn.MaxPool2d,
}
"""Any other module may draw random numbers, which a repeated forward pass must draw again."""
_POOLED_SCALE = 0.25
"""The maxima of a map are several times its mean, and would make the classifier's steps too large."""


def segments(arch: Architecture) -> list[range]:
    """Runs of positions in `arch.nodes`, cut so that the maps kept between them and those within one are fewest."""
    sizes = np.array([node.width / 4**node.stage for node in arch.nodes])
    last_use = np.array([arch.last_use[node.id] for node in arch.nodes])
    before = np.concatenate([[0], sizes.cumsum()])
    crossing = before - np.concatenate([[0], np.bincount(last_use, sizes).cumsum()[:-1]])

    def cut(share: float) -> list[range]:
        """Each ends where the least crosses, within the second half of that share of all maps."""
        stops = [0]
        while (end := max(stops[-1] + 1, np.searchsorted(before, before[stops[-1]] + share * before[-1]))) < len(sizes):
            stops.append(int(end - crossing[end : (stops[-1] + end) // 2 : -1].argmin()))
        return list(itertools.starmap(range, itertools.pairwise([*stops, len(sizes)])))

    def memory(runs: list[range]) -> float:
        kept = sum(sizes[run][last_use[run] >= run.stop].sum() for run in runs)
        return float(kept + 2 * max(sizes[run].sum() for run in runs))  # A node keeps its input and its result.

    return min((cut(factor / math.sqrt(len(sizes))) for factor in (0.5, 0.75, 1, 1.5, 2)), key=memory)


class _StatisticsKept:
    """Lets BatchNorms update copies of their statistics, so that a repeated forward pass counts once.

    It is entered anew by each backward pass.
    """

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._kept = [(module, *named) for module in modules for named in module.named_buffers(recurse=False)]

    def contexts(self) -> tuple[Any, Any]:
        return contextlib.nullcontext(), self

    def __enter__(self) -> None:
        for module, name, buffer in self._kept:
            setattr(module, name, buffer.clone())

    def __exit__(self, *_: object) -> None:
        for module, name, buffer in self._kept:
            setattr(module, name, buffer)


class _WithoutGraph(torch.autograd.Function):
    """`tensors` are the segment's `count` inputs, and then its weights."""

    @staticmethod
    def forward(ctx: Any, segment: Segment, kept: _StatisticsKept, count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.segment, ctx.kept, ctx.weights = segment, kept, tensors[count:]
        ctx.autocast = {"dtype": torch.get_autocast_dtype("cpu"), "enabled": torch.is_autocast_enabled("cpu")}
        ctx.save_for_backward(*tensors[:count])
        return segment(*tensors[:count])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        inputs = [x.detach().requires_grad_() for x in ctx.saved_tensors]
        with torch.enable_grad(), torch.autocast("cpu", cache_enabled=False, **ctx.autocast), ctx.kept:
            outputs = ctx.segment(*inputs)
        return None, None, None, *torch.autograd.grad(outputs, [*inputs, *ctx.weights], grads, allow_unused=True)


def recomputed(segment: Segment, inputs: Sequence[Tensor], nodes: Sequence[nn.Module], lean: bool) -> Sequence[Tensor]:
    """`segment(*inputs)`, which runs `nodes`.

    `lean` suits fused steps on a CPU, which have no second derivatives anyway. It spares what PyTorch's general way
    costs: a graph of the first pass, and the import of its compiler, which alone takes 70 MiB.
    """
    modules = [module for node in nodes for module in node.modules()]
    draws = any(type(module) not in _DETERMINISTIC for module in modules)
    kept = _StatisticsKept(modules)
    if lean and not draws:
        weights = dict.fromkeys(weight for node in nodes for weight in node.parameters() if weight.requires_grad)
        return tuple(_WithoutGraph.apply(segment, kept, len(inputs), *inputs, *weights))
    return tuple(checkpoint(segment, *inputs, use_reentrant=False, preserve_rng_state=draws, context_fn=kept.contexts))


def _initialise(module: nn.Module) -> None:
    """Kaiming-normal by fan-out, where PyTorch's own function ignores groups. A plugged-in operation keeps its own."""
    if isinstance(module, nn.Conv2d):
        fan_out = module.out_channels // module.groups * math.prod(module.kernel_size)
        nn.init.normal_(module.weight, std=math.sqrt(2 / fan_out))
    for child in module.children():
        if not (isinstance(module, NodeModule) and module.is_plugged and child is module.body):
            _initialise(child)


class Network(nn.Module):
    """Takes normalised (images, channels, height, width) and gives float32 logits. See `create_model`.

    A network for signals takes (signals, channels, length), and its feature maps have a height of 1.
    A model that was trained carries `class_names`, and the `mean` and `std` of its input, for pixels in 0..1.
    """

    drop_rate: Tensor
    class_names: tuple[str, ...] = ()
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()

    def __init__(
        self,
        arch: Architecture,
        tuned: bool,
        aux: bool,
        drop_path: float,
        compiled: bool,
        low_memory: bool,
        trunk: TrunkModule | None,
    ) -> None:
        super().__init__()
        self.arch = arch
        self.tuned = tuned
        self.compiled = compiled
        self.low_memory = low_memory
        self.input_shape = arch.input_shape
        self.trunk = trunk
        self.stem = build(arch.frame.stem_layers(arch.widths[0]))
        self.nodes = nn.ModuleDict({str(node.id): NodeModule(node, arch.plan(node)) for node in arch.nodes})
        self.head = build(arch.frame.head_layers(arch.shapes[arch.output][0]))
        dropout = nn.Dropout(0.2) if arch.head == "wide" else nn.Identity()
        self.classifier = nn.Sequential(dropout, nn.Linear(arch.head_width, arch.classes))
        for part in self.stem, self.nodes, self.head:
            _initialise(part)
        # The auxiliary head comes last, so that a seed gives the same main network with and without it.
        self.aux = auxiliary_head(arch.shapes[arch.aux_input][0], arch.classes) if aux else None
        if self.aux is not None:
            _initialise(self.aux)
        self.register_buffer("drop_rate", torch.zeros(()), persistent=False)
        self._drops = False
        self.set_drop_path(drop_path)
        if tuned:
            self.to(memory_format=torch.channels_last)

    def set_drop_path(self, rate: float) -> None:
        """Set DropPath's rate. It lives in a tensor, so a captured step sees the change."""
        rate = values.rate("drop_path", rate)
        self._drops |= rate > 0
        self.drop_rate.fill_(rate)

    def without_trunk(self) -> Self:
        """A module that takes the trunk's maps, and shares all other parts with this one."""
        stages = copy.copy(self)
        stages._modules = {name: part for name, part in self._modules.items() if name != "trunk"}
        stages._buffers = dict(self._buffers)
        stages.trunk = None
        return stages

    def strip_training_aids(self) -> None:
        """Leave the plain network, whose costs are counted: no auxiliary head, DropPath, fusion or recomputation."""
        self.aux = None
        self._drops = False
        self.tuned = False
        self.low_memory = False

    def is_compiled(self) -> bool:
        """Whether training runs compiled steps: that was asked for, the model allows it, and they could be built."""
        return self.tuned and self.compiled and self.can_fuse() and can_compile(self.drop_rate.device)

    def can_fuse(self) -> bool:
        """Whether fused steps give this model's result, with any changes that a user has made to it."""
        return can_fuse([self.stem, self.head], self.nodes.values(), self.drop_rate.dtype)

    def forward(self, images: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        """The logits; in training with the auxiliary head, the logits and that head's."""
        aux = self.aux if self.training else None
        run = self.execution(images)
        maps = self._maps(run, images, [] if aux is None else [self.arch.aux_input])
        features = run.unwrap(run.layers(self.head, maps[self.arch.output]))
        logits = _at_least_float32(self.classifier(self.pooled(features)))
        if aux is None:
            return logits
        return logits, _at_least_float32(aux(run.unwrap(maps[self.arch.aux_input])))

    def pooled(self, features: Tensor) -> Tensor:
        """What `classifier` takes: the last feature map's averages, its scaled maxima, or a blend of both."""
        if self.arch.head == "max":
            return features.amax((2, 3)) * _POOLED_SCALE
        if self.arch.head == "both":
            return (features.amax((2, 3)) / 2 + features.mean((2, 3))) * _POOLED_SCALE
        return features.mean((2, 3))

    def forward_features(self, images: Tensor) -> Tensor:
        """The last feature map, (images, `arch.head_width`, height, width). `pooled` and `classifier` follow."""
        run = self.execution(images)
        maps = self._maps(run, images, [])
        features: Tensor = run.unwrap(run.layers(self.head, maps[self.arch.output]))
        return features

    def feature_maps(self, images: Tensor) -> list[Tensor]:
        """The output of each stage's last node. Each map has half the resolution of the stage before it."""
        last = {stage: id for id, (_, stage) in self.arch.shapes.items()}
        run = self.execution(images)
        maps = self._maps(run, images, last.values())
        return [run.unwrap(maps[last[stage]]) for stage in sorted(last)]

    def _maps(self, run: Any, images: Tensor, wanted: Iterable[int]) -> dict[int, Any]:
        """Run any trunk, the stem and the nodes. Gives the maps of the output and of the `wanted` ids."""
        if self.trunk is not None:
            images = self.trunk(images.contiguous(memory_format=torch.channels_last) if self.tuned else images)
        if self.arch.frame.taps:
            images = images.unsqueeze(2)
        if self.tuned:
            images = images.contiguous(memory_format=torch.channels_last)
        keeps = {}
        if self.training and self._drops:
            for id, module in cast(Mapping[str, NodeModule], self.nodes).items():
                if module.droppable > 1:
                    keeps[int(id)] = drop_path_scales(module.droppable, images.shape[0], self.drop_rate)
        count = len(self.arch.nodes)
        last_use = self.arch.last_use | dict.fromkeys(wanted, count)
        if self.low_memory and self.training and torch.is_grad_enabled() and not isinstance(images, torch.fx.Proxy):
            return self._run_in_segments(run, run.unwrap(run.layers(self.stem, run.wrap(images))), keeps, last_use)
        return self._run(run, {STEM: run.layers(self.stem, run.wrap(images))}, range(count), keeps, last_use)

    def execution(self, images: Tensor) -> Any:
        """Fused steps serve training. Evaluation, tracing and models that a user has changed run plainly."""
        if not (self.tuned and self.training):
            return Plain()
        return choose_execution(images, self.drop_rate.dtype, self.compiled, self.can_fuse)

    def _run(
        self, run: Any, maps: dict[int, Any], positions: range, keeps: Mapping[int, Tensor], last_use: Mapping[int, int]
    ) -> dict[int, Any]:
        """Run the nodes at `positions`, and let go of each map after its last use."""
        for position in positions:
            node = self.arch.nodes[position]
            maps[node.id] = run.node(self.nodes[str(node.id)], [maps[id] for id in node.inputs], keeps.get(node.id))
            for id in node.inputs:
                if last_use[id] == position:
                    del maps[id]
        return maps

    @functools.cached_property
    def _segments(self) -> list[range]:
        return segments(self.arch)

    def _run_in_segments(
        self, run: Any, stem: Tensor, keeps: Mapping[int, Tensor], last_use: Mapping[int, int]
    ) -> dict[int, Any]:
        """Keep only the maps between segments. The backward pass computes the others again, a segment at a time."""

        def segment(positions: range, given: list[int], made: list[int], *inputs: Tensor) -> tuple[Tensor, ...]:
            maps = self._run(run, dict(zip(given, map(run.wrap, inputs), strict=True)), positions, keeps, last_use)
            return tuple(run.unwrap(maps[id]) for id in made)

        maps = {STEM: stem}
        for positions in self._segments:
            nodes = [self.arch.nodes[position] for position in positions]
            given = [id for id in maps if any(id in node.inputs for node in nodes)]
            made = [node.id for node in nodes if last_use[node.id] >= positions.stop]
            results = recomputed(
                functools.partial(segment, positions, given, made),
                [maps[id] for id in given],
                [self.nodes[str(node.id)] for node in nodes],
                lean=type(run) is Fused and stem.is_cpu,
            )
            maps = {id: x for id, x in maps.items() if last_use[id] >= positions.stop}
            maps.update(zip(made, results, strict=True))
        return {id: run.wrap(x) for id, x in maps.items()}


def _at_least_float32(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


# torch.fx records a call of each, and does not follow it inside.
torch.fx.wrap("drop_path_scales")


torch.fx.wrap("_at_least_float32")


def create_model(
    arch: Architecture,
    tuned: bool = True,
    aux: bool = False,
    drop_path: float = 0.0,
    *,
    compile: bool = False,
    low_memory: bool = False,
    pretrained: bool = True,
) -> Network:
    """Build `arch` with fresh weights, drawn from torch's generator as any module's are.

    A trunk is frozen. It has its pretrained weights, unless `pretrained` is false.

    `tuned` runs channels-last and fuses steps in training. The weights and results are those of the plain model,
    which is the one to use for second derivatives. Given hooks or layers of your own, a tuned model runs unfused.
    `compile` compiles the fused steps on first use, and `low_memory` computes most activations again in place of
    keeping them. With `aux`, the model returns `(logits, auxiliary head's logits)` in training.
    """
    if not isinstance(arch, Architecture):
        raise ConfigError(f"create_model needs an Architecture, but got {show(arch)}. See Architecture.load.")
    trunk = create_trunk(arch.trunk, pretrained) if arch.trunk else None
    return Network(arch, tuned, aux, drop_path, compile, low_memory, trunk)


class FusableNetwork(nn.Module):
    """A classifier whose `nn.Sequential` parts run fused in training. Set `tuned` to False to run them plainly.

    It takes normalised (images, channels, height, width) and gives float32 logits.
    """

    classifier: nn.Linear

    def __init__(self, shape: Shape, compiled: bool) -> None:
        super().__init__()
        self.input_shape = tuple(shape)
        self.compiled = compiled
        self.tuned = True

    def is_compiled(self) -> bool:
        """Whether training runs compiled steps: that was asked for, the model allows it, and they could be built."""
        return self.tuned and self.compiled and self.can_fuse() and can_compile(self._weight().device)

    def execution(self, images: Tensor) -> Any:
        """Fused steps serve training. Evaluation, tracing and models that a user has changed run plainly."""
        if not (self.tuned and self.training):
            return Plain()
        return choose_execution(images, self._weight().dtype, self.compiled, self.can_fuse)

    def forward(self, images: Tensor) -> Tensor:
        if len(self.input_shape) == 2:
            images = images.unsqueeze(2)
        run = self.execution(images)
        if self.tuned:
            images = images.contiguous(memory_format=torch.channels_last)
        logits = self._logits(run, images)
        return logits.to(torch.promote_types(logits.dtype, torch.float32))

    def _weight(self) -> Tensor:
        return next(self.parameters())

    def can_fuse(self) -> bool:
        return can_fuse(self._sequences(), [], self._weight().dtype)

    def _sequences(self) -> list[nn.Module]:
        """The parts that `_logits` gives to `run.layers`."""
        raise NotImplementedError

    def _logits(self, run: Any, images: Tensor) -> Tensor:
        raise NotImplementedError


def convolution(inputs: int, outputs: int, stride: int = 1) -> nn.Conv2d:
    """A 3x3 convolution for use before a BatchNorm."""
    return nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
