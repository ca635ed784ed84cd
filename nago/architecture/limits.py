"""The costs that can be limited, and a count of an ONNX file's bytes that errs on the large side."""

import math
from collections.abc import Mapping
from typing import Any

COSTS = ("params", "flops", "memory", "peak_memory")
"""Those that every trial has."""
BYTES, INT8_BYTES = "bytes", "int8_bytes"
FILE_COSTS = (BYTES, INT8_BYTES)
"""Those of the exported file, in float32 and with --int8. A trial has them only if they are limited."""
COUNTED = (*COSTS, *FILE_COSTS)
LATENCY = "latency"
Limits = Mapping[str, float]
_HEADER_BYTES, _NAME_BYTES = 1_200, 12
_STEP_BYTES = {BYTES: 80, INT8_BYTES: 200}
_CHANNEL_BYTES = 6
"""In int8, a channel has a scale and a bias of four bytes each, in place of BatchNorm's two parameters."""


def breach(costs: Mapping[str, Any], limits: Limits) -> str | None:
    """Words for the first limit that `costs` pass."""
    over = (name for name, limit in limits.items() if costs.get(name, 0) > limit)
    return next((f"{name} {costs[name]:.4g} is over the limit of {limits[name]:.4g}" for name in over), None)


def file_costs(params: int, channels: float, steps: float, outputs: int = 0) -> dict[str, int]:
    """For layers with so many output `channels` in all, in a graph of so many `steps`. `outputs` add the metadata."""
    weights = {BYTES: 4 * params, INT8_BYTES: 1.02 * params + _CHANNEL_BYTES * (channels + 2 * outputs)}
    notes = outputs and _HEADER_BYTES + _NAME_BYTES * outputs
    return {cost: math.ceil(weights[cost] + _STEP_BYTES[cost] * steps + notes) for cost in FILE_COSTS}


def with_file_costs(costs: Mapping[str, Any], outputs: int = 0) -> dict[str, Any]:
    """For a network of which only the `costs` are known. It is taken to be as deep and thin as a MobileNet."""
    root = math.sqrt(costs["params"])
    return {**costs, **file_costs(costs["params"], 10 * root, 10 + root / 4, outputs)}
