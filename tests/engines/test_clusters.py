"""Slurm and Dask as sites really run them. Stand-ins on the PATH put faults in front of Slurm's real commands."""

import errno
import fcntl
import gc
import json
import os
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import distributed
import faults
import pytest
from helpers import bowl, plane, python, wait_until

import nago
from nago.engines import dask, slurm, slurm_commands
from nago.engines import driver as engines_driver
from nago.engines.base import Outcome
from nago.engines.dispatch import Dispatcher

QUICK = {"engine": "slurm", "poll_interval": 1, "output": "s"}
POLICY = (
    "Batch job submission failed: Job violates accounting/QOS policy (job submit limit, user's size and/or time limits)"
)


def stand_in(monkeypatch, name, lines):
    """`lines` run before the real command, which is $real. $n counts the calls from 1."""
    Path("bin").mkdir(exist_ok=True)
    calls = Path(f"{name}.calls").absolute()
    head = f'#!/bin/bash\nreal={shutil.which(name)}\necho "$*" >> {calls}\nn=$(wc -l < {calls})\n'
    Path("bin", name).write_text(f'{head}{lines}\nexec "$real" "$@"\n')
    Path("bin", name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path('bin').absolute()}:{os.environ['PATH']}")
    return lambda: calls.read_text().splitlines() if calls.exists() else []


def noting(seconds=0.0):
    def task(config, budget, seed):
        with open("calls", "a") as file:
            file.write(f"{seed}\n")
        time.sleep(seconds)
        return {"error": config["x"], "job": os.environ.get("SLURM_JOB_ID")}

    return {"space": plane(), "task": task}


def assert_whole(study, count):
    assert [trial.state for trial in study.trials] == ["done"] * count
    assert sorted(Path("calls").read_text().split()) == sorted(str(trial.seed) for trial in study.trials)


def job_shown(job):
    return subprocess.check_output(["scontrol", "show", "job", job], text=True)


@pytest.mark.slurm
def test_a_slow_or_absent_controller_and_a_submit_limit_only_delay_a_search(monkeypatch, caplog):
    """The first job is taken, though sbatch times out."""
    timed_out = "echo 'sbatch: error: Batch job submission failed: Socket timed out on send/recv operation' >&2; exit 1"
    full = f'echo "sbatch: error: QOSMaxSubmitJobPerUserLimit\n{POLICY}" >&2; exit 1'
    sbatch = stand_in(monkeypatch, "sbatch", f'case $n in 1) "$real" "$@"; {timed_out};; 2|3) {full};; esac')
    stand_in(monkeypatch, "squeue", "case $n in 1|3) echo 'Unable to contact slurm controller' >&2; exit 1;; esac")
    assert_whole(nago.search(**noting(2), trials=2, parallel=2, **QUICK), 2)
    assert len(sbatch()) == 4
    assert "was lost" not in caplog.text


@pytest.mark.parametrize(
    ("words", "kind"),
    [
        (f"AssocMaxSubmitJobLimit {POLICY}", slurm_commands.Full),
        (POLICY, slurm_commands.Full),
        (f"QOSMaxWallDurationPerJobLimit {POLICY}", nago.ConfigError),
        ("Slurm temporarily unable to accept job, sleeping and retrying", slurm_commands.Unavailable),
        ("Zero Bytes were transmitted or received", slurm_commands.Unavailable),
        ("Invalid account or account/partition combination specified", nago.ConfigError),
        ("Invalid --sockets-per-node specification", nago.ConfigError),
    ],
)
def test_only_a_refusal_that_cannot_pass_ends_a_search(words, kind, monkeypatch):
    stand_in(monkeypatch, "sbatch", f'echo "{words}" >&2; exit 1')
    with pytest.raises(nago.NagoError) as raised:
        slurm_commands.Queue(Path.cwd()).submit("0", Path.cwd(), {}, [], "nago")
    assert raised.type is kind


@pytest.mark.slurm
def test_the_users_environment_hides_no_job_and_beats_no_flag_and_a_job_ends_completed(monkeypatch, caplog):
    hostile = {"SQUEUE_PARTITION": "other", "SQUEUE_STATES": "PD", "SBATCH_PARTITION": "other", "SBATCH_TIMELIMIT": "9"}
    hostile |= {"SBATCH_ARRAY_INX": "1-3", "SLURM_JOB_ID": "77", "SLURM_ARRAY_JOB_ID": "77", "SLURM_ARRAY_TASK_ID": "3"}
    with monkeypatch.context() as patch:
        for key, value in (hostile | {"SBATCH_EXPORT": "SLURM_CONF"}).items():
            patch.setenv(key, value)
        partition = subprocess.check_output(["sinfo", "-h", "-o", "%R"], text=True).split()[0]
        study = nago.search(**noting(2), trials=2, partition=partition, time=30, **QUICK)
    assert_whole(study, 2)
    assert "was lost" not in caplog.text
    for trial in study.trials:
        wait_until(lambda job=trial.metrics["job"]: "JobState=COMPLETED" in job_shown(job), 30)
        assert "TimeLimit=00:30:00" in job_shown(trial.metrics["job"])


def test_jobs_on_another_cluster_are_seen_and_cancelled_there(monkeypatch):
    stand_in(monkeypatch, "sbatch", 'grep -o "nago-[^ ]*" <<< "$*" | head -1 > name; echo "5;gpu"; exit')
    stand_in(monkeypatch, "squeue", '[[ "$*" = *--clusters=gpu* ]] && echo "5 $(cat name) RUNNING 1:00 None"; exit 0')
    scancel = stand_in(monkeypatch, "scancel", "exit")
    monkeypatch.setenv("SBATCH_CLUSTERS", "gpu")
    jobs = Path("s/jobs").absolute()
    entry = slurm_commands.Queue(jobs).submit("0", jobs / "0000", slurm_commands.trial_options({}), [], "nago")
    assert (entry.job, entry.cluster) == ("5", "gpu")
    assert nago.cancel("s") == {"drivers": 0, "slurm_jobs": 1}
    assert scancel() == ["--quiet --clusters=gpu 5"]


def test_a_gpu_joins_the_users_resources_and_a_driver_asks_for_none():
    trials = slurm_commands.trial_options(
        {"gpus": 1, "cpus": 8, "time": "2h", "sbatch": ["gres=lscratch:100", "qos=long", "tres-per-task=cpu=2"]}
    )
    assert trials["gres"] == "lscratch:100,gpu:1"
    driver = slurm_commands.driver_options(trials, "partition=cpu")
    assert driver == {"qos": "long", "time": 120, "requeue": True, "partition": "cpu"}


def test_a_driver_takes_no_gpu_from_the_environment_and_hands_it_on_to_its_trials(monkeypatch, tmp_path):
    given = {"SBATCH_GPUS": "1", "SBATCH_TRES_PER_TASK": "gres/gpu=1", "SBATCH_GRES": "gpu:a b", "SBATCH_QOS": "long"}
    for name, value in given.items():
        monkeypatch.setenv(name, value)
    (sbatch := tmp_path / "sbatch").write_text("#!/bin/sh\nenv | grep ^SBATCH_ > seen\necho 7\n")
    sbatch.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(slurm_commands.Queue, "entries", lambda self: [])
    driver = engines_driver.Driver(tmp_path, print, {}, ["env | grep ^SBATCH_; exit"])
    driver.ticket.folder.mkdir()
    driver.submit()
    assert Path("seen").read_text() == "SBATCH_QOS=long\n"
    script = ["bash", driver.ticket.folder / slurm_commands.SCRIPT]
    inside = subprocess.check_output(script, text=True, env={"SBATCH_QOS": "long", "PATH": os.environ["PATH"]})
    assert dict(line.split("=", 1) for line in inside.splitlines()) == given


@pytest.mark.slurm
def test_a_job_that_slurm_holds_is_retried_and_one_that_is_held_on_purpose_waits(monkeypatch, cli):
    stand_in(monkeypatch, "sbatch", '[ $n -lt 3 ] && exec "$real" --hold "$@"')
    sed = 'sed -E "s/JobHeld(User|Admin)/launch failed requeued held/"'
    stand_in(monkeypatch, "squeue", f'[ $(wc -l < sbatch.calls) = 1 ] && {{ "$real" "$@" | {sed}; exit; }}')
    with subprocess.Popen([sys.executable, "-c", faults.IDLE_DRIVER, json.dumps(QUICK | {"trials": 1})]) as driver:
        try:
            wait_until(
                lambda: any("JobHeld" in reason for reason in engines_driver.read_board(Path("s"))["waiting"]), 60
            )
            shown = " ".join(cli("status", "s").stdout.split())
        finally:
            assert nago.cancel("s")["slurm_jobs"] == 1
            driver.kill()
    assert "Waiting jobs: 1. Slurm says JobHeld" in shown
    assert "retried: 1 (launch failed requeued held)" in shown


def test_squeue_is_asked_ever_less_often_down_to_once_a_minute(monkeypatch):
    now = [0.0]
    asked = []
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    monkeypatch.setattr(time, "sleep", lambda seconds: now.__setitem__(0, now[0] + seconds))
    entry = slurm_commands.Entry("1", "0", "RUNNING", "1:00", "None")
    monkeypatch.setattr(slurm_commands.Queue, "entries", lambda self: asked.append(now[0]) or [entry] * (now[0] > 0))
    monkeypatch.setattr(slurm_commands.Queue, "submit", lambda *_: entry)
    engine = slurm.Slurm(Path.cwd(), engines_driver.Board(Path.cwd()), 1, {}, [], None, 60)
    engine.submit(0, print)
    while now[0] < 300:
        assert not engine.wait()
    assert asked == pytest.approx([0, 5, 15, 35, 75, 135, 195, 255], abs=2)


@pytest.mark.slow
def test_a_gpu_that_keeps_losing_trials_is_left_out_and_costs_none(monkeypatch, cli):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")

    def task(config, budget, seed):
        if os.environ["CUDA_VISIBLE_DEVICES"] == "0":
            with open("faults", "a") as file:
                file.write(".")
            raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
        return config["x"]

    study = nago.search(space=plane(), task=task, engine="local", trials=12, retries=1, output="s")
    assert [trial.state for trial in study.trials] == ["done"] * 12
    assert len(Path("faults").read_text()) == engines_driver.STRIKES
    assert "keep losing trials: GPU 0 of" in " ".join(cli("status", "s").stdout.split())


def test_a_place_is_blamed_only_for_several_jobs_in_a_row_and_only_for_an_hour(monkeypatch):
    jobs = Path("jobs")
    places = engines_driver.Board(jobs)
    for id in 0, 0, 0, 1:
        places.lost(id, "n1")
    places.worked(2, "n1")
    places.lost(3, "n1")
    assert (places.left_out, places.avoided(3), places.avoided(4)) == (set(), {"n1"}, set())
    places.lost(4, "n1")
    places.lost(5, "n1")
    assert engines_driver.Board(jobs).left_out == {"n1"}
    later = time.time() + 3601
    monkeypatch.setattr(time, "time", lambda: later)
    assert not places.left_out


@pytest.mark.slurm
def test_slurm_is_asked_to_avoid_the_node_that_lost_a_job_unless_there_is_no_other(monkeypatch):
    sbatch = stand_in(monkeypatch, "sbatch", "")

    def task(config, budget, seed):
        if not Path("crashed").exists():
            Path("crashed").write_text(os.environ["SLURMD_NODENAME"])
            os._exit(1)
        return 0

    assert nago.search(space=plane(), task=task, trials=1, engine="slurm").best()
    assert [f"--exclude={Path('crashed').read_text()}" in call for call in sbatch()][:2] == [False, True]


@pytest.mark.parametrize("engine", ["local", "slurm"])
def test_a_file_system_without_locks_is_refused_at_the_start(engine, monkeypatch, tmp_path):
    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", flock)
    with pytest.raises(nago.ConfigError, match=r"has no flock.*--output on another"):
        nago.search(space=plane(), task=bowl, engine=engine, output="deep/s")
    assert not list(tmp_path.iterdir())


def test_a_worker_stores_a_result_before_it_does_anything_slow():
    def task(config, budget, seed):
        gc.collect = lambda *_: os._exit(1)
        return 0

    assert nago.search(space=plane(), task=task, engine="local", trials=1, retries=0).best()


def test_windows_is_told_which_engine_works(monkeypatch):
    monkeypatch.delattr(os, "fork")
    with pytest.raises(nago.ConfigError, match="needs Linux or macOS"):
        nago.search(space=plane(), task=bowl, engine="local")


def test_clocks_that_differ_add_no_time():
    def task(config, budget, seed):
        time.time = lambda real=time.time: real() + 3600 * (seed % 2 - 0.5)
        return 0

    study = nago.search(space=plane(), task=task, engine="local", trials=6, parallel=2)
    assert all(abs(trial.finished - time.time()) < 600 for trial in study.trials)
    with nago.create_study(space=plane()) as study:
        for finished in 5000, 1400, 1405, 4995:
            study.tell(study.ask(), 0, cost=10, finished=finished)
    assert study.elapsed == nago.load_study(study.folder).elapsed == 30


@pytest.mark.slow
def test_each_trial_has_a_dask_worker_to_itself_with_its_threads_and_the_driver_rests(monkeypatch):
    def task(config, budget, seed):
        started = time.time()
        time.sleep(1.5)
        worker = faults.psutil.Process().parent().ppid()
        return {"error": 0, "worker": worker, "span": [started, time.time()], "threads": os.environ["OMP_NUM_THREADS"]}

    turns = []
    monkeypatch.setattr(Dispatcher, "check_wanted", lambda self: turns.append(1))
    with faults.dask_cluster(threads_per_worker=3) as cluster:
        started = time.monotonic()
        study = nago.search(space=plane(), task=task, trials=5, engine="dask", address=cluster.scheduler_address)
    assert len(turns) < 30 + 3 * (time.monotonic() - started)
    found = [trial.metrics for trial in study.trials]
    assert {one["threads"] for one in found} == {"3"}
    for worker in (workers := {one["worker"] for one in found}):
        times = [moment for one in found if one["worker"] == worker for moment in one["span"]]
        assert times == sorted(times)
    assert len(workers) == 2


def test_a_dask_task_unpickles_without_nago_and_says_so_on_a_worker():
    Path("task").write_bytes(distributed.protocol.pickle.dumps(dask._task()))
    said = python("import pickle, sys; sys.modules['nago'] = None; print(pickle.load(open('task', 'rb'))())")
    assert Outcome(**eval(said)).fault == "fatal"
    assert "cannot import NAGO" in said


@pytest.mark.slow
def test_an_adaptive_cluster_grows_with_parallel_and_says_so_without(caplog):
    def task(config, budget, seed):
        Path(f"started-{seed}").touch()
        wait_until(lambda: len(list(Path().glob("started-*"))) > 1, 90)
        return 0

    with faults.dask_cluster(n_workers=0) as cluster:
        cluster.adapt(maximum=2, target_duration="1s")
        settings = {"space": plane(), "engine": "dask", "address": cluster.scheduler_address, "trials": 2}
        nago.search(task=bowl, **settings | {"trials": 1})
        assert "grows only with --parallel" in caplog.text
        assert nago.search(task=task, parallel=2, **settings).summary()["done"] == 2


@pytest.mark.slow
def test_an_adaptive_cluster_whose_workers_have_several_threads_grows_to_parallel():
    def task(config, budget, seed):
        Path(f"started-{seed}").touch()
        wait_until(lambda: len(list(Path().glob("started-*"))) == 3, 90)
        wait_until(Path("grown").exists, 90)
        return 0

    def note_growth(cluster):
        wait_until(lambda: len(cluster.scheduler_info["workers"]) == 3, 90)
        Path("grown").touch()

    with faults.dask_cluster(n_workers=1, threads_per_worker=4) as cluster:
        cluster.adapt(minimum=1, maximum=5, target_duration="100ms")
        threading.Thread(target=note_growth, args=[cluster], daemon=True).start()
        settings = {"space": plane(), "engine": "dask", "address": cluster.scheduler_address}
        assert nago.search(task=task, parallel=3, trials=3, **settings).summary()["done"] == 3
        assert len(cluster.workers) <= 3
        wait_until(lambda: not cluster.scheduler.tasks)


@pytest.mark.slow
def test_a_detached_search_goes_on_in_the_background_and_is_cancelled_and_resumed(cli):
    def task(config, budget, seed):
        while not Path("go").exists():
            time.sleep(0.02)
        return config["x"]

    settings = {"space": plane(), "task": task, "trials": 3, "engine": "local", "output": "s", "detach": True}
    try:
        assert not nago.search(**settings).is_finished
        assert "It runs as process" in " ".join(cli("status", "s").stdout.split())
        with pytest.raises(nago.ConfigError, match="in use"):
            nago.search(**settings)
        assert nago.cancel("s")["drivers"] == 1
        wait_until(lambda: "nago cancel" in (engines_driver.read_board(Path("s"))["driver"] or ""))
        nago.search(**settings)
    finally:
        Path("go").touch()
    assert "Trials: 3 done" in cli("status", "s", "--watch").stdout
    wait_until(lambda: engines_driver.read_board(Path("s"))["driver"] is None)
    assert "Trial 2 (budget" in Path("s/jobs/driver.log").read_text()


def driver_job():
    wait_until(lambda: "It runs as" in (engines_driver.read_board(Path("s"))["driver"] or ""), 60)
    time.sleep(0.5)
    return engines_driver.read_board(Path("s"))["driver"].split()[-1].rstrip(".")


def pass_on():
    job = driver_job()
    subprocess.run(["scancel", "--batch", "--signal=USR2", job], check=True)
    wait_until(lambda: "JobState=COMPLETED" in job_shown(job), 60)


@pytest.mark.slurm
@pytest.mark.slow
def test_a_driver_on_slurm_passes_on_and_the_search_ends_whole(cli):
    nago.search(**noting(4), trials=3, parallel=1, detach=True, **QUICK)
    pass_on()
    assert "Trials: 3 done" in cli("status", "s", "--watch").stdout
    assert_whole(nago.load_study("s"), 3)
    assert Path("s/jobs/driver.log").read_text().count("The driver runs as Slurm job") == 2


@pytest.mark.slurm
@pytest.mark.slow
def test_a_chain_of_drivers_under_which_nothing_runs_stops(monkeypatch, cli):
    stand_in(monkeypatch, "sbatch", '[[ "$*" = *-driver* ]] || exec "$real" --hold "$@"')
    nago.search(**noting(), method="random", trials=1, detach=True, **QUICK)
    for _ in range(3):
        pass_on()
    assert "No job has run under the last 3 drivers" in " ".join(cli("status", "s", "--watch").stdout.split())
    wait_until(lambda: len(slurm_commands.Queue(Path("s/jobs")).entries()) == 1)
    assert nago.cancel("s") == {"drivers": 0, "slurm_jobs": 1}


@pytest.mark.slurm
def test_cancel_ends_a_driver_that_still_waits(cli):
    flags = "--space=hnag-small", "--device=cpu", "--engine=slurm", "--driver-sbatch=begin=now+1hour", "--output=s"
    assert "waits as Slurm job" in " ".join(cli("search", *flags, "--detach").stdout.split())
    assert nago.cancel("s") == {"drivers": 1, "slurm_jobs": 0}
    assert not slurm_commands.Queue(Path("s/jobs")).entries()
