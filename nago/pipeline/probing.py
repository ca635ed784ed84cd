"""The cheapest evidence of `auto`: which pretrained networks suit the data, by linear probes."""

import functools
import importlib.util
import logging
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch

from nago.architecture.limits import LATENCY, breach, with_file_costs
from nago.architecture.trunk import WHOLE, Trunk, Weights
from nago.core import sizes
from nago.core.errors import ConfigError
from nago.data.dataset import Dataset
from nago.models import weights as hub
from nago.models.trunk import create_trunk, measured_trunk
from nago.pipeline.conditions import Conditions
from nago.search_spaces.on_trunk import Option
from nago.study import trunks

SMALL_NETWORKS = tuple(trunks.DEFAULT_TRUNKS[place] for place in (1, 2, 3))
"""In the order in which they are probed, for as long as there is time."""
TINY_NETWORK, _TINY_FLOPS = trunks.DEFAULT_TRUNKS[0], 1.5e7
"""It takes part only below so many FLOPs. Above, its large images win probes, and it then tunes poorly."""
LARGE_NETWORK = trunks.DEFAULT_TRUNKS[-1]
_LARGE_SIDES = (224, 168, 112, 84)
_USUAL_LARGE_SIDE = 112
"""A larger side must fit into half of the time."""
_LARGE_PIXEL_FLOPS = 230_000
_SMALLEST_SIDE = 16
_CUTS = 4
_CLEARLY_BETTER = 0.65
"""The share of a small trunk's unexplained variance that the large network may leave. Tuning gains about the rest."""
log = logging.getLogger(__name__)


def suits_pretrained(data: Dataset) -> bool:
    """Signals, tiny images and those of other channels have little in common with photographs."""
    return data.train.channels in (1, 3) and min(sizes.sides(data.image_size)) >= _SMALLEST_SIDE


def why_not(data: Dataset) -> str | None:
    """Why no pretrained network can take part, although one would suit the data."""
    if data.name.lower().startswith("imagenet") or all(re.fullmatch(r"n\d{8}", name) for name in data.class_names):
        return "they have learnt from ImageNet itself"
    return None if importlib.util.find_spec("timm") else "they need NAGO's extra 'pretrained'"


@dataclass
class Probed:
    """The best `trunks`, a `large` network that did better still, and the weights that are `missing`."""

    trunks: list[Option] = field(default_factory=list)
    large: Trunk | None = None
    missing: list[str] = field(default_factory=list)

    def note(self) -> str | None:
        if not self.missing:
            return None
        outcome = "It went on without them." if self.trunks or self.large else "So it went on from scratch."
        return (
            f"The pretrained weights of {', '.join(self.missing)} could not be downloaded. {outcome} For the next "
            f"time, run on a machine with a network, for each: hf download NAME {hub.CONFIG} {hub.TENSORS}."
        )

    def to_dict(self) -> dict[str, Any]:
        options = [one._asdict() | {"trunk": one.trunk.to_dict()} for one in self.trunks]
        return {"trunks": options, "large": self.large and self.large.to_dict(), "missing": self.missing}

    @classmethod
    def of(cls, record: dict[str, Any]) -> Self:
        options = [Option(**{**one, "trunk": Trunk.of(one["trunk"])}) for one in record["trunks"]]
        return cls(options, record["large"] and Trunk.of(record["large"]), record["missing"])


def fitting(conditions: Conditions, fill: bool) -> trunks.Candidates:
    """What finds the size at which a cut keeps the limits."""

    @functools.cache
    def latency(trunk: Trunk) -> float:
        assert conditions.timer
        module: Any = create_trunk(trunk, is_pretrained=False)
        module.input_shape = trunk.input_shape
        return conditions.timer.of_model(module)

    timed = latency if LATENCY in conditions.limits else None
    return trunks.Candidates(conditions.info, conditions.limits, conditions.image_size, fill=fill, latency=timed)


class Prober:
    """Probes on `data`, whose training split holds none of the heats' validation inputs."""

    def __init__(self, conditions: Conditions, data: Dataset, device: torch.device) -> None:
        self._conditions = conditions
        self._data = data
        self._device = device
        self.found = Probed()

    def _fetched(self, weights: Weights) -> Weights | None:
        """Once the hub has failed, only those that are on the disk."""
        try:
            if not self.found.missing or hub.is_on_disk(weights):
                return hub.fetched(weights)
        except hub.NotDownloaded:
            log.debug("%s cannot be downloaded.", weights.name, exc_info=True)
        self.found.missing.append(weights.name)
        return None

    def _candidates(self, name: str) -> Iterator[tuple[int, Trunk]]:
        level = self._conditions.tuned_flops
        if not (weights := self._fetched(hub.described(name))):
            return
        try:
            yield from fitting(self._conditions, fill=False).by_level([weights], [level])[level]
        except ConfigError as error:
            log.debug("%s", error)

    def small_networks(self, seconds: float, is_late: Callable[[], bool]) -> None:
        conditions = self._conditions
        level = conditions.tuned_flops
        each = seconds / (3 * _CUTS * len(SMALL_NETWORKS))
        rows = trunks.probed_rows(self._data.train, each / (conditions.tuning_seconds(level) / 4), conditions.seed)
        scored: list[tuple[float, int, Trunk]] = []
        for name in [SMALL_NETWORKS[0], *[TINY_NETWORK] * (level < _TINY_FLOPS), *SMALL_NETWORKS[1:]]:
            if scored and is_late():
                break
            for resolution, trunk in self._candidates(name):
                scored.append((trunks.probe(trunk, self._data, rows, self._device), resolution, trunk))
        self.found.trunks = trunks.best_probed(scored, level, trunks.SHORTLIST)

    def _large_within(
        self, weights: Weights, seconds: Callable[[bool], float], inputs: int, most: float = math.inf
    ) -> Trunk | None:
        """The largest that keeps the limits, or else the largest teacher, that can see the `inputs` in time."""
        conditions = self._conditions
        counted = {cost: limit for cost, limit in conditions.limits.items() if cost != LATENCY}
        teacher = None
        for side in _LARGE_SIDES:
            flops = _LARGE_PIXEL_FLOPS * side**2
            needed = inputs * conditions.scoring_seconds(flops) * (2 if side > _USUAL_LARGE_SIDE else 1)
            may_fit = flops / 2 < counted.get("flops", math.inf)
            if side > most or needed > seconds(may_fit) or (teacher and not may_fit):
                continue
            trunk = self._large_at(weights, side)
            if conditions.image_size in (None, trunk.image_size) and not breach(with_file_costs(vars(trunk)), counted):
                return trunk
            teacher = teacher or (trunk if needed <= seconds(False) else None)
        return teacher

    def _large_at(self, weights: Weights, side: int) -> Trunk:
        return measured_trunk(weights, WHOLE, sizes.input_shape(self._conditions.info.channels, side))

    def large_network(self, seconds: Callable[[bool], float], inputs: int, unlabelled: int) -> None:
        """`seconds` gives the time there is for it, by whether it keeps the limits.

        Without `unlabelled` inputs, its probe on a few inputs must be clearly better than the best trunk's.
        """
        described = hub.described(LARGE_NETWORK)
        large = self._large_within(described, seconds, inputs + unlabelled)
        if unlabelled and (not large or min(sizes.sides(large.image_size)) < _USUAL_LARGE_SIDE):
            large = self._large_within(described, seconds, inputs, _USUAL_LARGE_SIDE)  # It labels only some of them.
        if not large or not (weights := self._fetched(described)):
            return
        large = replace(large, weights=weights)
        if not unlabelled and self.found.trunks:
            rows = trunks.probed_rows(self._data.train, 0, self._conditions.seed)
            own, small = (
                trunks.probe(one, self._data, rows, self._device) for one in (large, self.found.trunks[0].trunk)
            )
            log.debug("%s: probe %.3f, against %.3f", large.label, own, small)
            if 1 - own > _CLEARLY_BETTER * (1 - small):
                return
        self.found.large = large
