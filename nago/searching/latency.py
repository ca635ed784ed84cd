"""Time a search's networks in the driver, one at a time and before they train."""

import functools
import pkgutil
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from nago import values
from nago.architecture import Architecture
from nago.errors import ConfigError, PluginError, message_of, need, show
from nago.settings.search import RUNTIMES

if TYPE_CHECKING:
    from torch import nn

LATENCY = "latency"
OWN_FUNCTION = "your function"
_REMEMBERED = 1_024
_DESCRIPTIONS = {
    "cpu": "PyTorch on one thread of this machine",
    "onnx": "ONNX Runtime on one thread of this machine",
    "cuda": "PyTorch on this machine's GPU",
}


class Timer:
    """`how` is the setting `latency`. A network that comes again gets the figure that it had."""

    def __init__(self, how: Any) -> None:
        self.name: str = OWN_FUNCTION if callable(how) else how
        self._function: Callable[[Any], Any] | None = how if callable(how) else None
        if how == "onnx":
            for module in "onnx", "onnxruntime":
                need(module, "latency=onnx", extra="onnx")
        elif how == "cuda":
            from nago.train.device import pick_device

            pick_device("cuda")
        elif not callable(how) and how not in RUNTIMES:
            try:
                self._function = pkgutil.resolve_name(how)
            except (ImportError, AttributeError, ValueError) as error:
                raise ConfigError(f"latency is {show(how)}, which cannot be imported: {message_of(error)}.") from error
        self.of_architecture = functools.lru_cache(_REMEMBERED)(self._of_architecture)

    def __str__(self) -> str:
        return f"the milliseconds for one image, by {_DESCRIPTIONS.get(self.name, self.name)}"

    def _of_architecture(self, arch: Architecture) -> float:
        import torch

        from nago.models import create_model

        with torch.random.fork_rng([]):
            return self.of_model(create_model(arch))

    def of_model(self, model: "nn.Module") -> float:
        """`model` has an `input_shape`."""
        from nago.inference.latency import steady_latency

        if not self._function:
            return steady_latency(model, self.name)
        try:
            return values.number("Its result", self._function(model.eval()), 0)
        except Exception as error:  # A user's code raises what it likes.
            raise PluginError(
                f"The latency function must return a model's milliseconds. {type(error).__name__}: {message_of(error)}"
            ) from error
