"""The benchmarks' networks, for proxies. At the default sizes they are those whose results the tables hold."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F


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


def _conv(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs))


def _head(width: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10)]


class _Cell201(nn.Module):
    def __init__(self, ops: Sequence[str], width: int) -> None:
        super().__init__()
        self.edges = nn.ModuleDict()
        for edge, op in zip(("01", "02", "12", "03", "13", "23"), ops, strict=True):
            if op.startswith("nor_conv"):
                self.edges[edge] = nn.Sequential(nn.ReLU(), *_conv(width, width, int(op[-1])))
            elif op != "none":
                self.edges[edge] = nn.Identity() if op == "skip_connect" else nn.AvgPool2d(3, 1, 1, False, False)

    def forward(self, x: Tensor) -> Tensor:
        nodes = [x, *[0 * x] * 3]
        for edge, op in self.edges.items():
            nodes[int(edge[1])] = nodes[int(edge[1])] + op(nodes[int(edge[0])])
        return nodes[-1]


class _Reduction201(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.ReLU(), *_conv(width, 2 * width, 3, 2), nn.ReLU(), *_conv(2 * width, 2 * width, 3))
        self.shortcut = nn.Sequential(nn.AvgPool2d(2), nn.Conv2d(width, 2 * width, 1, bias=False))

    def forward(self, x: Tensor) -> Tensor:
        return torch.add(self.body(x), self.shortcut(x))


def network_201(ops: Sequence[str], width: int = 16, repeats: int = 5) -> nn.Sequential:
    layers = [*_conv(3, width, 3)]
    for stage in range(3):
        layers += [_Reduction201(width << stage - 1)] if stage else []
        layers += [_Cell201(ops, width << stage) for _ in range(repeats)]
    return nn.Sequential(*layers, nn.BatchNorm2d(4 * width), nn.ReLU(), *_head(4 * width))


class _CellTransNas(nn.Module):
    """In a cell that `reduces`, the edges from the input halve the resolution and double the width."""

    def __init__(self, ops: Sequence[str], inputs: int, reduces: bool) -> None:
        super().__init__()
        self.stride = 2 if reduces else 1
        width = self.stride * inputs
        self.edges = nn.ModuleDict()
        for edge, op in zip(("01", "02", "12", "03", "13", "23"), ops, strict=True):
            source, stride = (inputs, self.stride) if edge[0] == "0" else (width, 1)
            if op.startswith("nor_conv"):
                self.edges[edge] = nn.Sequential(nn.ReLU(), *_conv(source, width, int(op[-1]), stride))
            elif op == "skip_connect":
                self.edges[edge] = nn.Identity() if stride == 1 else FactorizedReduction(source, width)

    def forward(self, x: Tensor) -> Tensor:
        zero = 0 * x[:, :, :: self.stride, :: self.stride].repeat(1, self.stride, 1, 1)
        nodes = [x, zero, zero, zero]
        for edge, op in self.edges.items():
            nodes[int(edge[1])] = nodes[int(edge[1])] + op(nodes[int(edge[0])])
        return nodes[-1]


def network_transnas(ops: Sequence[str], width: int = 64, repeats: int = 2) -> nn.Sequential:
    """The backbone that the seven tasks share, with a classifier in place of their heads."""
    layers = [*_conv(3, width // 2, 3, 2), nn.ReLU(), *_conv(width // 2, width, 3, 2)]
    for stage, index in itertools.product(range(5), range(repeats)):
        reduces = stage % 2 == 0 and index == 0
        layers.append(_CellTransNas(ops, width, reduces))
        width *= 2 if reduces else 1
    return nn.Sequential(*layers, *_head(width))


class _Cell101(nn.Module):
    """The vertices that feed the output share its channels. Each other is as wide as its widest consumer."""

    def __init__(self, ops: Sequence[str], edges: Sequence[tuple[int, int]], inputs: int, outputs: int) -> None:
        super().__init__()
        last = len(ops) + 1
        self.sources = {v: sorted(a for a, b in edges if b == v and a) for v in range(1, last + 1)}
        ends = self.sources[last]
        widths = {v: (outputs + len(ends) - 1 - i) // len(ends) for i, v in enumerate(ends)} | {last: outputs}
        for v in range(last - 1, 0, -1):
            widths[v] = widths.get(v) or max(widths[b] for a, b in edges if a == v)
        self.widths = widths
        self.projections = nn.ModuleDict(
            {str(b): nn.Sequential(*_conv(inputs, widths[b], 1), nn.ReLU()) for a, b in edges if not a}
        )
        self.ops = nn.ModuleList(
            nn.MaxPool2d(3, 1, 1)
            if "pool" in op
            else nn.Sequential(*_conv(widths[v], widths[v], int(op[-1])), nn.ReLU())
            for v, op in enumerate(ops, 1)
        )

    def forward(self, x: Tensor) -> Tensor:
        maps: dict[int, Tensor] = {}
        for (v, sources), op in itertools.zip_longest(self.sources.items(), self.ops):
            terms = [maps[source][:, : self.widths[v]] for source in sources]
            terms = [torch.cat(terms, 1)] if terms and op is None else terms
            terms += [self.projections[str(v)](x)] if str(v) in self.projections else []
            maps[v] = (nn.Identity() if op is None else op)(sum(terms[1:], terms[0]))
        return maps[len(maps)]


def network_101(
    ops: Sequence[str], edges: Sequence[tuple[int, int]], width: int = 128, repeats: int = 3
) -> nn.Sequential:
    layers, inputs = [*_conv(3, width, 3), nn.ReLU()], width
    for stage, index in itertools.product(range(3), range(repeats)):
        layers += [nn.MaxPool2d(2)] if stage and not index else []
        layers.append(_Cell101(ops, edges, inputs, inputs := width << stage))
    return nn.Sequential(*layers, *_head(inputs))
