"""The network that DARTS (Liu et al., 2019) stacks from its cells for CIFAR."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nago import values
from nago.errors import ConfigError, show
from nago.models.blocks import auxiliary_head
from nago.refinement.darts import EDGES, NODES, OPS, Genotype, source_count

WIDTH = 36
CELLS = 20
_STEM_FACTOR = 3


class FactorizedReduction(nn.Module):
    """Halves the resolution by two strided 1x1 convolutions, the second of them shifted by one pixel.

    Slices do the striding: on a CPU, torch 2.14 corrupts memory in a narrow strided 1x1 convolution's backward pass.
    """

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.even = nn.Conv2d(inputs, outputs // 2, 1, bias=False)
        self.odd = nn.Conv2d(inputs, outputs - outputs // 2, 1, bias=False)
        self.norm = nn.BatchNorm2d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        x = x.relu()
        shifted = F.pad(x[:, :, 1:, 1:], (0, 1, 0, 1))
        result: Tensor = self.norm(torch.cat([self.even(x[:, :, ::2, ::2]), self.odd(shifted[:, :, ::2, ::2])], 1))
        return result


class _Zero(nn.Module):
    def __init__(self, stride: int) -> None:
        super().__init__()
        self.stride = stride

    def forward(self, x: Tensor) -> Tensor:
        return 0 * x[:, :, :: self.stride, :: self.stride]


def _projection(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.ReLU(), nn.Conv2d(inputs, outputs, 1, bias=False), nn.BatchNorm2d(outputs))


def _separable(width: int, kernel: int, stride: int, dilation: int = 1) -> list[nn.Module]:
    depthwise = nn.Conv2d(width, width, kernel, stride, dilation * (kernel // 2), dilation, groups=width, bias=False)
    return [nn.ReLU(), depthwise, nn.Conv2d(width, width, 1, bias=False), nn.BatchNorm2d(width)]


def _operation(name: str, width: int, stride: int) -> nn.Module:
    if name == "none":
        return _Zero(stride)
    if name == "skip_connect":
        return nn.Identity() if stride == 1 else FactorizedReduction(width, width)
    if name == "max_pool_3x3":
        return nn.MaxPool2d(3, stride, 1)
    if name == "avg_pool_3x3":
        return nn.AvgPool2d(3, stride, 1, count_include_pad=False)
    kernel = int(name[-1])
    if name.startswith("dil_conv"):
        return nn.Sequential(*_separable(width, kernel, stride, dilation=2))
    return nn.Sequential(*_separable(width, kernel, stride), *_separable(width, kernel, 1))


class _Cell(nn.Module):
    """`inputs` are the widths of the two cells before. It gives its four nodes, each of `width` channels."""

    def __init__(self, cell: Genotype, inputs: list[int], width: int, reduces: bool, follows_reduction: bool) -> None:
        super().__init__()
        self.earlier = (FactorizedReduction if follows_reduction else _projection)(inputs[0], width)
        self.latest = _projection(inputs[1], width)
        self.sources = [source for _, source in cell]
        self.edges = nn.ModuleList(_operation(op, width, 2 if reduces and source < 2 else 1) for op, source in cell)

    def extra_repr(self) -> str:
        return f"sources={self.sources}"

    def forward(self, earlier: Tensor, latest: Tensor, drop_rate: Tensor | None) -> Tensor:
        nodes = [self.earlier(earlier), self.latest(latest)]
        for first in range(0, EDGES, 2):
            terms = [self._edge(edge, nodes, drop_rate) for edge in (first, first + 1)]
            nodes.append(terms[0] + terms[1])
        return torch.cat(nodes[2:], 1)

    def _edge(self, edge: int, nodes: list[Tensor], drop_rate: Tensor | None) -> Tensor:
        x: Tensor = self.edges[edge](nodes[self.sources[edge]])
        if drop_rate is None or isinstance(self.edges[edge], nn.Identity):
            return x
        kept = torch.rand(len(x), 1, 1, 1, device=x.device) >= drop_rate
        return x * (kept / (1 - drop_rate)).to(x.dtype)


def _checked(name: str, cell: Any) -> Genotype:
    edges = list(cell) if isinstance(cell, Iterable) else []
    if len(edges) != EDGES or not all(isinstance(edge, tuple | list) and len(edge) == 2 for edge in edges):
        raise ConfigError(f"{name} must be {EDGES} pairs such as ('sep_conv_3x3', 0), but is {show(cell)}.")
    return [
        (
            values.choice("operation", op, OPS),
            values.integer(f"The source of edge {edge} of {name}", source, 0, source_count(edge) - 1),
        )
        for edge, (op, source) in enumerate(edges)
    ]


def checked_size(width: object, cells: object) -> tuple[int, int]:
    return values.integer("width", width, 2, 1_024), values.integer("cells", cells, 3, 256)


class DartsNetwork(nn.Module):
    """A stem, and `cells` cells that each read the two before. At a third and at two thirds stands a reduction cell.

    `normal` and `reduction` are eight pairs of an operation and a source, as DARTS writes them. The second defaults
    to the first. `width` is that of a node, and doubles with each reduction. With `aux`, training also gives the
    logits of an auxiliary head behind the second reduction.
    """

    drop_rate: Tensor

    def __init__(
        self,
        normal: Iterable[tuple[str, int]],
        reduction: Iterable[tuple[str, int]] | None = None,
        *,
        width: int = WIDTH,
        cells: int = CELLS,
        channels: int = 3,
        classes: int = 10,
        aux: bool = False,
    ) -> None:
        super().__init__()
        normal = _checked("normal", normal)
        reduction = normal if reduction is None else _checked("reduction", reduction)
        width, cells = checked_size(width, cells)
        channels = values.integer("channels", channels, 1)
        classes = values.integer("classes", classes, 1)
        inputs = [_STEM_FACTOR * width] * 2
        self.stem = nn.Sequential(nn.Conv2d(channels, inputs[0], 3, padding=1, bias=False), nn.BatchNorm2d(inputs[0]))
        self.cells = nn.ModuleList()
        self._reductions = (cells // 3, 2 * cells // 3)
        for index in range(cells):
            reduces = index in self._reductions
            width *= 2 if reduces else 1
            cell = reduction if reduces else normal
            self.cells.append(_Cell(cell, inputs, width, reduces, follows_reduction=index - 1 in self._reductions))
            inputs = [inputs[1], NODES * width]
        self.classifier = nn.Linear(NODES * width, classes)
        self.aux = auxiliary_head(NODES * width, classes) if aux else None
        self.register_buffer("drop_rate", torch.zeros(()), persistent=False)
        self._drops = False

    def set_drop_path(self, rate: float) -> None:
        """Set the chance that an image skips an edge other than an identity. A captured step sees the change."""
        self.drop_rate.fill_(values.rate("drop_path", rate))
        self._drops = True

    def forward(self, images: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        drop_rate = self.drop_rate if self.training and self._drops else None
        earlier = latest = self.stem(images)
        aux_logits = None
        for index, cell in enumerate(self.cells):
            earlier, latest = latest, cell(earlier, latest, drop_rate)
            if self.training and self.aux is not None and index == self._reductions[1]:
                aux_logits = self.aux(latest)
        logits: Tensor = self.classifier(latest.mean((2, 3)))
        return logits if aux_logits is None else (logits, aux_logits)
