"""The costs of any module, measured on a copy of it."""

import math
from collections.abc import Sequence

from torch import nn

from nago.architecture.costs import MIB_PER_FLOAT, Costs
from nago.models.copies import input_shape, working_copy
from nago.models.network import Network
from nago.operations.measuring import measure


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
