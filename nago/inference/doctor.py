"""Check what training needs on this machine."""

import os
import platform
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock
import torch

import nago
from nago.core import files, values
from nago.core.errors import NagoError, message_of
from nago.models.kernels import native
from nago.settings import Execution
from nago.settings.training import PLAIN
from nago.train import selftest
from nago.train.device import describe_execution, pick_device, pick_dtype, why_unusable

Check = dict[str, Any]
_TRY_LOCK = """
import sys, filelock
try:
    filelock.FileLock(sys.argv[1]).acquire(blocking=False)
except filelock.Timeout:
    print("held")
"""


def _check(name: str, ok: bool, detail: str) -> Check:
    return {"name": name, "ok": ok, "detail": detail}


def _attempt(name: str, work: Callable[[], str]) -> Check:
    try:
        return _check(name, True, work())
    except (NagoError, OSError, RuntimeError) as error:
        return _check(name, False, message_of(error))


def _driver(device: torch.device) -> str:
    if device.type == "cuda":
        return values.text(selftest.versions(device))
    if torch.cuda.device_count() and (reason := why_unusable(None)):
        raise RuntimeError(reason)
    built = f"is built for CUDA {torch.version.cuda}" if torch.version.cuda else "is built for CPUs alone"
    return f"No GPU is in use. This PyTorch {built}."


def _compiler(device: torch.device) -> str:
    if native.load():
        return "The CPU kernels are built."
    if device.type == "cuda":
        return "The CPU kernels cannot be built, which does not slow training on a GPU."
    raise RuntimeError("The CPU kernels cannot be built. Install a C++17 compiler with OpenMP, or name one by CXX.")


def _cache() -> str:
    with files.cache_lock(files.cache_folder()), tempfile.TemporaryDirectory(dir=files.cache_folder()) as scratch:
        files.write_bytes(Path(scratch) / "check", b"check")
    return f"{files.cache_folder()} can be written."


def _locks(folder: Path) -> str:
    with tempfile.TemporaryDirectory(dir=folder, prefix=".nago-") as scratch:
        path = Path(scratch) / files.LOCK
        with filelock.FileLock(path):
            said = subprocess.run([sys.executable, "-P", "-c", _TRY_LOCK, path], capture_output=True, text=True).stdout
    if said.strip() != "held":
        raise RuntimeError(f"A lock in {folder} does not keep a second process out. Store studies and runs elsewhere.")
    return f"A lock in {folder} keeps a second process on this machine out."


def _backends(device: torch.device) -> Iterator[Check]:
    dtype = pick_dtype(Execution(), device)
    found: dict[str, Any] = {PLAIN: selftest.try_apart(PLAIN, device, dtype)}
    if device.type == "cuda":
        found |= selftest.try_all(device, dtype)
    else:
        found[selftest.CPU] = selftest.try_apart(selftest.EAGER, device, dtype)
    for name, verdict in found.items():
        if not verdict["sound"]:
            yield _check(f"back end {name}", False, f"{verdict['reason']}.")
            continue
        speed = f"{verdict['batch_size'] / verdict['seconds']:,.0f} images/s"
        ratio = f", {found[PLAIN]['seconds'] / verdict['seconds']:.2f} times plain" if found[PLAIN]["sound"] else ""
        yield _check(f"back end {name}", True, speed + ratio)


def doctor(folder: str | os.PathLike[str] = ".", *, device: str = "auto") -> dict[str, Any]:
    """Check the device, driver, compiler, cache, the file locks in `folder`, and each back end.

    `checks` has a `name`, `ok` and `detail` for each. Having no GPU is no failure. On a GPU, the back ends' verdicts
    replace those in the cache.
    """
    place = values.path("folder", folder)
    execution = Execution(device)
    system = f"nago {nago.__version__}, torch {torch.__version__}, Python {platform.python_version()}"
    checks = [
        _check("versions", True, f"{system}, {platform.platform()}"),
        _attempt("device", lambda: describe_execution(execution)),
    ]
    where = pick_device(execution.device if checks[-1]["ok"] else "cpu")
    checks += [
        _attempt("driver", lambda: _driver(where)),
        _attempt("compiler", lambda: _compiler(where)),
        _attempt("cache", _cache),
        _attempt("file locks", lambda: _locks(place)),
        *_backends(where),
    ]
    return {"ok": all(check["ok"] for check in checks), "checks": checks}
