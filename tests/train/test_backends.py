"""How a back end is tried, chosen and recorded. A tape of the step's calls stands in for a CUDA graph."""

import json
import sys
from pathlib import Path

import pytest
import torch
from helpers import DIGITS_ARCH, ROOT, SMALL_SEARCH, VARIED, python
from stand_ins import PaddedInPytorch, capture_on_tape

import nago
from nago.train import backends, selftest
from nago.train.backends import Unsound
from nago.train.step import Step

SHORT = {"epochs": 2, "train_size": 64, "batch_size": 16, "device": "cpu", "compile": False, "precision": "float32"}
CPU = torch.device("cpu")


@pytest.fixture
def graphs(monkeypatch):
    monkeypatch.setattr(backends, "capture_for", lambda device: capture_on_tape)


@pytest.fixture
def card(graphs, monkeypatch, tmp_path):
    """Sets what each back end's trial does, as a line of Python. Returns the names of those that were tried."""
    monkeypatch.setenv("NAGO_CACHE", str(tmp_path / "cache"))
    log = tmp_path / "tried"

    def set_trials(**lines):
        lines = {"eager": "timed(3)", "graph": "timed(2)", "triton": "timed(1)"} | lines
        code = f"""
import json, os, sys, time
timed = lambda seconds: print(json.dumps({{"sound": True, "seconds": seconds}}))
print(sys.argv[1], file=open({str(log)!r}, "a"), flush=True)
exec({lines!r}[sys.argv[1]])"""
        monkeypatch.setattr(selftest, "PROGRAM", [sys.executable, "-c", code])
        selftest.of_card.cache_clear()
        return lambda: log.read_text().split() if log.exists() else []

    yield set_trials
    selftest.of_card.cache_clear()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"recipe": "paper", "drop_path": 0.2, "aux_weight": 0.4},
        {"optimizer": "adamw", "mixup": 0.2, "class_weights": "balanced"},
        {"precision": "bfloat16"},
    ],
)
def test_a_replayed_run_equals_the_eager_one_bit_for_bit(settings, monkeypatch):
    eager = nago.fit(DIGITS_ARCH, **SHORT | settings)
    monkeypatch.setattr(backends, "capture_for", lambda device: capture_on_tape)
    replayed = nago.fit(DIGITS_ARCH, backend="graph", **SHORT | settings)
    assert [(run.metrics["backend"], run.metrics["cuda_graph"]) for run in (eager, replayed)] == [
        ("cpu", False),
        ("graph", True),
    ]
    torch.testing.assert_close(replayed.model.state_dict(), eager.model.state_dict(), rtol=0, atol=0)


@pytest.mark.slow
def test_under_torchrun_the_step_is_replayed_also_if_one_rank_cannot_capture():
    Path("ranks.py").write_text(f"""
import os, sys, torch, nago
sys.path.insert(0, {str(ROOT / "tests")!r})
from helpers import DIGITS_ARCH
from stand_ins import capture_on_tape
from nago.train import backends
def fit(backend):
    return nago.fit(DIGITS_ARCH, backend=backend, drop_path=0.2, **{SHORT!r})
eager = fit("auto")
for capturing in "01", "0":
    captures = os.environ["RANK"] in capturing
    backends.capture_for = lambda device: capture_on_tape if captures else lambda run: lambda: None
    found = fit("graph")
    assert found.metrics["cuda_graph"] and found.metrics["ranks"] == 2  # These are the first rank's.
    torch.testing.assert_close(found.model.state_dict(), eager.model.state_dict(), rtol=0, atol=0)
print("same")
""")
    flags = "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "ranks.py"
    assert python("from torch.distributed.run import main; main()", *flags).count("same") == 2


class WrongSlope(PaddedInPytorch):
    def normalize_backward(self, grad, z, affine):
        d_z, d_gamma, d_beta = super().normalize_backward(grad, z, affine)
        return 1.05 * d_z, d_gamma, d_beta


class WrongGates(PaddedInPytorch):
    def mix_backward(self, *arguments):
        grads, d_weights = super().mix_backward(*arguments)
        return grads, d_weights if d_weights is None else d_weights.flip(0)


class NoRelu(PaddedInPytorch):
    def mix(self, xs, affines, weights, relu, silu=False):
        return super().mix(xs, affines, weights, relu and len(xs) != 3, silu)


def check(kernels, arch, dtype=torch.float32):
    torch.manual_seed(0)
    step = Step(nago.create_model(arch), nago.Recipe.suited({"recipe": "paper"}, "crop", 8, 100), CPU, dtype)
    before = step.state()
    try:
        return backends.checked_steps(step, torch.randn(4, 3, 8, 8), torch.arange(4), kernels)
    finally:
        torch.testing.assert_close(step.state(), before, rtol=0, atol=0)


@pytest.mark.parametrize("kernels", [WrongSlope, WrongGates, NoRelu])
def test_a_wrong_kernel_is_refused_in_a_network_of_4_million_parameters(kernels):
    arch = nago.BENCHMARK_GENERATORS["paper"].sample(0, image_size=8)
    assert arch.params > 3.8e6
    with pytest.raises(Unsound, match="kernels gave wrong"):
        check(kernels(), arch)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["paper", pytest.param("large", marks=pytest.mark.slow)])
def test_sound_kernels_pass_however_much_the_network_magnifies_rounding(name, dtype):
    kernels = PaddedInPytorch()
    assert check(kernels, nago.BENCHMARK_GENERATORS[name].sample(0, image_size=8), dtype).kernels is kernels


def test_a_fault_around_the_kernels_is_refused(monkeypatch):
    gates = backends.PaddedSteps.gates
    monkeypatch.setattr(
        backends.PaddedSteps, "gates", lambda self: {key: x.flip(0) / 3 for key, x in gates(self).items()}
    )
    with pytest.raises(Unsound, match="did not match the eager step"):
        check(PaddedInPytorch(), VARIED.sample(image_size=8))


def test_the_fastest_sound_back_end_trains_and_the_verdict_is_kept_for_those_versions(card, monkeypatch):
    tried = card(triton="timed(2.5)")
    metrics = nago.fit(DIGITS_ARCH, **SHORT | {"compile": None}).metrics
    assert (metrics["backend"], metrics["backend_verdicts"]["triton"]) == ("graph", {"sound": True, "seconds": 2.5})
    card(graph="timed(9)")
    assert nago.fit(DIGITS_ARCH, **SHORT).metrics["backend"] == "graph"
    assert tried() == ["eager", "graph", "triton"]
    card(graph="timed(9)")
    monkeypatch.setattr(torch, "__version__", "99")
    assert nago.fit(DIGITS_ARCH, **SHORT).metrics["backend"] == "eager"


@pytest.mark.parametrize(
    ("line", "reason"),
    [("os.abort()", "ended with status -6"), ("time.sleep(60)", "took more than"), ("1 / 0", "ZeroDivisionError")],
)
def test_a_back_end_that_crashes_or_hangs_in_its_trial_spoils_no_search(card, line, reason, monkeypatch, caplog):
    tried = card(triton=line)
    monkeypatch.setattr(selftest, "TIMEOUT", 3)
    study = nago.search(**SMALL_SEARCH, compile=False, method="random", budgets=[1], trials=2)
    assert [trial.state for trial in study.trials] == ["done"] * 2
    assert caplog.text.count("The back end triton is not used") == 1
    assert reason in caplog.text
    assert len(tried()) == 3


@pytest.mark.parametrize("lines", [{"eager": "sys.exit('busy')"}, {"graph": "sys.exit('CUDA out of memory')"}])
def test_the_verdict_on_a_busy_card_is_not_kept(card, lines):
    card(**lines)
    selftest.of_card(CPU, torch.float32)
    card()
    assert all(verdict["sound"] for verdict in selftest.of_card(CPU, torch.float32).values())


def test_a_self_test_runs_inside_the_service_that_jobs_share(card, monkeypatch):
    card(eager="sys.exit(f\"{os.environ['CUDA_VISIBLE_DEVICES']} {os.environ.get('CUDA_MPS_PIPE_DIRECTORY')}\")")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setenv("CUDA_MPS_PIPE_DIRECTORY", "pipes")
    assert selftest.try_apart("eager", CPU, torch.float32)["reason"].endswith(": 0 pipes")


def test_a_named_back_end_needs_no_trial(card, cli):
    tried = card()
    DIGITS_ARCH.save("arch.json")
    flags = "train", "arch.json", "--epochs", 1, "--train-size", 64, "--no-compile", "--device", "cpu", "--json"
    for name in "graph", "plain":
        assert json.loads(cli(*flags, "--backend", name, "--output", name).stdout)["backend"] == name
    assert tried() == []


def test_a_study_resumes_on_another_back_end():
    nago.search(**SMALL_SEARCH, backend="plain", compile=False, method="random", budgets=[1], trials=1, output="s")
    study = nago.resume("s", backend="auto", trials=2)
    runs = [json.loads((study.trial_folder(id) / "metrics.json").read_text())["result"] for id in range(2)]
    assert [run["backend"] for run in runs] == ["plain", "cpu"]
