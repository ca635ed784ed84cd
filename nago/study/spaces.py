"""The space that a search's settings ask for, and the configs that it starts from."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from nago.architecture.trunk import Trunk
from nago.core import seeds, values
from nago.core.errors import ConfigError, show
from nago.core.trial import Config, config_key
from nago.data.dataset import DataInfo
from nago.search_spaces.blueprints import make_blueprint, weighs_cost
from nago.search_spaces.domain import SearchSpace
from nago.search_spaces.networks import GeneratedNetworks
from nago.search_spaces.on_trunk import Option, TrunkSpace, trunk_blueprint
from nago.search_spaces.spaces import CustomSpace, GeneratorSpace, Limits, SingleNetworks, Space
from nago.settings import SPACE, SearchSettings, SpaceSettings
from nago.study.results import Results
from nago.train.spec import DataSpec

FROM_A_STUDY = 8
MAX_STARTS = 1_000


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
    if isinstance(asked, GeneratedNetworks):
        operations = GeneratedNetworks(earlier["networks"]).operations if "networks" in earlier else asked.operations
        networks = SingleNetworks({"networks": asked.record | {"operations": list(operations)}}, shape, seed)
        networks.check()
        return networks
    domain = asked.current() if isinstance(asked, SearchSpace) else SearchSpace(asked)
    record = {"configspace": domain.to_dict()}
    if domain.blueprint is None:
        own = CustomSpace(record, shape, seed)
        own.domain = domain  # A table's holds more than its record does.
        return own
    if lost := [key for key in domain.blueprint.ranges if key not in domain.keys]:
        raise ConfigError(f"The generators of {domain.blueprint.name} need the key {lost[0]}. Pin it, but keep it.")
    is_changed = record["configspace"] != SearchSpace.of_generators(domain.blueprint).to_dict()
    blueprint = replace(domain.blueprint, limits=fitted)
    changed = GeneratorSpace({"generators": blueprint.to_dict()} | (record if is_changed else {}), shape, seed)
    changed.check()
    return changed


def make_trunk_space(
    given: Mapping[str, Any],
    data: DataSpec,
    info: DataInfo,
    stored: Space | None,
    limits: Limits | None,
    device: str | None,
) -> TrunkSpace:
    """As `make_space`, with the trunks that probes on that `device` choose. Without one, all that fit are left in.

    The trunks of the `stored` space stay if they were chosen for the same.
    """
    from nago.study import trunks
    from nago.train.device import pick_device, prepared

    earlier = stored.blueprint if isinstance(stored, TrunkSpace) else None
    limits = (earlier.limits if earlier else {}) if limits is None else limits
    blueprint, ranges = trunk_blueprint(SpaceSettings.among(given).space, given, limits)
    named = trunks.named_weights(SearchSettings.among(given).trunks)
    held = dict(limits)
    if most := blueprint.fixed["max_params"]:
        held["params"] = min(most, held.get("params", most))
    levels = trunks.levels_of(limits.get("flops"), weighs_cost(given))
    asked = {"trunks": [one.name for one in named], "limits": held, "levels": levels, "seed": data.seed}
    asked["sizes"] = list(map(str, [data.settings.image_size, *ranges]))
    asked["dataset"] = data.identity if device else earlier and earlier.asked["dataset"]
    if earlier and earlier.asked == asked:
        options = [Option(**{**one, "trunk": Trunk.of(one["trunk"])}) for one in earlier.trunks.values()]
    else:
        found = trunks.Candidates(info, held, data.settings.image_size, ranges).by_level(named, levels)
        options = [Option(trunk, level, None) for level, fitting in found.items() for _, trunk in fitting]
        if device:
            with prepared(where := pick_device(device), fused=True):
                options = trunks.shortlist(found, data.chosen, data.seed, where)
    space = TrunkSpace({TrunkSpace.key: blueprint.on(options, asked).to_dict()}, info.shape, data.seed)
    space.check()
    return space


def is_study(entry: object) -> bool:
    return isinstance(entry, Results | os.PathLike) or (
        isinstance(entry, str) and ("=" not in entry or os.path.isdir(entry))
    )


def start_configs(given: Sequence[Any], searched: Space, seed: int, stored: list[Config]) -> list[Config]:
    """Whole configs: those given, and then the space's own. Keys that are lacking or do not fit the space are drawn.

    A search that resumes keeps its `stored` ones if they came from a study, which may have gone on, or be gone.
    """
    if stored and any(map(is_study, given)):
        return stored
    space = searched.domain
    partial: list[Config] = []
    for entry in given:
        if is_study(entry):
            partial += _best_of(entry if isinstance(entry, Results) else Results(entry), space)
        else:
            named = values.keywords("key of start_from", values.pairs("start_from", entry), space.keys)
            partial.append({key: space.keys[key].read(value) for key, value in named.items()})
        if len(partial) > MAX_STARTS:
            raise ConfigError(f"start_from holds more than {MAX_STARTS:,} configs. Give fewer.")
    configs = [space.complete(known, seeds.stream(seed, "start", index)) for index, known in enumerate(partial)]
    for index, suggested in enumerate(searched.suggestions()):
        configs.append(space.complete(_fitting(suggested, space), seeds.stream(seed, "suggestion", index)))
    return list({config_key(config): config for config in configs}.values())


def _best_of(study: Results, space: "SearchSpace") -> list[Config]:
    study.best()  # Says so if there is no result.
    best = {config_key(trial.config): trial.config for trial in study.pareto_front() + study.ranking()}
    count = max(FROM_A_STUDY, len(study.pareto_front()))
    found = [_fitting(config, space) for config in list(best.values())[:count]]
    if not any(found):
        raise ConfigError(
            f"The best configs of {study.folder} have no value that fits this space, whose keys are "
            f"{show(list(space.keys))}. Start from a study of a like space."
        )
    return [config for config in found if config]


def _fitting(config: Mapping[str, Any], space: "SearchSpace") -> Config:
    kept = {}
    for key in config.keys() & space.keys.keys():
        try:
            kept[key] = space.keys[key].read(config[key])
        except ConfigError:
            continue
    return kept
