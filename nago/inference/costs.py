"""The costs of an architecture or of any module. Only a module loads torch."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from nago.architecture.network import Architecture, Costs, architecture_costs
from nago.core import values
from nago.core.errors import ConfigError, show

if TYPE_CHECKING:
    from torch import nn


def count_costs(arch: "Architecture | nn.Module", *, shape: Sequence[int] | None = None) -> Costs:
    """The costs of one image in float32: counted for an architecture, and measured on a copy for any module.

    `shape` is that of one image, by default the module's `input_shape`. An architecture has its own.
    """
    if not isinstance(arch, Architecture):
        from nago.models.modules import measure_costs

        return measure_costs(arch, shape)
    own = list(arch.input_shape)
    if shape is not None and values.items(shape) != own:
        raise ConfigError(f"shape is {show(shape)}, but the architecture takes {own}. Give create_model(arch) instead.")
    return architecture_costs(arch)
