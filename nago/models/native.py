"""Build native.cpp once into the shared cache, and call it."""

import ctypes
import functools
import hashlib
import logging
import os
import platform
import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from nago import files
from nago.models.kernels import Kernels

DTYPES = (torch.float32, torch.bfloat16)
_SOURCE = Path(__file__).with_suffix(".cpp")
_FLAGS = ["-O3", "-std=c++17", "-shared", "-fPIC", "-fopenmp", "-fno-trapping-math"]
# Named instruction sets and not -march=native, since the nodes of a cluster share the cache.
_VECTOR_FLAGS = {
    "AVX512": ["-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512dq", "-mfma"],
    "AVX2": ["-mavx2", "-mfma"],
}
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


@functools.cache
def load() -> NativeKernels | None:
    """The kernels, built now if the cache lacks them. None, after one warning, where they cannot be built."""
    compiler = os.environ.get("CXX") or "c++"
    flags = [*_FLAGS, *_VECTOR_FLAGS.get(torch.backends.cpu.get_cpu_capability(), [])]
    key = repr((compiler, flags, platform.machine(), platform.libc_ver())).encode() + _SOURCE.read_bytes()
    library = files.cache_folder() / "kernels" / f"{hashlib.sha256(key).hexdigest()[:16]}.so"
    try:
        if not library.exists():
            with files.replacing(library) as partial:
                command = [*shlex.split(compiler), *flags, str(_SOURCE), "-o", str(partial)]
                subprocess.run(command, check=True, capture_output=True, text=True, timeout=300)
        return NativeKernels(library)
    except (OSError, subprocess.SubprocessError) as error:
        log.warning(
            "Training goes on without compiled kernels, somewhat slower. They need a C++17 compiler with OpenMP, "
            "named by CXX. %s said: %s",
            compiler,
            str(getattr(error, "stderr", None) or error).strip()[:300],
        )
        return None
