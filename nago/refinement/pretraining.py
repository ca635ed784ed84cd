"""Train an encoder: on structure alone, as arch2vec does, or on results, as its baseline does."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nago import seeds, values
from nago.errors import ConfigError
from nago.refinement.encoder import LATENT, Encoder, mean_by_graph
from nago.refinement.space import Batch, Graph, NetworkSpace

EPOCHS, FEWEST_STEPS, MOST_STEPS = 10, 300, 50_000
BATCH_GRAPHS, BATCH_NODES = 32, 1_024
_RATE, _EDGE_WEIGHT = 3e-3, 8
"""Edges are far harder to learn than labels."""
_ALL_PAIRS = 16
"""Up to this many nodes, the loss sees every pair. Above, it sees the edges and some random pairs for each node."""
_MOST_HELD_OUT = 10_000
_SUPERVISED_WIDTH, _SUPERVISED_STEPS = 32, 60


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
    suited = min(max(EPOCHS * len(trained) // count, FEWEST_STEPS), MOST_STEPS)
    steps = values.integer("steps", suited if steps is None else steps, 1)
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
