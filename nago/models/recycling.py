"""Memory for the native kernels' feature maps, which a run uses again from step to step.

In malloc's heap, autograd's small records settle between the maps and split the holes that those leave, so the heap
grows to several times what is alive. Here a block only ever serves maps of one size. The one freed last is used first,
since it is still in the processor's cache.
"""

import contextlib
import math
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextvars import ContextVar

import numpy as np
import torch
from torch import Tensor

_SMALLEST = 2**15
_ARENA = 2**25
"""Blocks are cut from arrays of this many bytes, for which NumPy asks the kernel for huge pages."""
_LINE = 64


class _Blocks:
    def __init__(self) -> None:
        self._free: dict[int, list[np.ndarray]] = defaultdict(list)
        self._rest = np.empty(0, np.uint8)

    def _cut(self, size: int) -> np.ndarray:
        room = size + 5 * _LINE  # The gap keeps like places of two maps from competing for one set of the cache.
        if len(self._rest) < room:
            self._rest = np.empty(max(_ARENA, room), np.uint8)
        start = -self._rest.ctypes.data % _LINE
        block, self._rest = self._rest[start : start + size], self._rest[room:]
        return block

    def lend(self, size: int) -> np.ndarray:
        """The block comes back once nothing refers to this array."""
        free = self._free[size]
        block = free.pop() if free else self._cut(size)
        lent = block[:]
        weakref.finalize(lent, free.append, block)
        return lent


_blocks: ContextVar[_Blocks | None] = ContextVar("blocks", default=None)


@contextlib.contextmanager
def recycling() -> Iterator[None]:
    """Within this, `empty_map` keeps freed memory. Tensors may outlive it."""
    token = _blocks.set(_Blocks())
    try:
        yield
    finally:
        _blocks.reset(token)


def empty_map(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """A channels-last tensor on the CPU."""
    size = math.prod(shape) * dtype.itemsize
    if size < _SMALLEST or not (blocks := _blocks.get()):
        return torch.empty(shape, dtype=dtype, device="cpu", memory_format=torch.channels_last)
    _, channels, height, width = shape
    strides = height * width * channels, 1, width * channels, channels
    # Not a view, and the only owner of its storage, so that autograd adds gradients to it in place.
    return torch.frombuffer(blocks.lend(size), dtype=dtype).as_strided_(shape, strides)
