"""Store a run within an epoch, when Slurm warns that a job will end or the process is told to end."""

import contextlib
import json
import signal
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from nago.train.process_group import ProcessGroup

_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1", "SIGUSR2") if hasattr(signal, name)]
_AGREE_EVERY = 16
"""Ranks must store at one step. Agreeing on that makes them wait for each other, so they do it this seldom."""


@dataclass
class Pause:
    """`heard` has the signals that have come since the last checkpoint. `save` stores one."""

    save: Callable[[dict[str, Any]], None]
    heard: set[int] = field(default_factory=set)

    def is_asked(self, step: int, group: ProcessGroup) -> bool:
        if group.size > 1:
            if step % _AGREE_EVERY:
                return False
            agreed = set().union(*group.gathered(set(self.heard)))
            self.heard |= agreed
            return bool(agreed)
        return bool(self.heard)

    def store(self, checkpoint: dict[str, Any]) -> None:
        """After a warning, training goes on. After SIGTERM, the process ends here."""
        self.save(checkpoint)
        self.end_if_told()
        self.heard.difference_update(number for number in _SIGNALS if number != signal.SIGTERM)

    def end_if_told(self) -> None:
        if signal.SIGTERM in self.heard:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)


@contextlib.contextmanager
def listening(save: Callable[[dict[str, Any]], None], is_stored: bool) -> Iterator[Pause | None]:
    """Hear those of the signals that the program does not handle itself. Only the main thread can."""
    if not is_stored:
        yield None
        return
    pause = Pause(save)
    is_main = threading.current_thread() is threading.main_thread()
    free = {signal.SIG_DFL, signal.SIG_IGN}
    earlier = {number: signal.getsignal(number) for number in _SIGNALS if is_main and signal.getsignal(number) in free}
    if earlier.get(signal.SIGTERM) == signal.SIG_IGN:
        del earlier[signal.SIGTERM]
    for number in earlier:
        signal.signal(number, lambda number, _: pause.heard.add(number))
    try:
        yield pause
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
        pause.end_if_told()


@dataclass(frozen=True)
class Streams:
    """The random streams that one rank draws from within an epoch."""

    augmenting: torch.Generator
    mixing: np.random.Generator

    @property
    def _dropout(self) -> list[torch.Generator]:
        device = self.augmenting.device
        on_gpu = [torch.cuda.default_generators[device.index or 0]] if device.type == "cuda" else []
        return [torch.default_generator, *on_gpu]

    def state(self) -> dict[str, Any]:
        return {
            "torch": [generator.get_state() for generator in (self.augmenting, *self._dropout)],
            "mixing": json.dumps(self.mixing.bit_generator.state),
        }

    def restore(self, states: list[dict[str, Any]], group: ProcessGroup) -> None:
        """`states` has one for each rank. With other ranks or another kind of device, the streams stay as they are."""
        generators = [self.augmenting, *self._dropout]
        if len(states) == group.size and len(states[0]["torch"]) == len(generators):
            for generator, state in zip(generators, states[group.rank]["torch"], strict=True):
                generator.set_state(state)
            self.mixing.bit_generator.state = json.loads(states[group.rank]["mixing"])
