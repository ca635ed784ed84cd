"""Check what a user asks of a search, with its space and its first configs, before anything is written."""

import logging
import math
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from nago import targets
from nago.architecture.network import COSTS
from nago.core import files, machine, values
from nago.core.errors import ConfigError, show
from nago.core.trial import MAXIMIZE, MINIMIZE, Objectives
from nago.data.dataset import DataInfo, search_sizes
from nago.data.formats.published import BUILT_IN
from nago.engines.dispatch import EngineSetup
from nago.methods.registry import find_method
from nago.methods.schedules import geometric_budgets
from nago.models.baselines import find_model
from nago.models.weights import check_file
from nago.search_spaces.spaces import Space
from nago.settings import (
    SEARCH,
    SEARCHABLE,
    BudgetSettings,
    CommonSettings,
    CustomCode,
    EngineSettings,
    Execution,
    MethodSettings,
    SearchSettings,
    StopSettings,
)
from nago.settings.recipe import trunk_epochs
from nago.settings.search import KNOWN_SIGNALS, MAX_TRIALS, NO_SIGNALS, PROXIES, USUAL_EPOCHS
from nago.study.journal import holds_work
from nago.study.latency import CUSTOM_FUNCTION, LATENCY, Timer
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
from nago.study.spaces import is_study, make_space, make_trunk_space, start_configs
from nago.study.study import Known, learned_objective
from nago.study.tasks import TIMED_METRICS, describe_device
from nago.train.run import older_splits
from nago.train.spec import DataSpec, RecipeChoices, resolve_recipe

_COSTS = ("params", "flops", "memory", "peak_memory", "latency", "train_seconds")
_PLAIN_ERROR = re.compile(r"([a-z][a-z\d]*[_ /])*(error|err|loss|rmse|mae|mse)", re.IGNORECASE)
log = logging.getLogger(__name__)


def usual_direction(name: str) -> str | None:
    """That of one of NAGO's own metrics, or of a plain error or loss. No other can be told from its name."""
    if any(name in target.maximized for target in targets.loaded()):
        return MAXIMIZE
    is_negated = re.search(r"(^|[_ /])(neg|negative|minus|inv|inverse)[_ /]", name.lower())
    return MINIMIZE if name in _COSTS or (_PLAIN_ERROR.fullmatch(name) and not is_negated) else None


def stored_manifest(settings: Mapping[str, Any]) -> Manifest | None:
    """That of the study in `output`, if there is one."""
    folder = CommonSettings.among(SEARCH.named(settings)).output
    return Manifest.read(folder) if folder and (folder / STUDY_FILE).exists() else None


class Request:
    """The checked settings of one call, and the `manifest` of the study that they ask for.

    `trains` is whether trials train networks, and do not call a function. With `load`, the data are loaded and the
    manifest is complete. Without, nothing is decoded or downloaded. With `retry_failed`, a study in which all trials
    failed starts from scratch. `resumed` is the manifest of a study that goes on, whose limits and recipe last.
    """

    def __init__(
        self,
        settings: Mapping[str, Any],
        trains: bool,
        known: Known | None,
        load: bool = False,
        retry_failed: bool = True,
    ) -> None:
        self.stored = stored_manifest(settings)
        self.retry_failed = retry_failed
        self.given = given = SEARCH.read(settings)
        self.typed_output = SEARCH.named(settings).get("output")
        self.trains = trains
        self.known = known
        self.common = CommonSettings.among(given)
        has_work = self.stored and self.common.output and holds_work(self.common.output, retry_failed)
        self.resumed = self.stored if has_work else None
        self.search = SearchSettings.among(given)
        self.execution = Execution.among(given)
        self.code = CustomCode.among(given)
        device = self.execution.device if trains else None
        self.engine = EngineSetup(EngineSettings.among(given), self.common.output, device)
        self.device = describe_device(self.execution, self.engine) if load else self.execution.device
        if trains and machine.rank_count() > 1:
            raise ConfigError("torchrun spreads one network over several GPUs. Start a search without it.")
        of_training = ("train_size", "val_size", "avoid_seed", "baselines", "trunks", *SEARCHABLE, *vars(self.code))
        if not trains and (idle := [key for key in of_training if key in given]):
            raise ConfigError(f"{idle[0]} has no effect with a task of your own. Remove it.")
        load_plugins(self.common.plugins, self.stored, self.common.output)
        if self.search.method is not None:
            find_method(self.search.method)

        self._parent = self._study_to_follow()
        if self._parent:
            self.given = given = self._parent.data_settings(**given) | given
        defaults: dict[str, Any] = {"dataset": "digits" if trains else "cifar10"}
        if self.resumed and self.common.output:
            defaults |= older_splits(self.common.output, self.resumed.settings.data_version)
        self.data = DataSpec.of(defaults | given, self.common.seed, for_search=True)
        if load and (self.data.is_downloaded or self.search.trunks):
            Request(settings, trains, known)  # Refuses bad settings before a download, and before any probe.
        info = self._describe(load)
        stored_space = self.stored.search_space if self.stored else None
        self.space: Space
        if self.search.trunks:
            probing = ("auto" if self.engine.is_remote else self.execution.device) if load else None
            self.space = make_trunk_space(given, self.data, info, stored_space, self._fitted_limits(), probing)
        else:
            self.space = make_space(given, info.shape, self.common.seed, stored_space, self._fitted_limits())
        if trains:
            self.space.check_trainable()
        for weights in {trunk.weights for trunk in self.space.pretrained() if load}:
            check_file(weights)
        self.method = find_method(self.search.method or self.space.domain.default_method)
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
        return not self.trains and not {"dataset", "image_size"} & self.given.keys()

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
        return {cost: limit for name, limit in given.items() if (cost := values.find(name, COSTS))}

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
        self.options = self.method.read_options(MethodSettings.checked(self.given), self.space.domain)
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
            options={key: getattr(value, "fingerprint", value) for key, value in self.options.items()},
            latency=self.timer.name if self.timer else None,
            signals=self._signals(goal),
        )
        chosen = {key: value for key, value in self.given.items() if key in SEARCHABLE}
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
            has_custom_loss=self.code.loss is not None,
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
            code=self.code.record(),
        )

    def _budgets(self, info: DataInfo) -> list[int]:
        asked = BudgetSettings.among(self.given)
        if asked.budgets and (clash := [key for key in BudgetSettings.checked(self.given) if key != "budgets"]):
            raise ConfigError(f"budgets and {clash[0]} both set the budgets. Keep one.")
        high, share = asked.max_epochs or USUAL_EPOCHS, 4
        if self.space.pretrained():
            high, share = asked.max_epochs or trunk_epochs(self.data.settings.train_size or info.train_images), 2
        budgets = asked.budgets or geometric_budgets(asked.min_epochs or max(1, high // share), high, asked.eta)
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
            limits = values.keywords("counted cost", limits, [*self.space.costs, *([LATENCY] if self.timer else [])])
        earlier = self.resumed.limits if self.resumed and self.search.limits != {} else {}
        return _finite(earlier | limits)

    def _stop(self, smallest_budget: int) -> dict[str, float]:
        """The limits on length that the user has set, in this call or an earlier one."""
        earlier = self.resumed.stop if self.resumed and not self.resumed.stop_is_default else {}
        stop = _finite(earlier | StopSettings.checked(self.given))
        if "total_epochs" in stop:
            values.integer("total_epochs", stop["total_epochs"], smallest_budget, MAX_TRIALS * smallest_budget)
        return stop


def _finite(limits: Mapping[str, float]) -> dict[str, float]:
    return {name: limit for name, limit in limits.items() if limit < math.inf}
