"""Pretrained weights, and a trunk that is cut from them, as plain data."""

import statistics
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import PurePath
from typing import Any, Self

from nago.core import sizes, values
from nago.core.errors import ConfigError, message_of, printable
from nago.core.sizes import Sides, Size

_RELATIVE_RATE = 0.011
WHOLE = -1
"""The cut before the classifier. Its maps are the network's pooled features, of one pixel."""


@dataclass(frozen=True)
class Weights:
    """Which pretrained weights a network began with, and all that builds it again without them.

    `name` is timm/NAME.TAG or an absolute folder. `arguments` are those of timm's `architecture`, and `config` has some
    keys of its `pretrained_cfg`. `scale` is the median, over its filters and matrices, of their root mean square.
    """

    name: str
    sha256: str
    licence: str | None
    architecture: str
    arguments: Mapping[str, Any] = field(hash=False)
    config: Mapping[str, Any] = field(hash=False)
    has_batch_norm: bool = False
    has_depthwise: bool = False
    scale: float = 0.0

    def __str__(self) -> str:
        return printable(f"{self.name} (licence: {self.licence or 'not stated'})")

    @property
    def learning_rate(self) -> float:
        """AdamW's for tuning it. A step is as long whatever the weights are, so small ones need a low rate.

        Transformers and ConvNeXts lose what they have learnt at the rates that suit networks with BatchNorm.
        """
        return min(float(f"{_RELATIVE_RATE * self.scale:.0e}"), 4e-3 if self.has_batch_norm else 1e-4)

    def moments(self, channels: int) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """The mean and deviation of each channel that it expects of 8-bit pixels."""
        mean, std = (
            tuple(own) if len(own) == channels else (statistics.fmean(own),) * channels
            for own in (self.config["mean"], self.config["std"])
        )
        return mean, std


@dataclass(frozen=True)
class Trunk:
    """A pretrained network up to `cut`, an index into timm's `forward_intermediates`, for one shape of image.

    Its maps have `width` channels and those `sides`. The costs were measured, and are as in `Costs`.
    """

    weights: Weights
    cut: int
    image_size: Size
    channels: int
    width: int
    sides: Sides
    params: int
    flops: int
    memory: float
    peak_memory: float

    def __post_init__(self) -> None:
        whole = {"cut": WHOLE, "channels": 1, "width": 1, "params": 0, "flops": 0}
        values.settle(
            self,
            **{name: values.integer(f"The trunk's {name}", getattr(self, name), low) for name, low in whole.items()},
            **{
                name: values.number(f"The trunk's {name}", getattr(self, name), 0) for name in ("memory", "peak_memory")
            },
            image_size=sizes.checked("The trunk's image_size", self.image_size),
            sides=sizes.sides(sizes.checked("The trunk's sides", self.sides)),
        )

    def __str__(self) -> str:
        part = "" if self.cut == WHOLE else f" up to cut {self.cut},"
        return printable(f"{self.weights.name}{part} at {sizes.text(self.image_size)}")

    @property
    def label(self) -> str:
        """A short name without spaces, such as mobilenetv3_large_100.ra_in1k:4@80."""
        cut = "" if self.cut == WHOLE else f":{self.cut}"
        return f"{PurePath(self.weights.name).name}{cut}@{sizes.flag(self.image_size)}"

    @property
    def input_shape(self) -> sizes.Shape:
        return sizes.input_shape(self.channels, self.image_size)

    def to_dict(self) -> dict[str, Any]:
        size = self.image_size if isinstance(self.image_size, int) else list(self.image_size)
        return asdict(self) | {"image_size": size, "sides": list(self.sides)}

    @classmethod
    def of(cls, record: Any) -> Self:
        """From itself, or from what `to_dict` gave."""
        if isinstance(record, cls):
            return record
        try:
            return cls(**{**record, "weights": Weights(**record["weights"])})
        except (TypeError, KeyError) as error:
            raise ConfigError(f"trunk is not as NAGO wrote it ({message_of(error)}). Restore it.") from error
