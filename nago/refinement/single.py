"""A space whose configs are single networks of our own, as a refinement searches them."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import cached_property
from typing import TYPE_CHECKING, Any

from nago.architecture import COSTS, Architecture, count_costs
from nago.errors import ConfigError
from nago.search_spaces.base import Candidate, Limits, Space, Wanted
from nago.trial import Config

if TYPE_CHECKING:
    from nago.refinement.own import OwnNetworks


class SingleNetworks(Space):
    """The samples of one generator, or the variants of one architecture."""

    costs = COSTS
    has_settings = False
    winner_file = "architecture.json"
    next_command = "train"

    @cached_property
    def domain(self) -> "OwnNetworks":
        from nago.refinement.own import OwnNetworks

        return OwnNetworks(self.record["networks"])

    def settings(self) -> dict[str, Any]:
        """Its list of operations is not among them: a study goes on with the list that it has stored."""
        return {key: value for key, value in self.record["networks"].items() if key != "operations"}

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
        return asdict(count_costs(self.origin(config)))

    def candidate(self, config: Config, seed: int) -> Candidate:
        return Candidate(self.origin(config), {})

    def generator(self, config: Config) -> Any:
        raise ConfigError("A refinement searches networks, not generators. Use study.best_architecture().")

    def origin(self, config: Config) -> Architecture:
        return self.domain.architecture(config)

    def sample(self, config: Config, seeds: Sequence[int], wanted: Wanted, limits: Limits) -> list[Architecture]:
        if wanted.shape != self.shape or wanted.max_params is not None or wanted.limits is not None:
            raise ConfigError(f"The study refined one network, for {self.shape}. It cannot take another shape or size.")
        return [self.origin(config)] * len(seeds)
