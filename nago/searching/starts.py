"""The configs that a search tries first: given ones, or the best of an earlier study."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from nago import seeds, values
from nago.errors import ConfigError, show
from nago.search_spaces import Space
from nago.study.results import Results
from nago.trial import Config, config_key

if TYPE_CHECKING:
    from nago.search_spaces.domain import SearchSpace

FROM_A_STUDY = 8
MAX_STARTS = 1_000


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
