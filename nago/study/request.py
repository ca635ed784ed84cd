"""Check what a user asks of a search, with its space and its first configs, before anything is written."""

import logging
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from nago import targets
from nago.architecture.limits import COSTS, COUNTED, FILE_COSTS, LATENCY, Limits
from nago.core import files, machine, seeds, values
from nago.core.errors import ConfigError, show
from nago.core.trial import MAXIMIZE, MINIMIZE, Config, Objectives, config_key
from nago.data.dataset import DataInfo, search_sizes
from nago.data.formats.published import BUILT_IN
from nago.engines.dispatch import EngineSetup
from nago.methods.registry import METHODS, find_method
from nago.methods.schedules import geometric_budgets
from nago.models.baselines import find_model
from nago.models.weights import check_file
from nago.search_spaces.blueprints import make_blueprint
from nago.search_spaces.domain import SearchSpace
from nago.search_spaces.networks import GeneratedNetworks
from nago.search_spaces.spaces import CustomSpace, GeneratorSpace, SingleNetworks, Space
from nago.settings import (
    SEARCH,
    SEARCHABLE,
    SearchOptions,
)
from nago.settings.recipe import trunk_epochs
from nago.settings.search import KNOWN_SIGNALS, MAX_TRIALS, NO_SIGNALS, PROXIES, USUAL_EPOCHS
from nago.study.journal import holds_work
from nago.study.latency import CUSTOM_FUNCTION, Timer
from nago.study.manifest import (
    CUSTOM_TASK,
    DEFAULT_STOP,
    STUDY_FILE,
    TRAINING,
    Manifest,
    StudySettings,
    carried_choices,
    load_plugins,
)
from nago.study.results import Results
from nago.study.study import Known, learned_objective
from nago.study.tasks import TIMED_METRICS, describe_device
from nago.train.run import older_splits
from nago.train.spec import DataSpec, RecipeChoices, resolve_recipe

_COSTS = ("params", "flops", "memory", "peak_memory", "latency", "train_seconds")
_OF_TRAINING = ("train_size", "val_size", "avoid_seed", "baselines", "trunks")
_PLAIN_ERROR = re.compile(r"([a-z][a-z\d]*[_ /])*(error|err|loss|rmse|mae|mse)", re.IGNORECASE)
FROM_A_STUDY = 8
MAX_STARTS = 1_000
log = logging.getLogger(__name__)


def usual_direction(name: str) -> str | None:
    """That of one of NAGO's own metrics, or of a plain error or loss. No other can be told from its name."""
    if any(name in target.maximized for target in targets.loaded()):
        return MAXIMIZE
    is_negated = re.search(r"(^|[_ /])(neg|negative|minus|inv|inverse)[_ /]", name.lower())
    return MINIMIZE if name in _COSTS or (_PLAIN_ERROR.fullmatch(name) and not is_negated) else None


def weighs_cost(options: SearchOptions) -> bool:
    search = options.search
    is_objective = any(values.find(objective, (*COSTS, LATENCY)) for objective in search.objectives or ())
    return is_objective or any(values.find(cost, [LATENCY]) for cost in search.limits or ())


def make_space(options: SearchOptions, shape: Mapping[str, int], stored: Space | None, limits: Limits | None) -> Space:
    """The space that the settings ask for, checked. `stored` is that of the study in the output folder.

    Generators narrow their samples to keep `limits`. With None, they keep those that `stored` began with.
    """
    asked, seed = options.space.space, options.common.seed
    earlier = stored.record if stored else {}
    resumed = earlier.get("generators", {}) if limits is None else {}
    fitted = limits or resumed.get("limits", {})
    if asked is None or isinstance(asked, str):
        blueprint = make_blueprint(options.space, options.generator, shape["image_size"], weighs_cost(options), resumed)
        named = GeneratorSpace({"generators": replace(blueprint, limits=fitted).to_dict()}, shape, seed)
        named.check()
        return named
    if idle := [key for key in (*options.space.given(), *options.generator.given()) if key != "space"]:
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


def search_options(settings: Mapping[str, Any]) -> SearchOptions:
    """From the keywords of `search`, or its flags."""
    return SearchOptions().changed(SEARCH.named(settings))


def stored_manifest(options: SearchOptions) -> Manifest | None:
    """That of the study in `output`, if there is one."""
    folder = options.common.output
    return Manifest.read(folder) if folder and (folder / STUDY_FILE).exists() else None


class Request:
    """The `options` of one call, and the `manifest` of the study that they ask for.

    `trains` is whether trials train networks, and do not call a function. With `load`, the data are loaded and the
    manifest is complete. Without, nothing is decoded or downloaded. With `retry_failed`, a study in which all trials
    failed starts from scratch. `resumed` is the manifest of a study that goes on, whose limits and recipe last.
    """

    def __init__(
        self,
        options: SearchOptions,
        trains: bool,
        known: Known | None,
        load: bool = False,
        retry_failed: bool = True,
    ) -> None:
        self.options = options
        self.stored = stored_manifest(options)
        self.retry_failed = retry_failed
        self.trains = trains
        self.known = known
        self.common, self.search, self.execution = options.common, options.search, options.execution
        has_work = self.stored and self.common.output and holds_work(self.common.output, retry_failed)
        self.resumed = self.stored if has_work else None
        self.engine = EngineSetup(options.engine, self.common.output, self.execution.device if trains else None)
        self.device = describe_device(self.execution, self.engine) if load else self.execution.device
        if trains and machine.rank_count() > 1:
            raise ConfigError("torchrun spreads one network over several GPUs. Start a search without it.")
        given = *options.data.given(), *options.search.given()
        idle = [*(key for key in _OF_TRAINING if key in given), *options.recipe, *options.code.given()]
        if idle and not trains:
            raise ConfigError(f"{idle[0]} has no effect with a task of your own. Remove it.")
        load_plugins(self.common.plugins, self.stored, self.common.output)
        if self.search.method is not None:
            find_method(self.search.method)

        self._parent = self._study_to_follow()
        self.data = self._data()
        if load and (self.data.is_downloaded or self.search.trunks):
            Request(options, trains, known)  # Refuses bad settings before a download, and before any probe.
        info = self._describe(load)
        self.space = self._space(info, load)
        if trains:
            self.space.check_trainable()
        for weights in {trunk.weights for trunk in self.space.pretrained() if load}:
            check_file(weights)
        self.method = find_method(self.search.method or self._default_method())
        self.manifest = self._manifest(info)
        if load:
            data = self.data.whole
            loaded = replace(
                self.manifest.settings, dataset=self.data.identity, split=data.split, data_version=data.version
            )
            self.manifest = replace(self.manifest, settings=loaded, dataset_name=data.name)
        self.manifest.search_space = self.space

    @property
    def assumes_shape(self) -> bool:
        """Whether nothing says what images the networks are for."""
        return not self.trains and not {"dataset", "image_size"} & self.options.data.given().keys()

    def _default_method(self) -> str:
        """A study that resumes keeps its own, whatever the default is by then."""
        stored = self.resumed and self.resumed.settings.method
        return stored if stored and stored in METHODS else self.space.domain.default_method

    def _data(self) -> DataSpec:
        """What is not given is as in the study to follow. A study that resumes keeps its splits."""
        options = self.options
        if self._parent:
            options = options.changed(self._parent.data_settings(**options.data.given(), **options.reading.given()))
        data = options.data
        if data.dataset is None and not self.trains:
            data = replace(data, dataset="cifar10")
        if self.resumed and self.common.output and not data.splits_of:
            data = replace(
                data, splits_of=older_splits(self.common.output, self.resumed.settings.data_version).get("splits_of")
            )
        return DataSpec.among(data, options.reading, self.common.seed, for_search=True)

    def _space(self, info: DataInfo, load: bool) -> Space:
        stored = self.stored.search_space if self.stored else None
        if not self.search.trunks:
            return make_space(self.options, info.shape, stored, self._fitted_limits())
        from nago.study.trunks import make_trunk_space

        method = self.search.method and not self.search.objectives and find_method(self.search.method)
        is_for_a_front = weighs_cost(self.options) or bool(method and method.default_costs)
        device = ("auto" if self.engine.is_remote else self.execution.device) if load else None
        return make_trunk_space(self.options, self.data, info, stored, self._fitted_limits(), is_for_a_front, device)

    def _study_to_follow(self) -> Results | None:
        """The study whose data and choices hold unless others are given: the first that this one starts from.

        Once this one has begun, it has them itself.
        """
        entry = next(filter(is_study, self.search.start_from), None)
        if entry is None or not self.trains:
            return None
        study = Results(self.common.output) if self.resumed and self.common.output else entry
        study = study if isinstance(study, Results) else Results(study)
        return study if study.manifest.trains else None

    def _fitted_limits(self) -> dict[str, float] | None:
        """The limits that a new study fits widths to. With `known`, which may count its own way, they only reject."""
        if self.resumed:
            return None
        given = {} if self.known else _finite(self.search.limits or {})
        return {cost: limit for name, limit in given.items() if (cost := values.find(name, COUNTED))}

    def _describe(self, load: bool) -> DataInfo:
        if load:
            if self.common.output:
                files.refuse_foreign(self.common.output, STUDY_FILE)
            return self.data.whole.info
        return BUILT_IN["cifar10"] if self.assumes_shape else self.data.describe()

    def _manifest(self, info: DataInfo) -> Manifest:
        budgets = self._budgets(info)
        goal = self._objectives(info)
        self.timer = self._timer(goal)
        if self.search.prune:
            self._check_pruning(goal)
        self.method.check(self.space.domain, goal.names)
        self.method_options = self.method.read_options(self.options.method.given(), self.space.domain)
        earlier = self.stored.settings.start_from if self.stored else []
        settings = StudySettings(
            method=self.method.name,
            objectives=list(goal.names),
            directions=list(goal.directions),
            budgets=budgets,
            seed=self.common.seed,
            task=TRAINING if self.trains else CUSTOM_TASK,
            shape=info.shape,
            target=info.kind.stored_name,
            repeats=self.search.repeats,
            start_from=self.space.starts()
            or start_configs(self.search.start_from, self.space, self.common.seed, earlier),
            options={key: getattr(value, "fingerprint", value) for key, value in self.method_options.items()},
            latency=self.timer.name if self.timer else None,
            signals=self._signals(goal),
        )
        chosen = dict(self.options.recipe)
        if self._parent:
            carried = carried_choices(self._parent.manifest, chosen)
            chosen = {key: value for key, value in carried.items() if key not in self.space.domain.keys} | chosen
        if self.trains:
            settings = self._for_training(settings, info, chosen)
        stop = self._stop(budgets[0])
        return Manifest(
            settings,
            self.space.record,
            stop or DEFAULT_STOP,
            self._limits(),
            chosen=chosen,
            stop_is_default=not stop,
            baselines=self._baselines(info),
        )

    def _signals(self, goal: Objectives) -> str | None:
        stored = (self.resumed.settings.signals or NO_SIGNALS) if self.resumed else None
        has_any = bool(self.known or self.space.costs)
        default = KNOWN_SIGNALS if self.method.takes_signals and has_any and len(goal.names) == 1 else NO_SIGNALS
        signals = self.search.signals or stored or default
        if self.search.signals not in (None, NO_SIGNALS):
            self._check_signals(signals, goal)
        if stored and signals != stored:
            raise ConfigError(
                f"{self.common.output} was started with signals {stored}, not {signals}. "
                "Leave signals out to resume, or choose another --output."
            )
        return None if signals == NO_SIGNALS else signals

    def _check_signals(self, signals: str, goal: Objectives) -> None:
        if not self.method.takes_signals:
            raise ConfigError(f"signals has no effect with the method {self.method.name}. Remove it, or use mf-bo.")
        if len(goal.names) > 1:
            raise ConfigError(f"signals serve one objective, not {show(goal.names)}. Bound the others by --limit.")
        if signals in PROXIES and not self.space.costs:
            raise ConfigError(f"{signals} scores networks, and this space has none. Return a score from known=.")
        if not self.known and not self.space.costs:
            raise ConfigError("signals in a space of your own need known=, a function from config to metrics.")

    def _timer(self, goal: Objectives) -> Timer | None:
        """What times networks before they train. Without one, each worker times its network afterwards."""
        how = self.search.latency
        is_limited = any(values.find(name, [LATENCY]) for name in _finite(self.search.limits or {}))
        if how is None and self.resumed:
            how = self.resumed.settings.latency
            if how == CUSTOM_FUNCTION:
                raise ConfigError("This study was started with a latency function of your own. Pass it again.")
            if is_limited and not how and not self.known:
                raise ConfigError("A limit on latency must be given when a study begins. Start a new study.")
        elif how is None and self.trains and not self.known and (is_limited or LATENCY in goal.names):
            if self._trains_on_this_cpu():
                how = "cpu"
            elif is_limited:
                raise ConfigError("A limit on latency needs --latency: cpu, onnx, cuda, or a function of your own.")
        if how and not self.space.costs:
            raise ConfigError("latency times networks, and this space has none. Return it from your task.")
        return Timer(how) if how else None

    def _trains_on_this_cpu(self) -> bool:
        from nago.train.device import pick_device

        return not self.engine.is_remote and pick_device(self.execution.device).type == "cpu"

    def _check_pruning(self, goal: Objectives) -> None:
        if self.search.repeats > 1:
            raise ConfigError("prune would leave only the luckiest of the repeats. Keep one of the two settings.")
        if not self.known:
            objective = learned_objective(goal.names, [*self.space.costs, *([LATENCY] if self.timer else [])])
            if self.trains and not objective.startswith("val_"):
                raise ConfigError(f"prune needs a learning curve, and {objective} has none. Leave prune out.")

    def _baselines(self, info: DataInfo) -> list[str]:
        """The stored ones, and then those that this call adds."""
        models = list(map(find_model, self.search.baselines))
        for model in models:
            size = model.size_for(self.data.settings.dataset)
            model.check(replace(info, image_size=size or info.image_size), str(self.data.source))
            model.check_weights()
        names = [model.name for model in models]
        return list(dict.fromkeys([*(self.resumed.baselines if self.resumed else []), *names]))

    def _for_training(self, settings: StudySettings, info: DataInfo, chosen: dict[str, Any]) -> StudySettings:
        """With the numbers of images, and the recipe of a trial at the largest budget."""
        asked = self.data.settings
        train_size, val_size = search_sizes(info.train_images, asked.train_size, asked.val_size, info.val_images)
        info = replace(info, train_images=train_size)
        choices = RecipeChoices(
            chosen | {"epochs": settings.budgets[-1]},
            stored=self.resumed.settings.recipe if self.resumed else None,
            has_custom_loss=self.options.code.loss is not None,
        )
        for key in SEARCHABLE.keys() & self.space.domain.keys.keys():
            if key in chosen:
                raise ConfigError(f"{key} is both set and searched. Keep one.")
            dimension = self.space.domain.keys[key]
            for value in dimension.choices or map(dimension.decode, (0, 1)):
                resolve_recipe(choices.giving(**{key: value}), info)
        return replace(
            settings,
            train_size=train_size,
            val_size=val_size,
            avoid_seed=asked.avoid_seed,
            recipe=resolve_recipe(choices, info),
            code=self.options.code.record(),
        )

    def _budgets(self, info: DataInfo) -> list[int]:
        asked = self.options.budgets
        if asked.budgets and (clash := [key for key in asked.given() if key != "budgets"]):
            raise ConfigError(f"budgets and {clash[0]} both set the budgets. Keep one.")
        high, share = asked.max_epochs or USUAL_EPOCHS, 4
        if self.space.pretrained():
            high, share = asked.max_epochs or trunk_epochs(self.data.settings.train_size or info.train_images), 2
        budgets = asked.budgets or geometric_budgets(asked.min_epochs or max(1, high // share), high, asked.eta or 2)
        return budgets if self.method.schedule else budgets[-1:]

    def _objectives(self, info: DataInfo) -> Objectives:
        default = [info.kind.default_objective(info.classes) if self.trains else "error"]
        default += [cost for cost in self.space.costs if cost in self.method.default_costs]
        names = list(self.search.objectives or default)
        if self.trains and not self.known:
            metrics = info.kind.validation_metrics + TIMED_METRICS + self.space.costs
            names = [values.choice("objective", name, metrics) for name in names]
        directions = self.search.directions
        if isinstance(directions, tuple):
            if len(directions) != len(names):
                raise ConfigError(f"directions has {len(directions)} entries for {show(names)}. Give one for each.")
            directions = dict(zip(names, directions, strict=True))
        stored = self.resumed and dict(zip(self.resumed.goal.names, self.resumed.goal.directions, strict=True))
        directions = (stored or {}) | values.keywords("objective", directions or {}, names)
        for name in names:
            if not (usual := usual_direction(name)) and name not in directions:
                raise ConfigError(
                    f"Say whether the objective {show(name)} is to be low or high: give directions={{{name!r}: "
                    f"{MINIMIZE!r}}} or {MAXIMIZE!r}, or --direction."
                )
            if (
                directions.setdefault(name, usual or MINIMIZE) == MAXIMIZE != usual
                and name in info.kind.validation_metrics
            ):
                best = info.kind.maximized[0]
                log.warning("%s is maximised, which looks for the worst network. Try %s.", name, best)
        return Objectives(tuple(names), tuple(directions[name] for name in names))

    def _limits(self) -> dict[str, float]:
        """The stored limits with the given ones on top. Giving `{}` lifts them all."""
        limits = dict(self.search.limits or {})
        if limits and not self.known:
            if not self.space.costs:
                raise ConfigError("A limit in a space of your own needs known=, a function from config to costs.")
            limits = values.keywords("counted cost", limits, [*COUNTED, *([LATENCY] if self.timer else [])])
            added = [
                cost for cost in FILE_COSTS if self.resumed and cost in _finite(limits).keys() - self.resumed.limits
            ]
            if added:
                raise ConfigError(f"A limit on {added[0]} must be given when a study begins. Start a new study.")
        earlier = self.resumed.limits if self.resumed and self.search.limits != {} else {}
        return _finite(earlier | limits)

    def _stop(self, smallest_budget: int) -> dict[str, float]:
        """The limits on length that the user has set, in this call or an earlier one."""
        earlier = self.resumed.stop if self.resumed and not self.resumed.stop_is_default else {}
        stop = _finite(earlier | self.options.stop.given())
        if "total_epochs" in stop:
            values.integer("total_epochs", stop["total_epochs"], smallest_budget, MAX_TRIALS * smallest_budget)
        return stop


def _finite(limits: Mapping[str, float]) -> dict[str, float]:
    return {name: limit for name, limit in limits.items() if limit < math.inf}
