"""Build the C++ kernels once into the shared cache, and call them on tensors whose memory a run uses again."""

import contextlib
import ctypes
import functools
import hashlib
import logging
import math
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn

from nago.architecture.modules import BlurredMaxPool
from nago.core import files
from nago.core.errors import ConfigError
from nago.models.kernels.pytorch import PLAIN_TENSORS, Kernels

_SMALLEST = 2**15
_ARENA = 2**25
"""Blocks are cut from arrays of this many bytes, for which NumPy asks the kernel for huge pages."""
_LINE = 64
DTYPES = (torch.float32, torch.bfloat16)
ACTIVATIONS = (nn.Identity, nn.ReLU, nn.ReLU6, nn.Hardswish, nn.SiLU)
_SOURCES, _HEADERS = (sorted(Path(__file__).parent.glob(pattern)) for pattern in ("*.cpp", "*.h"))
_FLAGS = ["-O3", "-std=c++17", "-fPIC", "-fopenmp", "-fno-trapping-math"]
# Named instruction sets and not -march=native, since the nodes of a cluster share the cache.
_VECTOR_FLAGS = {
    "AVX512": ["-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512dq", "-mfma"],
    "AVX2": ["-mavx2", "-mfma"],
}
_WINOGRAD_FILTERS = {torch.float32: range(2**19 + 1), torch.bfloat16: range(2**6, 2**15 + 1)}
"""The numbers of 3x3 filters in a layer for which Winograd's method is faster than oneDNN."""
_NARROW = {4, 5, 6, 9, 10, 11, 12, 13, 17, 18, 19, 20}
"""The channels for which narrow.cpp is the faster on AVX2. They leave the other kernel's vectors partly empty."""
log = logging.getLogger(__name__)


# Memory for the native kernels' feature maps, which a run uses again from step to step.
#
# In malloc's heap, autograd's small records settle between the maps and split the holes that those leave, so the heap
# grows to several times what is alive. Here a block only ever serves maps of one size. The one freed last is used
# first, since it is still in the processor's cache.


class _Blocks:
    def __init__(self) -> None:
        self._free: dict[int, list[np.ndarray]] = defaultdict(list)
        self._rest = np.empty(0, np.uint8)

    def _cut(self, size: int) -> np.ndarray:
        room = size + 5 * _LINE  # The gap keeps like places of two maps from competing for one set of the cache.
        if len(self._rest) < room:
            self._rest = np.empty(max(_ARENA, room), np.uint8)
        start = -self._rest.ctypes.data % _LINE
        block, self._rest = self._rest[start : start + size], self._rest[room:]
        return block

    def lend(self, size: int) -> np.ndarray:
        """The block comes back once nothing refers to this array."""
        free = self._free[size]
        block = free.pop() if free else self._cut(size)
        lent = block[:]
        weakref.finalize(lent, free.append, block)
        return lent


_blocks: ContextVar[_Blocks | None] = ContextVar("blocks", default=None)


@contextlib.contextmanager
def recycling() -> Iterator[None]:
    """Within this, `empty_map` keeps freed memory. Tensors may outlive it."""
    token = _blocks.set(_Blocks())
    try:
        yield
    finally:
        _blocks.reset(token)


def empty_map(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """A channels-last tensor on the CPU."""
    size = math.prod(shape) * dtype.itemsize
    if size < _SMALLEST or not (blocks := _blocks.get()):
        return torch.empty(shape, dtype=dtype, device="cpu", memory_format=torch.channels_last)
    _, channels, height, width = shape
    strides = height * width * channels, 1, width * channels, channels
    # Not a view, and the only owner of its storage, so that autograd adds gradients to it in place.
    return torch.frombuffer(blocks.lend(size), dtype=dtype).as_strided_(shape, strides)


class _Terms(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("count", "columns")),
        *((name, ctypes.POINTER(ctypes.c_void_p)) for name in ("xs", "affines")),
        ("weights", ctypes.c_void_p),
    )


def _at(tensor: Tensor | None) -> ctypes.c_void_p:
    return ctypes.c_void_p(None if tensor is None else tensor.data_ptr())


def _all_at(tensors: Sequence[Tensor]) -> "ctypes.Array[ctypes.c_void_p]":
    return (ctypes.c_void_p * len(tensors))(*(tensor.data_ptr() for tensor in tensors))


def _shape(x: Tensor) -> "ctypes.Array[ctypes.c_int64]":
    images, channels, height, width = x.shape
    return (ctypes.c_int64 * 5)(images, height * width, channels, x.dtype == torch.bfloat16, torch.get_num_threads())


def _pool_shape(x: Tensor, blurred: bool) -> "ctypes.Array[ctypes.c_int64]":
    return (ctypes.c_int64 * 7)(*x.shape, blurred, x.dtype == torch.bfloat16, torch.get_num_threads())


def _pooled_size(x: Tensor) -> tuple[int, ...]:
    return *x.shape[:2], *(side // 2 for side in x.shape[2:])


def _terms(xs: Sequence[Tensor], affines: Sequence[Tensor], weights: Tensor | None) -> object:
    columns = 1 if weights is None else weights.shape[1]
    return ctypes.byref(_Terms(len(xs), columns, _all_at(xs), _all_at(affines), _at(weights)))


def _readable(tensors: Sequence[Tensor], shape: Sequence[int], dtype: torch.dtype = torch.float32) -> bool:
    """The gate in front of native code: whether each tensor is `shape` numbers of `dtype` in a row in host memory.

    Four dimensions must be channels-last. Native code sees only addresses, so anything else would corrupt the heap.
    """
    order = torch.channels_last if len(shape) == 4 else torch.contiguous_format
    for x in tensors:
        if not (
            type(x) in PLAIN_TENSORS
            and x.is_cpu
            and x.layout is torch.strided
            and x.dtype is dtype
            and x.shape == shape
            and x.is_contiguous(memory_format=order)
            and not x.is_neg()
            and x.data_ptr()
        ):
            return False
    return True


def _readable_maps(*maps: Tensor) -> bool:
    first = maps[0]
    return first.ndim == 4 and first.dtype in DTYPES and _readable(maps, first.shape, first.dtype)


def is_readable(x: Tensor) -> bool:
    """Whether native code can take it as a float32 map."""
    return _readable_maps(x) and x.dtype is torch.float32


def _readable_terms(xs: Sequence[Tensor], affines: Sequence[Tensor], weights: Tensor | None, *more: Tensor) -> bool:
    if not (_readable_maps(*xs, *more) and len(affines) == len(xs) and _readable(affines, (4, xs[0].shape[1]))):
        return False
    if weights is None:
        return len(xs) == 1
    return _readable([weights], (len(xs), 1)) or _readable([weights], (len(xs), xs[0].shape[0]))


def _readable_convolution(x: Tensor, weight: Tensor) -> bool:
    return _readable_maps(x) and _readable([weight], (weight.shape[0], x.shape[1], 3, 3))


def _require(passes: bool, x: Tensor) -> None:
    """The gate of the steps that have no PyTorch form. Their callers ask `is_readable` first."""
    if not passes:
        raise ValueError(f"the native kernel cannot take this call on a {x.dtype} map of {tuple(x.shape)}")


def _depthwise_call(x: Tensor, weight: Tensor, stride: int, padding: int) -> tuple[Any, Tensor, tuple[int, ...]]:
    """The shape and the taps as depthwise.cpp takes them, and the size of the result."""
    images, channels, height, width = x.shape
    kernel = weight.shape[-1]
    taps = weight.detach().flatten(1).T.contiguous()
    rows, columns = ((side + 2 * padding - kernel) // stride + 1 for side in (height, width))
    _require(is_readable(x) and _readable([taps], (kernel * kernel, channels)) and min(rows, columns, stride) > 0, x)
    numbers = images, height, width, channels, rows, columns, kernel, stride, padding, torch.get_num_threads()
    return (ctypes.c_int64 * 10)(*numbers), taps, (images, channels, rows, columns)


class NativeKernels(Kernels):
    """The steps in C++. A call whose tensors do not pass the gate takes the step's PyTorch form."""

    def __init__(self, library: Path) -> None:
        self._library = ctypes.CDLL(str(library))
        self._has_narrow = torch.backends.cpu.get_cpu_capability() == "AVX2" and hasattr(self._library, "nago_narrow")

    def normalize(
        self, z: Tensor, gamma: Tensor, beta: Tensor, running: tuple[Tensor, Tensor], momentum: float, eps: float
    ) -> Tensor:
        if not (_readable_maps(z) and _readable([gamma, beta, *running], (z.shape[1],))):
            return super().normalize(z, gamma, beta, running, momentum, eps)
        affine = gamma.new_empty(4, z.shape[1])
        pointers = map(_at, (z, gamma, beta, *running, affine))
        self._library.nago_normalize(_shape(z), *pointers, ctypes.c_double(momentum), ctypes.c_double(eps))
        return affine

    def normalize_backward(self, grad: Tensor, z: Tensor, affine: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if not (_readable_maps(z, grad) and _readable([affine], (4, z.shape[1]))):
            return super().normalize_backward(grad, z, affine)
        results = empty_map(z.shape, z.dtype), affine.new_empty(z.shape[1]), affine.new_empty(z.shape[1])
        self._library.nago_normalize_backward(_shape(z), *map(_at, (grad, z, affine, *results)))
        return results

    def mix(
        self, xs: Sequence[Tensor], affines: Sequence[Tensor], weights: Tensor | None, relu: bool, silu: bool = False
    ) -> Tensor:
        if not _readable_terms(xs, affines, weights):
            return super().mix(xs, affines, weights, relu, silu)
        result = empty_map(xs[0].shape, xs[0].dtype)
        self._library.nago_mix(_shape(result), _terms(xs, affines, weights), _at(result), relu, silu)
        return result

    def mix_backward(
        self,
        grad: Tensor,
        rectified: Tensor | None,
        xs: Sequence[Tensor],
        affines: Sequence[Tensor],
        weights: Tensor | None,
        silu: bool = False,
    ) -> tuple[list[Tensor], Tensor | None]:
        maps = [grad] if rectified is None else [grad, rectified]
        if not _readable_terms(xs, affines, weights, *maps):
            return super().mix_backward(grad, rectified, xs, affines, weights, silu)
        grads = [empty_map(x.shape, x.dtype) for x in xs]
        d_weights = torch.empty_like(weights) if weights is not None and weights.requires_grad else None
        self._library.nago_mix_backward(
            _shape(grad), _terms(xs, affines, weights), _at(grad), _at(rectified), _all_at(grads), _at(d_weights), silu
        )
        return grads, d_weights

    def pools(self, layer: nn.Module, x: Tensor) -> bool:
        if type(layer) is nn.MaxPool2d:
            settings = layer.kernel_size, layer.stride, layer.padding, layer.dilation
            return settings == (2, 2, 0, 1) and not (layer.ceil_mode or layer.return_indices)
        return type(layer) is BlurredMaxPool

    def pool(self, x: Tensor, blurred: bool) -> Tensor:
        if not _readable_maps(x) or 0 in (size := _pooled_size(x)):
            return super().pool(x, blurred)
        result = empty_map(size, x.dtype)
        self._library.nago_pool(_pool_shape(x, blurred), _at(x), _at(result))
        return result

    def pool_backward(self, grad: Tensor, x: Tensor, blurred: bool) -> Tensor:
        if not (_readable_maps(x) and _readable([grad], _pooled_size(x), x.dtype)):
            return super().pool_backward(grad, x, blurred)
        d_x = empty_map(x.shape, x.dtype)
        self._library.nago_pool_backward(_pool_shape(x, blurred), _at(grad), _at(x), _at(d_x))
        return d_x

    def convolves(self, layer: nn.Module, x: Tensor) -> bool:
        if type(layer) is not nn.Conv2d or x.dtype not in DTYPES or layer.bias is not None:
            return False
        if x.dtype == torch.bfloat16 and torch.cpu._is_amx_tile_supported():  # Matrix units outrun float32 vectors.
            return False
        images, inputs, height, width = x.shape
        weight = layer.weight
        tiles = images * math.ceil(height / 4) * math.ceil(width / 4)
        return (
            (layer.stride, layer.padding, layer.dilation, layer.padding_mode) == ((1, 1), (1, 1), (1, 1), "zeros")
            and layer.groups == 1
            # Transforming the filter must be repaid by the tiles, and every thread needs a transformed copy.
            and min(height, width) > 2
            and tiles >= max(16, 8 * torch.get_num_threads())
            and inputs * weight.shape[0] in _WINOGRAD_FILTERS[x.dtype]
            and _readable([weight], (weight.shape[0], inputs, 3, 3))
        )

    def convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        if not _readable_convolution(x, weight):
            return super().convolve(x, weight)
        outputs, inputs, row, column = weight.stride()
        return self._convolve(x, weight.shape[0], (inputs, outputs, row, column), weight, None, None)

    def convolve_backward(self, grad: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        result_shape = x.shape[0], weight.shape[0], *x.shape[2:]
        if not (_readable_convolution(x, weight) and _readable([grad], result_shape, x.dtype)):
            return super().convolve_backward(grad, x, weight)
        outputs, inputs, row, column = weight.stride()
        mirrored = outputs, inputs, -row, -column
        d_weight = torch.empty_like(weight)
        return self._convolve(grad, x.shape[1], mirrored, weight[:, :, 2, 2], x, d_weight[:, :, 2, 2]), d_weight

    def activate(self, z: Tensor, affine: Tensor, activation: type) -> Tensor:
        """One of ACTIVATIONS, of a float32 map that `normalize` has measured."""
        _require(is_readable(z) and _readable([affine], (4, z.shape[1])), z)
        result = empty_map(z.shape, z.dtype)
        self._library.nago_activate(_shape(z), *map(_at, (z, affine, result)), ACTIVATIONS.index(activation))
        return result

    def activate_backward(
        self, grad: Tensor, z: Tensor, affine: Tensor, activation: type
    ) -> tuple[Tensor, Tensor, Tensor]:
        """As `normalize_backward`, from the gradient of what `activate` gave."""
        _require(is_readable(z) and _readable_maps(z, grad) and _readable([affine], (4, z.shape[1])), grad)
        results = empty_map(z.shape, z.dtype), affine.new_empty(z.shape[1]), affine.new_empty(z.shape[1])
        pointers = map(_at, (grad, z, affine, *results))
        self._library.nago_activate_backward(_shape(z), *pointers, ACTIVATIONS.index(activation))
        return results

    def depthwise(self, x: Tensor, weight: Tensor, stride: int, padding: int) -> Tensor:
        shape, taps, size = _depthwise_call(x, weight, stride, padding)
        result = empty_map(size, x.dtype)
        self._library.nago_depthwise(shape, *map(_at, (x, taps, result)))
        return result

    def depthwise_backward(
        self, grad: Tensor, x: Tensor, weight: Tensor, stride: int, padding: int
    ) -> tuple[Tensor, Tensor]:
        shape, taps, size = _depthwise_call(x, weight, stride, padding)
        _require(_readable([grad], size), grad)
        d_x, d_taps = empty_map(x.shape, x.dtype), taps.new_zeros(shape[-1], *taps.shape)
        self._library.nago_depthwise_backward(shape, *map(_at, (grad, x, taps, d_x, d_taps)))
        return d_x, d_taps.sum(0).T.reshape(weight.shape)

    def _convolve(
        self,
        x: Tensor,
        outputs: int,
        strides: Sequence[int],
        first_tap: Tensor,
        other: Tensor | None,
        d_tap: Tensor | None,
    ) -> Tensor:
        images, inputs, height, width = x.shape
        sizes = images, height, width, inputs, outputs, x.dtype == torch.bfloat16, torch.get_num_threads()
        shape = (ctypes.c_int64 * 11)(*sizes, *strides)
        size = images, outputs, height, width
        result = empty_map(size, x.dtype)
        is_narrow = self._has_narrow and x.dtype is torch.float32 and not images % 8 and {inputs, outputs} <= _NARROW
        name = "nago_narrow" if is_narrow else "nago_convolve"
        scratch_of = getattr(self._library, f"{name}_scratch")
        scratch_of.restype = ctypes.c_int64
        floats = scratch_of(shape, other is not None)
        scratch = empty_map((1, 2 ** math.ceil(math.log2(floats)), 1, 1), torch.float32)  # So that layers share a few.
        getattr(self._library, name)(shape, *map(_at, (x, first_tap, result, other, d_tap, scratch)))
        return result


def _recipe() -> tuple[str, list[str], Path]:
    """The compiler, its flags, and the place in the cache of what they build."""
    compiler = os.environ.get("CXX") or "c++"
    flags = [*_FLAGS, *_VECTOR_FLAGS.get(torch.backends.cpu.get_cpu_capability(), [])]
    code = [path.read_bytes() for path in (*_SOURCES, *_HEADERS)]
    key = repr((compiler, flags, platform.machine(), platform.libc_ver(), code)).encode()
    return compiler, flags, files.cache_folder() / "kernels" / f"{hashlib.sha256(key).hexdigest()[:16]}.so"


def _build(command: list[str], folder: Path) -> Path:
    def call(*words: object) -> None:
        subprocess.run([*command, *map(str, words)], check=True, capture_output=True, text=True, timeout=300)

    objects = [folder / f"{source.stem}.o" for source in _SOURCES]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda source, target: call("-c", source, "-o", target), _SOURCES, objects))
    call("-shared", *objects, "-o", folder / "kernels.so")
    return folder / "kernels.so"


def is_built() -> bool:
    return files.matches_checksum(_recipe()[2])


def load_without_a_trace() -> None:
    """Load the kernels for this process. If the cache lacks them, it stays as it is."""
    if not is_built():
        with tempfile.TemporaryDirectory() as scratch, mock.patch.dict(os.environ, NAGO_CACHE=scratch):
            load()


@functools.cache
def load() -> NativeKernels | None:
    """The kernels, built now unless the cache has a sound copy. None, after one warning, where they cannot be built."""
    compiler, flags, library = _recipe()
    try:
        if files.matches_checksum(library):
            return NativeKernels(library)
        with tempfile.TemporaryDirectory() as scratch:
            built = _build([*shlex.split(compiler), *flags], Path(scratch))
            read_only = contextlib.suppress(OSError, ConfigError)
            with read_only, files.cache_lock(library.parent), files.storing_with_checksum(library) as partial:
                shutil.copy(built, partial)
            return NativeKernels(library if files.matches_checksum(library) else built)
    except (OSError, subprocess.SubprocessError) as error:
        log.warning(
            "Training goes on without compiled kernels, somewhat slower. They need a C++17 compiler with OpenMP, "
            "named by CXX. %s said: %s",
            compiler,
            str(getattr(error, "stderr", None) or error).strip()[:300],
        )
        return None
