import contextlib
import json
import sys
from pathlib import Path

import on_gpu
import pytest
from helpers import NAGO

import nago
from nago.models.kernels import native
from nago.train import selftest


@pytest.mark.slow
@pytest.mark.compiler
def test_a_sound_machine_passes_also_without_a_gpu(cli):
    checks = json.loads(cli("doctor", "--device", "cpu", "--json").stdout)["checks"]
    names = ["versions", "device", "driver", "compiler", "cache", "file locks", "back end plain", "back end cpu"]
    assert [(check["name"], check["ok"]) for check in checks] == [(name, True) for name in names]
    assert "images/s" in checks[-1]["detail"]
    assert not list(Path().iterdir())


@pytest.mark.parametrize("name", ["device", "compiler", "cache", "file locks", "back end cpu"])
def test_each_fault_fails_its_own_check(name, cli, monkeypatch):
    def try_apart(tried, *_):
        is_sound = name != "back end cpu" or tried == "plain"
        return {"sound": is_sound, "seconds": 0.5, "batch_size": 32, "reason": "It crashed"}

    monkeypatch.setattr(selftest, "try_apart", try_apart)
    monkeypatch.setattr(native, "load", lambda: name != "compiler")
    if name == "cache":
        Path("file").touch()
        monkeypatch.setenv("NAGO_CACHE", "file/cache")
    if name == "file locks":  # As on a file system that accepts every lock.
        monkeypatch.setattr("filelock.FileLock.acquire", lambda self: contextlib.nullcontext())
    lines = cli("doctor", "--device", "cuda:99" if name == "device" else "cpu", status=1).stdout.splitlines()
    assert [line.partition(":")[0] for line in lines if line.startswith("FAILED")] == [f"FAILED {name}"]
    assert "ok     back end plain: 64 images/s, 1.00 times plain" in lines


def test_a_card_that_the_driver_cannot_use_fails(monkeypatch):
    def too_old(*_):
        raise RuntimeError("The NVIDIA driver on your system is too old")

    monkeypatch.setattr(selftest, "try_apart", lambda *_: {"sound": True, "seconds": 1, "batch_size": 1})
    monkeypatch.setattr(native, "load", lambda: True)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    monkeypatch.setattr("torch.cuda.get_device_capability", too_old)
    [failed] = [check for check in nago.doctor()["checks"] if not check["ok"]]
    assert failed["name"] == "driver"
    assert "Update the driver" in failed["detail"]


def test_the_check_of_a_gpu_has_commands_that_parse_and_ends_in_ten_minutes(cli, tmp_path):
    steps = on_gpu.steps("digits", Path("baseline.py"), tmp_path)
    assert sum(seconds for _, seconds in steps.values()) < 590
    words = [{"cuda": "cpu", 10: 1, 256: 32}.get(word, word) for word in steps["cifar10"][0][len(NAGO) :]]
    nago.PlusGenerator(max_params=1e4).sample(0, 8, 1).save(tmp_path / "arch.json")
    assert "test_accuracy" in json.loads(cli(*words).stdout)
    for name in "trunk", "tuning", "auto":
        cli(*steps[name][0][len(NAGO) :], "--help")
    assert on_gpu.run([sys.executable, "-c", "print([1])"], 60)["result"] == [1]
    assert "stopped after" in on_gpu.run([sys.executable, "-c", "import time; time.sleep(60)"], 0.1)["output"]
