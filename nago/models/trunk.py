"""Cut a network of timm's by its own interface, `forward_intermediates`, and measure what is left."""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor, nn

from nago.architecture.measuring import measure
from nago.architecture.network import MIB_PER_FLOAT
from nago.architecture.trunk import Trunk, Weights
from nago.core import sizes
from nago.core.errors import ConfigError, printable
from nago.core.sizes import Shape
from nago.models.weights import network, pretrained_network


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
            model.prune_intermediate_layers([cut], **_finest(model))
        except AssertionError as error:  # That is how timm refuses an index.
            raise ConfigError(f"The trunk has no cut {cut}: {error}.") from error
        self.cut = cut
        self.network = model

    def forward(self, images: Tensor) -> Tensor:
        return maps_at(self.network, images, [self.cut])[0]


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
