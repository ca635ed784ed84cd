"""A space whose configs are generators. Each trial trains one sample."""

import itertools
import math
import re
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from nago import seeds as streams
from nago import values
from nago.architecture import COSTS, Architecture, count_costs
from nago.errors import ConfigError, PluginError
from nago.generators.limits import checked_limits
from nago.generators.plugged import AnyGenerator
from nago.search_spaces.base import Candidate, Limits, OpenRange, Space, Wanted, breach
from nago.search_spaces.blueprint import SIZE, Blueprint
from nago.settings import SEARCHABLE
from nago.trial import Config

if TYPE_CHECKING:
    from nago.search_spaces.domain import SearchSpace

COST_SAMPLES = 5
DRAWS = 20
"""How many samples of one generator may be turned away in a row."""
_CHECKED = 50
_WEIGHT = re.compile("op_|.*_merge_|.*_ratio_")
"""The keys that count only against each other, so that their ranges have no edge."""


def generator_costs(
    generator: AnyGenerator, samples: int = COST_SAMPLES, seed: int = 0, **shape: Any
) -> dict[str, float]:
    """Each counted cost as the mean over seeded samples. `shape` is `image_size`, `channels` and `classes`."""
    counted = [count_costs(generator.sample(streams.derive(seed, "cost", i), **shape)) for i in range(samples)]
    return {name: statistics.fmean(getattr(costs, name) for costs in counted) for name in COSTS}


def _bounds(key: str, is_whole: bool) -> tuple[float, float]:
    """The least and the most that a key of a named space can be."""
    if is_whole:
        return 0 if key in ("stem_halvings", "cutout") else 1, math.inf
    return 0, 1 if key in (SIZE, "separable") or key.endswith("_p") else math.inf


def _first_within(
    generator: AnyGenerator, seeds: Iterable[int], shape: Mapping[str, Any], limits: Limits
) -> Architecture:
    for seed in itertools.islice(seeds, DRAWS):
        arch = generator.sample(seed, **shape)
        if not (reason := limits and breach(asdict(count_costs(arch)), limits)):
            return arch
    raise ConfigError(f"{DRAWS} samples in a row broke a limit; in the last, {reason}. Choose another --trial.")


class GeneratorSpace(Space):
    """A named space. Its record has a Blueprint, and a ConfigurationSpace too if the user has changed that."""

    costs = COSTS
    shortlist = 2
    next_command = "sample"

    @cached_property
    def blueprint(self) -> Blueprint:
        return Blueprint.from_dict(self.record["generators"])

    @cached_property
    def domain(self) -> "SearchSpace":
        from nago.search_spaces.domain import SearchSpace

        if "configspace" in self.record:
            return SearchSpace(super().domain.configuration_space, self.blueprint)
        return SearchSpace.of_generators(self.blueprint)

    def settings(self) -> dict[str, Any]:
        blueprint = self.blueprint
        found = {"space": blueprint.name, "changed space": self.record.get("configspace")} | dict(blueprint.fixed)
        found |= {slot: ",".join(options) for slot, options in blueprint.slots.items()}
        spans = {key: list(span.choices or (span.low, span.high)) for key, span in blueprint.ranges.items()}
        return found | {f"the range of {key}": span for key, span in spans.items()}

    def plan(self) -> dict[str, Any]:
        ranges = {key: str(span) for key, span in self.blueprint.ranges.items()}
        return {"space": self.blueprint.name, "max_params": self.blueprint.fixed["max_params"], "ranges": ranges}

    def check(self) -> None:
        """Refuse a space in which neither end, and no random point, has room under the limits."""
        rng = streams.stream(0, "check")
        drawn = (self.domain.sample(rng) for _ in range(_CHECKED if self.blueprint.limits else 0))
        errors = []
        for config in itertools.chain(self.blueprint.end_configs(), drawn):
            try:
                self.generator(config | ({SIZE: 1} if self.blueprint.size(config) < 1 else {})).sample(0, **self.shape)
                return
            except PluginError:
                raise
            except ConfigError as error:
                errors.append(error)
        raise errors[0]

    def open_ranges(self) -> dict[str, OpenRange]:
        spans = {key: span for key, span in self.blueprint.ranges.items() if not span.choices}
        spans |= {key: found.span for key, found in super().open_ranges().items()}
        return {
            key: OpenRange(span, *_bounds(key, span.integer)) for key, span in spans.items() if not _WEIGHT.match(key)
        }

    def suggestions(self) -> list[Config]:
        return list(self.blueprint.starts)

    def check_trainable(self) -> None:
        if unused := [key for key in self.domain.keys if key not in self.blueprint.ranges and key not in SEARCHABLE]:
            raise ConfigError(
                f"The space's key {unused[0]} would have no effect: training takes {', '.join(SEARCHABLE)}. "
                "Rename it, or give a function as task."
            )

    def count(self, config: Config, rough: bool = False) -> dict[str, float]:
        return generator_costs(self.generator(config), 1 if rough else COST_SAMPLES, self.seed, **self.shape)

    def seed_within(self, config: Config, seed: int, limits: Limits) -> int:
        tries = (streams.derive(seed, "draw", attempt) for attempt in itertools.count())
        return int(_first_within(self.generator(config), tries, self.shape, limits).origin["seed"])

    def candidate(self, config: Config, seed: int) -> Candidate:
        return Candidate(self.generator(config).sample(seed, **self.shape), self.recipe_changes(config))

    def generator(self, config: Config) -> AnyGenerator:
        return self.blueprint.generator(config)

    def sample(self, config: Config, seeds: Sequence[int], wanted: Wanted, limits: Limits) -> list[Architecture]:
        """A seed gives `generator.sample(seed)`, within the limits. Another shape or size is narrowed to keep them."""
        generator = self.generator(config)
        limits = limits if wanted.limits is None else wanted.limits
        if wanted.max_params is not None or wanted.shape != self.shape:
            max_params = generator.max_params if wanted.max_params is None else wanted.max_params
            generator = replace(generator, max_params=max_params, limits=checked_limits(limits))
        elif wanted.limits is not None:
            scaled = checked_limits(generator.limits)
            kept = {cost: own for cost, own in scaled if self.blueprint.limits[cost] == limits.get(cost)}
            generator = replace(generator, limits=checked_limits(limits, kept))
        tries = ([seed, *(streams.derive(seed, "again", attempt) for attempt in range(DRAWS))] for seed in seeds)
        return [_first_within(generator, own, wanted.shape, limits) for own in tries]

    def describe(self, config: Config) -> dict[str, str]:
        """Graphs as the flags of `nago sample` spell them, and then the other keys."""
        words = []
        rest = dict(config)
        for slot, options in self.blueprint.slots.items():
            name = rest.pop(f"{slot}_model", next(iter(options)))
            fields = ",".join(f"{field}={values.text(rest.pop(key))}" for field, key in options[name].items())
            words.append(f"{slot} {name}:{fields}")
        return {"generator": "\n".join([*words, values.text(rest)]).strip()}
