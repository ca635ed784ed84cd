"""Any ConfigSpace space, with plain JSON configs and no random state of its own."""

import copy
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import ConfigSpace as CS
import numpy as np
from ConfigSpace.exceptions import ForbiddenValueError
from ConfigSpace.hyperparameters import IntegerHyperparameter, NumericalHyperparameter
from ConfigSpace.util import deactivate_inactive_hyperparameters

from nago import values
from nago.errors import ConfigError, show
from nago.generators import Generator
from nago.search_spaces.blueprint import Blueprint
from nago.search_spaces.named import SPACE_KEYS, make_blueprint
from nago.trial import Config


def _plain(name: str, value: object) -> Any:
    def convert(value: object) -> object:
        if isinstance(value, np.generic | np.ndarray):
            return value.tolist()
        raise ConfigError(f"{name} holds {show(value)}, but configs are plain JSON. Use text or numbers for choices.")

    return json.loads(json.dumps(value, default=convert))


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
    """As ConfigSpace has them; `plain` has their JSON forms."""
    plain: tuple[Any, ...] = ()
    ordered: bool = True

    @classmethod
    def of(cls, parameter: Any) -> Self:
        if isinstance(parameter, NumericalHyperparameter):
            low, high = float(parameter.lower), float(parameter.upper)
            levels = int(high - low + 1) if isinstance(parameter, IntegerHyperparameter) else 0
            return cls(parameter.name, low, high, parameter.log, levels)
        ordered = isinstance(parameter, CS.OrdinalHyperparameter)
        listed = parameter.sequence if ordered else getattr(parameter, "choices", None) or [parameter.value]
        plain = tuple(_plain(parameter.name, choice) for choice in listed)
        return cls(parameter.name, 0, len(plain) - 1, False, len(plain), tuple(listed), plain, ordered)

    def _ends(self) -> tuple[float, float]:
        low, high = (self.low - 0.5, self.high + 0.5) if self.levels else (self.low, self.high)
        return (math.log(low), math.log(high)) if self.log else (low, high)

    def encode(self, value: Any) -> float:
        low, high = self._ends()
        number = self.plain.index(value) if self.choices else value
        return float(((math.log(number) if self.log else number) - low) / (high - low))

    def decode(self, unit: float) -> Any:
        low, high = self._ends()
        number = low + unit * (high - low)
        number = min(self.high, max(self.low, math.exp(number) if self.log else number))
        return self.choices[round(number)] if self.choices else round(number) if self.levels else number


class SearchSpace:
    """A config is a dict of plain JSON values. It lacks the keys whose conditions do not hold."""

    def __init__(self, configuration_space: CS.ConfigurationSpace, blueprint: Blueprint | None = None) -> None:
        if not isinstance(configuration_space, CS.ConfigurationSpace) or not len(configuration_space):
            raise ConfigError(
                f"space must be a name or a ConfigurationSpace with keys, not {show(configuration_space)}."
            )
        self.configuration_space = copy.deepcopy(configuration_space)
        self._blueprint = blueprint
        self.dimensions = [Dimension.of(parameter) for parameter in self.configuration_space.values()]

    @classmethod
    def named(cls, name: str, image_size: int = 32, **settings: Any) -> Self:
        """A space of generators, such as "hnag". `settings` are as for `search`: `pins`, `ranges`, `max_params`, ..."""
        return cls.of_generators(make_blueprint(name, image_size, values.keywords("setting", settings, SPACE_KEYS)))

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

    def generator(self, config: Config) -> Generator:
        if not self._blueprint:
            raise ConfigError("This space is your own, and its configs are not generators. See SearchSpace.named.")
        return self._blueprint.generator(config)

    def to_dict(self) -> dict[str, Any]:
        """ConfigSpace's own format, less the version of the library, which may differ on resuming."""
        record: dict[str, Any] = _plain("space", self.configuration_space.to_serialized_dict())
        return record | {"python_module_version": None}

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> Self:
        return cls(CS.ConfigurationSpace.from_serialized_dict(copy.deepcopy(dict(record))))

    def _config(self, configuration: CS.Configuration) -> Config:
        return {key: _plain(key, value) for key, value in configuration.items()}

    def sample(self, rng: np.random.Generator) -> Config:
        self.configuration_space.seed(int(rng.integers(2**31)))
        return self._config(self.configuration_space.sample_configuration())

    def encode(self, config: Config) -> np.ndarray:
        """A number in 0..1 for each dimension, and NaN for each that `config` lacks."""
        return np.array([dim.encode(config[dim.name]) if dim.name in config else np.nan for dim in self.dimensions])

    def decode(self, vector: np.ndarray) -> Config | None:
        """The config at a point without NaNs, or None if the space forbids it."""
        given = {dim.name: dim.decode(float(unit)) for dim, unit in zip(self.dimensions, vector, strict=True)}
        try:
            return self._config(deactivate_inactive_hyperparameters(given, self.configuration_space))
        except ForbiddenValueError:
            return None

    def mutate(self, config: Config, rng: np.random.Generator) -> Config:
        """`config` with one key drawn anew; or unchanged, if 100 tries find no such neighbour."""
        vector = self.encode(config)
        for _ in range(100):
            anew = np.isnan(vector) | (np.arange(len(vector)) == rng.choice(np.flatnonzero(~np.isnan(vector))))
            if (found := self.decode(np.where(anew, rng.random(len(vector)), vector))) is not None:
                kept = {dim.name for dim, drawn in zip(self.dimensions, anew, strict=True) if not drawn}
                if (found := {key: config[key] if key in kept else value for key, value in found.items()}) != config:
                    return found
        return config
