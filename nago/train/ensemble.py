"""Several trained networks as one."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from nago import targets
from nago.errors import ConfigError, show
from nago.models.custom import outputs_of
from nago.train.modules import noted, target_of


class Ensemble(nn.Module):
    """Gives the logits of its members' mean probabilities, or their mean numbers, in the first member's terms."""

    scales: Tensor
    shifts: Tensor
    orders: Tensor

    def __init__(self, members: Sequence[nn.Module]) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)
        self.class_names = noted(members[0], "class_names")
        self.mean = noted(members[0], "mean")
        self.std = noted(members[0], "std")
        self.input_shape = noted(members[0], "input_shape")
        self.nago_target = targets.named(target_of(members[0])).name
        if len(set(map(target_of, members))) > 1:
            raise ConfigError("The runs of an ensemble must have one target: class, labels or number.")
        orders = []
        for member in members:
            names = noted(member, "class_names")
            if noted(member, "input_shape") != self.input_shape or sorted(names) != sorted(self.class_names):
                raise ConfigError(
                    f"An ensemble needs one shape of image and one set of classes, but has {self.input_shape} with "
                    f"{show(self.class_names)}, and {noted(member, 'input_shape')} with {show(names)}."
                )
            places = {name: place for place, name in enumerate(names)}
            orders.append([places[name] for name in self.class_names])
        shape = len(members), -1, *[1] * (len(self.input_shape[1:]) or 2)
        means, stds = (
            torch.tensor([noted(member, name) for member in members], dtype=torch.float64).view(shape)
            for name in ("mean", "std")
        )
        self.register_buffer("scales", (stds[0] / stds).float())
        self.register_buffer("shifts", ((means[0] - means) / stds).float())
        self.register_buffer("orders", torch.tensor(orders))

    def forward(self, images: Tensor) -> Tensor:
        found = []
        for index, member in enumerate(self.members):
            logits = outputs_of(member(images * self.scales[index] + self.shifts[index]))[0]
            logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
            found.append(logits.index_select(1, self.orders[index]))
        return targets.named(self.nago_target).averaged(torch.stack(found))
