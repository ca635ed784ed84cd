"""The operations that a node may apply, built-in and plugged in. Only the plugged-in ones need torch."""

from nago.operations.table import (
    OPERATIONS,
    PAPER_OPERATIONS,
    in_fixed_order,
    operation,
    plugged_in,
    register_operation,
)

__all__ = [
    "OPERATIONS",
    "PAPER_OPERATIONS",
    "in_fixed_order",
    "operation",
    "plugged_in",
    "register_operation",
]
