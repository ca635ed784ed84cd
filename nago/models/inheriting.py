"""Give an edited network the weights of its parent, so that it starts near the function that the parent has learned."""

import numpy as np
import torch
from torch import Tensor, nn

from nago.architecture.plan import STEM, Node
from nago.models.blocks import NodeModule
from nago.models.network import Network

Channels = np.ndarray
"""For each channel of a feature map, the parent's channel that it continues, or NEW."""
NEW = -1
NEW_GATE = -2.0
"""A new input of a sum starts with the sigmoid of this as its weight."""
_NEW_RESIDUAL_SCALE = 0.1


def _first(count: int, of_parent: int) -> Channels:
    channels = np.arange(count)
    return np.where(channels < of_parent, channels, NEW)


def _resized(channels: Channels, count: int) -> Channels:
    return np.concatenate([channels, np.full(count, NEW)])[:count]


def _copy_rows(own: Tensor, parent: Tensor, channels: Channels) -> None:
    kept = np.flatnonzero((channels != NEW) & (channels < len(parent)))
    own[kept] = parent[channels[kept]]


def _columns(weight: Tensor, channels: Channels) -> Tensor:
    """The parent's weights for these input channels. A new channel gets zeros, and so changes nothing yet."""
    columns = weight.new_zeros(len(weight), len(channels), *weight.shape[2:])
    _copy_rows(columns.transpose(0, 1), weight.transpose(0, 1), channels)
    return columns


def _with_kernel(weight: Tensor, kernel: tuple[int, ...]) -> Tensor:
    """Cropped or padded around its centre."""
    rows, columns = ((new - old) // 2 for new, old in zip(kernel, weight.shape[2:], strict=True))
    return nn.functional.pad(weight, (columns, columns, rows, rows))


def _convolution(own: nn.Conv2d, parent: nn.Module | None, channels: Channels) -> Channels:
    is_depthwise = own.groups > 1
    if not isinstance(parent, nn.Conv2d) or is_depthwise != (parent.groups > 1):
        if is_depthwise:
            nn.init.dirac_(own.weight, own.groups)
        else:  # Further outputs keep their random filters.
            nn.init.dirac_(own.weight[: own.in_channels])
        return _resized(channels, own.out_channels)
    weight = _with_kernel(parent.weight, own.kernel_size)
    if not is_depthwise:
        weight = _columns(weight, channels)
        channels = _first(own.out_channels, parent.out_channels)
    _copy_rows(own.weight, weight, channels)
    return channels


def _layers(own: nn.Sequential, parent: nn.Sequential | None, channels: Channels) -> Channels:
    """Convolutions are matched in their order, and so are norms. One that the parent lacks passes its input on."""
    waiting = list(parent or ())
    for layer in own:
        match = next((other for other in waiting if type(other) is type(layer)), None)
        waiting = [other for other in waiting if other is not match]
        width = getattr(layer, "in_channels", getattr(layer, "num_features", len(channels)))
        if width != len(channels):  # Fixed filters have changed it.
            channels = np.arange(width)
        if isinstance(layer, nn.Conv2d):
            channels = _convolution(layer, match, channels)
        elif match is not None:
            _other_layer(layer, match, channels)
    return channels


def _other_layer(own: nn.Module, parent: nn.Module, channels: Channels) -> None:
    stored = parent.state_dict()
    for name, tensor in own.state_dict().items():
        if not isinstance(tensor, Tensor) or name not in stored:
            continue
        if isinstance(own, nn.BatchNorm2d) and tensor.ndim:
            _copy_rows(tensor, stored[name], channels)
        elif tensor.ndim == stored[name].ndim:
            shared = tuple(slice(min(sizes)) for sizes in zip(tensor.shape, stored[name].shape, strict=True))
            tensor[shared] = stored[name][shared]


def _places(node: Node, old: Node) -> list[int | None]:
    """For each input, its place among the parent's. A node that came or went leaves an input in its place."""
    places: list[int | None] = []
    for place, source in enumerate(node.inputs):
        if source in old.inputs:
            places.append(old.inputs.index(source))
        else:
            places.append(place if place < len(old.inputs) and old.inputs[place] not in node.inputs else None)
    return places


def _adapter(module: NodeModule | None, place: int | None) -> nn.Sequential | None:
    found = module.adapters[str(place)] if module and str(place) in module.adapters else None
    return found if isinstance(found, nn.Sequential) else None


def _gate(parent: NodeModule, place: int | None) -> float:
    if place is None:
        return NEW_GATE
    return 1.0 if parent.gates is None else float(parent.gates[place])


class _Inheritance:
    def __init__(self, model: Network, parent: Network) -> None:
        self._model = model
        self._parent = parent
        self._old = {node.id: node for node in parent.arch.nodes}
        self._channels: dict[int, Channels] = {}

    def run(self) -> None:
        model = self._model
        self._channels[STEM] = _layers(model.stem, self._parent.stem, np.arange(model.arch.channels))
        for node in model.arch.nodes:
            self._channels[node.id] = _resized(self._node(node), node.width)  # A plugged-in operation may widen.
        features = _layers(model.head, self._parent.head, self._channels[model.arch.output])
        own = model.classifier[-1]
        parent = self._parent.classifier[-1]
        assert isinstance(own, nn.Linear) and isinstance(parent, nn.Linear)
        own.weight.copy_(_columns(parent.weight, features))
        own.bias.copy_(parent.bias)

    def _node(self, node: Node) -> Channels:
        own = self._model.nodes[str(node.id)]
        old = self._old.get(node.id)
        parent = self._parent.nodes[str(node.id)] if old else None
        assert isinstance(own, NodeModule) and isinstance(parent, NodeModule | None)
        places: list[int | None] = _places(node, old) if old else [None] * len(node.inputs)
        arriving = []
        for index, (source, place) in enumerate(zip(node.inputs, places, strict=True)):
            adapter = _adapter(own, index) or nn.Sequential()
            arriving.append(_layers(adapter, _adapter(parent, place), self._channels[source]))
            if own.gates is not None and old and parent:
                own.gates[index] = _gate(parent, place)
        merged = self._merged(node, old, arriving, places)
        result = _layers(own.body, parent.body if parent else None, merged)
        if own.shortcut is not None:
            _layers(own.shortcut, parent.shortcut if parent else None, merged)
            norms = [layer for layer in own.body if isinstance(layer, nn.BatchNorm2d)]
            if norms and parent is None:
                norms[-1].weight.fill_(_NEW_RESIDUAL_SCALE)
        return result

    def _merged(self, node: Node, old: Node | None, arriving: list[Channels], places: list[int | None]) -> Channels:
        """In a concatenation, each input's channels lie behind those of the inputs before it."""
        pairs = list(zip(arriving, places, strict=True))
        if old and old.merge == "concat":
            starts = np.cumsum([0, *self._arriving_widths(old)])
            pairs = [
                (found if place is None else np.where(found == NEW, NEW, found + starts[place]), place)
                for found, place in pairs
            ]
        if node.merge != "concat":
            return next((found for found, place in pairs if place is not None), arriving[0])
        known = [place for _, place in pairs if place is not None]
        kept = known if old and old.merge == "concat" else known[:1]
        return np.concatenate(
            [found if not old or place in kept else np.full_like(found, NEW) for found, place in pairs]
        )

    def _arriving_widths(self, old: Node) -> list[int]:
        """Of each input of a node of the parent, behind its adapter."""
        arch = self._parent.arch
        widths = []
        for source, layers in zip(old.inputs, arch.plan(old).adapters, strict=True):
            width, stage = arch.shapes[source]
            for layer in layers:
                width, _ = layer.shape(width, arch.frame.stage_sides(stage))
            widths.append(width)
        return widths


@torch.no_grad()
def inherit_weights(model: Network, parent: Network) -> None:
    """Copy into `model` whatever `parent` has in the nodes of the same ids, in any trunk, the stem and the head.

    Kernels are cropped or padded, and a narrower stage keeps its first channels. New channels start unread, and a new
    convolution as the identity. The auxiliary head keeps its own weights.
    """
    if model.trunk is not None and parent.trunk is not None:
        model.trunk.load_state_dict(parent.trunk.state_dict())
    _Inheritance(model, parent).run()
