"""One training step, with its loss and its optimizer.

A step has fixed shapes and reads nothing back to the host, and an optimizer's state exists from the start. So a step
can be captured as a CUDA graph.
"""

from collections import defaultdict
from contextlib import AbstractContextManager, nullcontext
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from nago.core.errors import ConfigError, show
from nago.data.dataset import Dataset
from nago.models.blocks import Executor, executing
from nago.models.modules import outputs_of
from nago.models.network import Network
from nago.settings import Recipe
from nago.targets.base import Criterion
from nago.targets.classes import cross_entropy
from nago.train.device import SharedGradients, autocast

State = dict[str, dict[str, Tensor]]
_SCALER_KEYS = {"scale": "scale", "good_steps": "_growth_tracker"}
"""A checkpoint's names for the entries of `GradScaler.state_dict`."""


def _class_weights(recipe: Recipe, data: Dataset) -> np.ndarray:
    """Scaled so that the mean weight of a training image is 1, which leaves the learning rate as it is."""
    counts = np.bincount(data.train.labels[data.train.rows], minlength=len(data.class_names))
    weights = 1 / counts.clip(1) if recipe.class_weights == "balanced" else np.array(recipe.class_weights, float)
    if not weights @ counts:
        raise ConfigError(f"class_weights is {show(recipe.class_weights)}, which gives every training image weight 0.")
    return np.asarray(weights * counts.sum() / (weights @ counts))


def criterion(recipe: Recipe, data: Dataset, own: Any, device: torch.device) -> Criterion:
    """The loss that the recipe asks for, or the user's `own`, which gives a mean or a value for each image."""
    recipe.check_loss(len(data.class_names), is_custom=own is not None)
    if own is None:
        if recipe.class_weights == "none":
            return data.kind.loss(recipe.label_smoothing, None)
        weights = torch.tensor(_class_weights(recipe, data), dtype=torch.float32, device=device)
        return data.kind.loss(recipe.label_smoothing, weights)
    if isinstance(own, nn.Module):
        own.to(device)

    def summed(logits: Tensor, targets: Tensor) -> Tensor:
        loss = own(logits, targets)
        if not isinstance(loss, Tensor) or not loss.requires_grad:
            raise ConfigError(f"loss must return a tensor that depends on the logits, but gave {show(loss)}.")
        return loss.mean() * len(logits)

    return summed


# SGD, AdamW and Muon as steps that can be captured: their state exists from the start, and nothing is read back.
#
# They call torch's functional forms. The first use of torch.optim's classes imports the whole compiler, which costs
# every trial's process seconds.


class Optimizer:
    """What the three share, with all that GradScaler asks for. Fused, the rate is a tensor, as capture needs."""

    found_inf: Tensor | None

    def __init__(self, model: nn.Module, recipe: Recipe, device: torch.device, fused: bool) -> None:
        self._recipe = recipe
        self._fused = self._step_supports_amp_scaling = fused
        self._rate: Any = torch.zeros((), device=device) if fused else 0.0
        self._named: dict[str, Tensor] = {name: x for name, x in model.named_parameters() if x.requires_grad}
        self.params = list(self._named.values())
        self.param_groups = [{"params": self.params}]
        self.state: State = {"momentum": {name: torch.zeros_like(x) for name, x in self._named.items()}}

    def set_rate(self, rate: float) -> None:
        self._rate = self._rate.fill_(rate) if self._fused else rate

    def zero_grad(self) -> None:
        for param in self.params:
            param.grad = None

    def _lists(self, names: list[str], *groups: str) -> list[list[Any]]:
        """The parameters among `names` that have a gradient, their gradients, and their state in each of `groups`."""
        used = [name for name in names if self._named[name].grad is not None]
        params = [self._named[name] for name in used]
        return [params, [x.grad for x in params], *([self.state[group][name] for name in used] for group in groups)]

    def _scaling(self) -> dict[str, Any]:
        """GradScaler sets these for the length of a step."""
        return {name: getattr(self, name, None) for name in ("grad_scale", "found_inf")}

    def _sgd(self, names: list[str], rate: Any, momentum: float, nesterov: bool) -> None:
        params, grads, buffers = self._lists(names, "momentum")
        sgd(
            params,
            grads,
            buffers,
            fused=self._fused or None,
            weight_decay=self._recipe.weight_decay,
            momentum=momentum,
            lr=rate,
            dampening=0,
            nesterov=nesterov,
            maximize=False,
            **self._scaling(),
        )


class Sgd(Optimizer):
    @torch.no_grad()
    def step(self) -> None:
        self._sgd(list(self._named), self._rate, self._recipe.momentum, nesterov=False)


class AdamW(Optimizer):
    """AdamW, with the recipe's momentum as its first beta. Biases and the scales of norms do not decay."""

    def __init__(self, model: nn.Module, recipe: Recipe, device: torch.device, fused: bool) -> None:
        super().__init__(model, recipe, device, fused)
        self.state["variance"] = {name: torch.zeros_like(x) for name, x in self._named.items()}
        self.state["steps"] = {name: torch.zeros((), device=device if fused else "cpu") for name in self._named}

    @torch.no_grad()
    def step(self) -> None:
        for decays in True, False:
            names = [name for name, x in self._named.items() if (x.ndim > 1) == decays]
            params, grads, means, variances, steps = self._lists(names, "momentum", "variance", "steps")
            adamw(
                params,
                grads,
                means,
                variances,
                [],
                steps,
                fused=self._fused,
                amsgrad=False,
                beta1=self._recipe.momentum,
                beta2=0.999,
                lr=self._rate,
                weight_decay=self._recipe.weight_decay if decays else 0.0,
                eps=1e-8,
                maximize=False,
                **self._scaling(),
            )


def orthogonalized(matrices: Tensor) -> Tensor:
    """Each of (count, rows, columns) with its singular values brought near 1, by three Newton-Schulz steps."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalized(matrices.mT).mT
    x = matrices
    for _ in range(3):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


def _norms(matrices: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True)
    return norms.clamp_min(1e-12)


class Muon(Optimizer):
    """Muon (Jordan et al., 2024) for filters and hidden matrices, and Nesterov SGD for the other parameters.

    A matrix keeps its norm, and steps by a share of it, so the rate suits any width and any initialisation. Matrices
    of one shape step as one batch. A classifier wider than NARROW steps more slowly, since its curvature grows with
    its inputs. So does a model with more than FEW matrices, since their changes to its output add up.
    """

    SGD_FACTOR = 5.0
    SGD_MOMENTUM = 0.9
    NARROW = 128
    FEW = 6

    def __init__(self, model: nn.Module, recipe: Recipe, device: torch.device, fused: bool) -> None:
        super().__init__(model, recipe, device, fused)
        linears = [module for module in model.modules() if isinstance(module, nn.Linear)]
        classifiers = {id(layer.weight) for layer in linears if layer.out_features == linears[-1].out_features}
        embeddings = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
        self._by_shape: dict[torch.Size, list[str]] = defaultdict(list)
        self._by_factor: dict[float, list[str]] = defaultdict(list)
        for name, x in self._named.items():
            if id(x) in classifiers:
                self._by_factor[self.SGD_FACTOR * min(1, self.NARROW / x.shape[1])].append(name)
            elif x.ndim > 1 and name.endswith("weight") and id(x) not in embeddings and x.any():  # Zeros have no scale.
                self._by_shape[x.shape].append(name)
            else:
                self._by_factor[self.SGD_FACTOR].append(name)
        self._rate_share = (self.FEW / max(self.FEW, sum(map(len, self._by_shape.values())))) ** 0.25
        self._buffers = {}
        for shape, names in self._by_shape.items():
            self._buffers[shape] = self._named[names[0]].new_zeros(len(names), *shape)
            self.state["momentum"].update(zip(names, self._buffers[shape], strict=True))

    def set_rate(self, rate: float) -> None:
        super().set_rate(self._rate_share * rate)

    @torch.no_grad()
    def step(self) -> None:
        for factor, names in self._by_factor.items():
            self._sgd(names, factor * self._rate, self.SGD_MOMENTUM, nesterov=True)
        for shape, names in self._by_shape.items():
            self._step_matrices([self._named[name] for name in names], self._buffers[shape].flatten(2))

    def _step_matrices(self, params: list[Tensor], buffers: Tensor) -> None:
        momentum = self._recipe.momentum
        rate = self._rate / len(params[0]) ** 0.5
        grads = torch.stack([torch.zeros_like(x) if x.grad is None else x.grad for x in params]).flatten(2)
        if (found_inf := getattr(self, "found_inf", None)) is not None:  # Such a step must change nothing.
            grads = torch.where(found_inf > 0, (1 - momentum) * buffers, grads)
            rate = rate * (found_inf == 0)
        directions = grads.add_(buffers.mul_(momentum).add_(grads), alpha=momentum)
        updates = orthogonalized(directions.div_(_norms(directions)))
        weights = torch.stack(params).flatten(2)
        norms = _norms(weights)
        weights.addcmul_(updates, norms * rate, value=-1)
        weights.mul_(norms / _norms(weights))
        stepped = [
            x for param, x in zip(params, weights.reshape(-1, *params[0].shape), strict=True) if param.grad is not None
        ]
        if stepped:  # A matrix that was skipped or frozen stays, whatever its momentum.
            torch._foreach_copy_([param for param in params if param.grad is not None], stepped)


OPTIMIZERS = {"sgd": Sgd, "adamw": AdamW, "muon": Muon}


class Step:
    """One update of a model's weights. `totals` sums the loss and the right answers, and a batch has `splits` parts.

    With several `ranks`, each is given its own share of the batch, and the gradients are averaged between
    `backward` and `update`. An `executor` takes the place of the model's own choice of fused steps, and the
    forward pass runs within `mode`. `code` has the model, and whatever else of the user's the step may call.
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
        self.code: list[object] = [model]
        self.dtype = dtype
        self.executor: Executor | None = None
        self.mode: AbstractContextManager[object] = nullcontext()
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

    def check_not_thawed(self) -> None:
        """The optimizer has only the weights that trained at its start."""
        known = set(map(id, self._optimizer.params))
        for name, weight in self.model.named_parameters():
            if weight.requires_grad and id(weight) not in known:
                raise ConfigError(
                    f"The weight {name} was frozen or missing when this training began, so it cannot join now. "
                    "Call fit once more for the epochs in which it trains."
                )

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
        with autocast(self._device, self.dtype), executing(self.executor), self.mode:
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
