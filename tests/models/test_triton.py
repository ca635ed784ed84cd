"""The Triton back end: on a GPU if there is one, and else in Triton's interpreter."""

import functools
import json
import os
from dataclasses import replace

import pytest
import torch
from helpers import DIGITS_ARCH, ROOT, TINY, VARIED, python
from hypothesis import given, settings
from hypothesis import strategies as st
from stand_ins import capture_on_tape
from torch import nn

import nago
from nago.models.blocks import executing
from nago.models.kernels.compared import Compared
from nago.models.padded import PaddedSteps
from nago.train import backends

pytestmark = pytest.mark.triton
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPES = [torch.float32, torch.float16, *[torch.bfloat16] * (DEVICE == "cuda")]  # The interpreter rounds that wrongly.
SHORT = {"epochs": 2, "train_size": 8, "batch_size": 4, "precision": "float32"}


def kernels():
    from nago.models.kernels.triton_steps import TritonKernels

    return TritonKernels()


@settings(max_examples=12)
@given(
    shape=st.tuples(st.integers(2, 3), st.integers(1, 45), st.integers(1, 11), st.integers(1, 11)),
    terms=st.sampled_from([1, 2, 3, 8]),
    weighing=st.sampled_from(["fixed", "learned", "by image"]),
    activation=st.sampled_from([None, "relu", "silu"]),
    dtype=st.sampled_from(DTYPES),
)
def test_each_kernel_equals_its_pytorch_form(shape, terms, weighing, activation, dtype):
    torch.manual_seed(0)
    compared, width = Compared(kernels()), shape[1]
    norm = nn.BatchNorm2d(width).to(DEVICE)
    nn.init.normal_(norm.weight), nn.init.normal_(norm.bias)
    maps = (nn.functional.pad(torch.randn(shape) + 3, (0, 0, 0, 0, 0, -width % 8)) for _ in range(terms + 1))
    grad, *xs = (x.to(DEVICE, dtype, memory_format=torch.channels_last) for x in maps)
    weights = torch.rand(terms, shape[0] if weighing == "by image" else 1, device=DEVICE)
    weights.requires_grad_(weighing != "fixed")
    with torch.no_grad():
        affines = [compared.measure(x, norm) for x in xs]
        mixed = compared.mix(xs, affines, weights, activation == "relu", activation == "silu")
        gate = mixed if activation == "relu" else None
        _, d_weights = compared.mix_backward(grad, gate, xs, affines, weights, activation == "silu")
        compared.normalize_backward(grad, xs[0], affines[0])
    assert not compared.wrong
    assert (d_weights is None) == (weighing == "fixed")
    assert not mixed[:, width:].any()


def test_statistics_hold_far_from_zero_and_over_many_programs(monkeypatch):
    from nago.models.kernels import triton_steps

    monkeypatch.setattr(triton_steps, "_MOST_PARTS", 70)
    z = (torch.randn(2, 8, 66, 67, device=DEVICE) + 1000).to(memory_format=torch.channels_last)
    with torch.no_grad():
        _, _, mean, inverse = kernels().measure(z, nn.BatchNorm2d(8).to(DEVICE))
    variance, expected = torch.var_mean(z.double(), (0, 2, 3), correction=0)
    torch.testing.assert_close((mean, inverse), (expected.float(), variance.rsqrt().float()), rtol=1e-4, atol=0)


def whole_step(arch, executor, **options):
    torch.manual_seed(0)
    model = nago.create_model(arch, tuned=executor is not None, **options).to(DEVICE)
    model.classifier[0].p = 0
    with executing(executor and PaddedSteps(model, executor)), torch.backends.cudnn.flags(True, allow_tf32=False):
        logits = model(torch.randn(3, *model.input_shape, device=DEVICE))
        nn.functional.cross_entropy(logits, torch.arange(3, device=DEVICE)).backward()
    parts = [logits], [weight.grad for weight in model.parameters()], model.buffers()
    return [torch.cat([x.detach().flatten() for x in part]) for part in parts]


WIDE_MERGE = nago.Generator("complete:n=10", None, None, max_params=9000, stage_ratios=[1], channel_ratios=[1])
SMOOTH = nago.PlusGenerator("ws:n=3,k=2,p=0.5", 2e4, [1, 2], residual=True, downsample="blur", activation="silu")


@pytest.mark.parametrize(
    ("generator", "options"),
    [
        (TINY, {}),
        pytest.param(replace(VARIED, mid=None), {"drop_path": 0.3}, marks=pytest.mark.slow),
        pytest.param(WIDE_MERGE, {"drop_path": 0.3}, marks=pytest.mark.slow),
        (SMOOTH, {"drop_path": 0.3, "low_memory": True}),
    ],
)
def test_the_whole_step_equals_the_plain_one(generator, options):
    arch = generator.sample(1, image_size=7)
    for found, expected in zip(whole_step(arch, kernels(), **options), whole_step(arch, None, **options), strict=True):
        assert (found - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.slow
def test_a_replayed_run_equals_the_uncaptured_one_and_resumes_on_another_back_end(monkeypatch):
    arch = nago.Generator("ws:n=3,k=2,p=0.5", None, None, max_params=3000).sample(0, 8, 1)
    fit = functools.partial(nago.fit, arch, drop_path=0.2, device=DEVICE, **SHORT)
    monkeypatch.setattr(backends, "capture_for", lambda device: None)
    eager = fit(backend="triton")
    with pytest.raises(ZeroDivisionError):
        fit(backend="triton", output="run", on_epoch=lambda epoch: 1 / 0)
    assert fit(backend="plain", output="run").metrics["train_loss"] == pytest.approx(
        eager.metrics["train_loss"], rel=0.2
    )

    capture = backends.capture_cuda if DEVICE == "cuda" else functools.partial(capture_on_tape, launches=True)
    monkeypatch.setattr(backends, "capture_for", lambda device: capture)
    replayed = fit(backend="triton")
    assert [(run.metrics["backend"], run.metrics["cuda_graph"]) for run in (eager, replayed)] == [
        ("triton", False),
        ("triton", True),
    ]
    tolerance = 0.05 if DEVICE == "cuda" else 0
    torch.testing.assert_close(replayed.model.state_dict(), eager.model.state_dict(), rtol=0, atol=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "target"), [((2, 20), "number"), ((1, 5, 9), "labels")])
def test_other_shapes_and_targets_pass_the_checks_of_the_kernels_and_of_the_replay(monkeypatch, shape, target):
    x = torch.randn(20, *shape, generator=torch.Generator().manual_seed(0))
    data = nago.Dataset.from_arrays(x, x.flatten(1)[:, :2] > 0, target=target)
    generator = nago.PlusGenerator(max_params=6000, channel_ratios=(1, 1), downsample="blur", dilation=2)
    capture = backends.capture_cuda if DEVICE == "cuda" else functools.partial(capture_on_tape, launches=True)
    monkeypatch.setattr(backends, "capture_for", lambda device: capture)
    arch = generator.sample(0, **data.info.shape)
    metrics = nago.fit(arch, data, epochs=1, batch_size=8, backend="triton", device=DEVICE).metrics
    assert (metrics["backend"], metrics["cuda_graph"]) == ("triton", True)


def test_a_failure_of_any_kind_falls_back_with_a_warning(monkeypatch, caplog):
    monkeypatch.setattr("nago.models.kernels.triton_steps.launch", lambda *_: {}["ptxas"])
    result = nago.fit(DIGITS_ARCH, backend="triton", device=DEVICE, **SHORT)
    assert result.metrics["backend"] == ("graph" if DEVICE == "cuda" else "cpu")
    assert result.metrics["backend_verdicts"] == {
        "triton": {"sound": False, "reason": "It failed with KeyError: 'ptxas'"}
    }
    assert "The back end triton is not used" in caplog.text
    if DEVICE == "cpu":
        assert result.metrics["train_loss"] == nago.fit(DIGITS_ARCH, **SHORT).metrics["train_loss"]


@pytest.mark.parametrize(
    "name", ["paper", *(pytest.param(name, marks=pytest.mark.slow) for name in ("median", "large"))]
)
def test_a_step_makes_at_most_half_the_calls_of_the_textbook_on_widths_that_suit_tensor_cores(name):
    from gpu_calls import ours

    textbook = json.loads((ROOT / "experiments/results/gpu_calls.json").read_text())[name]["baseline"]
    found = ours(nago.BENCHMARK_GENERATORS[name].sample(0, image_size=8), "triton")
    assert found["calls"] <= textbook["calls"] / 2
    assert found["unaligned_convolutions"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_builds_once_for_each_type_without_spills(capability, tmp_path):
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    environment |= {"TRITON_CACHE_DIR": str(tmp_path), "PYTHONPATH": str(ROOT / "tests")}
    builds = json.loads(
        python("import triton_builds, sys; triton_builds.main(int(sys.argv[1]))", capability, env=environment)
    )
    names = ["mix", "mix_backward", "normalize", "normalize_backward", "normalize_sums"]
    assert sorted(build["name"] for build in builds) == sorted(names * 3)
    assert [build for build in builds if build["spilled"] or not build["reads_vectors"]] == []
