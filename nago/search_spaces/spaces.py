"""The interface of a space, and its three kinds: a user's ConfigurationSpace, generators, and single networks."""

import itertools
import math
import re
import statistics
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

from nago.architecture.limits import COSTS, COUNTED, Limits, breach
from nago.architecture.network import Architecture, counted_costs
from nago.architecture.trunk import Trunk
from nago.core import seeds, sizes, values
from nago.core.errors import ConfigError, PluginError
from nago.core.trial import Config
from nago.generators.generator import checked_limits
from nago.generators.graphs import Range
from nago.generators.plugins import AnyGenerator
from nago.search_spaces.blueprints import SIZE, Blueprint
from nago.settings import SEARCHABLE

if TYPE_CHECKING:
    from nago.search_spaces.domain import SearchSpace
    from nago.search_spaces.networks import GeneratedNetworks

COST_SAMPLES = 5
DRAWS = 20
"""How many samples of one generator may be rejected in a row."""
_CHECKED = 50
_WEIGHT = re.compile("op_|.*_merge_|.*_ratio_")
"""The keys that count only against each other, so that their ranges have no edge."""


@dataclass(frozen=True)
class Candidate:
    """What a config stands for in one trial: a network, and changes to the recipe."""

    architecture: Architecture
    recipe: Mapping[str, Any]


@dataclass(frozen=True)
class Wanted:
    """What a user asks of final samples: the data's `shape`, and perhaps another size, or limits in place of the
    study's.
    """

    shape: Mapping[str, Any]
    max_params: float | None
    limits: Limits | None


class OpenRange(NamedTuple):
    """The range of a number, with the least and the most that it could be widened to."""

    span: Range
    least: float = -math.inf
    most: float = math.inf


class Space(ABC):
    """What a study searches. `record` is its stored form, `shape` that of the data, and `seed` the study's.

    The defaults here are those of a space without networks.
    """

    costs: ClassVar[tuple[str, ...]] = ()
    """The costs that it counts without training."""
    shortlist: ClassVar[int] = 32
    """For how many configs a proposal can afford to count them."""
    has_settings: ClassVar[bool] = True
    """Whether a config's keys are settings, so that like configs have like results."""
    winner_file: ClassVar[str | None] = None
    """Where in its folder a study keeps the best network so far."""
    next_command: ClassVar[str] = "status"
    """What a user does with the winner."""
    key: ClassVar[str] = "configspace"
    """The key by which its record is known."""

    def __init__(self, record: Mapping[str, Any], shape: Mapping[str, Any], seed: int) -> None:
        self.record = dict(record)
        self.shape: dict[str, Any] = dict(shape)
        if "image_size" in shape:  # JSON gives a pair back as a list.
            self.shape["image_size"] = sizes.checked("image_size", shape["image_size"])
        self.seed = seed

    @cached_property
    def domain(self) -> "SearchSpace":
        """The configs, as optimizers see them."""
        from nago.search_spaces.domain import SearchSpace

        return SearchSpace.from_dict(self.record["configspace"])

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """All that defines it, under the names that users know."""

    def shape_of(self, config: Config) -> dict[str, Any]:
        """That of the data as the networks of a config take them."""
        return self.shape

    def pretrained(self) -> list[Trunk]:
        """The trunks that its networks stand on."""
        return []

    def plan(self) -> dict[str, Any]:
        """What a dry run shows of it."""
        return {"space": None, "max_params": None, "ranges": {}}

    def open_ranges(self) -> dict[str, OpenRange]:
        """The keys whose values are numbers in a range. This loads no ConfigSpace."""
        return {
            key["name"]: OpenRange(Range(key["lower"], key["upper"], key["type"].endswith("int"), bool(key.get("log"))))
            for key in self.record.get("configspace", {}).get("hyperparameters", ())
            if key.get("lower") is not None
        }

    def starts(self) -> list[Config]:
        """The configs that every search of it tries first."""
        return []

    def suggestions(self) -> list[Config]:
        """Known good configs, which follow a user's own starts. Their values count as far as they fit the ranges."""
        return []

    def count(self, config: Config, rough: bool = False) -> dict[str, float]:
        """The `costs` of a config. Raises ConfigError if it gives no network."""
        return {}

    def seed_within(self, config: Config, seed: int, limits: Limits) -> int:
        """The seed of a trial whose network keeps the limits. Raises ConfigError if none is found."""
        return seed

    def recipe_changes(self, config: Config) -> dict[str, Any]:
        return {key: value for key, value in config.items() if key in SEARCHABLE}

    def candidate(self, config: Config, seed: int) -> Candidate:
        raise ConfigError("This space is your own, and its configs are not networks. Use study.best().config.")

    def check_trainable(self) -> None:
        """Raise ConfigError unless the built-in training can use every key of a config."""
        raise ConfigError("A ConfigurationSpace needs a function as task. To train networks, name a space.")

    def generator(self, config: Config) -> Any:
        raise ConfigError("This space is your own, and its configs are not generators. Use study.best().config.")

    def origin(self, config: Config) -> Any:
        """What a refinement of that config starts from: a generator or an architecture."""
        return self.generator(config)

    def sample(self, config: Config, first_seeds: Sequence[int], wanted: Wanted, limits: Limits) -> list[Architecture]:
        """A network for each seed, to train in the end. `limits` are the study's."""
        return [self.candidate(config, seed).architecture for seed in first_seeds]

    def describe(self, config: Config) -> dict[str, str]:
        """A config for people, under its heading. This runs no plug-in."""
        return {"config": values.text(config)}


class CustomSpace(Space):
    """A user's ConfigurationSpace, or the rows of a table."""

    def settings(self) -> dict[str, Any]:
        return {"space": self.record["configspace"]}


def generator_costs(
    generator: AnyGenerator, samples: int = COST_SAMPLES, seed: int = 0, **shape: Any
) -> dict[str, float]:
    """Each counted cost as the mean over seeded samples. `shape` is `image_size`, `channels` and `classes`."""
    counted = [counted_costs(generator.sample(seeds.derive(seed, "cost", i), **shape)) for i in range(samples)]
    return {name: statistics.fmean(costs[name] for costs in counted) for name in COUNTED}


def _bounds(key: str, is_whole: bool) -> tuple[float, float]:
    """The least and the most that a key of a named space can be."""
    if is_whole:
        return 0 if key in ("stem_halvings", "cutout") else 1, math.inf
    return 0, 1 if key in (SIZE, "separable") or key.endswith("_p") else math.inf


def _first_within(
    generator: AnyGenerator, tried: Iterable[int], shape: Mapping[str, Any], limits: Limits
) -> Architecture:
    for seed in itertools.islice(tried, DRAWS):
        arch = generator.sample(seed, **shape)
        if not (reason := limits and breach(counted_costs(arch), limits)):
            return arch
    raise ConfigError(f"{DRAWS} samples in a row broke a limit; in the last, {reason}. Choose another --trial.")


class GeneratorSpace(Space):
    """A named space. Its record has a Blueprint, and a ConfigurationSpace too if the user has changed that."""

    costs = COSTS
    shortlist = 2
    next_command = "sample"
    key = "generators"

    @cached_property
    def blueprint(self) -> Blueprint:
        return Blueprint.from_dict(self.record[self.key])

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

    def without_starts(self, seed: int) -> Self:
        """For a search that only draws at random."""
        return type(self)(self.record | {self.key: replace(self.blueprint, starts=()).to_dict()}, self.shape, seed)

    def check(self) -> None:
        """Refuse a space in which neither end, and no random point, has room under the limits."""
        rng = seeds.stream(0, "check")
        drawn = (self.domain.sample(rng) for _ in range(_CHECKED if self.blueprint.limits else 0))
        errors = []
        for config in itertools.chain(self.blueprint.end_configs(), drawn):
            try:
                self.candidate(config | ({SIZE: 1} if self.blueprint.size(config) < 1 else {}), seed=0)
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
        samples = 1 if rough else COST_SAMPLES
        return generator_costs(self.generator(config), samples, self.seed, **self.shape_of(config))

    def seed_within(self, config: Config, seed: int, limits: Limits) -> int:
        tries = (seeds.derive(seed, "draw", attempt) for attempt in itertools.count())
        return int(_first_within(self.generator(config), tries, self.shape_of(config), limits).origin["seed"])

    def candidate(self, config: Config, seed: int) -> Candidate:
        return Candidate(self.generator(config).sample(seed, **self.shape_of(config)), self.recipe_changes(config))

    def generator(self, config: Config) -> AnyGenerator:
        return self.blueprint.generator(config)

    def sample(self, config: Config, first_seeds: Sequence[int], wanted: Wanted, limits: Limits) -> list[Architecture]:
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
        return self._drawn(generator, first_seeds, wanted.shape, limits)

    def _drawn(
        self, generator: AnyGenerator, first_seeds: Sequence[int], shape: Mapping[str, Any], limits: Limits
    ) -> list[Architecture]:
        tries = ([seed, *(seeds.derive(seed, "again", attempt) for attempt in range(DRAWS))] for seed in first_seeds)
        return [_first_within(generator, own, shape, limits) for own in tries]

    def describe(self, config: Config) -> dict[str, str]:
        """Graphs as the flags of `nago sample` spell them, and then the other keys."""
        words = []
        rest = dict(config)
        for slot, options in self.blueprint.slots.items():
            name = rest.pop(f"{slot}_model", next(iter(options)))
            fields = ",".join(f"{field}={values.text(rest.pop(key))}" for field, key in options[name].items())
            words.append(f"{slot} {name}:{fields}")
        return {"generator": "\n".join([*words, values.text(rest)]).strip()}


class SingleNetworks(Space):
    """The samples of one generator, or the variants of one architecture."""

    costs = COSTS
    has_settings = False
    winner_file = "architecture.json"
    next_command = "train"
    key = "networks"

    @cached_property
    def domain(self) -> "GeneratedNetworks":
        from nago.search_spaces.networks import GeneratedNetworks

        return GeneratedNetworks(self.record["networks"])

    def settings(self) -> dict[str, Any]:
        """Its list of operations is not among them: a study goes on with the list that it has stored."""
        return {key: value for key, value in self.record["networks"].items() if key != "operations"}

    def pretrained(self) -> list[Trunk]:
        source = self.record["networks"].get("architecture") or self.record["networks"]["generator"]
        return [Trunk.of(source["trunk"])] if "trunk" in source else []

    def check(self) -> None:
        if self.domain.shape != self.shape:
            raise ConfigError(
                f"The network is for {self.domain.shape}, but the data set has {self.shape}. Give its --dataset."
            )
        self.origin(self.domain.member(0))  # Refuses a max_params that leaves no room.

    def check_trainable(self) -> None:
        """Every config is a network."""

    def starts(self) -> list[Config]:
        return self.domain.starts

    def count(self, config: Config, rough: bool = False) -> dict[str, float]:
        return counted_costs(self.origin(config))

    def candidate(self, config: Config, seed: int) -> Candidate:
        return Candidate(self.origin(config), {})

    def generator(self, config: Config) -> Any:
        raise ConfigError("A refinement searches networks, not generators. Use study.best_architecture().")

    def origin(self, config: Config) -> Architecture:
        return self.domain.architecture(config)

    def sample(self, config: Config, first_seeds: Sequence[int], wanted: Wanted, limits: Limits) -> list[Architecture]:
        if wanted.shape != self.shape or wanted.max_params is not None or wanted.limits is not None:
            raise ConfigError(f"The study refined one network, for {self.shape}. It cannot take another shape or size.")
        return [self.origin(config)] * len(first_seeds)
