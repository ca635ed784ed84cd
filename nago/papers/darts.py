"""The cells of DARTS (Liu et al., 2019) as a space, their network for CIFAR, and training them as a search's task."""

import hashlib
import itertools
import os
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

import ConfigSpace as CS
import numpy as np
import torch
from torch import Tensor, nn

from nago.core import seeds, sizes, values
from nago.core.errors import ConfigError, announce, show
from nago.core.trial import Config, config_key
from nago.data.dataset import Dataset
from nago.data.formats.base import Source
from nago.models.blocks import auxiliary_head
from nago.models.custom import CustomModule
from nago.models.modules import measure_costs
from nago.papers.cell_networks import FactorizedReduction
from nago.papers.cells import PROXY_INPUT
from nago.papers.encoder import seeded
from nago.search_spaces.networks import Graph, NetworkSpace
from nago.settings import SEARCHABLE, DataSettings, Execution, FileSettings, Recipe
from nago.settings.recipe import FAST, WITHOUT_REGULARIZERS
from nago.settings.schema import Schema
from nago.train.fit import run_training
from nago.train.run import Run
from nago.train.spec import DataSpec, RecipeChoices, TrainingSpec, resolve_recipe

OPS = (
    "none",
    "max_pool_3x3",
    "avg_pool_3x3",
    "skip_connect",
    "sep_conv_3x3",
    "sep_conv_5x5",
    "dil_conv_3x3",
    "dil_conv_5x5",
)
NODES = 4
EDGES = 2 * NODES
Genotype = list[tuple[str, int]]
"""A cell as DARTS writes it: the operation and the source of each edge.

Sources 0 and 1 are the two cells before. Edges 0 and 1 sum to node 2, edges 2 and 3 to node 3, and so on.
"""
_ORDERS = list(itertools.permutations(range(NODES)))
_NUMBERS = np.array([(0, 1, *(2 + order.index(node) for node in range(NODES))) for order in _ORDERS])
"""For each order of the nodes, the new number of each source."""
_CHUNK = 4_096
_EARLIER, _LATEST, _OUTPUT = range(len(OPS), len(OPS) + 3)
WIDTH = 36
CELLS = 20
_STEM_FACTOR = 3
POOL = 600_000
MAX_POOL = 5_000_000
_SETTINGS = Schema(
    "setting of Darts", DataSettings.settings(), FileSettings.settings(), SEARCHABLE.values(), Execution.settings()
)


# The cells of DARTS (Liu et al., 2019) as a space, in the form that arch2vec searches.


def source_count(edge: int) -> int:
    """How many nodes run before the one that `edge` feeds."""
    return 2 + edge // 2


def genotype(config: Config) -> Genotype:
    return [(config[f"op{edge}"], config[f"source{edge}"]) for edge in range(EDGES)]


def config_of(cell: Genotype) -> Config:
    ops = {f"op{edge}": op for edge, (op, _) in enumerate(cell)}
    return ops | {f"source{edge}": source for edge, (_, source) in enumerate(cell)}


def has_two_sources_each(config: Config) -> bool:
    """Whether each node reads two different ones, as in every cell of the space."""
    return all(config[f"source{edge}"] != config[f"source{edge + 1}"] for edge in range(0, EDGES, 2))


def renumberings(config: Config) -> list[Config]:
    """The same cell with its nodes in each order in which they can run."""
    cell = genotype(config)
    found = []
    for order, numbers in zip(_ORDERS, _NUMBERS.tolist(), strict=True):
        moved = [(op, numbers[source]) for node in order for op, source in cell[2 * node : 2 * node + 2]]
        if all(source < source_count(edge) for edge, (_, source) in enumerate(moved)):
            found.append(config_of(moved))
    return found


def _codes(ops: np.ndarray, sources: np.ndarray) -> np.ndarray:
    """For (cells, 8) indices, a number that is equal for cells that give one network.

    The order of the nodes and of a node's two edges does not count, and neither does the source of a `none`.
    """
    sources = np.where(ops == OPS.index("none"), 0, sources)
    edges = _NUMBERS[:, sources] * len(OPS) + ops  # (orders, cells, 8), and each fits in 6 bits.
    one = edges[:, :, 0::2]
    other = edges[:, :, 1::2]
    nodes = np.minimum(one, other) << 6 | np.maximum(one, other)
    return np.asarray((nodes << 12 * (_NUMBERS[:, None, 2:] - 2)).sum(2).min(0))


def _draw(count: int, rng: np.random.Generator) -> np.ndarray:
    """(count, 2, 8): the operations and the sources of random cells."""
    choices = np.arange(2, 2 + NODES)
    first = rng.integers(choices, size=(count, NODES))
    second = (first + rng.integers(1, choices, size=(count, NODES))) % choices
    sources = np.sort(np.stack([first, second], 2)).reshape(count, EDGES)
    return np.stack([rng.integers(len(OPS), size=(count, EDGES)), sources], 1).astype(np.int8)


def _feeding(source: int) -> list[int]:
    """The nodes of a cell's graph whose sum is `source`."""
    return [source] if source < 2 else [2 * source - 2, 2 * source - 1]


class DartsCells(NetworkSpace):
    """One cell serves as the normal and the reduction cell. The pool is `size` random ones, no two of them alike.

    A config has `op0` to `op7` and `source0` to `source7`, and an edit sets one. The graph has 11 nodes: the two
    inputs, the eight edges and the output. A study stores `about`, and resumes only with the same.
    """

    fields = {"op": (*OPS, "earlier input", "latest input", "output")}  # noqa: RUF012
    choices: Mapping[str, tuple[Any, ...]] = {f"op{edge}": OPS for edge in range(EDGES)} | {
        f"source{edge}": tuple(range(source_count(edge))) for edge in range(EDGES)
    }

    def __init__(self, size: int, seed: int = 0, about: Mapping[str, Any] | None = None) -> None:
        space = CS.ConfigurationSpace("darts")
        stored: dict[Any, Any] = {"pool": size, "seed": seed, **(about or {})}
        for key, found in self.choices.items():
            space.add(CS.CategoricalHyperparameter(key, found, meta=stored if key == "op0" else None))
        super().__init__(space, size)
        self._seed = seed

    @cached_property
    def _pool(self) -> tuple[np.ndarray, dict[int, int]]:
        """The cells, and the index of each code."""
        rng = seeds.stream(self._seed, "cells")
        cells = np.empty((0, 2, EDGES), np.int8)
        codes = np.empty(0, np.int64)
        while len(cells) < self.size:
            drawn = _draw(self.size - len(cells), rng)
            chunks = np.split(drawn, range(_CHUNK, len(drawn), _CHUNK))
            codes = np.concatenate([codes, *(_codes(chunk[:, 0], chunk[:, 1]) for chunk in chunks)])
            firsts = np.sort(np.unique(codes, return_index=True)[1])
            cells = np.concatenate([cells, drawn])[firsts]
            codes = codes[firsts]
        return cells, {code: index for index, code in enumerate(codes.tolist())}

    def member(self, index: int) -> Config:
        ops, sources = self._pool[0][index].tolist()
        return config_of([(OPS[op], source) for op, source in zip(ops, sources, strict=True)])

    def identity(self, config: Config) -> Hashable:
        ops, sources = zip(*genotype(config), strict=True)
        code = int(_codes(np.array([list(map(OPS.index, ops))]), np.array([sources]))[0])
        return self._pool[1].get(code, f"cell {code}")

    def graph(self, config: Config) -> Graph:
        cell = genotype(config)
        labels = [_EARLIER, _LATEST, *(OPS.index(op) for op, _ in cell), _OUTPUT]
        edges = [(before, node) for node, (_, source) in enumerate(cell, 2) for before in _feeding(source)]
        edges += [(node, 2 + EDGES) for node in range(2, 2 + EDGES)]
        return Graph(np.array(labels)[:, None], np.array(edges))

    def row_of(self, graph: Graph) -> Hashable:
        """The identity of a graph as a decoder gives it, or None if that is no cell."""
        labels = graph.labels[:, 0].tolist()
        edges = sorted(graph.edges.tolist())
        cell = []
        for edge, label in enumerate(labels[2:-1]):
            before = [first for first, second in edges if second == 2 + edge]
            sources = [source for source in range(source_count(edge)) if _feeding(source) == before]
            if label >= len(OPS) or not sources:
                return None
            cell.append((OPS[label], sources[0]))
        config = config_of(cell)
        own = self.graph(config)
        is_same = own.labels[:, 0].tolist() == labels and sorted(own.edges.tolist()) == edges
        return self.identity(config) if is_same and has_two_sources_each(config) else None

    def encoding(self, config: Config) -> Mapping[str, int]:
        return {f"{key} {value}": 1 for key, value in config.items()}

    def neighbours(self, config: Config) -> list[Config]:
        edited = (config | {key: value} for key, found in self.choices.items() for value in found)
        own = self.identity(config)
        return [other for other in edited if has_two_sources_each(other) and self.identity(other) != own]

    def model(self, config: Config) -> tuple["nn.Module", tuple[int, int, int]]:
        return DartsNetwork(genotype(config), width=8, cells=3), PROXY_INPUT


# The network that DARTS (Liu et al., 2019) stacks from its cells for CIFAR.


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


class Darts:
    """DARTS cells as the `task` of `search`. A trial trains a cell's network, and gives its validation `error`.

    The test split is never loaded. The network has `cells` cells of `width`. arch2vec picks from a `pool` of that many
    random cells; `seed` fixes them and the subsets of the data. With `checkpoints`, a folder, a trial that was stopped
    goes on from its last epoch. `settings` are those of `fit` for the data, the recipe and the device. The search
    sets the epochs.

    >>> darts = nago.Darts("cifar10")
    >>> study = nago.search(task=darts, method="arch2vec-bo", max_epochs=50, trials=100)
    >>> nago.fit(darts.model(study.best().config), "cifar10").test_accuracy
    """

    def __init__(
        self,
        dataset: Source | Dataset,
        *,
        width: int = WIDTH,
        cells: int = CELLS,
        pool: int = POOL,
        seed: int = 0,
        checkpoints: str | os.PathLike[str] | None = None,
        **settings: Any,
    ) -> None:
        if "epochs" in settings:
            raise ConfigError("epochs has no effect on Darts. Give max_epochs to nago.search.")
        given = _SETTINGS.read({**settings, "dataset": dataset})
        self.width, self.cells = checked_size(width, cells)
        self._pool = values.integer("pool", pool, 2, MAX_POOL)
        self._seed = values.seed(seed)
        self._checkpoints = None if checkpoints is None else values.path("checkpoints", checkpoints)
        if self._checkpoints and self._checkpoints.is_file():
            raise ConfigError(f"checkpoints is the file {self._checkpoints}. Name a folder.")
        self._given_recipe = WITHOUT_REGULARIZERS | {"recipe": FAST} | Recipe.checked(given)
        self._execution = Execution.among(given)
        self._data = DataSpec.of(given, self._seed, for_search=True)
        self._info = self._data.chosen.info
        if sizes.is_signal(self._info.image_size):
            raise ConfigError(f"DARTS cells take images, and {self._data.chosen.name} holds signals. Use nago.search.")

    def __getstate__(self) -> dict[str, Any]:
        """A worker needs neither the pool nor its embeddings."""
        return {key: value for key, value in vars(self).items() if key != "space"}

    @cached_property
    def _about(self) -> dict[str, Any]:
        """All that a trial's result depends on, apart from its config, budget and seed."""
        data = self._data.chosen
        assert data.validation
        images = {"dataset": self._data.identity, "train_size": len(data.train), "val_size": len(data.validation)}
        return {"width": self.width, "cells": self.cells, "seed": self._seed} | images | self._given_recipe

    @cached_property
    def space(self) -> DartsCells:
        return DartsCells(self._pool, self._seed, self._about)

    def genotype(self, config: Config) -> Genotype:
        """The cell as DARTS writes it, and as `DartsNetwork` takes it."""
        if not isinstance(config, dict) or not config.keys() >= DartsCells.choices.keys():
            raise ConfigError("A cell's config has op0 to op7 and source0 to source7. Give study.best().config.")
        return genotype(config)

    def model(
        self, config: Config, *, width: int | None = None, cells: int | None = None, aux: bool = False, seed: int = 0
    ) -> DartsNetwork:
        """The untrained network of a cell, for `fit`. By default it has the size of the search's networks."""
        with seeded(seeds.derive(values.seed(seed), "weights")):
            return DartsNetwork(
                self.genotype(config),
                width=self.width if width is None else width,
                cells=self.cells if cells is None else cells,
                channels=self._info.channels,
                classes=self._info.classes,
                aux=aux,
            )

    def known(self, config: Config) -> dict[str, Any]:
        """The costs of a cell's network, which `limits` can bound."""
        return asdict(measure_costs(self.model(config), self._info.input_shape))

    def _recipe(self, epochs: int) -> Recipe:
        return resolve_recipe(RecipeChoices(self._given_recipe | {"epochs": epochs}), self._info)

    def check(self, budgets: Sequence[int]) -> None:
        """Refuse, before a search starts, a recipe that does not suit the data or the budgets."""
        recipes = list(map(self._recipe, budgets))
        announce([*self._data.chosen.describe(), f"Recipe: {values.text(asdict(recipes[-1]))}."])

    def __call__(self, config: Config, budget: int, seed: int) -> dict[str, Any]:
        recipe = self._recipe(budget)
        model = CustomModule(self.model(config, aux=recipe.aux_weight > 0, seed=seed))
        spec = TrainingSpec(model, self._data, recipe, self._execution, seed)
        result = self._stored_result(spec, config) if self._checkpoints else run_training(spec).metrics
        scores = {key: value for key, value in result.items() if key.startswith("val_") or key == "train_seconds"}
        return {"error": result["val_error"]} | scores

    def _stored_result(self, spec: TrainingSpec, config: Config) -> dict[str, Any]:
        """Train in a run of its own, or go on there. A finished run keeps its metrics, and not its weights."""
        assert self._checkpoints
        key = config_key({"cell": config, "trial_seed": spec.seed} | self._about | asdict(spec.recipe))
        run = Run(self._checkpoints / hashlib.sha256(key.encode()).hexdigest()[:16])
        result: dict[str, Any] = run.metrics().result or run_training(replace(spec, folder=run.folder)).metrics
        run.drop_weights()
        return result
