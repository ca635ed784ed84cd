"""The variational graph autoencoder of arch2vec (Yan et al., 2020), and its file."""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from nago import files, values
from nago.errors import ConfigError
from nago.refinement.space import Batch, Graph

VERSION = 1
LAYERS, LATENT = 4, 16
MAX_BYTES = 2**24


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
