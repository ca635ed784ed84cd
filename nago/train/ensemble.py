"""Several trained networks as one."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from nago.errors import ConfigError, show
from nago.train.modules import noted, outputs_of


class Ensemble(nn.Module):
    """Gives the logarithm of its members' mean probabilities. It takes the first member's input and class order."""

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
        means = torch.tensor([noted(member, "mean") for member in members])[:, :, None, None]
        stds = torch.tensor([noted(member, "std") for member in members])[:, :, None, None]
        self.register_buffer("scales", stds[0] / stds)
        self.register_buffer("shifts", (means[0] - means) / stds)
        self.register_buffer("orders", torch.tensor(orders))

    def forward(self, images: Tensor) -> Tensor:
        found = []
        for index, member in enumerate(self.members):
            logits = outputs_of(member(images * self.scales[index] + self.shifts[index]))[0]
            found.append(logits.float().index_select(1, self.orders[index]).log_softmax(1))
        return torch.stack(found).logsumexp(0).log_softmax(1)
