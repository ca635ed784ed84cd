"""Run nodes that do not depend on each other on several CUDA streams.

Only the forward pass needs this care. Autograd runs each backward step on the stream of its forward step, and adds
the waits between those itself.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Mark:
    """Where a result is made: its lane, the number of nodes that must run one after another for it, and its event."""

    lane: int
    depth: int
    event: Any


class Lanes:
    """The schedule of one forward pass. Lane 0 is the current stream, and the others are `streams`.

    Without streams the schedule is the same, but all lanes run in turn on the current one.
    """

    def __init__(self, count: int, streams: Sequence[Any] = ()) -> None:
        self._streams = [torch.cuda.current_stream(), *streams] if streams else []
        self._depths = [0] * count
        self.current = 0

    def mark(self) -> Mark:
        """Of all that has been launched in the current lane."""
        event = self._streams[self.current].record_event() if self._streams else None
        return Mark(self.current, self._depths[self.current], event)

    def wait_for(self, mark: Mark) -> None:
        if self._streams and mark.lane != self.current:
            self._streams[self.current].wait_event(mark.event)

    def uses(self, tensors: Iterable[Tensor | None]) -> None:
        """Keep the allocator from handing out the memory of `tensors` while the current lane may still read it."""
        for tensor in tensors if self._streams else ():
            if tensor is not None:
                tensor.record_stream(self._streams[self.current])

    @contextlib.contextmanager
    def after(self, marks: Sequence[Mark]) -> Iterator[None]:
        """Switch to the lane in which a node with these inputs can start first. An input's own lane needs no wait."""
        ready = max(marks, key=lambda mark: mark.depth)
        starts = [max(depth, ready.depth) for depth in self._depths]
        lane = min(range(len(starts)), key=lambda lane: (starts[lane], lane != ready.lane, -self._depths[lane]))
        self._depths[lane] = starts[lane] + 1
        self.current = lane
        try:
            with torch.cuda.stream(self._streams[lane]) if self._streams else contextlib.nullcontext():
                yield
        finally:
            self.current = 0
