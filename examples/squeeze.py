from torch import Tensor, nn

import nago


@nago.register_operation("squeeze")
class SqueezeExcite(nn.Module):
    """A 3x3 convolution whose channels are scaled by gates that see the whole map."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        hidden = max(1, outputs // 4)
        self.conv = nn.Sequential(
            nn.ReLU(), nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs)
        )
        self.gates = nn.Sequential(nn.Conv2d(outputs, hidden, 1), nn.ReLU(), nn.Conv2d(hidden, outputs, 1))

    def forward(self, x: Tensor) -> Tensor:
        x = self.conv(x)
        return x * self.gates(x.mean((2, 3), keepdim=True)).sigmoid()
