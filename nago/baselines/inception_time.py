"""One network of InceptionTime (Ismail Fawaz et al., 2020), the usual baseline for signals."""

import torch
from torch import Tensor, nn

_FILTERS = 32
_WIDTH = 4 * _FILTERS
_KERNEL_SIZES = (39, 19, 9)
"""The paper has 40, 20 and 10. Odd lengths need no uneven padding."""


class _Inception(nn.Module):
    """Three long convolutions behind a bottleneck, beside a max-pool."""

    def __init__(self, inputs: int) -> None:
        super().__init__()
        narrowed = _FILTERS if inputs > 1 else 1
        self.bottleneck = nn.Conv1d(inputs, narrowed, 1, bias=False) if inputs > 1 else nn.Identity()
        self.branches = nn.ModuleList(
            nn.Conv1d(narrowed, _FILTERS, length, padding=length // 2, bias=False) for length in _KERNEL_SIZES
        )
        self.pooled = nn.Sequential(nn.MaxPool1d(3, 1, 1), nn.Conv1d(inputs, _FILTERS, 1, bias=False))
        self.norm = nn.BatchNorm1d(_WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        narrow = self.bottleneck(x)
        joined: Tensor = self.norm(torch.cat([*(branch(narrow) for branch in self.branches), self.pooled(x)], 1))
        return joined.relu()


class InceptionTime(nn.Module):
    """Two residual blocks of three modules each, a global average and a linear layer."""

    def __init__(self, shape: tuple[int, ...], classes: int) -> None:
        super().__init__()
        self.input_shape = tuple(shape)
        entries = shape[0], _WIDTH
        self.blocks = nn.ModuleList(
            nn.Sequential(_Inception(inputs), _Inception(_WIDTH), _Inception(_WIDTH)) for inputs in entries
        )
        self.shortcuts = nn.ModuleList(
            nn.Sequential(nn.Conv1d(inputs, _WIDTH, 1, bias=False), nn.BatchNorm1d(_WIDTH)) for inputs in entries
        )
        self.classifier = nn.Linear(_WIDTH, classes)

    def forward(self, x: Tensor) -> Tensor:
        for block, shortcut in zip(self.blocks, self.shortcuts, strict=True):
            x = (block(x) + shortcut(x)).relu()
        logits: Tensor = self.classifier(x.mean(2))
        return logits
