"""Moves: edits that are large enough to measure, each followed by the widths that use the limits on cost again."""

import bisect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from nago.architecture import Architecture, count_costs
from nago.architecture.nodes import MAX_WIDTH
from nago.errors import ConfigError
from nago.refinement.edits import Draft, Edit, width_step

SHARES = {"op": 3, "delete": 3, "width": 3, "insert": 1, "add": 2, "remove": 1, "merge": 1}
"""How often each kind of edit is drawn."""
NODES_PER_EDIT = 24
"""A move has an edit for every so many nodes, since one edit of a large network is lost in the noise."""
_SCALES = np.geomspace(0.25, 2, 128).tolist()


def random_edit(draft: Draft, ops: Sequence[str], rng: np.random.Generator) -> Edit:
    ids = list(draft.nodes)
    weights = np.array(list(SHARES.values()))
    while True:
        kind = list(SHARES)[rng.choice(len(SHARES), p=weights / weights.sum())]
        options = draft.width_edits() if kind == "width" else draft.edits_at(ids[rng.integers(len(ids))], kind, ops)
        if options:
            return options[int(rng.integers(len(options)))]


def random_move(draft: Draft, ops: Sequence[str], rng: np.random.Generator) -> list[Edit]:
    """A random edit, and in a large network more of its like in the same stage. They are applied to `draft`."""
    move = [first := random_edit(draft, ops, rng)]
    if first.kind == "width":
        draft.apply(first)
        return move
    wanted = len(draft.nodes) // NODES_PER_EDIT
    stage = draft.nodes[first.node].stage
    others = [id for id, node in draft.nodes.items() if node.stage == stage and id != first.node]
    draft.apply(first)
    for id in rng.permutation(others).tolist():
        if len(move) >= wanted:
            break
        options = draft.edits_at(id, first.kind, ops)
        if alike := [edit for edit in options if isinstance(edit.value, int) or edit.value == first.value]:
            move.append(alike[int(rng.integers(len(alike)))])
            draft.apply(move[-1])
    return move


@dataclass(frozen=True)
class Move:
    """What sets a child apart from its parent: edits of nodes, or else a factor for the width of each stage."""

    edits: tuple[Edit, ...]
    factors: tuple[float, ...] = ()

    @property
    def kind(self) -> str:
        return self.edits[0].kind if self.edits else "width"

    def after(self, edits: Sequence[Edit], widths: Sequence[int]) -> list[Edit]:
        """The `edits` that made a network of these `widths`, and then this move."""
        wider = (min(MAX_WIDTH, max(1, round(width * by))) for width, by in zip(widths, self.factors, strict=False))
        return [*edits, *self.edits, *(Edit("width", stage, width) for stage, width in enumerate(wider))]


def fitted(base: Architecture, edits: Sequence[Edit], limits: Mapping[str, float]) -> list[Edit] | None:
    """`edits`, with all stages scaled as far as the `limits` on counted costs allow. Edits of widths come last.

    None if an edit is not possible, or if no widths keep the limits.
    """
    try:
        draft = Draft(base, edits)
    except ConfigError:
        return None
    skeleton = draft.skeleton
    step = width_step(base)

    def scaled(scale: float) -> tuple[int, ...]:
        return tuple(min(MAX_WIDTH, step * max(1, round(width * scale / step))) for width in draft.widths)

    def is_over(widths: tuple[int, ...]) -> bool:
        try:
            costs = count_costs(skeleton.architecture(widths, {}))
        except ConfigError:  # Past the limits on any network's size.
            return True
        return any(getattr(costs, name) > limit for name, limit in limits.items())

    count = bisect.bisect_left(_SCALES, True, key=lambda scale: is_over(scaled(scale)))
    if not count:
        return None
    widths = scaled(_SCALES[count - 1])
    for stage in reversed(range(len(widths))):  # Rounding leaves room, and a late stage's step costs the fewest FLOPs.
        wider = tuple(width + step * (width == widths[stage]) for width in widths)
        widths = widths if is_over(wider) else wider
    changed = [Edit("width", stage, width) for stage, width in enumerate(widths) if width != base.widths[stage]]
    return [edit for edit in edits if edit.kind != "width"] + changed
