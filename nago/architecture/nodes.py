"""The vocabulary of an architecture, and the limits on its size."""

from dataclasses import dataclass

STEM = 0
"""The id by which nodes refer to the stem's output."""

JUNCTION = "junction"
MERGES = ("sum", "concat", "attention")
MEAN = "mean"
PAPER_DOWNSAMPLES = ("pool", "conv")
WIDENING_DOWNSAMPLES = ("max", "blur", "stride")
"""These bring a map to the next stage's width by a 3x3 convolution, where the paper's leave that to the next node."""
DOWNSAMPLES = PAPER_DOWNSAMPLES + WIDENING_DOWNSAMPLES
STEMS = ("paper", "conv", "whiten", "whiten1x1")
HEADS = ("wide", "average", "max", "both")
ACTIVATIONS = ("relu", "silu")
KERNEL_SIZE = 9
"""The default length of a 3x3 convolution on signals, which keeps its number of weights."""

MAX_NODES = 20_000
MAX_EDGES = 200_000
MAX_STAGES = 12
MAX_STEM_HALVINGS = 6
MAX_WIDTH = 16_384
MAX_PARAMS = 2_000_000_000
MAX_KERNEL_SIZE = 1_023
MAX_DILATION = 1_024
MAX_CHANNELS = 1_024
MAX_CLASSES = 1_000_000


@dataclass(frozen=True)
class Node:
    """Merge `inputs`, then apply `op`.

    An operation has its stage's width. A junction, whose `op` is "junction", only merges: it is the entry or exit
    of a block, a cell or the network, and is as wide as its merge. `cell` and `block` are None for a junction that
    lies outside any. `merge` has no effect on a single input. A `residual` operation adds its merged inputs to its
    result.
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
    residual: bool = False
