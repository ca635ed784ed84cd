"""One training step. It has fixed shapes and reads nothing back to the host, so that it can be captured."""

from typing import Any, cast

import torch
from torch import Tensor, nn

from nago.models.custom import outputs_of
from nago.models.execution import Executor, executing
from nago.models.network import Network
from nago.settings import Recipe
from nago.targets.base import Criterion
from nago.targets.losses import cross_entropy
from nago.train.device import autocast
from nago.train.optimizers import OPTIMIZERS
from nago.train.process_group import SharedGradients

_SCALER_KEYS = {"scale": "scale", "good_steps": "_growth_tracker"}
"""A checkpoint's names for the entries of `GradScaler.state_dict`."""


class Step:
    """One update of a model's weights. `totals` sums the loss and the right answers, and a batch has `splits` parts.

    With several `ranks`, each is given its own share of the batch, and the gradients are averaged between
    `backward` and `update`. An `executor` takes the place of the model's own choice of fused steps.
    """

    def __init__(
        self,
        model: nn.Module,
        recipe: Recipe,
        device: torch.device,
        dtype: torch.dtype,
        ranks: int = 1,
        layout: torch.memory_format = torch.channels_last,
        fused: bool = True,
        criterion: Criterion | None = None,
    ) -> None:
        self.model = model
        self.dtype = dtype
        self.executor: Executor | None = None
        self.splits = 1
        self.most_splits = recipe.batch_size // ranks // 2
        self.totals = torch.zeros(2, dtype=torch.float64, device=device)
        self._recipe = recipe
        self._device = device
        self._ranks = ranks
        self._layout = layout
        self._fused = fused
        self._criterion = criterion or cross_entropy(recipe.label_smoothing)
        self.shared = SharedGradients(model) if ranks > 1 else None
        floats = {name: x for name, x in model.state_dict().items() if isinstance(x, Tensor) and x.is_floating_point()}
        self._averaged = list(floats.values())
        self.average = {name: x.clone() for name, x in floats.items()} if recipe.average else {}
        self._optimizer: Any = OPTIMIZERS[recipe.optimizer](model, recipe, device, fused)
        self._scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)
        self._scaler.scale(torch.zeros((), device=device))  # Creates its tensors.

    def set_rate(self, rate: float) -> None:
        self._optimizer.set_rate(rate)

    def set_drop_path(self, rate: float) -> None:
        if self._recipe.drop_path:
            cast(Network, self.model).set_drop_path(rate)

    def __call__(self, images: Tensor, labels: Tensor) -> None:
        self.backward(images, labels)
        if self.shared:
            self.shared.average()
        self.update()

    def alone(self, images: Tensor, labels: Tensor) -> None:
        """The step without the other ranks, so that each may try things for itself."""
        self.backward(images, labels)
        self.update()

    def backward(self, images: Tensor, labels: Tensor) -> None:
        self._optimizer.zero_grad()
        images = images.contiguous(memory_format=self._layout if images.ndim == 4 else torch.contiguous_format)
        count = self._recipe.batch_size / self._ranks if self.shared else len(labels)
        for x, y in zip(images.tensor_split(self.splits), labels.tensor_split(self.splits), strict=True):
            torch.autograd.backward(self._scaler.scale(self._loss(x, y) / count))
        if self.shared:
            self.shared.collect()

    def update(self) -> None:
        self._scaler.unscale_(self._optimizer)
        if self._recipe.grad_clip:
            nn.utils.clip_grad_norm_(self._optimizer.params, self._recipe.grad_clip, foreach=self._fused or None)
        self._scaler.step(self._optimizer)
        self._scaler.update()

    def _loss(self, images: Tensor, labels: Tensor) -> Tensor:
        with autocast(self._device, self.dtype), executing(self.executor):
            logits, *auxiliary = outputs_of(self.model(images))
        loss = self._criterion(logits.float(), labels)
        right = logits.argmax(1) == (labels if labels.ndim == 1 else labels.argmax(1))
        self.totals += torch.stack([loss.detach(), right.sum()])
        for other in auxiliary if self._recipe.aux_weight else ():
            loss = loss + self._recipe.aux_weight * self._criterion(other.float(), labels)
        return loss

    @torch.no_grad()
    def update_average(self, index: int) -> None:
        """Move the average towards the weights after step `index`. Its memory grows with the run (polynomial decay)."""
        if self.average:
            torch._foreach_lerp_(list(self.average.values()), self._averaged, 1 / (1 + self._recipe.average * index))

    def release(self) -> None:
        """Let go of what a step that failed part of the way left behind."""
        self._optimizer.zero_grad()
        if self._scaler.is_enabled():
            self._scaler.update(self._scaler.get_scale())

    def _tensors(self) -> dict[str, dict[str, Any]]:
        return {
            "model": {name: x for name, x in self.model.state_dict().items() if isinstance(x, Tensor)},
            **self._optimizer.state,
            "average": self.average,
        }

    def state(self) -> dict[str, dict[str, Tensor]]:
        """A copy on the CPU of all that steps change. It is the same for plain and fused execution."""
        scaler = self._scaler.state_dict()
        return {
            group: {name: x.to("cpu", copy=True, memory_format=torch.contiguous_format) for name, x in tensors.items()}
            for group, tensors in self._tensors().items()
        } | {"scaler": {name: torch.tensor(scaler[key]) for name, key in _SCALER_KEYS.items() if scaler}}

    def restore(self, state: dict[str, dict[str, Tensor]]) -> None:
        """Copy a state in. Every tensor stays where it is, as a captured step needs."""
        for group, tensors in self._tensors().items():
            for name, x in tensors.items():
                x.copy_(state[group][name])
        stored = {_SCALER_KEYS[name]: x.item() for name, x in state["scaler"].items()}  # None under another precision.
        self._scaler.load_state_dict(self._scaler.state_dict() | stored)
        self.totals.zero_()
