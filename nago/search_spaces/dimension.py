"""One key of a space, as a number from 0 to 1."""

import json
import math
from dataclasses import dataclass
from typing import Any, Self

import ConfigSpace as CS
import numpy as np
from ConfigSpace.hyperparameters import IntegerHyperparameter, NumericalHyperparameter

from nago import values
from nago.errors import ConfigError, show


def plain_value(name: str, value: object) -> Any:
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
        plain = tuple(plain_value(parameter.name, choice) for choice in listed)
        return cls(parameter.name, 0, len(plain) - 1, False, len(plain), tuple(listed), plain, ordered)

    def _ends(self) -> tuple[float, float]:
        low, high = (self.low - 0.5, self.high + 0.5) if self.levels else (self.low, self.high)
        return (math.log(low), math.log(high)) if self.log else (low, high)

    def number(self, value: Any) -> Any:
        """A number as it is, and a choice as its index."""
        return self.plain.index(value) if self.choices else value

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
        if (plain := plain_value(self.name, value)) in self.plain:
            return self.plain[self.plain.index(plain)]
        names = {str(choice): choice for choice in self.plain}
        return names[values.choice(self.name, str(value), names)]
