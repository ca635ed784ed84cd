"""Make a wired network as wide as a parameter limit allows."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from nago.architecture import Architecture
from nago.architecture.frame import Frame
from nago.architecture.layers import plan_node
from nago.architecture.nodes import JUNCTION, MAX_WIDTH, STEM, Node
from nago.errors import ConfigError

FULL_HEAD = 1280


def head_width(max_params: int, classes: int) -> int:
    """1280 from 2 M parameters on, and in proportion below. The classifier gets at most a quarter of the limit."""
    # In a tiny network a larger share, since dropout on a handful of features would keep it from learning.
    share = max(FULL_HEAD * max_params // 2_000_000, min(32, max_params // 200))
    return max(4, min(FULL_HEAD, share, max_params // (4 * classes)))


@dataclass(frozen=True)
class Skeleton:
    """An architecture that still lacks its widths."""

    frame: Frame
    output: int
    aux_input: int
    nodes: Sequence[Node]

    @classmethod
    def of(cls, arch: Architecture) -> Self:
        return cls(arch.frame, arch.output, arch.aux_input, arch.nodes)

    def _measure(self, widths: Sequence[int]) -> tuple[dict[int, int], int]:
        """Each node's width, and the parameters of them all, if the stages had `widths`."""
        found = {STEM: widths[0]}
        stages = {STEM: 0}
        params = 0
        taps = self.frame.taps
        for node in self.nodes:
            sources = tuple([(found[id], node.stage - stages[id]) for id in node.inputs])
            plan = plan_node(node, widths[node.stage], sources, self.frame.downsample, taps)
            found[node.id] = plan.width
            stages[node.id] = node.stage
            params += plan.params
        return found, params

    def params(self, widths: Sequence[int]) -> int:
        found, params = self._measure(widths)
        return params + self.frame.params(widths[0], found[self.output])

    def widest(self, ratios: Sequence[float], limit: int, step: int = 1) -> tuple[int, ...]:
        """Multiples of `step` near `ratios` whose parameters come as near `limit` as they can from below."""
        shares = [ratio / max(ratios) for ratio in ratios]

        def scaled(top: int) -> list[int]:
            return [step * max(1, round(top * share)) for share in shares]

        # Parameters grow about as the square of the width, which gives a far better guess than the middle does.
        low = 1
        high = MAX_WIDTH // step + 1
        guess = 64
        while high - low > 1:
            found = self.params(scaled(guess))
            if found <= limit:
                low = guess
            else:
                high = guess
            guess = min(high - 1, max(low + 1, int(guess * math.sqrt(limit / found))))

        widths = scaled(low)
        if low == 1 and (smallest := self.params(widths)) > limit:
            raise ConfigError(
                f"{sum(node.op != JUNCTION for node in self.nodes):,} operations and {self.frame.classes:,} "
                f"classes need at least {smallest:,} parameters, but max_params is {limit:,}. "
                "Raise max_params or use smaller graphs."
            )
        for stage in sorted(range(len(widths)), key=lambda stage: widths[stage] / shares[stage]):
            # Stages with one ratio grow together, since unequal widths would need projections between them.
            wider = [width + step * (ratios[other] == ratios[stage]) for other, width in enumerate(widths)]
            if wider[stage] <= min(MAX_WIDTH, scaled(low)[stage] + step) and self.params(wider) <= limit:
                widths = wider
        return tuple(widths)

    def architecture(self, widths: tuple[int, ...], origin: Mapping[str, Any]) -> Architecture:
        found, _ = self._measure(widths)
        nodes = (node if node.width == found[node.id] else replace(node, width=found[node.id]) for node in self.nodes)
        frame = replace(self.frame, head_width=self.frame.features(found[self.output]))
        return Architecture(
            **vars(frame),
            widths=widths,
            output=self.output,
            aux_input=self.aux_input,
            nodes=tuple(nodes),
            origin=origin,
        )
