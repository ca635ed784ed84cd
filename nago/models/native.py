"""Build the C++ kernels once into the shared cache, and call it."""

import ctypes
import functools
import hashlib
import logging
import math
import os
import platform
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import torch
from torch import Tensor, nn

from nago import caching, files
from nago.models.kernels import Kernels

DTYPES = (torch.float32, torch.bfloat16)
_SOURCES = [Path(__file__).with_name(name) for name in ("native.cpp", "winograd.cpp")]
_HEADER = Path(__file__).with_name("numbers.h")
_FLAGS = ["-O3", "-std=c++17", "-fPIC", "-fopenmp", "-fno-trapping-math"]
# Named instruction sets and not -march=native, since the nodes of a cluster share the cache.
_VECTOR_FLAGS = {
    "AVX512": ["-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512dq", "-mfma"],
    "AVX2": ["-mavx2", "-mfma"],
}
_WINOGRAD_FILTERS = {torch.float32: range(2**19 + 1), torch.bfloat16: range(2**6, 2**14 + 1)}
"""The numbers of 3x3 filters in a layer for which Winograd's method is faster than oneDNN."""
log = logging.getLogger(__name__)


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


def _terms(xs: Sequence[Tensor], affines: Sequence[Tensor], weights: Tensor | None) -> object:
    columns = 1 if weights is None else weights.shape[1]
    return ctypes.byref(_Terms(len(xs), columns, _all_at(xs), _all_at(affines), _at(weights)))


class NativeKernels(Kernels):
    """Maps must be dense, channels-last and of one shape and type from DTYPES; all else dense and float32."""

    def __init__(self, library: Path) -> None:
        self._library = ctypes.CDLL(str(library))
        self._library.nago_convolve_scratch.restype = ctypes.c_int64

    def normalize(
        self, z: Tensor, gamma: Tensor, beta: Tensor, running: tuple[Tensor, Tensor], momentum: float, eps: float
    ) -> Tensor:
        affine = gamma.new_empty(4, len(gamma))
        pointers = map(_at, (z, gamma, beta, *running, affine))
        self._library.nago_normalize(_shape(z), *pointers, ctypes.c_double(momentum), ctypes.c_double(eps))
        return affine

    def normalize_backward(self, grad: Tensor, z: Tensor, affine: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        results = torch.empty_like(z), affine.new_empty(z.shape[1]), affine.new_empty(z.shape[1])
        self._library.nago_normalize_backward(_shape(z), *map(_at, (grad, z, affine, *results)))
        return results

    def mix(self, xs: Sequence[Tensor], affines: Sequence[Tensor], weights: Tensor | None, relu: bool) -> Tensor:
        result = torch.empty_like(xs[0])
        self._library.nago_mix(_shape(result), _terms(xs, affines, weights), _at(result), relu)
        return result

    def mix_backward(
        self,
        grad: Tensor,
        rectified: Tensor | None,
        xs: Sequence[Tensor],
        affines: Sequence[Tensor],
        weights: Tensor | None,
    ) -> tuple[list[Tensor], Tensor | None]:
        grads = [torch.empty_like(x) for x in xs]
        d_weights = torch.empty_like(weights) if weights is not None and weights.requires_grad else None
        self._library.nago_mix_backward(
            _shape(grad), _terms(xs, affines, weights), _at(grad), _at(rectified), _all_at(grads), _at(d_weights)
        )
        return grads, d_weights

    def convolves(self, layer: nn.Module, x: Tensor) -> bool:
        if type(layer) is not nn.Conv2d or x.dtype not in DTYPES or layer.bias is not None:
            return False
        if x.dtype == torch.bfloat16 and torch.cpu._is_amx_tile_supported():  # Matrix units outrun float32 vectors.
            return False
        images, inputs, height, width = x.shape
        weight, tiles = layer.weight, images * math.ceil(height / 4) * math.ceil(width / 4)
        return (
            (layer.stride, layer.padding, layer.dilation, layer.padding_mode) == ((1, 1), (1, 1), (1, 1), "zeros")
            and (weight.shape[1:], layer.groups, weight.dtype) == ((inputs, 3, 3), 1, torch.float32)
            and weight.is_contiguous(memory_format=torch.channels_last)
            # Transforming the filter must be repaid by the tiles, and every thread needs a transformed copy.
            and min(height, width) > 2
            and tiles >= max(16, 8 * torch.get_num_threads())
            and inputs * len(weight) in _WINOGRAD_FILTERS[x.dtype]
        )

    def convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        """A 3x3 convolution with stride 1 and padding 1. `weight` is float32."""
        outputs, inputs, row, column = weight.stride()
        return self._convolve(x, len(weight), (inputs, outputs, row, column), weight, None, None)

    def convolve_backward(self, grad: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        """The gradients of `x` and `weight`, which must be dense."""
        outputs, inputs, row, column = weight.stride()
        d_weight, mirrored = torch.empty_like(weight), (outputs, inputs, -row, -column)
        return self._convolve(grad, x.shape[1], mirrored, weight[:, :, 2, 2], x, d_weight[:, :, 2, 2]), d_weight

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
        result = torch.empty(images, outputs, height, width, dtype=x.dtype, memory_format=torch.channels_last)
        scratch = first_tap.new_empty(self._library.nago_convolve_scratch(shape, other is not None))
        self._library.nago_convolve(shape, *map(_at, (x, first_tap, result, other, d_tap, scratch)))
        return result


def _recipe() -> tuple[str, list[str], Path]:
    """The compiler, its flags, and the place in the cache of what they build."""
    compiler = os.environ.get("CXX") or "c++"
    flags = [*_FLAGS, *_VECTOR_FLAGS.get(torch.backends.cpu.get_cpu_capability(), [])]
    code = [path.read_bytes() for path in (*_SOURCES, _HEADER)]
    key = repr((compiler, flags, platform.machine(), platform.libc_ver(), code)).encode()
    return compiler, flags, caching.folder() / "kernels" / f"{hashlib.sha256(key).hexdigest()[:16]}.so"


def _build(command: list[str], library: Path) -> None:
    def call(*words: object) -> None:
        subprocess.run([*command, *map(str, words)], check=True, capture_output=True, text=True, timeout=300)

    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor() as pool, files.replacing(library) as partial:
        objects = [Path(scratch, f"{source.stem}.o") for source in _SOURCES]
        list(pool.map(lambda source, target: call("-c", source, "-o", target), _SOURCES, objects))
        call("-shared", *objects, "-o", partial)


def load_without_a_trace() -> None:
    """Load the kernels for this process. If the cache lacks them, it stays as it is."""
    if not _recipe()[2].exists():
        with tempfile.TemporaryDirectory() as scratch, mock.patch.dict(os.environ, NAGO_CACHE=scratch):
            load()


@functools.cache
def load() -> NativeKernels | None:
    """The kernels, built now if the cache lacks them. None, after one warning, where they cannot be built."""
    compiler, flags, library = _recipe()
    try:
        if not library.exists():
            _build([*shlex.split(compiler), *flags], library)
        return NativeKernels(library)
    except (OSError, subprocess.SubprocessError) as error:
        log.warning(
            "Training goes on without compiled kernels, somewhat slower. They need a C++17 compiler with OpenMP, "
            "named by CXX. %s said: %s",
            compiler,
            str(getattr(error, "stderr", None) or error).strip()[:300],
        )
        return None
