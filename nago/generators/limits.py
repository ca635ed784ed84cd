"""Narrow a network until it keeps limits on its counted costs."""

import bisect
import functools
from collections.abc import Mapping
from dataclasses import replace

from nago import sizes, values
from nago.architecture import COSTS, Architecture, count_costs
from nago.errors import ConfigError
from nago.generators.widths import Skeleton

LimitsLike = str | Mapping[str, float] | tuple[tuple[str, float], ...] | None
WANTED_SHARE = 0.85
"""Until a network uses this much of a limit, its stages may leave their proportions."""
_NARROWEST_HEAD = 4


def checked_limits(*given: LimitsLike) -> tuple[tuple[str, float], ...]:
    """The limits of all that are `given`, the later on top, in the order of COSTS."""
    limits: dict[str, float] = {}
    for one in given:
        named = values.keywords("counted cost", values.pairs("limits", one or {}), COSTS)
        limits |= {cost: values.positive(f"The limit on {cost}", limit) for cost, limit in named.items()}
    return tuple((cost, limits[cost]) for cost in COSTS if cost in limits)


def fit_to_limits(arch: Architecture, limits: Mapping[str, float], step: int = 1) -> Architecture:
    """`arch` if it keeps the limits, and else the widest narrower form that does. Widths stay multiples of `step`."""
    if not limits or _share(arch, limits) <= 1:
        return arch
    skeleton = Skeleton.of(arch)
    widest = max(arch.widths)

    def narrowed(widths: tuple[int, ...]) -> Architecture:
        # The wide head follows the parameters, as it does when a generator is given fewer.
        head = round(arch.head_width * (max(widths) / widest) ** 2 / step) * step
        head = min(arch.head_width, max(head, max(widths), _NARROWEST_HEAD))
        return replace(skeleton, frame=replace(arch.frame, head_width=head)).architecture(widths, arch.origin)

    @functools.cache
    def share(widths: tuple[int, ...]) -> float:
        return _share(narrowed(widths), limits)

    def scaled(top: int) -> tuple[int, ...]:
        return tuple(step * max(1, round(width * top / widest / step)) for width in arch.widths)

    if share(scaled(step)) > 1:
        raise _impossible(narrowed(scaled(step)), limits)
    tops = range(step, widest + 1, step)
    widths = scaled(tops[bisect.bisect_right(tops, 1.0, key=lambda top: share(scaled(top))) - 1])
    while True:
        before = widths
        for stage in sorted(range(len(widths)), key=lambda stage: widths[stage] / arch.widths[stage]):
            # Stages of one width grow together, since unequal widths would need projections between them.
            grows = [full == arch.widths[stage] for full in arch.widths]
            wider = tuple(width + step * grown for width, grown in zip(widths, grows, strict=True))
            if wider[stage] <= arch.widths[stage] and share(wider) <= 1:
                widths = wider
        if widths == before or share(widths) >= WANTED_SHARE:
            return narrowed(widths)


def _share(arch: Architecture, limits: Mapping[str, float]) -> float:
    """How much of the binding limit the network uses."""
    costs = count_costs(arch)
    return float(max(getattr(costs, cost) / limit for cost, limit in limits.items()))


def _impossible(narrowest: Architecture, limits: Mapping[str, float]) -> ConfigError:
    costs = vars(count_costs(narrowest))
    cost = max(limits, key=lambda name: costs[name] / limits[name])
    operations = len(narrowest.operations)
    return ConfigError(
        f"At their narrowest, {operations:,} operations have {cost} {costs[cost]:.4g}, which is over the limit of "
        f"{limits[cost]:.4g}. Raise the limit, or use smaller graphs or a smaller --image-size than "
        f"{sizes.flag(narrowest.image_size)}."
    )
