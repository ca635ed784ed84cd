"""Choose the device and the precision, set the process up for speed, and join the other ranks under torchrun."""

import atexit
import contextlib
import ctypes
import functools
import os
import platform
import re
import shutil
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from nago.core import machine
from nago.core.errors import ConfigError, NagoError, says_out_of_memory
from nago.models.kernels.native import recycling
from nago.settings import Execution

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4  # From glibc's malloc.h.
_LONGEST_DEPTHWISE = 13
_Result = TypeVar("_Result")


def why_unusable(index: int | None) -> str | None:
    """It launches nothing, so a driver whose workers train takes no memory on the GPU."""
    try:
        major, minor = torch.cuda.get_device_capability(index)
    except RuntimeError as error:
        return f"{str(error).strip().rstrip('.')}. Update the driver, or install a PyTorch for an older CUDA."
    built_for = sorted(
        {int(code) for code in re.findall(r"(?:sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))}
    )
    # As torch.cuda checks it: code runs on later cards of its own major version only.
    if built_for and not any(code // 10 == major and code % 10 <= minor for code in built_for):
        remedy = "an older" if 10 * major + minor < built_for[0] else "a newer"
        return (
            f"Its compute capability is {major}.{minor}, and this PyTorch is built for "
            f"{', '.join(str(code / 10) for code in built_for)}. Install a PyTorch for {remedy} CUDA."
        )
    return None


@functools.cache
def _driver_lists_a_card(program: str) -> bool:
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        return "GPU 0:" in subprocess.run([program, "-L"], capture_output=True, errors="replace", timeout=20).stdout
    return False


def _why_passed_over() -> str | None:
    """Why the device auto is the CPU, although there is a card that the user has not hidden."""
    if torch.cuda.device_count():
        return why_unusable(machine.rank(local=True) if machine.rank_count() > 1 else None)
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1", "NoDevFiles")
    if not is_hidden and (program := shutil.which("nvidia-smi")) and _driver_lists_a_card(program):
        return f"PyTorch {torch.__version__} does not see it. Install a PyTorch with CUDA that suits the driver."
    return None


def training_device(name: str) -> torch.device:
    """Like `pick_device`. But a night on the CPU, beside a card that cannot be used, must be asked for."""
    device = pick_device(name)
    if name == "auto" and device.type == "cpu" and (reason := _why_passed_over()):
        raise ConfigError(f"This machine has a GPU that cannot be used. {reason} Or give --device cpu.")
    return device


def pick_device(name: str) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.device_count()):
        return torch.device("cpu")
    placed = f"cuda:{machine.rank(local=True)}" if machine.rank_count() > 1 and ":" not in name else name
    index, count = int(placed.partition(":")[2]) if ":" in placed else None, torch.cuda.device_count()
    if (index or 0) >= count:
        raise ConfigError(f"device is {placed}, but PyTorch sees {count} GPUs. Use --device cpu, or check the driver.")
    if reason := why_unusable(index):
        if name != "auto":
            raise ConfigError(f"device is {name}, but that GPU cannot be used. {reason}")
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device() if index is None else index)


def pick_dtype(execution: Execution, device: torch.device) -> torch.dtype:
    """The type of feature maps. Left to us it is a 16-bit one only where the device has units for it."""
    if execution.precision != "auto":
        dtype: torch.dtype = getattr(torch, execution.precision)
        return dtype
    if not execution.fused:
        return torch.float32
    if device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)
        return torch.bfloat16 if major >= 8 else torch.float16 if major == 7 else torch.float32
    # oneDNN also claims bfloat16 where it only emulates it, more slowly than float32.
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()} CPU ({torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads)"


def _is_faulty(
    input: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> bool:
    """Whether oneDNN 3 gets this convolution wrong in bfloat16.

    A longer depthwise filter never returns. On a map narrower than its stride, the gradient holds garbage.
    """
    return (groups > 1 and weight.shape[-1] > _LONGEST_DEPTHWISE) or bool(input.shape[-1] < torch.tensor(stride).max())


class _Convolutions(TorchFunctionMode):
    has_fault = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (F.conv1d, F.conv2d):
            self.has_fault |= _is_faulty(*args, **kwargs)
        return func(*args, **kwargs)


def safe_dtype(dtype: torch.dtype, model: nn.Module, shape: Sequence[int], device: torch.device) -> torch.dtype:
    """`dtype`, or float32 in place of a faulty bfloat16. `model` is on `device`, and is left as it was."""
    if dtype is not torch.bfloat16 or device.type != "cpu":
        return dtype
    training = [part for part in model.modules() if part.training]
    try:
        for part in training:
            part.training = False
        with torch.random.fork_rng([]), torch.no_grad(), _Convolutions() as seen:
            model(torch.zeros(2, *shape))
    finally:
        for part in training:
            part.training = True
    return torch.float32 if seen.has_fault else dtype


def describe_execution(execution: Execution) -> str:
    device = pick_device(execution.device)
    return f"{device}, {device_name(device)}, in {str(pick_dtype(execution, device)).removeprefix('torch.')}"


def autocast(device: torch.device, dtype: torch.dtype) -> contextlib.AbstractContextManager[object]:
    # Each weight is used once a step, so a cache of casts would gain nothing, and CUDA graphs forbid one.
    mixed = dtype != torch.float32
    return torch.autocast(device.type, dtype if mixed else None, enabled=mixed, cache_enabled=False)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and says_out_of_memory(str(error))
    )


def out_of_memory_words(error: BaseException) -> str:
    """cuDNN fails in the same words for want of room and for a library that conflicts, so users need to see them."""
    return f"PyTorch said: {(str(error).strip() or type(error).__name__).splitlines()[0][:300]}"


@contextlib.contextmanager
def _keeping_freed_memory() -> Iterator[None]:
    """Stop glibc from handing each step's activations back to the kernel, which must then zero them page by page."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        # glibc no longer adapts its thresholds by itself, so they are left at the values that it adapts up to.
        libc.mallopt(_M_MMAP_MAX, 65536)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        libc.mallopt(_M_TRIM_THRESHOLD, 64 * 2**20)
        libc.malloc_trim(0)


@contextlib.contextmanager
def prepared(device: torch.device, fused: bool) -> Iterator[None]:
    """Process-wide settings for one run. They and torch's random state are put back afterwards."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
            stack.callback(torch.cuda.empty_cache)
            stack.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
            torch.backends.cudnn.benchmark = True
        elif fused:
            stack.enter_context(recycling())
            if platform.libc_ver()[0] == "glibc":
                stack.enter_context(_keeping_freed_memory())
        yield


def seed_torch(device: torch.device, seed: int) -> None:
    """Seed the generators that `prepared` forked, and no others."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


@dataclass(frozen=True)
class ProcessGroup:
    rank: int = 0
    size: int = 1

    @classmethod
    def join(cls, device: torch.device) -> "ProcessGroup":
        if machine.rank_count() == 1:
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

    The gradients lie in one permanent buffer for each type. So the work before and after `average` can be captured as
    two CUDA graphs that hold no communication, and a rank whose capture fails still keeps pace with the others.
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
            param.grad = place if param.requires_grad else None

    def average(self) -> None:
        for buffer in self._buffers:
            dist.all_reduce(buffer.div_(dist.get_world_size()))


def _leave(owner: int) -> None:
    if os.getpid() == owner and dist.is_initialized():
        dist.destroy_process_group()
