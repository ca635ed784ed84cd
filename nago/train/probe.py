"""Start a pretrained network's new head as a linear probe. A random head would spoil the features as it learns."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nago.core import seeds
from nago.data.batches import Batches
from nago.models.heads import ProbeHead
from nago.models.modules import Units
from nago.train.device import autocast, pick_dtype, safe_dtype
from nago.train.maps import FrozenTrunk
from nago.train.spec import TrainingSpec
from nago.train.step import criterion

FEWEST_INPUTS, MOST_INPUTS, INPUTS_AN_OUTPUT = 1_000, 3_000, 30
_MOST_CACHED = 20_000
_BATCH, _STEPS, _RIDGE = 64, 40, 0.02


def _features(
    model: nn.Module, head: ProbeHead, spec: TrainingSpec, device: torch.device, trunk: FrozenTrunk | None
) -> tuple[Tensor, Tensor]:
    """What the head is given, and the labels. BatchNorm measures each batch, as it will in training."""
    data = spec.data.chosen
    seed = seeds.derive(spec.seed, "probe")
    cached = trunk and trunk.cached(data.train)
    count = _MOST_CACHED if cached else min(MOST_INPUTS, max(FEWEST_INPUTS, INPUTS_AN_OUTPUT * head.out_features))
    size = min(_BATCH, spec.recipe.batch_size)
    batches: Iterator[tuple[Tensor, Tensor]]
    if cached:
        batches = itertools.islice(cached.shuffled(size, "none", 0, seed, 0, None), count // size)
    else:
        sample = data.train.divide(min(count, len(data.train)), seed)[0]
        source = Batches(sample, data.image_size, *data.normalisation, device, spec.execution.workers)
        batches = source.shuffled(min(size, len(sample)), "none", 0, seed)
    features: list[Tensor] = []
    labels = []
    dtype = safe_dtype(pick_dtype(spec.execution, device), model, trunk.shape if trunk else data.shape, device)
    model.train()
    with (
        head.register_forward_pre_hook(lambda _, inputs: features.append(inputs[0].float())),
        torch.no_grad(),
        autocast(device, dtype),
    ):
        for images, targets in batches:
            model(trunk(images) if trunk and not cached else images)
            labels.append(targets)
    return torch.cat(features), torch.cat(labels)


def fit_head(
    model: nn.Module, head: ProbeHead, spec: TrainingSpec, device: torch.device, trunk: FrozenTrunk | None
) -> None:
    """Fit `head`, the last layer of `model`, to the training's own loss with a ridge penalty.

    With a `trunk`, `model` takes its maps.
    """
    data = spec.data.chosen
    features, labels = _features(model.to(device), head, spec, device, trunk)
    if labels.ndim == 2:
        labels = Units(*data.units).standardised(device)(labels) if data.units else labels.float()
    features = features.reshape(len(labels), -1, head.in_features).mean(1)  # Some heads come before the pooling.
    variance, mean = torch.var_mean(features, 0)
    std = (variance + head.norm.eps).sqrt()
    standardised = (features - mean) / std
    loss_of = criterion(spec.recipe, data, spec.code.loss, device)
    weight = torch.zeros_like(head.weight, requires_grad=True)
    bias = torch.zeros(head.out_features, device=device, requires_grad=True)
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=_STEPS, line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        optimizer.zero_grad()
        loss = loss_of(F.linear(standardised, weight, bias), labels) / len(labels) + _RIDGE * weight.square().sum()
        torch.autograd.backward(loss)
        return loss

    optimizer.step(objective)
    fitted = {"weight": weight, "bias": bias, "norm.running_mean": mean, "norm.running_var": variance}
    head.load_state_dict(head.state_dict() | fitted)
