"""Make a wired network as wide as a parameter limit allows."""

import math
from collections.abc import Callable, Sequence

from nago.architecture.layers import merged_width, plan_node
from nago.architecture.nodes import JUNCTION, MAX_WIDTH, STEM, Node

FULL_HEAD = 1280


def head_width(max_params: int, classes: int) -> int:
    """1280 from 2 M parameters on, and in proportion below. The classifier gets at most a quarter of the limit."""
    # In a tiny network a larger share, since dropout on a handful of features would keep it from learning.
    share = max(FULL_HEAD * max_params // 2_000_000, min(32, max_params // 200))
    return max(4, min(FULL_HEAD, share, max_params // (4 * classes)))


def measure(nodes: Sequence[Node], widths: Sequence[int], downsample: str) -> tuple[dict[int, int], int]:
    """Each node's width, and the parameters of them all, if the stages had `widths`."""
    found, stages, params = {STEM: widths[0]}, {STEM: 0}, 0
    for node in nodes:
        sources = tuple([(found[id], node.stage - stages[id]) for id in node.inputs])
        width = merged_width(node.merge, [w for w, _ in sources]) if node.op == JUNCTION else widths[node.stage]
        found[node.id], stages[node.id] = width, node.stage
        params += plan_node(node.op, node.separable, node.merge, width, sources, downsample).params
    return found, params


def widest(ratios: Sequence[float], count: Callable[[Sequence[int]], int], limit: int) -> tuple[int, ...]:
    """Stage widths near `ratios` whose `count` is as near `limit` as they can get from below. Width 1 must fit."""
    shares = [ratio / max(ratios) for ratio in ratios]

    def scaled(top: int) -> list[int]:
        return [max(1, round(top * share)) for share in shares]

    # Parameters grow about as the square of the width, which gives a far better guess than the middle does.
    low, high, guess = 1, MAX_WIDTH + 1, 64
    while high - low > 1:
        found = count(scaled(guess))
        low, high = (guess, high) if found <= limit else (low, guess)
        guess = min(high - 1, max(low + 1, int(guess * math.sqrt(limit / found))))

    widths = scaled(low)
    for stage in sorted(range(len(widths)), key=lambda stage: widths[stage] / shares[stage]):
        # Stages with one ratio grow together, since unequal widths would need projections between them.
        wider = [width + (ratios[other] == ratios[stage]) for other, width in enumerate(widths)]
        if wider[stage] <= min(MAX_WIDTH, scaled(low)[stage] + 1) and count(wider) <= limit:
            widths = wider
    return tuple(widths)
