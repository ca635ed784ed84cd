"""One key of a space, as a number from 0 to 1."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import ConfigSpace as CS
import numpy as np
from ConfigSpace.hyperparameters import IntegerHyperparameter, NumericalHyperparameter

from nago import values
from nago.errors import ConfigError, show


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
