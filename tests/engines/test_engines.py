import contextlib
import functools
import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import distributed
import faults
import psutil
import pytest
from helpers import DIGITS_ARCH, NAGO, SMALL_FLAGS, SMALL_SEARCH, assert_same_weights, plane, wait_until

import nago
from nago import State
from nago.core.files import is_held
from nago.engines.base import Outcome
from nago.engines.dispatch import Dispatcher

ENGINES = ["local", "dask", pytest.param("slurm", marks=pytest.mark.slurm)]
SLEEPER = """
import os, subprocess, sys, time, ConfigSpace, nago

def task(config, budget, seed):
    child = subprocess.Popen(["sleep", "600"])
    with open("started", "a") as file:
        file.write(f"{os.getpid()} {child.pid} ")
    while not os.path.exists("go"):
        time.sleep(0.02)
    return 0.5

space = ConfigSpace.ConfigurationSpace({"x": (0.0, 1.0)})
nago.search(space=space, task=task, trials=2, parallel=2, output="s", **dict(word.split("=") for word in sys.argv[1:]))
"""


@pytest.fixture(scope="module")
def cluster():
    with faults.dask_cluster() as running:
        yield running


@pytest.fixture
def engine(request):
    name = request.param
    return {"engine": name} | (
        {"address": request.getfixturevalue("cluster").scheduler_address} if name == "dask" else {}
    )


def started():
    return list(map(int, Path("started").read_text().split())) if Path("started").exists() else []


def is_alive(id):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(id).status() != psutil.STATUS_ZOMBIE
    return False


@contextlib.contextmanager
def sleeper(engine):
    """A driver whose two trials, each with a child process, run until the file `go` exists."""
    words = [f"{key}={value}" for key, value in engine.items()]
    with subprocess.Popen([sys.executable, "-c", SLEEPER, *words], stderr=subprocess.PIPE, text=True) as driver:
        try:
            wait_until(lambda: len(started()) >= 4 or driver.poll() is not None)
            yield driver
        finally:
            driver.kill()


@pytest.mark.parametrize("engine", ENGINES, indirect=True)
@pytest.mark.slow
def test_a_real_search_gives_the_inline_results_wherever_it_runs(engine):
    settings = SMALL_SEARCH | {"budgets": [1], "trials": 1, "compile": False}
    study = nago.search(parallel=2, output='it\'s "a" $(touch ran) `touch ran`', **settings, **engine)
    expected = nago.search(**settings).trials
    assert [t.metrics["val_loss"] for t in study.trials] == pytest.approx(
        [t.metrics["val_loss"] for t in expected], rel=0.02
    )
    assert not [path for pattern in ("ran", "*.pt", "*.pickle", "*.pkl") for path in Path().rglob(pattern)]


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.slow
def test_no_finished_trial_is_lost_or_repeated_whatever_goes_wrong(engine):
    result = faults.run(engine, {"local": 5, "dask": 5, "slurm": 4}[engine])
    assert list(result.pop("trials")) == ["done"]
    assert result.pop("ended")
    del result["faults"]
    assert set(result.values()) == {0}, result


def test_a_crash_and_a_hang_cost_one_trial_each_after_bounded_retries_and_are_not_held_against_it():
    def task(config, budget, seed):
        with open("calls", "a") as file:
            file.write(f"{config['x']} {seed} {os.getpid()}\n")
        print("last words")
        if config["x"] == 0:
            os.kill(os.getpid(), signal.SIGSEGV)
        if config["x"] == 0.25:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        time.sleep(600 * (config["x"] == 0.5))
        return 1 / (config["x"] != 0.75)

    starts = [{"x": x} for x in (0, 0.25, 0.5, 0.75, 1)]
    settings = {"engine": "local", "parallel": 2, "retries": 1, "trial_timeout": "1s", "start_from": starts}
    trials = nago.search(space=plane(), task=task, trials=5, method="random", **settings).trials
    assert [(t.state, t.lost) for t in trials] == [("failed", True)] * 3 + [("failed", False), ("done", False)]
    for trial, reason in zip(trials, ("Segmentation fault", "CUDA", "trial_timeout", "ZeroDivision"), strict=False):
        assert reason in trial.error
    assert "last words" in trials[0].error
    calls = [line.split() for line in Path("calls").read_text().splitlines()]
    assert (len(calls), len({seed for _, seed, _ in calls}), len({id for *_, id in calls})) == (8, 5, 8)


@pytest.mark.parametrize("method", ["bohb", "bo", "evolution", "hpbandster"])
def test_lost_trials_teach_a_method_nothing(method):
    with nago.create_study(space=plane(), method=method, budgets=[1]) as study:
        for index in range(16):
            study.tell(study.ask(), *[index] * (index < 2), error="gone" if index >= 2 else None, lost=True)
    assert {trial.source for trial in study.trials} == {"random"}


def test_a_loss_after_progress_is_no_retry(tmp_path):
    class Preempting:
        slots, epochs = 1, 0

        def submit(self, id, job):
            self.epochs += 1

        def wait(self):
            return {0: Outcome(1) if self.epochs == 9 else Outcome(error="time limit", fault="lost")}

        def progress(self):
            return self.epochs

    jobs = Dispatcher(tmp_path, engine := Preempting(), retries=0)
    jobs.start(0, engine)
    assert [found for _ in range(9) for found in jobs.outcomes()] == [(0, Outcome(1))]


def test_trials_are_spread_over_the_visible_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,GPU-a1")

    def task(config, budget, seed):
        return {"error": 0, "gpu": os.environ["CUDA_VISIBLE_DEVICES"]}

    trials = nago.search(space=plane(), task=task, engine="local", per_gpu=2, trials=4).trials
    assert [trial.metrics["gpu"] for trial in trials] == ["3", "GPU-a1"] * 2


@pytest.mark.parametrize("engine", ENGINES[:2], indirect=True)
@pytest.mark.slow
def test_no_process_outlives_a_killed_driver(engine):
    with sleeper(engine) as driver:
        assert all(map(is_alive, started()))
        driver.kill()
        wait_until(lambda: not any(map(is_alive, started())), 20)


@pytest.mark.parametrize("engine", ENGINES, indirect=True)
@pytest.mark.slow
def test_cancel_ends_the_driver_and_its_jobs_and_the_study_resumes(engine, cli):
    with sleeper(engine) as driver:
        assert [trial["state"] for trial in json.loads(cli("status", "s", "--json").stdout)["trials"]] == [
            "running"
        ] * 2
        assert json.loads(cli("cancel", "s", "--json").stdout)["drivers"] == 1
        assert "nago cancel" in driver.communicate(timeout=30)[1]
        wait_until(lambda: not any(map(is_alive, started())), 60)
    Path("go").touch()
    with sleeper(engine) as driver:
        assert driver.wait(120) == 0
    assert [trial.state for trial in nago.load_study("s").trials] == [State.DONE] * 2


@pytest.mark.slurm
@pytest.mark.parametrize("finished_meanwhile", [False, True])
def test_a_new_driver_adopts_running_slurm_jobs_and_collects_finished_ones(finished_meanwhile):
    with sleeper({"engine": "slurm"}):
        pass
    if finished_meanwhile:
        Path("go").touch()
        wait_until(lambda: not any(map(is_alive, started())))
    with sleeper({"engine": "slurm"}) as driver:
        wait_until(lambda: driver.poll() is not None or is_held(Path("s/jobs"), by=driver.pid))
        time.sleep(1)
        assert len(list(Path("s").rglob("*_log.out"))) in (0, 2)
        Path("go").touch()
        assert driver.wait(60) == 0
    assert (len(started()), [trial.state for trial in nago.load_study("s").trials]) == (4, [State.DONE] * 2)


@pytest.mark.slurm
def test_slurm_gets_the_settings_as_text_and_no_others_and_its_refusal_is_shown():
    def task(config, budget, seed):
        job = subprocess.check_output(["scontrol", "show", "job", os.environ["SLURM_JOB_ID"]], text=True)
        return {
            "error": 0,
            "job": job,
            "set up": os.environ["MARK"],
        }

    comment = 'it\'s "a" $(touch ran) #1'
    settings = {"space": plane(), "task": task, "engine": "slurm", "trials": 1, "setup": "export MARK='a b'"}
    found = nago.search(time="2h", sbatch={"comment": comment}, output="s", **settings).best().metrics
    assert (f"Comment={comment}" in found["job"], "TimeLimit=02:00:00" in found["job"], found["set up"]) == (
        True,
        True,
        "a b",
    )
    assert not any(word in found["job"] for word in ("gres", "WCKey"))
    assert not Path("ran").exists()
    with pytest.raises(nago.ConfigError, match="invalid partition"):
        nago.search(partition="none such", **settings)


def test_dask_is_joined_by_a_client_and_over_tls(cluster):
    settings = {"space": plane(), "task": lambda config, *_: config["x"], "trials": 2}
    with distributed.Client(cluster, set_as_default=False) as client:
        assert nago.search(client=client, **settings).summary()["done"] == 2
        assert client.status == "running"
    security = distributed.Security.temporary()
    files = {"tls_ca": security.tls_ca_file, "tls_cert": security.tls_client_cert, "tls_key": security.tls_client_key}
    for name, text in files.items():
        Path(name).write_text(text)
    with faults.dask_cluster(protocol="tls", security=security) as secure:
        settings |= {"engine": "dask", "address": secure.scheduler_address}
        assert nago.search(**settings, **{name: name for name in files}).summary()["done"] == 2
        with pytest.raises(nago.ConfigError, match="TLS"):
            nago.search(**settings)


@pytest.mark.slow
def test_final_networks_train_on_an_engine_as_they_do_inline(cli):
    DIGITS_ARCH.save("a.json"), DIGITS_ARCH.save("b.json")
    flags = ["train", "a.json", "b.json", "--epochs=1", "--train-size=200", "--device=cpu", "--no-compile", "--json"]
    local = json.loads(cli(*flags, "--engine=local", "--parallel=2", "--output=local").stdout)
    assert local["test_accuracy_std"] == json.loads(cli(*flags, "--output=inline").stdout)["test_accuracy_std"]
    assert_same_weights(nago.load_model("local/b"), nago.load_model("inline/b"))


@pytest.mark.slow
def test_ctrl_c_says_how_to_resume_and_watch_follows_a_search_to_its_end(cli):
    flags = ["search", *SMALL_FLAGS, "--budgets=25", "--trials=1", "--no-compile", "--engine=local", "--output=s"]
    as_in_a_terminal = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # Background jobs ignore it.
    with subprocess.Popen([*NAGO, *flags], stderr=subprocess.PIPE, text=True, preexec_fn=as_in_a_terminal) as driver:
        wait_until(Path("s/trials/0000/metrics.json").exists)
        processes = psutil.Process(driver.pid).children(recursive=True)
        driver.send_signal(signal.SIGINT)
        assert "same command again" in driver.communicate()[1]
    assert (driver.returncode, [is_alive(process.pid) for process in processes]) == (130, [False] * 2)
    assert 0 < json.loads(cli("status", "s", "--json").stdout)["trials"][0]["epochs_done"] < 25
    assert json.loads(cli("search", "s", "--dry-run", "--no-estimate", "--json").stdout)["engine"] == "local"
    changes = {"device": "cpu", "compile": False, "engine": "inline"}
    (resumed := threading.Thread(target=nago.resume, args=["s"], kwargs=changes)).start()
    wait_until(Path("s/.holder").exists)
    watched = subprocess.run([*NAGO, "status", "s", "--watch"], capture_output=True, text=True, timeout=120)
    resumed.join()
    assert "Trials: 1 done" in watched.stdout


def test_a_dry_run_estimates_device_hours_and_writes_nothing(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("NAGO_CACHE", str(tmp_path / "cache"))
    plan = json.loads(cli("search", *SMALL_FLAGS, "--method=bohb", "--trials=13", "--dry-run", "--json").stdout)
    assert (plan["brackets"], plan["total_epochs"]) == ([[4, 2, 1], [2, 1], [3]], 960)
    assert plan["device_hours"] == pytest.approx(960 * plan["epoch_seconds"] / 3600)
    assert plan["epoch_seconds"] > 0
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"parallel": 2}, "local"),
        ({"trial_timeout": 5}, "local"),
        ({"engine": "local", "trial_timeout": "soon"}, "trial_timeout"),
        ({"engine": "local", "task": lambda *_, lock=threading.Lock(): 0}, "cannot be sent"),  # noqa: B008
        ({"engine": "dask"}, "address"),
        ({"engine": "dask", "address": "tls://127.0.0.1:1", "tls_ca": "none"}, "tls_ca"),
        ({"engine": "slurm", "account": "a\ntouch ran"}, "one line"),
        ({"engine": "slurm", "sbatch": "output=x"}, "output"),
        ({"engine": "slurm", "sbatch": "parsable"}, "parsable"),
        ({"engine": "slurm", "driver_sbatch": "out=x"}, "output"),
        ({"engine": "slurm", "gpus": 1, "sbatch": "gres=gpu:2"}, "both ask for GPUs"),
        ({"detach": True, "task": lambda *_, lock=threading.Lock(): 0}, "cannot be sent"),  # noqa: B008
        ({"engine": "slurm", "output": "100%j"}, "without %"),
    ],
)
def test_bad_engine_settings_are_refused_before_anything_is_written(settings, named, tmp_path):
    with pytest.raises(nago.ConfigError, match=named):
        nago.search(**{"space": plane(), "task": lambda *_: 0} | settings)
    assert not list(tmp_path.iterdir())
