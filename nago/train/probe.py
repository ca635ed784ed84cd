"""Start a pretrained network's new head as a linear probe. A random head would spoil the features as it learns."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nago.core import seeds
from nago.data.batches import Batches
from nago.models.modules import ProbeHead, Units
from nago.train.device import autocast, pick_dtype
from nago.train.spec import TrainingSpec
from nago.train.step import criterion

FEWEST_INPUTS, MOST_INPUTS, INPUTS_AN_OUTPUT = 1_000, 3_000, 30
_BATCH, _STEPS, _RIDGE = 64, 40, 0.02


def _features(model: nn.Module, head: ProbeHead, spec: TrainingSpec, device: torch.device) -> tuple[Tensor, Tensor]:
    """What the head is given, and the labels. BatchNorm measures each batch, as it will in training."""
    data = spec.data.chosen
    seed = seeds.derive(spec.seed, "probe")
    count = min(MOST_INPUTS, max(FEWEST_INPUTS, INPUTS_AN_OUTPUT * head.out_features), len(data.train))
    sample = data.train.divide(count, seed)[0]
    batches = Batches(sample, data.image_size, *data.normalisation, device, spec.execution.workers)
    features: list[Tensor] = []
    labels = []
    model.train()
    with (
        head.register_forward_pre_hook(lambda _, inputs: features.append(inputs[0].float())),
        torch.no_grad(),
        autocast(device, pick_dtype(spec.execution, device)),
    ):
        for images, targets in batches.shuffled(min(_BATCH, spec.recipe.batch_size, len(sample)), "none", 0, seed):
            model(images)
            labels.append(targets)
    return torch.cat(features), torch.cat(labels)


def fit_head(model: nn.Module, head: ProbeHead, spec: TrainingSpec, device: torch.device) -> None:
    """Fit `head`, the last layer of `model`, to the training's own loss with a ridge penalty."""
    data = spec.data.chosen
    features, labels = _features(model.to(device), head, spec, device)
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
