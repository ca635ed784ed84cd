"""Make a Space of whatever a user gave as `space`. This is the one place that asks what kind it is."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from nago.errors import ConfigError
from nago.refinement.own import OwnNetworks
from nago.refinement.single import SingleNetworks
from nago.search_spaces import GeneratorSpace, OwnSpace, Space
from nago.search_spaces.base import Limits
from nago.search_spaces.domain import SearchSpace
from nago.search_spaces.named import make_blueprint
from nago.settings import SPACE, SpaceSettings


def make_space(
    given: Mapping[str, Any], shape: Mapping[str, int], seed: int, stored: Space | None, limits: Limits | None
) -> Space:
    """The space that the settings ask for, checked. `stored` is that of the study in the output folder.

    Generators narrow their samples to keep `limits`. With None, they keep those that `stored` began with.
    """
    asked = SpaceSettings.among(given).space
    earlier = stored.record if stored else {}
    resumed = earlier.get("generators", {}) if limits is None else {}
    fitted = limits or resumed.get("limits", {})
    if isinstance(asked, str):
        blueprint = make_blueprint(asked, shape["image_size"], given, resumed)
        named = GeneratorSpace({"generators": replace(blueprint, limits=fitted).to_dict()}, shape, seed)
        named.check()
        return named
    if idle := [key for key in SPACE.settings if key in given]:
        raise ConfigError(f"{idle[0]} has no effect unless space is a name. Remove it.")
    if isinstance(asked, Space):
        return asked
    if isinstance(asked, OwnNetworks):
        operations = OwnNetworks(earlier["networks"]).operations if "networks" in earlier else asked.operations
        networks = SingleNetworks({"networks": asked.record | {"operations": list(operations)}}, shape, seed)
        networks.check()
        return networks
    domain = asked.current() if isinstance(asked, SearchSpace) else SearchSpace(asked)
    record = {"configspace": domain.to_dict()}
    if domain.blueprint is None:
        own = OwnSpace(record, shape, seed)
        own.domain = domain  # A table's holds more than its record does.
        return own
    if lost := [key for key in domain.blueprint.ranges if key not in domain.keys]:
        raise ConfigError(f"The generators of {domain.blueprint.name} need the key {lost[0]}. Pin it, but keep it.")
    is_changed = record["configspace"] != SearchSpace.of_generators(domain.blueprint).to_dict()
    blueprint = replace(domain.blueprint, limits=fitted)
    changed = GeneratorSpace({"generators": blueprint.to_dict()} | (record if is_changed else {}), shape, seed)
    changed.check()
    return changed
