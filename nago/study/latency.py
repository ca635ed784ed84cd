"""Time a search's networks in the driver, one at a time and before they train."""

import contextlib
import functools
import hashlib
import json
import pkgutil
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nago.architecture.limits import LATENCY
from nago.architecture.network import Architecture
from nago.core import files, seeds, values
from nago.core.errors import ConfigError, PluginError, message_of, need, show
from nago.settings.search import RUNTIMES

if TYPE_CHECKING:
    from torch import nn

CUSTOM_FUNCTION = "your function"
_SAMPLES, _DRAWS = "latencies.json", 20
_REMEMBERED = 1_024
_DESCRIPTIONS = {
    "cpu": "PyTorch on one thread of this machine",
    "onnx": "ONNX Runtime on one thread of this machine",
    "cuda": "PyTorch on this machine's GPU",
}


class Timer:
    """`how` is the setting `latency`. A network that comes again gets the figure that it had."""

    def __init__(self, how: Any) -> None:
        self.name: str = CUSTOM_FUNCTION if callable(how) else how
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

        from nago.models.network import create_model

        with torch.random.fork_rng([]):
            return self.of_model(create_model(arch, pretrained=False))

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


def sample_in_time(
    draw: Callable[[int], Architecture], seed: int, limit: float, timer: Timer, study: Path
) -> Architecture:
    """The sample of `seed`, or the first of further ones that keeps the limit.

    The study keeps their latencies, so that noise cannot change which network a seed gives.
    """
    path = study / _SAMPLES
    known = files.unstamp(files.read_json(path), "latencies", 1, path) if path.exists() else {}
    tried = []
    for own in [seed, *(seeds.derive(seed, "in time", attempt) for attempt in range(_DRAWS - 1))]:
        arch = draw(own)
        key = hashlib.sha256(json.dumps(arch.to_dict()).encode()).hexdigest()[:16]
        if key not in known:
            known[key] = timer.of_architecture(arch)
            with contextlib.suppress(OSError):  # A study may be read-only.
                files.write_json(path, files.stamp("latencies", 1) | known)
        if known[key] <= limit:
            return arch
        tried.append(known[key])
    raise ConfigError(
        f"{_DRAWS} samples in a row took at least {min(tried):.4g} ms, which is over the limit of {limit:.4g}. Choose "
        f"another --trial or a smaller size, or give --limit {LATENCY}=none."
    )
