"""Compare what two ways of running a step do to a model."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Self

import torch
from torch import Tensor

from nago.train.device import seed_torch
from nago.train.step import Step

Effect = Mapping[str, Tensor]
LEAST_TOLERANCE = 0.05
"""As a share of an update's length."""
_RATE = 0.02


class Unsound(Exception):
    """A faster way to run the step has failed, or has given another result."""


class Effects:
    """Runs steps from one state, at one rate and with one seed, and gives what each changes. The state comes back."""

    def __init__(self, step: Step) -> None:
        self._step = step
        self._start = step.state()
        # At float16's first loss scale the gradients overflow, and a step that is skipped would prove nothing.
        self._checked = self._start | {
            "scaler": {name: torch.ones_like(x) for name, x in self._start["scaler"].items()}
        }

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._step.restore(self._start)

    def __call__(self, run: Callable[[], None]) -> Effect:
        """Weights stand apart from running statistics, which move far more and would hide them."""
        step = self._step
        step.restore(self._checked)
        step.set_rate(_RATE)
        seed_torch(step.totals.device, 0)
        run()
        state, weights = step.state(), dict(step.model.named_parameters(remove_duplicate=False))
        changes = defaultdict(list)
        for group in "model", "momentum":
            for name, x in state[group].items():
                if x.is_floating_point():
                    kind = group if group != "model" else "weights" if name in weights else "statistics"
                    changes[kind].append((x - self._start[group][name]).flatten())
        loss = step.totals[:1].to("cpu", copy=True)
        return {kind: torch.cat(parts) for kind, parts in changes.items()} | {"loss": loss}


def differing(found: Effect, expected: Effect, disturbed: Effect, most: float) -> str:
    """The kinds in which `found` lies more than three times as far from `expected` as `disturbed` does.

    That limit stays between LEAST_TOLERANCE and `most` of the expected change's length.
    """
    kinds = []
    for kind, change in expected.items():
        length = change.norm()
        limit = (3 * (disturbed[kind] - change).norm()).clamp(LEAST_TOLERANCE * length, most * length)
        if not (found[kind] - change).norm() <= limit:
            kinds.append(kind)
    return ", ".join(kinds)
