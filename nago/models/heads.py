"""The new last layer of a pretrained network."""

from typing import Any

from torch import Tensor, nn


class ProbeHead(nn.Linear):
    """A linear layer on centred features. Without that, a small drift of the features would undo a probe.

    Only features that vary by more than 1 are scaled. To magnify the faint ones costs points once the network is tuned.
    """

    def __init__(self, features: int, outputs: int) -> None:
        super().__init__(features, outputs)
        self.norm = nn.BatchNorm1d(features, eps=1.0, affine=False)

    def forward(self, x: Tensor) -> Tensor:
        norm: Any = self.norm
        if norm.training:
            return super().forward(norm(x.reshape(-1, self.in_features)).reshape(x.shape))
        return super().forward((x - norm.running_mean) * (norm.running_var + norm.eps).rsqrt())  # ONNX takes this form.


def with_probe_head(model: nn.Module, head: object) -> nn.Module:
    """`model` with a ProbeHead in the place of `head`, if that is one linear layer of it."""
    for name, part in list(model.named_modules()):
        if part is head and isinstance(part, nn.Linear):
            model.set_submodule(name, ProbeHead(part.in_features, part.out_features))
    return model
