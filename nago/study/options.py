"""Check that a method suits its space, and read the settings that only some methods have."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from nago import values
from nago.errors import ConfigError
from nago.optimizers.methods import METHODS, Method

if TYPE_CHECKING:
    from nago.refinement.encoder import Encoder

OPTION_KEYS = ("encoder", "proxy", "pairs")
PROXY_NAMES = ("naswot", "zen", "synflow")
MAX_PAIRS = 2_000
_BASELINES = ("evolution", "random")


def is_of_networks(space: object) -> bool:
    from nago.refinement.space import NetworkSpace

    return isinstance(space, NetworkSpace)


class Options:
    """`settings` is what a study stores of them. `method` is None for a user's own."""

    def __init__(self, given: Mapping[str, Any], name: str, method: Method | None, space: Any) -> None:
        if method and method.refines and not is_of_networks(space):
            raise ConfigError(f"{name} searches single networks. Run nago refine on a study or an architecture.")
        if method and not method.refines and name not in _BASELINES and is_of_networks(space):
            fit = [*(key for key, found in METHODS.items() if found.refines), *_BASELINES]
            raise ConfigError(f"{name} does not search single networks. Choose from: {', '.join(fit)}.")
        self.settings = dict(method.options if method else {})
        if idle := [key for key in OPTION_KEYS if key in given and key not in self.settings]:
            raise ConfigError(f"{idle[0]} has no effect with the method {name}. Remove it.")
        if "proxy" in given:
            self.settings["proxy"] = "zen" if values.find(given["proxy"], ["zen-score"]) else given["proxy"]
            self.settings["proxy"] = values.choice("proxy", self.settings["proxy"], PROXY_NAMES)
        if "pairs" in given:
            self.settings["pairs"] = values.integer("pairs", given["pairs"], 2, MAX_PAIRS)
        self.encoder = _encoder(given["encoder"], space) if "encoder" in given else None
        if self.encoder:
            self.settings["encoder"] = self.encoder.fingerprint


def _encoder(given: Any, space: Any) -> "Encoder":
    from nago.refinement.encoder import Encoder

    encoder = given if isinstance(given, Encoder) else Encoder.load(given)
    if encoder.fields != space.fields:
        raise ConfigError("The encoder was pre-trained on another kind of network. Leave it out to pre-train one.")
    return encoder
