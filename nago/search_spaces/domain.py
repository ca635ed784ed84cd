"""A ConfigSpace space as methods see it: each key is a number from 0 to 1, and there is no random state."""

import copy
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import ConfigSpace as CS
import numpy as np
from ConfigSpace.conditions import Conjunction
from ConfigSpace.hyperparameters import IntegerHyperparameter, NumericalHyperparameter

from nago.core import sizes, values
from nago.core.errors import ConfigError, show
from nago.core.sizes import Size
from nago.core.trial import Config
from nago.generators.plugins import AnyGenerator
from nago.search_spaces.blueprints import Blueprint, make_blueprint
from nago.settings import SPACE, GeneratorSettings, SpaceSettings

_TRIES = 100


def plain_value(name: str, value: object) -> Any:
    """`value` with Python's types in place of NumPy's. Raises ConfigError for one that a journal cannot hold."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): plain_value(name, entry) for key, entry in value.items()}
    if isinstance(value, list):
        return [plain_value(name, entry) for entry in value]
    if isinstance(value, tuple):
        return tuple(plain_value(name, entry) for entry in value)
    if value is None or isinstance(value, str | int | float):
        return value
    raise ConfigError(f"{name} holds {show(value)}, which cannot be stored. Use text, numbers or tuples for choices.")


@dataclass(frozen=True)
class Dimension:
    """One key, mapped onto 0..1. Each of the `levels` values of a discrete key gets a bin of its own.

    ConfigSpace's own mapping gives the two end values of an integer range half the room of the others.
    """

    name: str
    low: float
    high: float
    log: bool = False
    levels: int = 0
    choices: tuple[Any, ...] = ()
    """As they were declared, less those of weight 0. ConfigSpace's own copies have passed through a NumPy array."""
    codes: tuple[float, ...] = ()
    """What stands for each choice in ConfigSpace's vectors."""
    ordered: bool = True

    @classmethod
    def of(cls, parameter: Any) -> Self:
        if isinstance(parameter, NumericalHyperparameter):
            low, high = float(parameter.lower), float(parameter.upper)
            levels = int(high - low + 1) if isinstance(parameter, IntegerHyperparameter) else 0
            return cls(parameter.name, low, high, parameter.log, levels)
        ordered = isinstance(parameter, CS.OrdinalHyperparameter)
        declared: dict[float, Any]
        if isinstance(parameter, CS.Constant):
            declared = {float(parameter.lower_vectorized): parameter.value}
        elif ordered:
            declared = dict(enumerate(parameter.sequence))
        else:
            declared = {code: choice for code, choice in enumerate(parameter.choices) if parameter.probabilities[code]}
        choices = plain_value(parameter.name, tuple(declared.values()))
        return cls(parameter.name, 0, len(choices) - 1, False, len(choices), choices, tuple(declared), ordered)

    def _ends(self) -> tuple[float, float]:
        low, high = (self.low - 0.5, self.high + 0.5) if self.levels else (self.low, self.high)
        return (math.log(low), math.log(high)) if self.log else (low, high)

    def number(self, value: Any) -> Any:
        """A number as it is, a choice as its index, and NaN for what is no choice."""
        if not self.choices:
            return value
        if value in self.choices:
            return self.choices.index(value)
        texts = list(map(json.dumps, self.choices))  # A list stands for a tuple in YAML, and in version-1 journals.
        return texts.index(json.dumps(value)) if json.dumps(value) in texts else math.nan

    def unit(self, numbers: Any) -> Any:
        low, high = self._ends()
        return ((np.log(numbers) if self.log else numbers) - low) / (high - low)

    def number_at(self, units: Any) -> Any:
        """The inverse of `unit`, within the range and whole where the key is. Both take arrays too."""
        low, high = self._ends()
        numbers = low + units * (high - low)
        numbers = np.clip(np.exp(numbers) if self.log else numbers, self.low, self.high)
        return (numbers.round().astype(int) if self.levels else numbers).tolist()

    def encode(self, value: Any) -> float:
        return float(self.unit(self.number(value)))

    def decode(self, unit: float) -> Any:
        return self.choices[self.number_at(unit)] if self.choices else self.number_at(unit)

    def read(self, value: object) -> Any:
        """A user's value for this key, which may be text."""
        if not self.choices:
            return (values.integer if self.levels else values.number)(self.name, value, self.low, self.high)
        if not math.isnan(index := self.number(plain_value(self.name, value))):
            return self.choices[index]
        names = {str(choice): choice for choice in self.choices}
        return names[values.choice(self.name, str(value), names)]


def _holds(condition: Any, vectors: np.ndarray) -> np.ndarray:
    """Marks the columns of `vectors` in which `condition` holds. One on an inactive key does not."""
    if not isinstance(condition, Conjunction):
        return np.asarray(condition.satisfied_by_vector_array(vectors) & ~np.isnan(vectors[condition.parent_vector_id]))
    parts = np.array([_holds(part, vectors) for part in condition.components])
    return np.asarray(parts.all(0) if isinstance(condition, CS.AndConjunction) else parts.any(0))


class SearchSpace:
    """The configs that an optimizer may propose.

    A config is a dict of values as they were declared. It lacks the keys whose conditions do not hold.
    """

    structure = "keys"
    """What an optimizer can make use of; see `Method.searches`."""
    default_method = "mf-bo"
    can_inherit = False
    """Whether a trial can start from the weights of another."""
    other_keys: tuple[str, ...] = ()
    """The keys of every config that are no dimensions."""

    def __init__(self, configuration_space: CS.ConfigurationSpace, blueprint: Blueprint | None = None) -> None:
        if not isinstance(configuration_space, CS.ConfigurationSpace) or not len(configuration_space):
            raise ConfigError(
                f"space must be a name or a ConfigurationSpace with keys, not {show(configuration_space)}."
            )
        self.configuration_space = copy.deepcopy(configuration_space)
        self.blueprint = blueprint
        self.dimensions = [Dimension.of(parameter) for parameter in self.configuration_space.values()]
        self.keys = {dimension.name: dimension for dimension in self.dimensions}

    @classmethod
    def named(cls, name: str, image_size: Size = 32, **settings: Any) -> Self:
        """A space of generators, such as "hnag". `settings` are as for `search`: `pins`, `ranges`, `max_params`, ..."""
        given = SPACE.read(settings)
        space, generator = replace(SpaceSettings.among(given), space=name), GeneratorSettings.among(given)
        return cls.of_generators(make_blueprint(space, generator, sizes.checked("image_size", image_size)))

    @classmethod
    def of_generators(cls, blueprint: Blueprint) -> Self:
        space = CS.ConfigurationSpace(blueprint.name)
        for key, span in blueprint.ranges.items():
            if len(span.choices) > 1:
                space.add(CS.CategoricalHyperparameter(key, span.choices))
            elif span.choices or span.low == span.high:
                space.add(CS.Constant(key, span.choices[0] if span.choices else span.read(key, span.low)))
            elif span.integer:
                space.add(CS.Integer(key, (math.ceil(span.low), math.floor(span.high)), log=span.log))
            else:
                space.add(CS.Float(key, (span.low, span.high), log=span.log))
        for key, (chooser, model) in blueprint.conditions().items():
            space.add(CS.EqualsCondition(space[key], space[chooser], model))
        return cls(space, blueprint)

    def current(self) -> "SearchSpace":
        """This space, with any keys that were added to its `configuration_space` since it was made."""
        is_current = self.dimensions == list(map(Dimension.of, self.configuration_space.values()))
        return self if is_current else SearchSpace(self.configuration_space, self.blueprint)

    def generator(self, config: Config) -> AnyGenerator:
        if not self.blueprint:
            raise ConfigError("This space is your own, and its configs are not generators. See SearchSpace.named.")
        return self.blueprint.generator(config)

    def to_dict(self) -> dict[str, Any]:
        """ConfigSpace's own format, less the version of the library, which may differ on resuming."""
        record: dict[str, Any] = plain_value("space", self.configuration_space.to_serialized_dict())
        return record | {"python_module_version": None}

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> Self:
        return cls(CS.ConfigurationSpace.from_serialized_dict(copy.deepcopy(dict(record))))

    def _apply_rules(self, vectors: np.ndarray) -> np.ndarray:
        """Set the inactive keys of ConfigSpace's `vectors`, (keys, configs), to NaN. Marks the configs it allows.

        ConfigSpace's own sampling drops active keys where And and Or are nested.
        """
        space = self.configuration_space
        for row, key in enumerate(self.keys):  # Parents come before children.
            for condition in space.parent_conditions_of[key]:
                vectors[row, ~_holds(condition, vectors)] = np.nan
        allowed = np.ones(vectors.shape[1], bool)
        for clause in space.forbidden_clauses:
            allowed &= ~clause.is_forbidden_vector_array(vectors)
        return allowed

    def sample(self, rng: np.random.Generator) -> Config:
        space = self.configuration_space
        space.seed(int(rng.integers(2**31)))
        while True:
            vector = space.sample_configuration().get_array().copy()
            for row in np.flatnonzero(np.isnan(vector)):
                vector[row] = space[self.dimensions[row].name].sample_vector(seed=space.random)
            if self._apply_rules(vector[:, None])[0]:
                break
        drawn = CS.Configuration(space, vector=vector)
        return {
            key: dim.choices[dim.codes.index(code)] if dim.choices else plain_value(key, drawn[key])
            for (key, dim), code in zip(self.keys.items(), vector, strict=True)
            if not np.isnan(code)
        }

    def as_declared(self, config: Config) -> Config:
        """`config` with each choice as it was declared, such as the tuple for a list or 1 for 1.0."""
        found = dict(config)
        for key, dim in self.keys.items():
            if dim.choices and key in config and not math.isnan(index := dim.number(config[key])):
                found[key] = dim.choices[index]
        return found

    def encode(self, config: Config) -> np.ndarray:
        """A number in 0..1 for each dimension, and NaN for each that `config` lacks."""
        return np.array([dim.encode(config[dim.name]) if dim.name in config else np.nan for dim in self.dimensions])

    def decode(self, vector: np.ndarray) -> Config | None:
        """The config at a point, or None if the space forbids it. A NaN counts as the middle of its range."""
        units = np.nan_to_num(vector, nan=0.5)
        for snapped in self.snap(units[None]):
            return {
                dim.name: dim.decode(float(unit))
                for dim, unit, active in zip(self.dimensions, units, ~np.isnan(snapped), strict=True)
                if active
            }
        return None

    def config_at(self, point: np.ndarray) -> Config:
        """The config at a point that `snap` gave."""
        if (config := self.decode(point)) is None:
            raise ValueError(f"the space forbids the point {point}")
        return config

    def snap(self, points: np.ndarray) -> np.ndarray:
        """For many points without NaNs at once, what `encode(decode(point))` gives. Forbidden ones are left out."""
        space = self.configuration_space
        numbers = [np.array(dim.number_at(units)) for dim, units in zip(self.dimensions, points.T, strict=True)]
        snapped = np.column_stack([dim.unit(found) for dim, found in zip(self.dimensions, numbers, strict=True)])
        if not space.conditions and not space.forbidden_clauses:
            return snapped
        vectors = np.empty(points.T.shape)
        for row, (dim, found) in enumerate(zip(self.dimensions, numbers, strict=True)):
            vectors[row] = np.array(dim.codes)[found] if dim.choices else space[dim.name].to_vector(found)
        allowed = self._apply_rules(vectors)
        return np.asarray(np.where(np.isnan(vectors.T), np.nan, snapped)[allowed])

    def features(self, points: np.ndarray) -> np.ndarray:
        """Encoded configs as places in which distance has a meaning. Two unordered choices lie half a range apart."""
        points = points.reshape(-1, len(self.dimensions))
        columns = [points[:, :0]]
        for dim, units in zip(self.dimensions, points.T[:, :, None], strict=True):
            if dim.levels != 1:
                chosen = np.floor(units * dim.levels) == np.arange(0 if dim.ordered else dim.levels)
                columns.append(np.nan_to_num(units, nan=0.5) if dim.ordered else chosen / math.sqrt(8))
        return np.hstack(columns)

    @property
    def feature_keys(self) -> np.ndarray:
        """For each column of `features`, its place among the keys that can vary."""
        widths = [1 if dim.ordered else dim.levels for dim in self.dimensions if dim.levels != 1]
        return np.repeat(np.arange(len(widths)), widths)

    def _redrawn(self, config: Config, anew: np.ndarray, rng: np.random.Generator) -> Config | None:
        """`config` with the keys that it lacks or `anew` marks drawn by chance. The others stay exact."""
        vector = self.encode(config)
        found = self.decode(np.where(anew | np.isnan(vector), rng.random(len(vector)), vector))
        if found is None:
            return None
        same = dict(zip(self.keys, abs(self.encode(found) - vector) < 1e-12, strict=True))
        return {key: config[key] if same[key] else value for key, value in found.items()}

    def mutate(self, config: Config, rng: np.random.Generator) -> Config:
        """`config` with one key drawn anew; or unchanged, if 100 tries find no such neighbour."""
        for _ in range(_TRIES):
            key = list(config)[rng.integers(len(config))]
            if (found := self._redrawn(config, np.array([name == key for name in self.keys]), rng)) and found != config:
                return found
        return config

    def complete(self, partial: Config, rng: np.random.Generator) -> Config:
        """A config that has the values of `partial`, less those that its own choices switch off."""
        fitting = []
        for _ in range(_TRIES):
            found = self._redrawn(partial, np.zeros(len(self.keys), bool), rng)
            if found and all(found.get(key, value) == value for key, value in partial.items()):
                fitting.append(found)
                if partial.keys() <= found.keys():
                    break
        if not fitting:
            raise ConfigError(f"The space holds no config with {show(partial)}. Change or remove it.")
        return max(fitting, key=lambda found: len(found.keys() & partial.keys()))
