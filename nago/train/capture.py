"""Record a step as a CUDA graph, and know when that is safe.

A replay runs no Python. So it keeps whatever Python decided at the capture: branches, sizes, numbers drawn on the host,
attributes of modules, hooks, and which weights train.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

StepFunction = Callable[[], None]
Capture = Callable[[StepFunction], StepFunction]
_KNOWN_PACKAGES = ("nago.", "timm.layers.", "timm.models.", "torch.", "torchvision.models.", "torchvision.ops.")
"""Their modules draw no numbers on the host, and keep no counters there. torchvision's transforms do."""
_MODULE_HOOKS = ("forward_pre_hooks", "forward_hooks", "backward_pre_hooks", "backward_hooks")
_WEIGHT_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
_PLAIN = (bool, int, float, str, tuple)


def _code_in(model: nn.Module) -> Iterator[Any]:
    """All that its passes may call: modules, the functions that they hold, and hooks."""
    for name in _MODULE_HOOKS:
        yield from getattr(nn.modules.module, f"_global_{name}").values()
    for module in model.modules():
        yield module
        yield from filter(callable, vars(module).values())
        for name in _MODULE_HOOKS:
            yield from getattr(module, f"_{name}").values()
    for weight, name in itertools.product(model.parameters(), _WEIGHT_HOOKS):
        yield from (getattr(weight, name) or {}).values()


def _is_known(code: Any) -> bool:
    if isinstance(code, functools.partial):
        return _is_known(code.func)
    return getattr(code, "is_capturable", False) or f"{getattr(code, '__module__', '')}.".startswith(_KNOWN_PACKAGES)


def unknown_code(parts: Iterable[object]) -> str | None:
    """The name of the first code in these modules or functions that is not known to replay as it runs."""
    for part in parts:
        for code in _code_in(part) if isinstance(part, nn.Module) else [part]:
            if code is not None and not _is_known(code):
                return getattr(code, "__qualname__", type(code).__qualname__)
    return None


def python_state(parts: Iterable[object]) -> list[object]:
    """What a capture freezes of those parts that are modules. While it stays equal, the graph is still right."""
    state: list[object] = []
    for model in (part for part in parts if isinstance(part, nn.Module)):
        state += map(id, _code_in(model))
        state += [(id(weight), weight.requires_grad) for weight in model.parameters()]
        state += map(id, model.buffers())
        state += [repr(x) for module in model.modules() for x in vars(module).values() if isinstance(x, _PLAIN)]
    return state


def _free_pool(graph: torch.cuda.CUDAGraph, pool: Any) -> None:
    """Before PyTorch 2.14, a capture that did not end keeps its memory for good: pytorch#180395 and #190348."""
    if torch.__version__ >= "2.14":
        return
    try:
        graph.pool()  # One that did end frees its own.
    except RuntimeError:
        with contextlib.suppress(RuntimeError):  # Some releases have come this far by themselves.
            torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
        torch._C._cuda_releasePool(torch.cuda.current_device(), pool)


def capture_cuda(run: StepFunction) -> StepFunction:
    """Warm `run` up on a side stream, as torch.cuda.graph requires, and record it."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(2):
            run()
    torch.cuda.current_stream().wait_stream(stream)
    graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
    generator = torch.cuda.default_generators[torch.cuda.current_device()]
    before = generator.clone_state()
    has_begun = False
    try:
        # A capture that fails can leave its own stream current. The outer block puts the right one back.
        # In the default mode, a call by another thread, such as NCCL's watchdog, would spoil the capture.
        with torch.cuda.stream(stream), torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            has_begun = True
            run()
    except RuntimeError:
        generator.graphsafe_set_state(before)  # Older releases leave it capturing, and unusable: pytorch#171263.
        if has_begun:
            _free_pool(graph, pool)
        raise
    return graph.replay
