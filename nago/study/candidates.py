"""Count a config's costs, and find it a network within the limits, before any training."""

import copy
import functools
import itertools
import json
import statistics
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from nago import seeds
from nago.architecture import COSTS, Architecture, count_costs
from nago.errors import ConfigError, PluginError
from nago.generators import Generator
from nago.optimizers.problem import Counting
from nago.study.manifest import Manifest
from nago.study.metrics import UnusableResult, plain_metrics, require_finite
from nago.trial import Config, config_key, from_json

Known = Callable[[Config], Mapping[str, Any]]
COST_SAMPLES = 5
DRAWS = 20
"""How many samples of one generator may be turned away in a row."""
_REMEMBERED = 4_096
_SHORTLISTS = {"generators": 2, "function": 32}


def generator_costs(generator: Generator, samples: int = COST_SAMPLES, seed: int = 0, **shape: int) -> dict[str, float]:
    """Each counted cost as the mean over seeded samples. `shape` is `image_size`, `channels` and `classes`."""
    counted = [count_costs(generator.sample(seeds.derive(seed, "cost", i), **shape)) for i in range(samples)]
    return {name: statistics.fmean(getattr(costs, name) for costs in counted) for name in COSTS}


def breach(costs: Mapping[str, Any], limits: Mapping[str, float]) -> str | None:
    """Words for the first limit that `costs` pass."""
    over = (name for name, limit in limits.items() if costs.get(name, 0) > limit)
    return next((f"{name} {costs[name]:.4g} is over the limit of {limits[name]:.4g}" for name in over), None)


def sample_within(
    generator: Generator, shape: Mapping[str, int], limits: Mapping[str, float], tries: Iterable[int]
) -> Architecture:
    """The first sample within the limits, among DRAWS of the seeds `tries`."""
    for seed in itertools.islice(tries, DRAWS):
        arch = generator.sample(seed, **shape)
        if not (reason := limits and breach(asdict(count_costs(arch)), limits)):
            return arch
    raise ConfigError(f"{DRAWS} samples in a row broke a limit; in the last, {reason}. Choose another --trial.")


@dataclass(frozen=True)
class Verdict:
    """The metrics that need no training, the trial's seed, and why the config is turned away, if it is."""

    metrics: dict[str, Any]
    seed: int
    reason: str | None = None


class Judge:
    """Remembers the metrics of the configs that it saw last, since a proposer may have asked for them already."""

    def __init__(self, manifest: Manifest, known: Known | None) -> None:
        self._manifest, self._known = manifest, known
        self._remembered = functools.lru_cache(_REMEMBERED)(
            lambda key: self._count(from_json(json.loads(key)), COST_SAMPLES)
        )

    @property
    def counting(self) -> Counting:
        return Counting(
            exact=lambda config: self._remembered(config_key(config))[0],
            rough=lambda config: self._count(config, samples=1)[0],
            shortlist=_SHORTLISTS["generators" if self._manifest.blueprint else "function"],
        )

    def _count(self, config: Config, samples: int) -> tuple[dict[str, Any], str | None]:
        """The metrics, or why there can be none."""
        blueprint, settings = self._manifest.blueprint, self._manifest.settings
        metrics: dict[str, Any] = {}
        try:
            if blueprint:
                metrics = generator_costs(blueprint.generator(config), samples, settings["seed"], **settings["shape"])
            elif self._manifest.refines:
                metrics = asdict(count_costs(self._manifest.networks.architecture(config)))
        except PluginError:
            raise
        except ConfigError as error:  # More nodes than the parameter limit has room for.
            return {}, str(error)
        try:
            metrics |= plain_metrics(self._known(dict(config)), ["known"]) if self._known else {}
            require_finite(
                metrics, [*self._manifest.limits, *(key for key in settings["objectives"] if key in metrics)]
            )
        except UnusableResult as error:
            raise ConfigError(f"known(config) must give finite costs, and one for each limit. {error}") from None
        return metrics, None

    def __call__(self, config: Config, seed: int) -> Verdict:
        """Both a generator's mean costs and those of the one sample that is to be trained must keep the limits."""
        blueprint, limits = self._manifest.blueprint, self._manifest.limits
        metrics, reason = copy.deepcopy(self._remembered(config_key(config)))
        if (reason := reason or breach(metrics, limits)) or not blueprint:
            return Verdict(metrics, seed, reason)
        tries = (seeds.derive(seed, "draw", i) for i in itertools.count())
        try:
            arch = sample_within(blueprint.generator(config), self._manifest.settings["shape"], limits, tries)
        except PluginError:
            raise
        except ConfigError as error:
            return Verdict(metrics, seed, str(error))
        return Verdict(metrics, arch.origin["seed"])
