"""What stands in for CUDA graphs and streams on a CPU."""

import contextlib
import functools
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from nago.models.kernels.pytorch import Kernels


def tensors_in(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


@contextlib.contextmanager
def watching_launches(watch):
    """`watch(launch, arguments)` hears of each Triton launch, whose inner workings dispatch modes do not see."""
    from nago.models.kernels import triton_steps

    real = triton_steps.launch

    def launch(kernel, grid, *arguments):
        with _disable_current_modes():
            real(kernel, grid, *arguments)
            watch(functools.partial(real, kernel, grid), arguments)

    with mock.patch.object(triton_steps, "launch", launch):
        yield


class Tape(TorchDispatchMode):
    """Like a CUDA graph, it plays calls again on the very same memory. No Python of the step runs then."""

    def __init__(self):
        super().__init__()
        self._entries = []

    def note(self, function, args, kwargs=None, results=None):
        self._entries.append(
            (function, *tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}, results)))
        )

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        reads_back = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(function.tags)
        if reads_back or function is torch.ops.aten.lift_fresh.default:
            raise RuntimeError(f"{function} waits for the host, which a capture does not allow")
        results = function(*args, **kwargs or {})
        if not function.is_view and "empty" not in function.__name__:
            self.note(function, args, kwargs, results)
        return results

    @torch.no_grad()
    def play(self):
        for function, args, kwargs, results in self._entries:
            fresh = function(*args, **kwargs)
            for place, value in zip(tensors_in(results), tensors_in(fresh), strict=True):
                if place.data_ptr() != value.data_ptr():
                    place.copy_(value)


def capture_on_tape(run, launches=False):
    run()
    with Tape() as tape, watching_launches(tape.note) if launches else contextlib.nullcontext():
        run()
    return tape.play


class Stream:
    """`seen` says, for each stream, up to which of its calls this one has waited."""

    def __init__(self):
        self.seen = {self: 0}

    def record_event(self):
        return dict(self.seen)

    def wait_event(self, event):
        self.seen |= {stream: max(count, self.seen.get(stream, 0)) for stream, count in event.items()}


class Streams(TorchDispatchMode):
    """Follows a forward pass, and lists the `faults`: reads of another stream's result without a wait for it, or
    without telling the allocator. `crossings` counts all reads across streams.
    """

    def __init__(self):
        super().__init__()
        self.current = self.main = Stream()
        self.faults = []
        self.crossings = 0
        self._made = {}
        self._recorded = set()

    @contextlib.contextmanager
    def _switched(self, stream):
        before, self.current = self.current, stream
        yield
        self.current = before

    @contextlib.contextmanager
    def as_cuda(self):
        def record_stream(tensor, stream):
            self._recorded.add((tensor.untyped_storage(), stream))

        with (
            mock.patch.multiple(torch.cuda, current_stream=lambda: self.current, stream=self._switched),
            mock.patch.object(torch.Tensor, "record_stream", record_stream),
            self,
        ):
            yield

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        results = function(*args, **kwargs or {})
        if function.is_view:
            return results
        here = self.current
        here.seen[here] += 1
        for storage in (tensor.untyped_storage() for tensor in tensors_in((args, kwargs))):
            stream, count = self._made.get(storage, (here, 0))
            if stream is not here:
                self.crossings += 1
                self.faults += [f"{function} did not wait"] * (here.seen.get(stream, 0) < count)
                self.faults += [f"{function} may lose its input"] * ((storage, here) not in self._recorded)
        given = {tensor.untyped_storage() for tensor in tensors_in((args, kwargs))}
        for storage in {tensor.untyped_storage() for tensor in tensors_in(results)} - given:
            self._made[storage] = here, here.seen[here]
        return results


class PaddedInPytorch(Kernels):
    """Takes padded maps, so that the padding and the streams are tested quickly and without Triton."""

    def measure(self, z, norm):
        affine = super().measure(z[:, : norm.num_features], norm)
        return torch.nn.functional.pad(affine, (0, z.shape[1] - norm.num_features))
