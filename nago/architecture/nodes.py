"""The vocabulary of an architecture, and the limits on its size."""

from dataclasses import dataclass

STEM = 0
"""The id by which nodes refer to the stem's output."""

JUNCTION = "junction"
MERGES = ("sum", "concat", "attention")
MEAN = "mean"
DOWNSAMPLES = ("pool", "conv")

MAX_NODES = 20_000
MAX_EDGES = 200_000
MAX_STAGES = 12
MAX_WIDTH = 16_384
MAX_PARAMS = 2_000_000_000
MAX_IMAGE_SIZE = 4_096
MAX_CHANNELS = 1_024
MAX_CLASSES = 1_000_000


@dataclass(frozen=True)
class Node:
    """Merge `inputs`, then apply `op`.

    An operation has its stage's width. A junction, whose `op` is "junction", only merges: it is the entry or exit
    of a block, a cell or the network, and is as wide as its merge. `cell` and `block` are None for a junction that
    lies outside any. `merge` has no effect on a single input.
    """

    id: int
    op: str
    inputs: tuple[int, ...]
    width: int
    stage: int
    cell: int | None = None
    block: int | None = None
    merge: str = "sum"
    separable: bool = False
