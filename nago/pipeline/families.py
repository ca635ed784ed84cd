"""The contestants of `auto`. Each is one kind of model, and gives its candidates for the data, limits and time."""

import contextlib
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar, TypeVar

from nago.architecture.limits import COUNTED, LATENCY, file_costs
from nago.architecture.network import Architecture
from nago.architecture.plan import MAX_PARAMS
from nago.architecture.trunk import Trunk
from nago.core import seeds, sizes
from nago.core.errors import ConfigError
from nago.core.registry import Registry, subclass_fault
from nago.core.sizes import Size
from nago.models.baselines import INCEPTION_TIME, SPEEDRUN
from nago.models.cut import CutModel
from nago.models.trunk import features_of
from nago.pipeline.conditions import SMALL_SIDE, Conditions
from nago.pipeline.probing import fitting
from nago.search_spaces.on_trunk import Option, TrunkSpace, trunk_blueprint
from nago.search_spaces.spaces import Space
from nago.settings import GeneratorSettings, SpaceSettings
from nago.study.contenders import BASELINE, SCRATCH, Contender
from nago.study.request import make_space, search_options
from nago.study.trunks import cuts_of

_Class = TypeVar("_Class", bound=type)
_SIDES = (SMALL_SIDE, 48, 64, 96, 128, 160, 224)
_PARAMS_ROOM, _SMALL_GROWTH = 4, 4
_NARROWINGS, _HEAD_STEPS = 8, 8
_LOWER_COST, _NARROWER = 0.6, 2.25
_LATE_REDUCTION = 20
"""A late cut has reduced the side of the images by more than this."""


@dataclass(frozen=True)
class Candidate:
    """A `model` to try: an Architecture, or a name that `nago train` takes, with the `image_size` to train it at.

    One that `is_reference` is trained and shown even if it breaks the limits.
    """

    name: str
    model: Architecture | CutModel | str
    image_size: Size | None = None
    is_reference: bool = False


class Family(ABC):
    """A contestant of `auto`. A subclass needs only `candidates`.

    If it `teaches`, its candidates train in full, however long that takes, and one that is over the limits may teach
    the others.
    """

    teaches: ClassVar[bool] = False

    @abstractmethod
    def candidates(self, conditions: Conditions) -> list[Candidate]:
        """The likeliest first. Where time is short, only the first is tried."""

    def search(self, conditions: Conditions, leader: Contender) -> dict[str, Any] | None:
        """The settings of `nago.search` that look for a better one than its `leader`. None if it has no such search."""
        return None


def _counted(conditions: Conditions) -> dict[str, float]:
    return {cost: limit for cost, limit in conditions.limits.items() if cost in COUNTED}


def _first_sample(space: Space, place: int, seed: int) -> Architecture:
    config = space.domain.complete(space.suggestions()[place], seeds.stream(seed, "candidate"))
    return space.candidate(config, seed).architecture


def _largest_size(conditions: Conditions, growth: float) -> Size:
    """That at which the baseline would take at most so many times its timed FLOPs."""
    tried = [conditions.size_at(side) for side in _SIDES]
    return max((size for size in tried if sizes.area(size) <= growth * sizes.area(tried[0])), key=sizes.area)


class HandMade(Family):
    """The baselines."""

    def candidates(self, conditions: Conditions) -> list[Candidate]:
        size = _largest_size(conditions, max(1, conditions.scratch_flops / conditions.timed.flops))
        found = [Candidate(SPEEDRUN, SPEEDRUN, size, is_reference=True)]
        return found + [Candidate(INCEPTION_TIME, INCEPTION_TIME, size)] * sizes.is_signal(size)


class FromScratch(Family):
    """The generators of `hnag-plus`, at a small size and at a larger one."""

    def _settings(self, conditions: Conditions, flops: float) -> dict[str, Any]:
        timed = conditions.timed
        return {
            "space": "hnag-plus-small" if flops < _SMALL_GROWTH * timed.flops else "hnag-plus",
            "max_params": int(min(MAX_PARAMS, _PARAMS_ROOM * conditions.growth * timed.params)),
            "limits": {**conditions.limits, "flops": flops},
        }

    def _sample(self, conditions: Conditions, size: Size) -> Iterator[Architecture]:
        """The space's best known start, narrowed until it keeps any limit on latency."""
        shape: dict[str, Any] = conditions.info.shape | {"image_size": size}
        for halvings in range(_NARROWINGS if LATENCY in conditions.limits else 1):
            flops = conditions.scratch_flops / 2**halvings
            with contextlib.suppress(ConfigError):
                options = search_options(self._settings(conditions, flops))
                space = make_space(options, shape, None, _counted(conditions) | {"flops": flops})
                arch = _first_sample(space, -1, conditions.seed)
                timer = conditions.timer
                if not timer or timer.of_architecture(arch) <= conditions.limits.get(LATENCY, math.inf):
                    yield arch
                    return

    def candidates(self, conditions: Conditions) -> list[Candidate]:
        growth = conditions.scratch_flops / conditions.timed.flops
        larger = growth * (1 if conditions.trunks else _NARROWER)  # Trunks try large images already.
        tried = dict.fromkeys(_largest_size(conditions, max(1, one)) for one in (growth / 4, larger))
        return [
            Candidate(f"a generated network for {sizes.text(size)}", arch)
            for size in tried
            for arch in self._sample(conditions, size)
        ]

    def search(self, conditions: Conditions, leader: Contender) -> dict[str, Any]:
        return self._settings(conditions, conditions.scratch_flops) | {"image_size": leader.image_size}


def _late_and_early(conditions: Conditions) -> list[Option]:
    """The best by its probe, and the best of those with the other kind of maps, since a probe underrates early cuts."""
    kinds = {
        math.prod(one.trunk.sides) * _LATE_REDUCTION**2 < sizes.area(one.trunk.image_size): one
        for one in reversed(conditions.trunks)
    }
    return [one for one in conditions.trunks if one in kinds.values()]


class OnTrunk(Family):
    """Generated stages on a pretrained trunk."""

    def _space(self, conditions: Conditions, options: list[Option]) -> TrunkSpace:
        blueprint, _ = trunk_blueprint(SpaceSettings("hnag-small"), GeneratorSettings(), _counted(conditions))
        asked = {"trunks": list(dict.fromkeys(one.trunk.weights.name for one in options))}
        return TrunkSpace(
            {TrunkSpace.key: blueprint.on(options, asked).to_dict()}, conditions.info.shape, conditions.seed
        )

    def candidates(self, conditions: Conditions) -> list[Candidate]:
        found = []
        for option in _late_and_early(conditions):
            with contextlib.suppress(ConfigError):
                arch = _first_sample(self._space(conditions, [option]), 0, conditions.seed)
                found.append(Candidate(f"generated stages on {option.trunk.label}", arch))
        return found

    def search(self, conditions: Conditions, leader: Contender) -> dict[str, Any]:
        options = sorted(conditions.trunks, key=lambda one: one.trunk.label not in leader.name)
        return {"space": self._space(conditions, options), "limits": dict(conditions.limits)}


class CutAndTuned(Family):
    """A pretrained network up to one block, with a linear head, all of it tuned."""

    def _filling(self, conditions: Conditions, trunk: Trunk, share: float) -> Iterator[Candidate]:
        """The same cut at the largest size within that `share` of the FLOPs. Its head is counted."""
        head = (features_of(trunk) + 1) * conditions.info.classes
        own = {"params": head} | file_costs(head, 2 * features_of(trunk), _HEAD_STEPS, conditions.info.classes)
        limits = {cost: limit - own.get(cost, 0) for cost, limit in conditions.limits.items()}
        [cut] = [one for one in cuts_of(trunk.weights, trunk.channels, None) if one.index == trunk.cut]
        sizing = fitting(replace(conditions, limits=limits), fill=True)
        if found := sizing.largest(cut, share * conditions.tuned_flops - 2 * head):
            yield Candidate(f"{found.label}, tuned", CutModel(found, is_frozen=False))

    def candidates(self, conditions: Conditions) -> list[Candidate]:
        """A late cut and an early one, and the better of them at a lower cost."""
        trunks = [one.trunk for one in _late_and_early(conditions)]
        tried = [(trunk, 1.0) for trunk in trunks] + [(trunk, _LOWER_COST) for trunk in trunks[:1]]
        found = itertools.chain.from_iterable(self._filling(conditions, *one) for one in tried)
        return list({one.name: one for one in found}.values())


class LargeProbe(Family):
    """A linear layer on a large pretrained network, which stays frozen."""

    teaches = True

    def candidates(self, conditions: Conditions) -> list[Candidate]:
        if not (large := conditions.large):
            return []
        return [Candidate(f"a linear probe on {large.label}", CutModel(large, is_frozen=True), is_reference=True)]


FAMILIES: Registry[type] = Registry(
    "family",
    "nago.families",
    lambda new, name: subclass_fault(new, Family),
    {"cut": CutAndTuned, BASELINE: HandMade, "trunk": OnTrunk, SCRATCH: FromScratch, "probe": LargeProbe},
)


def register_family(name: str) -> Callable[[_Class], _Class]:
    """Make a subclass of `Family` a contestant of `auto`."""
    return FAMILIES.register(name)


def families() -> dict[str, Family]:
    return {name: FAMILIES.get(name)() for name in FAMILIES.names()}
