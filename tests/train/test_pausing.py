"""A run that is warned or told to end stores its step, and goes on from it."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import DIGITS_ARCH, NAGO, assert_same_weights, image_folder, wait_until

import nago
from nago.train.run import Run

SETTINGS = {"epochs": 2, "batch_size": 20, "train_size": 100, "drop_path": 0.4, "augment": "crop", "cutmix": 1}
SETTINGS |= {"device": "cpu", "compile": False}
TOLD_TO_END = """
import json, os, signal, sys, nago
def on_step(done, total):
    if done == 7:
        os.kill(os.getpid(), signal.SIGTERM)
nago.fit("a.json", output="cut", on_step=on_step, **json.loads(sys.argv[1]))
"""


def figures(result):
    return [(epoch["train_loss"], epoch["train_accuracy"]) for epoch in result.history]


def test_sigterm_stores_the_step_and_the_run_ends_with_the_weights_of_an_unbroken_one():
    DIGITS_ARCH.save("a.json")
    assert subprocess.run([sys.executable, "-c", TOLD_TO_END, json.dumps(SETTINGS)]).returncode == -signal.SIGTERM
    steps = []
    resumed = nago.fit("a.json", output="cut", on_step=lambda done, total: steps.append(done), **SETTINGS)
    whole = nago.fit("a.json", **SETTINGS)
    assert steps == [8, 9, 10]
    assert_same_weights(resumed.model, whole.model)
    assert figures(resumed) == figures(whole)


@pytest.mark.parametrize("warning", [signal.SIGUSR1, signal.SIGUSR2])
def test_a_warning_stores_the_step_and_training_goes_on_also_with_photographs(warning):
    image_folder(Path("photos"), count=10, size=(90, 70))
    arch = nago.PlusGenerator(max_params=9000).sample(0, 72, 3, 2)
    settings = {"epochs": 1, "batch_size": 3, "augment": "photo", "device": "cpu", "compile": False}

    def on_step(done, total):
        if done == 2:
            os.kill(os.getpid(), warning)
        if done == 4:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        nago.fit(arch, "photos", output="cut", on_step=on_step, **settings)
    assert Run(Path("cut")).metrics().steps == 2
    assert signal.getsignal(warning) == signal.SIG_DFL
    resumed = nago.fit(arch, "photos", output="cut", **settings)
    assert_same_weights(resumed.model, nago.fit(arch, "photos", **settings).model)


@pytest.mark.slurm
@pytest.mark.slow
def test_an_epoch_passes_through_slurm_jobs_that_are_warned_and_ended():
    DIGITS_ARCH.save("a.json")
    Path("slow.py").write_text(
        "import pathlib, time\nfrom nago.train.step import Step\nupdate = Step.update\n"
        "def slowly(self):\n    pathlib.Path('stepped').touch()\n    time.sleep(0.2 * pathlib.Path('slow').exists())\n"
        "    update(self)\nStep.update = slowly\n"
    )
    Path("sitecustomize.py").write_text("import sys\nif 'nago.engines.launcher' in sys.orig_argv:\n    import slow\n")
    Path("slow").touch()
    flags = ["--epochs=1", "--batch-size=4", "--train-size=1000", "--device=cpu", "--no-compile"]
    cluster = ["--engine=slurm", "--retries=0", f"--setup=export PYTHONPATH={Path.cwd()}"]
    run = Run(Path("run"))
    with subprocess.Popen([*NAGO, "train", "a.json", *flags, *cluster, "--output=run"]) as driver:
        try:
            wait_until(Path("stepped").exists)
            [job] = [path.stem for path in Path("run").rglob("*.node")]
            subprocess.run(["scancel", "--batch", "--signal=USR2", job], check=True)
            wait_until(lambda: run.metrics().steps, 30)
            warned_at = run.metrics().steps
            subprocess.run(["scancel", job], check=True)
            wait_until(lambda: run.metrics().steps > warned_at, 30)
            Path("slow").unlink()
            assert driver.wait(120) == 0
        finally:
            driver.kill()
    whole = nago.fit("a.json", epochs=1, batch_size=4, train_size=1000, device="cpu", compile=False)
    assert_same_weights(nago.load_model("run"), whole.model)
