"""Jobs that share a GPU. A script stands in for NVIDIA's control daemon."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from helpers import plane, wait_until

import nago
from nago.core.mps import CONTROL, PIPES


@pytest.fixture
def calls(tmp_path, monkeypatch):
    """Each call of the daemon, as its GPU, its folder and its command."""
    script = tmp_path / "bin" / CONTROL
    script.parent.mkdir()
    script.write_text(
        f"""#!/bin/sh
set -- ${{1:-$(cat)}}
[ $1 = get_server_list ] && echo 77
[ $1 = terminate_client ] && kill -0 $3 && set -- "$@" alive
echo $CUDA_VISIBLE_DEVICES ${PIPES} "$@" >> "{tmp_path}/calls"
exit $STATUS
"""
    )
    script.chmod(0o755)
    monkeypatch.setenv("PATH", f"{script.parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    monkeypatch.setattr("nago.core.mps.CLIENT", ["true"])
    monkeypatch.delenv(PIPES, raising=False)
    (tmp_path / "calls").touch()
    return lambda: [line.split() for line in (tmp_path / "calls").read_text().splitlines()]


def places(per_gpu):
    def task(config, budget, seed):
        return {"error": 0, "place": f"{os.environ['CUDA_VISIBLE_DEVICES']} {os.environ.get(PIPES)}"}

    study = nago.search(space=plane(), task=task, method="random", trials=4, engine="local", per_gpu=per_gpu)
    return {trial.metrics["place"] for trial in study.trials}


def test_each_shared_gpu_gets_a_service_that_ends_with_the_search(calls):
    found = places(per_gpu=2)
    assert [(gpu, command) for gpu, _, command in calls()] == [("3", "-d"), ("5", "-d"), ("3", "quit"), ("5", "quit")]
    assert found == {f"0 {folder}" for _, folder, _ in calls()}
    assert not any(Path(folder).exists() for _, folder, _ in calls())


def test_jobs_with_a_gpu_each_need_none(calls):
    assert places(per_gpu=1) == {"3 None", "5 None"}
    assert calls() == []


@pytest.mark.parametrize(("status", "client"), [("1", "true"), ("0", "false")])
def test_jobs_take_turns_if_the_service_fails_or_refuses_clients(calls, status, client, monkeypatch, caplog):
    monkeypatch.setenv("STATUS", status)
    monkeypatch.setattr("nago.core.mps.CLIENT", [client])
    assert places(per_gpu=2) == {"3 None", "5 None"}
    assert caplog.text.count("take turns") == 2


def test_the_service_ends_when_its_driver_is_killed(calls):
    code = "import os, nago.core.mps as s; s.CLIENT = ['true']; held = s.SharedGpu('3'); os.kill(os.getpid(), 9)"
    subprocess.run([sys.executable, "-c", code])
    wait_until(lambda: [command for *_, command in calls()] == ["-d", "quit"])


def test_a_trial_that_hangs_leaves_the_service_before_it_is_killed(calls):
    def task(config, budget, seed):
        if not Path("pid").exists():
            Path("pid").write_text(str(os.getpid()))
            time.sleep(60)
        return 0.5

    nago.search(space=plane(), task=task, method="random", trials=1, engine="local", per_gpu=2, trial_timeout=3)
    assert ["terminate_client", "77", Path("pid").read_text(), "alive"] in [call[2:] for call in calls()]
