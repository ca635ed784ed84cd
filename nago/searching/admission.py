"""Count a config's costs, and find it a network within the limits, before any training."""

import copy
import functools
import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from nago.errors import ConfigError, PluginError
from nago.optimizers.problem import Counting
from nago.search_spaces.base import breach
from nago.searching.latency import LATENCY, Timer
from nago.settings.search import PROXIES
from nago.study.manifest import Manifest
from nago.study.metrics import UnusableResult, plain_metrics, require_finite
from nago.trial import Config, config_key, from_json

Known = Callable[[Config], Mapping[str, Any]]
_REMEMBERED = 4_096
_PROXY_SIDE = 64


@dataclass(frozen=True)
class Verdict:
    """The metrics that need no training, the trial's seed, and why the config is turned away, if it is."""

    metrics: dict[str, Any]
    seed: int
    reason: str | None = None


class Admission:
    """Decides whether a config may be trained. It remembers recent costs, which a proposer may have asked for."""

    def __init__(self, manifest: Manifest, known: Known | None, timer: Timer | None) -> None:
        self._manifest = manifest
        self._known = known
        self._timer = timer
        self._remembered = functools.lru_cache(_REMEMBERED)(lambda key: self._count(from_json(json.loads(key))))

    @property
    def counting(self) -> Counting:
        with_losses = self._manifest.goal.with_losses
        return Counting(
            exact=lambda config: with_losses(self._exact(config)),
            rough=lambda config: with_losses(self._count(config, rough=True)[0]),
            shortlist=self._manifest.search_space.shortlist,
        )

    def _exact(self, config: Config) -> dict[str, Any]:
        metrics, reason = self._remembered(config_key(config))
        return metrics if reason else metrics | self._timed(config, seed=0)

    def _timed(self, config: Config, seed: int) -> dict[str, float]:
        if not self._timer:
            return {}
        return {LATENCY: self._timer.of_architecture(self._manifest.search_space.candidate(config, seed).architecture)}

    def _scored(self, config: Config) -> dict[str, float | None]:
        """The zero-cost proxy that the study takes as a signal, of one sample. None stands for a score that failed."""
        name = self._manifest.settings.signals
        if name not in PROXIES:
            return {}
        from nago.models.network import create_model
        from nago.refinement.proxies import score

        arch = self._manifest.search_space.candidate(config, seed=0).architecture
        channels, *sides = arch.input_shape
        longest = _PROXY_SIDE**2 if len(sides) == 1 else _PROXY_SIDE
        shape = channels, *(min(side, longest) for side in sides)
        found = score(name, lambda: (create_model(arch, tuned=False), shape))
        return {name: found if math.isfinite(found) else None}

    def _count(self, config: Config, rough: bool = False) -> tuple[dict[str, Any], str | None]:
        """The metrics, or why there can be none."""
        try:
            metrics: dict[str, Any] = self._manifest.search_space.count(config, rough) | self._scored(config)
        except PluginError:
            raise
        except ConfigError as error:  # More nodes than the parameter limit has room for.
            return {}, str(error)
        try:
            metrics |= plain_metrics(self._known(dict(config)), ["known"]) if self._known else {}
            objectives = [name for name in self._manifest.goal.names if name in metrics]
            limited = [name for name in self._manifest.limits if name != LATENCY or not self._timer]
            require_finite(metrics, limited + objectives)
        except UnusableResult as error:
            raise ConfigError(f"known(config) must give finite costs, and one for each limit. {error}") from None
        return metrics, None

    def __call__(self, config: Config, seed: int) -> Verdict:
        """Both a config's mean costs and those of the one network that is to be trained must keep the limits."""
        metrics, reason = copy.deepcopy(self._remembered(config_key(config)))
        if reason := reason or breach(metrics, self._manifest.limits):
            return Verdict(metrics, seed, reason)
        try:
            seed = self._manifest.search_space.seed_within(config, seed, self._manifest.limits)
            metrics |= self._timed(config, seed)
            return Verdict(metrics, seed, breach(metrics, self._manifest.limits))
        except PluginError:
            raise
        except ConfigError as error:
            return Verdict(metrics, seed, str(error))
