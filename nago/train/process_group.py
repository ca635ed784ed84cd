"""The processes that train one network together under torchrun. Any other process is a group of one."""

import atexit
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from nago import ranks
from nago.errors import NagoError

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class ProcessGroup:
    rank: int = 0
    size: int = 1

    @classmethod
    def join(cls, device: torch.device) -> "ProcessGroup":
        if ranks.count() == 1:
            return cls()
        if device.type == "cuda":
            torch.cuda.set_device(device)
        if not dist.is_initialized():
            dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
            atexit.register(_leave, os.getpid())
        return cls(dist.get_rank(), dist.get_world_size())

    @property
    def share(self) -> tuple[int, int]:
        return self.rank, self.size

    def by_leader(self, work: Callable[[], _Result]) -> _Result:
        """The first rank alone does `work`, so only it needs the run's folder. All get its result, or its error."""
        if self.size == 1:
            return work()
        outcome: list[Any] = [None, None]
        if self.rank == 0:
            try:
                outcome[0] = work()
            except (NagoError, OSError) as error:
                outcome[1] = error
        dist.broadcast_object_list(outcome)
        if outcome[1] is not None:
            raise outcome[1]
        result: _Result = outcome[0]
        return result

    def gathered(self, value: _Result) -> list[_Result]:
        """The `value` of every rank."""
        found = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(found, value)
        return found

    def total(self, values: Tensor) -> Tensor:
        """The sum over all ranks, in place."""
        if self.size > 1:
            dist.all_reduce(values)
        return values

    def average_statistics(self, tensors: Mapping[str, Tensor]) -> None:
        """Average BatchNorm's statistics, since each rank has seen other images."""
        buffers = [x for name, x in tensors.items() if name.endswith(("running_mean", "running_var"))]
        if self.size > 1 and buffers:
            mean = self.total(torch.nn.utils.parameters_to_vector(buffers)) / self.size
            for buffer, part in zip(buffers, mean.split([len(buffer) for buffer in buffers]), strict=True):
                buffer.copy_(part)


class SharedGradients:
    """Averages a model's gradients over all ranks, which start from the first one's weights.

    The gradients lie in one lasting buffer for each type. So the work before and after `average` can be captured as two
    CUDA graphs that hold no communication, and a rank whose capture fails still keeps pace with the others.
    """

    def __init__(self, model: nn.Module) -> None:
        with torch.no_grad():
            for tensor in *model.parameters(), *model.buffers():
                dist.broadcast(first := tensor.detach().contiguous(), 0)
                tensor.copy_(first)
        params = [param for param in model.parameters() if param.requires_grad]
        self._buffers = []
        self._places: dict[Tensor, Tensor] = {}
        for dtype in dict.fromkeys(param.dtype for param in params):
            alike = [param for param in params if param.dtype == dtype]
            self._buffers.append(alike[0].new_zeros(sum(param.numel() for param in alike)))
            for param, part in zip(alike, self._buffers[-1].split([param.numel() for param in alike]), strict=True):
                self._places[param] = part.as_strided(param.shape, torch.empty_like(param, device="meta").stride())

    def collect(self) -> None:
        """Move the gradients into the buffers. A parameter that this rank did not use has a gradient of zero."""
        grads = [torch.zeros_like(param) if param.grad is None else param.grad for param in self._places]
        torch._foreach_copy_(list(self._places.values()), grads)
        for param, place in self._places.items():
            param.grad = place

    def average(self) -> None:
        for buffer in self._buffers:
            dist.all_reduce(buffer.div_(dist.get_world_size()))


def _leave(owner: int) -> None:
    if os.getpid() == owner and dist.is_initialized():
        dist.destroy_process_group()
