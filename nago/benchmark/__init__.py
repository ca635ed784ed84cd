"""Time training on the user's device."""

from nago.benchmark.suite import bench

__all__ = ["bench"]
