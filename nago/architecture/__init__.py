"""One network as plain data, and all that follows from the data alone. No torch."""

from nago.architecture.costs import COSTS, Costs, count_costs, stage_costs
from nago.architecture.network import Architecture
from nago.architecture.nodes import Node

__all__ = ["COSTS", "Architecture", "Costs", "Node", "count_costs", "stage_costs"]
