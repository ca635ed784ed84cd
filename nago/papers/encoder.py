"""arch2vec's variational graph autoencoder (Yan et al., 2020): its file, and training on structure or results."""

import contextlib
import functools
import hashlib
import itertools
import json
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nago.core import files, seeds, values
from nago.core.errors import ConfigError
from nago.search_spaces.networks import Batch, Graph, NetworkSpace

VERSION = 1
LAYERS, LATENT = 4, 16
MAX_BYTES = 2**24
EPOCHS, FEWEST_STEPS, MOST_STEPS = 10, 300, 50_000
BATCH_GRAPHS, BATCH_NODES = 32, 1_024
_RATE, _EDGE_WEIGHT = 3e-3, 8
"""Edges are far harder to learn than labels."""
_ALL_PAIRS = 16
"""Up to this many nodes, the loss sees every pair. Above, it sees the edges and some random pairs for each node."""
_MOST_HELD_OUT = 10_000
_SUPERVISED_WIDTH, _SUPERVISED_STEPS = 32, 60


def mean_by_graph(x: Tensor, batch: Batch) -> Tensor:
    sizes = torch.from_numpy(batch.sizes)
    return x.new_zeros(len(sizes), x.shape[1]).index_add(0, torch.repeat_interleave(sizes), x) / sizes[:, None]


class Encoder(nn.Module):
    """A graph isomorphism network gives each node a normal distribution over 16 numbers. Their mean is the embedding.

    The decoder reads a node's labels from its numbers, and an edge from the inner product of two nodes' plus a bias.
    `fields` are those of the space that it is for. `metrics` describes its pre-training.
    """

    def __init__(self, fields: Mapping[str, Sequence[str]], width: int = 128) -> None:
        super().__init__()
        self.fields = {name: tuple(found) for name, found in fields.items()}
        self.metrics: dict[str, Any] = {}
        self._counts = list(map(len, self.fields.values()))
        self.layers = nn.ModuleList(
            nn.Sequential(
                *(nn.Linear(inputs, width, bias=False), nn.BatchNorm1d(width), nn.ReLU(inplace=True)),
                *(nn.Linear(width, width, bias=False), nn.BatchNorm1d(width), nn.ReLU(inplace=True)),
            )
            for inputs in [sum(self._counts), *[width] * (LAYERS - 1)]
        )
        # At a weight of 1, two joined nodes with the same other neighbours would get one sum, whatever their labels.
        self.own_weights, self.edge_bias = nn.Parameter(torch.full([LAYERS], 3.0)), nn.Parameter(torch.zeros(()))
        self.heads, self.labels = nn.Linear(width, 2 * LATENT), nn.Linear(LATENT, sum(self._counts))

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Each node's mean and log deviation."""
        columns = torch.from_numpy(batch.labels + np.cumsum([0, *self._counts[:-1]]))
        x = torch.zeros(len(columns), sum(self._counts)).scatter_(1, columns, 1)
        sources, targets = torch.from_numpy(np.concatenate([batch.edges, batch.edges[:, ::-1]]).T.copy())
        for own_weight, layer in zip(self.own_weights, self.layers, strict=True):
            x = layer((own_weight * x).index_add_(0, targets, x.index_select(0, sources)))
        mean, log_deviation = self.heads(x).chunk(2, 1)
        return mean, log_deviation.clamp(max=4)

    def label_logits(self, z: Tensor) -> tuple[Tensor, ...]:
        """(nodes, values) for each field."""
        return tuple(self.labels(z).split(self._counts, 1))

    def edge_logits(self, first: Tensor, second: Tensor) -> Tensor:
        return (first * second).sum(-1) + self.edge_bias

    @torch.no_grad()
    def node_means(self, graphs: Sequence[Graph]) -> list[np.ndarray]:
        """(nodes, 16) for each graph."""
        batch = Batch.of(graphs)
        return np.split(self(batch)[0].numpy(), batch.sizes.cumsum()[:-1])

    @torch.no_grad()
    def embed(self, graphs: Iterable[Graph | Batch]) -> np.ndarray:
        """(graphs, 16). A space gives `graph(config)`, and the `batches` of its whole pool."""
        batches = (found if isinstance(found, Batch) else Batch.of([found]) for found in graphs)
        return torch.cat([mean_by_graph(self(batch)[0], batch) for batch in batches]).numpy()

    @torch.no_grad()
    def decode(self, nodes: np.ndarray) -> Graph:
        """The likeliest graph for (nodes, 16) numbers."""
        z = torch.as_tensor(nodes, dtype=torch.float32)
        labels = torch.stack([logits.argmax(1) for logits in self.label_logits(z)], 1)
        return Graph(labels.numpy(), (z @ z.T + self.edge_bias > 0).triu(1).nonzero().numpy())

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(safetensors.torch.save(self.state_dict())).hexdigest()[:16]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file."""
        about = files.stamp("encoder", VERSION) | {"fields": self.fields, "metrics": self.metrics}
        content = safetensors.torch.save(self.state_dict(), {"about": json.dumps(about)})
        files.write_bytes(values.path("path", path), content)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        file = values.path("encoder", path)
        try:
            state = safetensors.torch.load(files.read_bytes(file, MAX_BYTES))
            with safetensors.safe_open(file, "pt") as opened, files.intact(file), torch.random.fork_rng([]):
                about = files.unstamp(
                    json.loads((opened.metadata() or {}).get("about", "{}")), "encoder", VERSION, file
                )
                encoder = cls(about["fields"], values.integer("Its width", state["heads.weight"].shape[1], 1, 1_024))
                encoder.load_state_dict(state)
                encoder.metrics = about["metrics"]
        except (safetensors.SafetensorError, RuntimeError) as error:
            raise ConfigError(f"{file} is not an encoder, or is damaged. Give a file from Encoder.save.") from error
        return encoder.eval().requires_grad_(False)


def encoder_for(space: NetworkSpace, given: "Encoder | str | os.PathLike[str]") -> Encoder:
    """The setting `encoder`, once it is seen to fit the space."""
    encoder = given if isinstance(given, Encoder) else Encoder.load(given)
    if encoder.fields != space.fields:
        raise ConfigError("The encoder is for another kind of network. Leave it out to pre-train one.")
    return encoder


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """For small tensors on the CPU. One thread is the fastest for them, and gives the same sums on any machine."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with torch.random.fork_rng([]), torch.enable_grad():
            torch.default_generator.manual_seed(seed)
            yield
    finally:
        torch.set_num_threads(threads)


def _descend(model: nn.Module, loss: Callable[[], Tensor], steps: int, rate: float) -> None:
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = rate * min(1, 2 - 2 * step / steps)
        optimizer.zero_grad()
        loss().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 5, foreach=True)
        optimizer.step()
    model.eval().requires_grad_(False)


@functools.cache
def _every_pair(nodes: int) -> np.ndarray:
    return np.transpose(np.triu_indices(nodes, 1))


def _pairs(graph: Graph, rng: np.random.Generator) -> Graph:
    """`graph` with the pairs to judge the decoder on in place of its edges."""
    if (nodes := len(graph.labels)) <= _ALL_PAIRS:
        return Graph(graph.labels, _every_pair(nodes))
    drawn = np.sort(rng.integers(nodes, size=(_ALL_PAIRS // 2 * nodes, 2)))
    return Graph(graph.labels, np.concatenate([graph.edges, drawn[drawn[:, 0] < drawn[:, 1]]]))


def _loss(encoder: Encoder, graphs: Sequence[Graph], kl_weight: float, rng: np.random.Generator) -> Tensor:
    batch, pairs = Batch.of(graphs), Batch.of([_pairs(graph, rng) for graph in graphs]).edges
    mean, log_deviation = encoder(batch)
    z = mean + log_deviation.exp() * torch.randn_like(mean) if kl_weight else mean
    labels = map(F.cross_entropy, encoder.label_logits(z), torch.from_numpy(batch.labels).T)
    exists = torch.from_numpy(np.isin(pairs @ [len(z), 1], batch.edges @ [len(z), 1])).float()
    first, second = (z.index_select(0, ends) for ends in torch.from_numpy(pairs.T.copy()))
    edges = F.binary_cross_entropy_with_logits(encoder.edge_logits(first, second), exists)
    kl = (mean.square() + (2 * log_deviation).exp() - 1 - 2 * log_deviation).sum(1).mean() / 2
    return sum(labels, _EDGE_WEIGHT * edges + kl_weight * kl)


def reconstruction(encoder: Encoder, graphs: Sequence[Graph]) -> dict[str, float]:
    """The shares of node `labels`, of `pairs` of nodes and of whole `graphs` that come back right from the means."""
    right, counts, step = np.zeros(3), np.zeros(3), max(1, 4 * BATCH_NODES // len(graphs[0].labels))
    for start in range(0, len(graphs), step):
        for graph, means in zip(part := graphs[start : start + step], encoder.node_means(part), strict=True):
            decoded, nodes = encoder.decode(means), len(means)
            wrong = (
                (decoded.labels != graph.labels).sum(),
                len(np.setxor1d(*(g.edges @ [nodes, 1] for g in (graph, decoded)))),
            )
            counts += (total := np.array([graph.labels.size, math.comb(nodes, 2), 1]))
            right += total - [*wrong, any(wrong)]
    return dict(zip(("labels", "pairs", "graphs"), (right / counts).tolist(), strict=True))


def pretrain_encoder(
    space: NetworkSpace, *, steps: int | None = None, kl_weight: float = 1 / 256, seed: int = 0
) -> Encoder:
    """An encoder for the pool of `space`, such as a `NasBench201`'s. It sees no result, and comes back frozen.

    Nine tenths of the pool train it, by default for ten epochs within 300 to 50,000 steps. Its `metrics` give the
    `reconstruction` of the others. With a `kl_weight` of 0 it is a plain autoencoder, without noise.
    """
    if not isinstance(space, NetworkSpace):
        raise ConfigError("An encoder needs a space of single networks, such as nago.NasBench201(...).space.")
    seed, kl_weight = values.seed(seed), values.number("kl_weight", kl_weight, 0)
    rng = seeds.stream(seed, "pretraining")
    order = rng.permutation(space.size).tolist()
    held, trained = order[: max(1, space.size // 10)], order[space.size // 10 :]
    graph = functools.lru_cache(2**14)(space.member_graph)
    count = int(np.clip(BATCH_NODES // np.mean([len(graph(index).labels) for index in trained[:16]]), 2, BATCH_GRAPHS))
    default = min(max(EPOCHS * len(trained) // count, FEWEST_STEPS), MOST_STEPS)
    steps = values.integer("steps", default if steps is None else steps, 1)
    indices = (index for _ in itertools.count() for index in rng.permutation(trained).tolist())
    with seeded(seeds.derive(seed, "encoder")):
        encoder = Encoder(space.fields)

        def loss() -> Tensor:
            return _loss(encoder, list(map(graph, itertools.islice(indices, count))), kl_weight, rng)

        _descend(encoder, loss, steps, _RATE)
        found = reconstruction(encoder, list(map(graph, held[:_MOST_HELD_OUT])))
    encoder.metrics = {"steps": steps, "kl_weight": kl_weight, "seed": seed, "reconstruction": found}
    return encoder


def supervised_encoder(space: NetworkSpace, graphs: Sequence[Graph], scores: np.ndarray, seed: int) -> Encoder:
    """A narrower encoder, trained from scratch with a linear head to predict the standardised `scores`."""
    rng, targets = seeds.stream(seed, "batches"), torch.as_tensor(scores, dtype=torch.float32)
    count = min(len(graphs), max(8, BATCH_NODES // len(graphs[0].labels)))
    with seeded(seed):
        encoder, head = Encoder(space.fields, _SUPERVISED_WIDTH), nn.Linear(LATENT, 1)

        def loss() -> Tensor:
            rows = rng.choice(len(graphs), count, replace=False).tolist()
            batch = Batch.of([graphs[row] for row in rows])
            return F.mse_loss(head(mean_by_graph(encoder(batch)[0], batch))[:, 0], targets[rows])

        _descend(nn.ModuleList([encoder, head]), loss, _SUPERVISED_STEPS, 1e-2)
    return encoder
