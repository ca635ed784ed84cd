"""The network as an nn.Module."""

import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any, cast

import torch
import torch.fx
from torch import Tensor, nn

from nago import values
from nago.architecture import Architecture
from nago.architecture.nodes import STEM
from nago.errors import ConfigError, show
from nago.models.blocks import NodeModule, auxiliary_head, build, drop_path_scales
from nago.models.execution import can_compile, choose_execution
from nago.models.fused import Fused, Plain, can_fuse
from nago.models.recomputing import recomputed, segments

_POOLED_SCALE = 0.25
"""The maxima of a map are several times its mean, and would make the classifier's steps too large."""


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
        self, arch: Architecture, tuned: bool, aux: bool, drop_path: float, compiled: bool, low_memory: bool
    ) -> None:
        super().__init__()
        self.arch = arch
        self.tuned = tuned
        self.compiled = compiled
        self.low_memory = low_memory
        self.input_shape = arch.input_shape
        self.stem = build(arch.frame.stem_layers(arch.widths[0]))
        self.nodes = nn.ModuleDict({str(node.id): NodeModule(node, arch.plan(node)) for node in arch.nodes})
        self.head = build(arch.frame.head_layers(arch.shapes[arch.output][0]))
        dropout = nn.Dropout(0.2) if arch.head == "wide" else nn.Identity()
        self.classifier = nn.Sequential(dropout, nn.Linear(arch.head_width, arch.classes))
        _initialise(self)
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
        """Run the stem and the nodes. Gives the maps of the output and of the `wanted` ids."""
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
) -> Network:
    """Build `arch` with fresh weights, drawn from torch's generator as any module's are.

    `tuned` runs channels-last and fuses steps in training. The weights and results are those of the plain model,
    which is the one to use for second derivatives. Given hooks or layers of your own, a tuned model runs unfused.
    `compile` compiles the fused steps on first use, and `low_memory` computes most activations again in place of
    keeping them. With `aux`, the model returns `(logits, auxiliary head's logits)` in training.
    """
    if not isinstance(arch, Architecture):
        raise ConfigError(f"create_model needs an Architecture, but got {show(arch)}. See Architecture.load.")
    return Network(arch, tuned, aux, drop_path, compile, low_memory)
