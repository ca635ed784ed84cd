import importlib.util
import os
import shutil
import sys

import pytest
import torch
from hypothesis import settings
from typer.testing import CliRunner

from nago.cli import app
from nago.core.registry import REGISTRIES, is_built_in

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
os.environ["HF_HUB_OFFLINE"] = "1"  # No test may depend on a hub. The library reads this when it is imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is imported.


def has_weights():
    from huggingface_hub import try_to_load_from_cache

    return isinstance(try_to_load_from_cache("timm/mobilenetv3_small_100.lamb_in1k", "model.safetensors"), str)


NEEDS = {
    "pretrained": (has_weights, "the weights of timm/mobilenetv3_small_100.lamb_in1k have not been downloaded"),
    "triton": (lambda: importlib.util.find_spec("triton"), "Triton is not installed"),
    "gpu": (torch.cuda.is_available, "no CUDA device"),
    "cifar": (lambda: os.path.isdir(os.environ.get("NAGO_CIFAR10", "")), "NAGO_CIFAR10 names no folder"),
    "slurm": (lambda: shutil.which("sinfo") and os.environ.get("SLURM_CONF"), "SLURM_CONF names no cluster"),
    "chromium": (lambda: shutil.which("chromium"), "no chromium on the PATH"),
    "compiler": (lambda: shutil.which("c++") and sys.platform == "linux", "no c++ on Linux"),
}


def pytest_addoption(parser):
    parser.addoption("--require", action="append", default=[], choices=list(NEEDS), help="Fail where these would skip.")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("slurm"):  # One at a time, since each fills the small cluster.
            item.add_marker(pytest.mark.xdist_group("slurm"))


def pytest_runtest_setup(item):
    for name, (present, reason) in NEEDS.items():
        if item.get_closest_marker(name) and not present():
            (pytest.fail if name in item.config.getoption("require") else pytest.skip)(reason)


@pytest.fixture(scope="session", autouse=True)
def _own_cache_and_one_thread(tmp_path_factory):
    torch.set_num_threads(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NAGO_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("OMP_NUM_THREADS", "1")
        yield


@pytest.fixture(autouse=True)
def _own_folder_and_plugins(tmp_path, monkeypatch):
    torch.manual_seed(0)  # A module that a test builds must not depend on the tests before it.
    monkeypatch.chdir(tmp_path)
    before = {registry: dict(registry.entries) for registry in REGISTRIES}
    yield
    for registry in REGISTRIES:  # The test may have been the first to import a registry or its built-in entries.
        built_in = {name: entry for name, entry in registry.entries.items() if is_built_in(entry)}
        registry.entries.clear()
        registry.entries.update(before.get(registry, {}) | built_in)


@pytest.fixture
def cli():
    """Run a command in this process, and check its exit status."""

    def run(*words, status=0):
        result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return run
