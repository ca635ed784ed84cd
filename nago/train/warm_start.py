"""Start a training from the weights of an earlier run."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self

from nago.data import Dataset
from nago.errors import ConfigError, show
from nago.train.provenance import Provenance
from nago.train.run import WEIGHTS, Run

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True)
class WarmStart:
    """The run in `folder`, whose weights have the hash `digest`. Its head is kept if its outputs are the same."""

    folder: Path
    digest: str
    keeps_head: bool

    @classmethod
    def of(cls, folder: Path, data: Dataset) -> Self:
        run = Run.existing(folder)
        if not (folder / WEIGHTS).is_file():
            raise ConfigError(f"{folder} has no {WEIGHTS} to start from. Run its training command again to finish it.")
        with (folder / WEIGHTS).open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()[:16]
        return cls(folder, digest, Provenance.of_run(run).shares_outputs(data))

    def __str__(self) -> str:
        head = "the head too, as the outputs are the same" if self.keeps_head else "but a new head for the new outputs"
        return f"all of {self.folder}, {head}"

    def load_into(self, model: "nn.Module") -> None:
        """The head is the last layer with parameters. All other layers must match, but for an auxiliary head."""
        from nago.train.weights import load_weights

        stored = load_weights(Run(self.folder))
        own = {name: x for name, x in model.state_dict().items() if hasattr(x, "shape") and not name.startswith("aux.")}
        last = [name for name, _ in model.named_parameters() if name in own][-1]
        head = () if self.keeps_head else [name for name in own if name.rpartition(".")[0] == last.rpartition(".")[0]]
        wanted = [name for name in own if name not in head]
        if unlike := [name for name in wanted if name not in stored or stored[name].shape != own[name].shape]:
            raise ConfigError(
                f"{self.folder} is another network: {len(unlike)} of {len(wanted)} tensors differ, such as "
                f"{show(unlike[0])}. Train that run's own network, or leave init_from out."
            )
        model.load_state_dict({name: stored[name] for name in wanted}, strict=False)


@dataclass(frozen=True)
class Inheritance(WarmStart):
    """The weights of a run of which the network to train is an edited form."""

    def load_into(self, model: "nn.Module") -> None:
        from nago.models.inheriting import inherit_weights
        from nago.models.network import Network
        from nago.train.weights import load_model

        assert isinstance(model, Network)
        inherit_weights(model, load_model(self.folder, tuned=False))
