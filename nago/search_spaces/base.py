"""The interface of a space, and the simplest one: a user's ConfigurationSpace, whose configs are no networks."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from nago import sizes, values
from nago.architecture import Architecture
from nago.errors import ConfigError
from nago.generators.registry import Range
from nago.settings import SEARCHABLE
from nago.trial import Config

if TYPE_CHECKING:
    from nago.search_spaces.domain import SearchSpace

Limits = Mapping[str, float]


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


def breach(costs: Mapping[str, Any], limits: Limits) -> str | None:
    """Words for the first limit that `costs` pass."""
    over = (name for name, limit in limits.items() if costs.get(name, 0) > limit)
    return next((f"{name} {costs[name]:.4g} is over the limit of {limits[name]:.4g}" for name in over), None)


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

    def sample(self, config: Config, seeds: Sequence[int], wanted: Wanted, limits: Limits) -> list[Architecture]:
        """A network for each seed, to train in the end. `limits` are the study's."""
        return [self.candidate(config, seed).architecture for seed in seeds]

    def describe(self, config: Config) -> dict[str, str]:
        """A config for people, under its heading. This runs no plug-in."""
        return {"config": values.text(config)}


class OwnSpace(Space):
    """A user's ConfigurationSpace, or the rows of a table."""

    def settings(self) -> dict[str, Any]:
        return {"space": self.record["configspace"]}
