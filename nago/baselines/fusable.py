"""What our own baselines share: they train through the fused steps that sampled networks use."""

from typing import Any

import torch
from torch import Tensor, nn

from nago.models.execution import can_compile, choose_execution
from nago.models.fused import Plain, can_fuse

Shape = tuple[int, ...]


class FusableNetwork(nn.Module):
    """A classifier whose `nn.Sequential` parts run fused in training. Set `tuned` to False to run them plainly.

    It takes normalised (images, channels, height, width) and gives float32 logits.
    """

    classifier: nn.Linear

    def __init__(self, shape: Shape, compiled: bool) -> None:
        super().__init__()
        self.input_shape = tuple(shape)
        self.compiled = compiled
        self.tuned = True

    def is_compiled(self) -> bool:
        """Whether training runs compiled steps: that was asked for, the model allows it, and they could be built."""
        return self.tuned and self.compiled and self.can_fuse() and can_compile(self._weight().device)

    def execution(self, images: Tensor) -> Any:
        """Fused steps serve training. Evaluation, tracing and models that a user has changed run plainly."""
        if not (self.tuned and self.training):
            return Plain()
        return choose_execution(images, self._weight().dtype, self.compiled, self.can_fuse)

    def forward(self, images: Tensor) -> Tensor:
        if len(self.input_shape) == 2:
            images = images.unsqueeze(2)
        run = self.execution(images)
        if self.tuned:
            images = images.contiguous(memory_format=torch.channels_last)
        logits = self._logits(run, images)
        return logits.to(torch.promote_types(logits.dtype, torch.float32))

    def _weight(self) -> Tensor:
        return next(self.parameters())

    def can_fuse(self) -> bool:
        return can_fuse(self._sequences(), [], self._weight().dtype)

    def _sequences(self) -> list[nn.Module]:
        """The parts that `_logits` gives to `run.layers`."""
        raise NotImplementedError

    def _logits(self, run: Any, images: Tensor) -> Tensor:
        raise NotImplementedError


def convolution(inputs: int, outputs: int, stride: int = 1) -> nn.Conv2d:
    """A 3x3 convolution for use before a BatchNorm."""
    return nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
