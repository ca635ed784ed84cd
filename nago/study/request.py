"""Check what a user asks of a search, before anything is written."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nago import ranks, values
from nago.architecture import COSTS
from nago.data import BUILT_IN, DataInfo, describe_dataset
from nago.data.dataset import search_sizes
from nago.engines import ENGINE_KEYS, EngineSettings
from nago.errors import ConfigError, PluginError, need, show
from nago.generators import load_plugin
from nago.optimizers import METHODS, Optimizer
from nago.optimizers.methods import MAX_OBJECTIVES
from nago.optimizers.schedules import MAX_RUNGS, geometric_budgets
from nago.search_spaces import SPACE_KEYS, Blueprint, make_blueprint
from nago.search_spaces.named import end_config
from nago.study.manifest import MANIFEST, Manifest
from nago.study.options import OPTION_KEYS, Options, is_of_networks
from nago.study.starts import is_study, start_configs, start_entries
from nago.study.tasks import TRAINING_METRICS
from nago.train.settings import EXECUTION_KEYS, MAX_EPOCHS, RECIPE_KEYS, Execution, Recipe
from nago.trial import Config

if TYPE_CHECKING:
    from nago.search_spaces.space import SearchSpace

DEFAULT_TRIALS = 100
MAX_TRIALS = 1_000_000
MAX_REPEATS = 1_000
STOP_KEYS = ("trials", "total_epochs", "max_hours")
CHANGEABLE_KEYS = (*STOP_KEYS, "limits", "plugins", "keep_checkpoints", "data_dir", *ENGINE_KEYS, *EXECUTION_KEYS)
_RECIPE_KEYS = tuple(key for key in RECIPE_KEYS if key != "epochs")
_TRAINING_KEYS = ("train_size", "val_size", *_RECIPE_KEYS)
_BUDGET_KEYS = ("min_epochs", "max_epochs", "eta")
SEARCH_KEYS = (
    *(
        "dataset",
        "split",
        "image_size",
        "space",
        "method",
        "objectives",
        "budgets",
        "repeats",
        "start_from",
        "seed",
        "output",
    ),
    *(*_BUDGET_KEYS, *_TRAINING_KEYS, *SPACE_KEYS, *OPTION_KEYS, *CHANGEABLE_KEYS),
)
_SINGULARS = ("objective", "limit", "plugin", "pin", "range")


def search_keywords(given: Mapping[str, Any]) -> dict[str, Any]:
    """`given` under the names of SEARCH_KEYS, without its Nones. A flag's singular name stands for the plural."""
    named = values.keywords("search setting", given, SEARCH_KEYS + _SINGULARS)
    if both := [key for key in _SINGULARS if key in named and f"{key}s" in named]:
        raise ConfigError(f"{both[0]} and {both[0]}s are one setting. Keep one.")
    return {f"{key}s" if key in _SINGULARS else key: value for key, value in named.items() if value is not None}


class Request:
    """The checked settings of one call. `training` is whether trials train networks, and do not call a function."""

    def __init__(self, settings: Mapping[str, Any], training: bool, has_known: bool) -> None:
        self.given = given = search_keywords(settings)
        self.folder: Path | None = values.path("output", given["output"]) if "output" in given else None
        self.stored = Manifest.read(self.folder) if self.folder and (self.folder / MANIFEST).exists() else None
        self.training, self.space = training, given.get("space", "hnag")
        self.space = getattr(self.space, "blueprint", None) or self.space
        self.of_generators = isinstance(self.space, str | Blueprint)
        self.refines = hasattr(self.space, "record") and is_of_networks(self.space)
        if training and not (self.of_generators or self.refines):
            raise ConfigError(
                f"space is {show(self.space)}, not a name. A ConfigurationSpace needs a function as task."
            )
        unused = (*(() if training else _TRAINING_KEYS), *(() if self.of_generators else SPACE_KEYS))
        if idle := [key for key in unused if key in given]:
            raise ConfigError(f"{idle[0]} has no effect with a space or a task of your own. Remove it.")

        method = given.get("method", "delta-nas" if is_of_networks(self.space) else "bohb")
        self.optimizer = method if isinstance(method, type) and issubclass(method, Optimizer) else None
        self.method = method.__name__ if self.optimizer else values.choice("method", method, METHODS)
        preset, budgets = None if self.optimizer else METHODS[self.method], self._budgets()
        if preset and preset.extra:
            need(preset.extra, f"The method {self.method}", preset.extra)
        self.options = Options(given, self.method, preset, self.space)
        if training and ranks.count() > 1:
            raise ConfigError("torchrun spreads one network over several GPUs. Start a search without it.")
        self.budgets = budgets[-1:] if preset and not preset.schedule else budgets
        self.repeats = values.integer("repeats", given.get("repeats", 1), 1, MAX_REPEATS)
        self.seed, self.execution = values.seed(given.get("seed", 0)), Execution.among(given)
        self.engine = EngineSettings(given, self.folder, self.execution.device if training else None)
        self.keep_checkpoints = values.boolean("keep_checkpoints", given.get("keep_checkpoints", False))
        self.objectives, self.limits, self.stop = self._objectives(has_known), self._limits(has_known), self._stop()

        plugins = given.get("plugins", [])
        self.plugins = [str(plugin) for plugin in ([plugins] if isinstance(plugins, str) else values.items(plugins))]
        for plugin in self.plugins:
            load_plugin(plugin)
        if self.folder and self.stored and not self.plugins:
            self.stored.load_plugins(self.folder)

    def _budgets(self) -> list[int]:
        def epochs(name: str, value: object) -> int:
            return values.integer(name, value, 1, MAX_EPOCHS)

        given = self.given
        if "budgets" not in given:
            high = epochs("max_epochs", given.get("max_epochs", 120))
            low = epochs("min_epochs", given.get("min_epochs", max(1, high // 4)))
            return geometric_budgets(low, high, values.number("eta", given.get("eta", 2), 1.1, 1e6))
        if clash := [key for key in _BUDGET_KEYS if key in given]:
            raise ConfigError(f"budgets and {clash[0]} both set the budgets. Keep one.")
        budgets = [epochs("Each of budgets", budget) for budget in values.items(given["budgets"])]
        if not 1 <= len(budgets) <= MAX_RUNGS or budgets != sorted(set(budgets)):
            raise ConfigError(f"budgets must be 1 to {MAX_RUNGS} rising numbers of epochs, but is {show(budgets)}.")
        return budgets

    def _objectives(self, has_known: bool) -> list[str]:
        default = ["val_error" if self.training else "error"]
        default += ["memory"] if self.method in ("mobo", "mo-bohb") and self.of_generators else []
        names = [name for entry in values.items(self.given.get("objectives", default)) for name in values.items(entry)]
        if self.training and not has_known:
            names = [values.choice("objective", name, TRAINING_METRICS + COSTS) for name in names]
        texts = {name for name in names if isinstance(name, str)}
        if not 1 <= len(texts) == len(names) <= MAX_OBJECTIVES:
            raise ConfigError(f"objectives must be 1 to {MAX_OBJECTIVES} different names, but is {show(names)}.")
        if len(names) > 1 and not self.optimizer and is_of_networks(self.space):
            raise ConfigError(f"A refinement minimises one objective, but got {show(names)}. Bound others by --limit.")
        if len(names) > 1 and not self.optimizer and (other := METHODS[self.method].for_several):
            raise ConfigError(
                f"{self.method} minimises one objective, but got {show(names)}. Use --method {other} or mf-bo, or "
                "bound the others by --limit."
            )
        return names

    def _limits(self, has_known: bool) -> dict[str, float]:
        if "limits" not in self.given:
            return self.stored.limits if self.stored else {}
        limits = values.pairs("limit", self.given["limits"] or {})
        if limits and not has_known:
            if not (self.of_generators or self.refines):
                raise ConfigError("A limit in a space of your own needs known=, a function from config to costs.")
            limits = values.keywords("counted cost", limits, COSTS)
        return {name: values.positive(f"The limit on {name}", limit) for name, limit in limits.items()}

    def _stop(self) -> dict[str, float]:
        given, stop = self.given, dict[str, float]()
        if "trials" in given:
            stop["trials"] = values.integer("trials", given["trials"], 1, MAX_TRIALS)
        if "total_epochs" in given:
            low = self.budgets[0]
            stop["total_epochs"] = values.integer("total_epochs", given["total_epochs"], low, MAX_TRIALS * low)
        if "max_hours" in given:
            stop["max_hours"] = values.positive("max_hours", given["max_hours"])
        return stop or (self.stored.stop if self.stored else {"trials": DEFAULT_TRIALS})

    @property
    def where(self) -> dict[str, Any]:
        return {key: self.given.get(key) for key in ("data_dir", "split")}

    def describe(self) -> DataInfo:
        if not self.training and not {"dataset", "image_size"} & self.given.keys():
            return BUILT_IN["cifar10"]  # For a task of one's own, the shape that `sample` assumes.
        dataset = self.given.get("dataset", "digits" if self.training else "cifar10")
        return describe_dataset(dataset, self.given.get("image_size"), **self.where)

    def sizes(self, available: int) -> tuple[int, int]:
        """The numbers of training and of validation images."""
        train_size, val_size = (
            values.integer(key, self.given[key], low) if key in self.given else None
            for key, low in (("train_size", 2), ("val_size", 1))
        )
        return search_sizes(available, train_size, val_size)

    def manifest(self, info: DataInfo) -> Manifest:
        """The study that this asks for, on data of that shape. It still lacks what only loading the data tells."""
        settings = {"method": self.method, "objectives": self.objectives, "budgets": self.budgets, "seed": self.seed}
        settings |= {"task": "training" if self.training else "your own", "shape": info.shape}
        stored_space, space = self._space(info.shape)
        settings |= {"repeats": self.repeats, "start_from": self._starts(space)} | self.options.settings
        if self.training:
            train_size, val_size = self.sizes(info.train_images)
            # Every budget gets the recipe of the largest, so that short trials rank generators as long ones do.
            given = {"drop_path": 0, "aux_weight": 0} | self.given | {"epochs": self.budgets[-1]}
            recipe = asdict(Recipe.suited(given, info.augment, info.image_size, train_size))
            settings |= {"train_size": train_size, "val_size": val_size} | {key: recipe[key] for key in _RECIPE_KEYS}
        return Manifest(settings, stored_space, self.stop, self.limits, [], None, None)

    def _starts(self, space: "SearchSpace") -> list[Config]:
        if self.refines:
            return list(self.space.starts)
        given = self.given.get("start_from", [])
        earlier: list[Config] = self.stored.settings["start_from"] if self.stored else []
        if earlier and any(map(is_study, start_entries(given))):  # That study may have gone on, or be gone.
            return earlier
        return start_configs(given, space, self.seed)

    def own_space(self) -> "SearchSpace":
        from nago.search_spaces.space import SearchSpace

        return self.space if isinstance(self.space, SearchSpace) else SearchSpace(self.space)

    def _space(self, shape: Mapping[str, int]) -> tuple[dict[str, Any], "SearchSpace"]:
        """As it is stored, and as it is used."""
        from nago.search_spaces.space import SearchSpace

        if self.refines:
            if self.space.shape != shape:
                raise ConfigError(
                    f"The network is for {self.space.shape}, but the data set has {dict(shape)}. Give its --dataset."
                )
            self.space.architecture(self.space.member(0))  # Refuses a max_params that leaves no room.
            return {"networks": self.space.record}, self.space
        if not self.of_generators:
            space = self.own_space()
            return {"configspace": space.to_dict()}, space
        blueprint = self.space
        if not isinstance(blueprint, Blueprint):
            earlier = self.stored.blueprint if self.stored else None
            blueprint = make_blueprint(self.space, shape["image_size"], self.given, earlier)
            _check_room(blueprint, shape)
        return {"generators": blueprint.to_dict()}, SearchSpace.of_generators(blueprint)


def _check_room(blueprint: Blueprint, shape: Mapping[str, int]) -> None:
    """Refuse a space in which neither end has room under the parameter limit."""
    errors = []
    for high in False, True:
        try:
            blueprint.generator(end_config(blueprint, high) | {"size": 1}).sample(0, **shape)
            return
        except PluginError:
            raise
        except ConfigError as error:
            errors.append(error)
    raise errors[0]
