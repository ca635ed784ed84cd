"""Cut a network of timm's by its own interface, `forward_intermediates`, and measure what is left."""

import copy
import functools
import inspect
import math
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nago.architecture.measuring import measure
from nago.architecture.network import MIB_PER_FLOAT
from nago.architecture.trunk import WHOLE, Trunk, Weights
from nago.core import sizes
from nago.core.errors import ConfigError, printable
from nago.core.sizes import Shape
from nago.models.heads import ProbeHead
from nago.models.weights import network, pretrained_network

_NARROW_MAP = 200


def _finest(model: Any) -> dict[str, bool]:
    """Some networks offer more cuts than the last one of each resolution, if they are asked."""
    return {"extra_blocks": True} if "extra_blocks" in inspect.signature(model.forward_intermediates).parameters else {}


def whole_network(weights: Weights, shape: Shape, is_pretrained: bool) -> Any:
    """Without its classifier, and in evaluation mode. It leaves torch's generator as it was."""
    with torch.random.fork_rng([]):
        model = pretrained_network(weights, shape, 0) if is_pretrained else network(weights, shape, 0)
    if not hasattr(model, "forward_intermediates") or not hasattr(model, "prune_intermediate_layers"):
        raise ConfigError(printable(f"timm cannot cut {weights.name}. Choose another trunk, or train it whole."))
    return model.eval()


def maps_at(model: Any, images: Tensor, cuts: list[int] | None) -> list[Tensor]:
    """Those of a `whole_network`, as (images, channels, height, width). None stands for all cuts."""
    return list(
        model.forward_intermediates(images, cuts, norm=True, stop_early=True, intermediates_only=True, **_finest(model))
    )


class TrunkModule(nn.Module):
    """From normalised images to the maps at `cut`. It takes a `whole_network` over, and drops the rest of it."""

    def __init__(self, model: Any, cut: int) -> None:
        super().__init__()
        try:
            if cut != WHOLE:
                model.prune_intermediate_layers([cut], **_finest(model))
        except AssertionError as error:  # That is how timm refuses an index.
            raise ConfigError(f"The trunk has no cut {cut}: {error}.") from error
        self.cut = cut
        self.network = model

    def forward(self, images: Tensor) -> Tensor:
        if self.cut == WHOLE:
            features: Tensor = self.network(images)
            return features[:, :, None, None]
        return maps_at(self.network, images, [self.cut])[0]


def _cells(trunk: Trunk) -> list[int]:
    """The rows and columns that its maps are pooled to. Few channels say too little without their places."""
    return [min(side, 2 if trunk.width <= _NARROW_MAP else 1) for side in trunk.sides]


def features_of(trunk: Trunk) -> int:
    """How many its pooled maps have."""
    return trunk.width * math.prod(_cells(trunk))


def pooled(maps: Tensor, trunk: Trunk) -> Tensor:
    """(images, features). It is adaptive average pooling, in the form that ONNX takes."""
    if (cells := _cells(trunk)) == [1, 1]:
        return maps.mean((2, 3))
    strides = [side // count for side, count in zip(trunk.sides, cells, strict=True)]
    kernel = [side - (count - 1) * stride for side, count, stride in zip(trunk.sides, cells, strides, strict=True)]
    return F.avg_pool2d(maps, kernel, strides).flatten(1)


class PooledTrunk(nn.Module):
    """The module of that `cut`, and a linear layer on its pooled maps."""

    def __init__(self, trunk: TrunkModule, cut: Trunk, outputs: int) -> None:
        super().__init__()
        self.trunk: TrunkModule | None = trunk
        self.cut = cut
        self.head = ProbeHead(features_of(cut), outputs)

    def without_trunk(self) -> Self:
        """A module that takes the trunk's maps, and shares the head with this one."""
        top = copy.copy(self)
        top._modules = {"head": self.head}
        top.trunk = None
        return top

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.head(pooled(images if self.trunk is None else self.trunk(images), self.cut))
        return logits


def create_trunk(trunk: Trunk, is_pretrained: bool) -> TrunkModule:
    """Frozen, and in evaluation mode."""
    module = TrunkModule(whole_network(trunk.weights, trunk.input_shape, is_pretrained), trunk.cut)
    return module.requires_grad_(False).eval()


@functools.lru_cache(1_024)
def measured_trunk(weights: Weights, cut: int, shape: Shape) -> Trunk:
    module = TrunkModule(whole_network(weights, shape, is_pretrained=False), cut)
    with torch.random.fork_rng([]):
        costs, output_size = measure(module, shape)
        _, width, *sides = module.eval()(torch.zeros(1, *shape)).shape
    input_size = shape[0] * shape[1] * shape[2]
    return Trunk(
        weights,
        cut,
        sizes.of_shape(shape),
        shape[0],
        width,
        (sides[0], sides[1]),
        params=sum(weight.numel() for weight in module.parameters()),
        flops=costs.flops,
        memory=(costs.kept + costs.keeps_input * input_size) * MIB_PER_FLOAT,
        peak_memory=(input_size + costs.scratch + output_size) * MIB_PER_FLOAT,
    )
