"""Choose the trunks, cuts and sizes to search on: those that fit the limits, ranked by linear probes.

A probe underrates an early cut, which trained stages lift the most. So it only rules out, and the best of each network
and of each resolution stay for the trials to judge.
"""

import bisect
import functools
import itertools
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from sklearn.linear_model import RidgeCV
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

from nago.architecture.limits import LATENCY, Limits, breach, with_file_costs
from nago.architecture.trunk import Trunk, Weights
from nago.core import seeds, sizes, values
from nago.core.errors import ConfigError
from nago.core.sizes import Size
from nago.data.batches import Batches
from nago.data.dataset import DataInfo, Dataset
from nago.data.split import Split
from nago.generators.graphs import Range
from nago.models import weights as hub
from nago.models.trunk import create_trunk, maps_at, measured_trunk, pooled, whole_network
from nago.search_spaces.on_trunk import Option, TrunkRanges, TrunkSpace, trunk_blueprint
from nago.search_spaces.spaces import Space
from nago.settings import SearchOptions
from nago.train.device import pick_device, prepared
from nago.train.spec import DataSpec

AUTO = "auto"
DEFAULT_TRUNKS = (
    "timm/mobilenetv3_small_050.lamb_in1k",
    "timm/mobilenetv3_small_100.lamb_in1k",
    "timm/mobilenetv3_large_100.ra_in1k",
    "timm/efficientnet_b0.ra_in1k",
    "timm/vit_small_patch14_dinov2.lvd142m",
)
"""All are under Apache 2.0. The first four learnt from ImageNet-1k, and the last from LVD-142M."""
SIDES = range(32, 225, 16)
LEAST_FLOPS, MOST_FLOPS = 6e6, 4e9
"""The ends of the costs that are tried, where no limit sets one."""
SHORTLIST, MOST_LEVELS, LEVELS_WITHOUT_LIMIT = 6, 8, 3
_SHARES = {8: 0.5, 16: 0.75, 32: 0.85}
"""Of a limit, what a trunk may take, by how far it has reduced the images. An early cut leaves more to its stages."""
_FULL_SHARE = 0.998
_ROUGH = 1.02
"""A size is measured if its FLOPs by the pixel are at most this many times those allowed."""
_MOST_CUTS, _LEAST_MAP_SIDE, _REFERENCE_SIDE = 4, 3, 128
_MOST_BYTES = 2**31
"""Arrays are resized in memory, so they are not tried at sizes that would take more than this."""
_PROBE_FLOPS, _FEWEST_PROBED, _MOST_PROBED, _FEWEST_A_CLASS = 4e10, 250, 1_500, 10
_PENALTIES = (30, 100, 300, 1_000, 3_000, 10_000)
log = logging.getLogger(__name__)


def named_weights(names: Sequence[Any]) -> list[Weights]:
    """Nothing is downloaded yet."""
    listed = (one for name in names for one in (DEFAULT_TRUNKS if values.find(name, [AUTO]) else [name]))
    return list(dict.fromkeys(map(hub.described, listed)))


def levels_of(limit: float | None, is_for_a_front: bool) -> list[float]:
    """The FLOPs that trunks are chosen for, the largest first."""
    if limit and not is_for_a_front:
        return [limit]
    if not is_for_a_front:
        return [MOST_FLOPS / 10**level for level in range(LEVELS_WITHOUT_LIMIT)]
    most = limit or MOST_FLOPS
    count = min(MOST_LEVELS, 1 + round(math.log2(max(1, most / LEAST_FLOPS))))
    return [float(level) for level in np.geomspace(most, min(most, LEAST_FLOPS), count)]


def _within(span: Range | None, number: float) -> bool:
    return span is None or (number in span.choices if span.choices else span.low <= number <= span.high)


@dataclass(frozen=True)
class Cut:
    """It reduces an image's side by `reduction`, and takes about `pixel_flops` for each pixel."""

    weights: Weights
    index: int
    reduction: int
    pixel_flops: float
    side_step: int

    @property
    def resolution(self) -> int:
        """The key of `_SHARES` that is nearest to its reduction."""
        return min(_SHARES, key=lambda known: abs(math.log(known / self.reduction)))


@functools.lru_cache(64)
def cuts_of(weights: Weights, channels: int, wanted: Range | None) -> list[Cut]:
    """Those that are `wanted`, or else a few from the last back to an eighth of the resolution."""
    is_fixed = hub.has_fixed_size(weights)
    side = weights.config["input_size"][-1] if is_fixed else _REFERENCE_SIDE
    model = whole_network(weights, (channels, side, side), is_pretrained=False)
    step = model.feature_info[-1]["reduction"] if is_fixed else 1
    if side > (smaller := max(step, _REFERENCE_SIDE // step * step)) and step <= _REFERENCE_SIDE // 8:
        side, model = smaller, whole_network(weights, (channels, smaller, smaller), is_pretrained=False)
    image = torch.zeros(1, channels, side, side)
    with torch.no_grad():
        reductions = [round(side / found.shape[-1]) for found in maps_at(model, image, None)]
    indices = [index for index in range(len(reductions)) if _within(wanted, index)]
    if wanted is None:
        late = [index for index in indices if reductions[index] >= min(*_SHARES, max(reductions))]
        indices = late[:: -max(1, len(late) // _MOST_CUTS)]
    cuts = []
    for index in indices:
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            maps_at(model, image, [index])
        cuts.append(Cut(weights, index, reductions[index], counter.get_total_flops() / side**2, step))
    return cuts


@dataclass(frozen=True)
class Candidates:
    """The trunks that fit data with that `info`, and the `limits` on counted costs. `size` is one that the user set.

    Trunks that take no stages `fill` the limits. With `latency`, which times a trunk, they keep a limit on that too.
    """

    info: DataInfo
    limits: Mapping[str, float]
    size: Size | None
    ranges: TrunkRanges = TrunkRanges(None, None)
    fill: bool = False
    latency: Callable[[Trunk], float] | None = None

    def _sizes(self, cut: Cut) -> list[Size]:
        """In the proportions of the data, the largest first."""
        if self.size:
            return [self.size]
        height, width = sizes.sides(self.info.image_size)
        span = self.ranges.sides
        usual = range(SIDES.start, SIDES.stop, SIDES.step // (1 + self.fill))
        sides = usual if span is None else span.choices or {span.low, span.high, *range(16, int(span.high), 16)}
        found = []
        for side in sorted((side for side in sides if _within(span, side)), reverse=True):
            scale = side / math.sqrt(height * width)
            own = [max(1, round(length * scale) // cut.side_step) * cut.side_step for length in (height, width)]
            stored = self.info.train_images * self.info.channels * math.prod(own) * (4 - 3 * self.info.is_eight_bit)
            is_usual = min(own) > (_LEAST_MAP_SIDE - 1) * cut.reduction and (self.info.is_files or stored < _MOST_BYTES)
            if span or is_usual:
                found.append(sizes.of(*own))
        return list(dict.fromkeys(found))

    def largest(self, cut: Cut, flops: float) -> Trunk | None:
        """The cut at the largest size at which it leaves room for stages, within those `flops` and the limits."""
        share = max(_SHARES.values()) if self.size or self.ranges.sides else _SHARES[cut.resolution]
        most = {cost: (_FULL_SHARE if self.fill else share) * x for cost, x in {**self.limits, "flops": flops}.items()}
        slowest = most.pop(LATENCY, math.inf)

        def trunk_at(size: Size) -> Trunk:
            return measured_trunk(cut.weights, cut.index, sizes.input_shape(self.info.channels, size))

        def fits(size: Size) -> bool:
            trunk = trunk_at(size)
            is_within = not breach(with_file_costs(vars(trunk)), most)
            return is_within and (not self.latency or self.latency(trunk) <= slowest)

        tried = [size for size in self._sizes(cut) if cut.pixel_flops * sizes.area(size) <= _ROUGH * most["flops"]]
        first = next((place for place, size in enumerate(tried[:2]) if fits(size)), None)
        first = bisect.bisect(tried, False, min(2, len(tried)), key=fits) if first is None else first
        return trunk_at(tried[first]) if tried[first:] else None

    def by_level(self, named: Sequence[Weights], levels: Sequence[float]) -> dict[float, list[tuple[int, Trunk]]]:
        """Each trunk with its resolution, under the lowest level that it fits."""
        if sizes.is_signal(self.info.image_size):
            raise ConfigError("A trunk takes images, and these are signals. Leave trunk out.")
        cuts = [cut for weights in named for cut in cuts_of(weights, self.info.channels, self.ranges.cuts)]
        found: dict[float, list[tuple[int, Trunk]]] = {}
        seen = set()
        for level in reversed(levels):
            for cut in cuts:
                if (trunk := self.largest(cut, level)) and trunk not in seen:
                    seen.add(trunk)
                    found.setdefault(level, []).append((cut.resolution, trunk))
        if not found:
            cause = "leaves room for stages within the limits" if cuts else f"has a cut in {self.ranges.cuts}"
            raise ConfigError(
                f"No trunk of {values.text([one.name for one in named])} {cause}. Raise the limits, allow other cuts "
                "and sizes, or search from scratch."
            )
        return found


def probed_rows(split: Split, affordable: float, seed: int) -> Split:
    """Of many classes only some, so that each has enough images to learn from."""
    count = int(np.clip(affordable, _FEWEST_PROBED, _MOST_PROBED))
    classes = seeds.stream(seed, "probed classes").permutation(np.unique(split.strata))
    share = np.isin(split.strata, classes[: max(2, count // _FEWEST_A_CLASS)])
    chosen = split.pick(share) if share.sum() >= min(count, len(split)) / 2 else split
    return chosen.divide(min(count, len(chosen)), seed)[0]


def _features(trunk: Trunk, data: Dataset, rows: Split, device: torch.device) -> Iterator[tuple[Any, Any]]:
    model: Any = create_trunk(trunk, is_pretrained=True)
    model.to(device, memory_format=torch.channels_last)
    moments = trunk.weights.moments(trunk.channels) if data.train.is_eight_bit else data.normalisation
    for images, labels in Batches(rows, data.image_size, *moments, device).in_order(32):
        resized = F.interpolate(images, trunk.input_shape[1:], mode="bicubic", antialias=True)
        with torch.no_grad():
            found = pooled(model(resized.contiguous(memory_format=torch.channels_last)), trunk)
        yield found.double().cpu().numpy(), labels.cpu().numpy()


def probe(trunk: Trunk, data: Dataset, rows: Split, device: torch.device) -> float:
    """The R² of ridge regression from the pooled maps to the targets, each image left out in turn."""
    features, labels = map(np.concatenate, zip(*_features(trunk, data, rows, device), strict=True))
    targets = (labels[:, None] == np.unique(labels) if labels.ndim == 1 else labels).astype(float)
    x, y = ((part - part.mean(0)) / (part.std(0) + 1e-6) for part in (np.nan_to_num(features), targets))
    return float(1 + RidgeCV(_PENALTIES).fit(x, y).best_score_)


def _fetched(found: Mapping[float, list[tuple[int, Trunk]]]) -> dict[Weights, Weights]:
    """Only weights that a candidate needs. Once the hub has failed, it is not asked again."""
    needed = list(dict.fromkeys(trunk.weights for level in found.values() for _, trunk in level))
    fetched = {}
    for index, weights in enumerate(needed):
        try:
            fetched[weights] = hub.fetched(weights)
        except hub.NotDownloaded as error:
            later = (one.name for one in needed[index + 1 :] if one.name.startswith(hub.TIMM))
            raise hub.NotDownloaded(*error.repositories, *later) from error
        hub.check_file(fetched[weights])
    return fetched


def shortlist(
    found: Mapping[float, list[tuple[int, Trunk]]], data: Dataset, seed: int, device: torch.device
) -> list[Option]:
    """The best of each level. `data` are a search's, and only their training split is used."""
    fetched = _fetched(found)
    log.info("Probing %d trunks, cuts and sizes.", sum(map(len, found.values())))
    count = max(1, round(SHORTLIST / len(found)))
    options = []
    for level, candidates in found.items():
        most = max(trunk.flops for _, trunk in candidates)
        rows = probed_rows(data.train, _PROBE_FLOPS / most, seed)
        trunks = [(resolution, replace(trunk, weights=fetched[trunk.weights])) for resolution, trunk in candidates]
        scored = [(probe(trunk, data, rows, device), resolution, trunk) for resolution, trunk in trunks]
        options += best_probed(scored, level, count)
    return options


def best_probed(scored: Sequence[tuple[float, int, Trunk]], level: float, count: int) -> list[Option]:
    """From each trunk with its score and resolution. The best of each network and of each resolution stay first."""
    ranked = sorted(scored, key=lambda one: -one[0])
    for score, _, trunk in ranked:
        log.debug("%s: probe %.3f", trunk.label, score)
    leaders: dict[int | Weights, int] = {}
    for index, (_, resolution, trunk) in reversed(list(enumerate(ranked))):
        leaders |= {resolution: index, trunk.weights: index}
    kept = itertools.islice(dict.fromkeys([*sorted(leaders.values()), *range(len(ranked))]), count)
    return [Option(ranked[index][2], level, round(ranked[index][0], 4)) for index in sorted(kept)]


def make_trunk_space(
    options: SearchOptions,
    data: DataSpec,
    info: DataInfo,
    stored: Space | None,
    limits: Limits | None,
    is_for_a_front: bool,
    device: str | None,
) -> TrunkSpace:
    """The space with the trunks that probes on that `device` choose. Without one, all that fit are left in.

    The trunks of the `stored` space stay if they were chosen for the same. With `limits` of None, its limits do.
    """
    earlier = stored.blueprint if isinstance(stored, TrunkSpace) else None
    limits = (earlier.limits if earlier else {}) if limits is None else limits
    blueprint, ranges = trunk_blueprint(options.space, options.generator, limits)
    named = named_weights(options.search.trunks)
    held = dict(limits)
    if most := blueprint.fixed["max_params"]:
        held["params"] = min(most, held.get("params", most))
    levels = levels_of(limits.get("flops"), is_for_a_front)
    asked = {"trunks": [one.name for one in named], "limits": held, "levels": levels, "seed": data.seed}
    asked["sizes"] = list(map(str, [options.data.image_size, *ranges]))
    asked["dataset"] = data.identity if device else earlier and earlier.asked["dataset"]
    if earlier and earlier.asked == asked:
        chosen = [Option(**{**one, "trunk": Trunk.of(one["trunk"])}) for one in earlier.trunks.values()]
    else:
        found = Candidates(info, held, options.data.image_size, ranges).by_level(named, levels)
        chosen = [Option(trunk, level, None) for level, fitting in found.items() for _, trunk in fitting]
        if device:
            with prepared(where := pick_device(device), fused=True):
                chosen = shortlist(found, data.chosen, data.seed, where)
    space = TrunkSpace({TrunkSpace.key: blueprint.on(chosen, asked).to_dict()}, info.shape, data.seed)
    space.check()
    return space
