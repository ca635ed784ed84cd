"""Count a config's costs, and find it a network within the limits, before any training."""

import itertools
import statistics
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from nago import seeds
from nago.architecture import COSTS, Architecture, count_costs
from nago.errors import ConfigError, PluginError
from nago.generators import Generator
from nago.study.manifest import Manifest
from nago.study.metrics import UnusableResult, plain_metrics, require_finite
from nago.trial import Config

Known = Callable[[Config], Mapping[str, Any]]
COST_SAMPLES = 5
DRAWS = 20
"""How many samples of one generator may be turned away in a row."""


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


def judge(manifest: Manifest, known: Known | None, config: Config, seed: int) -> Verdict:
    """Both a generator's mean costs and those of the one sample that is to be trained must keep the limits."""
    generator = manifest.blueprint.generator(config) if manifest.blueprint else None
    shape, limits = manifest.settings["shape"], manifest.limits
    metrics: dict[str, Any] = {}
    try:
        if generator:
            metrics = generator_costs(generator, seed=manifest.settings["seed"], **shape)
    except PluginError:
        raise
    except ConfigError as error:  # More nodes than the parameter limit has room for.
        return Verdict(metrics, seed, str(error))
    try:
        metrics |= plain_metrics(known(dict(config)), "known") if known else {}
        require_finite(metrics, list(limits))
    except UnusableResult as error:
        raise ConfigError(f"A limit needs its cost from known(config). {error}") from None
    if (reason := breach(metrics, limits)) or not generator:
        return Verdict(metrics, seed, reason)
    try:
        arch = sample_within(generator, shape, limits, (seeds.derive(seed, "draw", i) for i in itertools.count()))
    except PluginError:
        raise
    except ConfigError as error:
        return Verdict(metrics, seed, str(error))
    return Verdict(metrics, arch.origin["seed"])
