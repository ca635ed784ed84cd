"""What goes wrong on GPUs, acted out on a CPU with the messages that PyTorch gives."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from helpers import DIGITS_ARCH, TINY
from torch import nn
from torch.nn import functional as F
from torch.torch_version import TorchVersion

import nago
from nago.architecture.modules import ChannelsFirstAvgPool2d
from nago.engines.base import failure
from nago.inference.bench_job import precision_name
from nago.models import modules
from nago.train import capture, device
from nago.train.step import Step

OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 11040)."
OUT_OF_MEMORY = [
    "CUDA error: out of memory",
    "FIND was unable to find an engine to execute this computation",
    "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
    "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
]


@pytest.fixture
def card(monkeypatch):
    def install(capability):
        def get_capability(index):
            if capability is None:
                raise RuntimeError(OLD_DRIVER)
            return capability

        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
        monkeypatch.setattr(torch.cuda, "get_device_capability", get_capability)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80", "sm_90a", "sm_120", "compute_120"])

    return install


@pytest.mark.parametrize(
    ("capability", "reason"),
    [
        (None, "too old"),
        ((7, 0), "is 7.0, .* built for 7.5, 8.0, 9.0, 12.0.* older"),
        ((10, 0), "newer"),
        ((13, 0), "newer"),
    ],
)
def test_a_gpu_that_cannot_be_used_is_named_with_the_reason(card, capability, reason):
    card(capability)
    assert device.pick_device("auto").type == "cpu"
    for name in "auto", "cuda":
        with pytest.raises(nago.ConfigError, match=reason):
            nago.fit(DIGITS_ARCH, device=name)
    assert nago.fit(DIGITS_ARCH, device="cpu", epochs=1, train_size=100).test_images


@pytest.mark.parametrize(("capability", "precision"), [((7, 5), "float32"), ((8, 6), "tf32")])
def test_a_sound_gpu_is_taken_and_the_benchmark_names_its_precision(card, capability, precision):
    card(capability)
    assert device.pick_device("auto") == torch.device("cuda", 0)
    assert precision_name("float32", device.pick_device("cuda")) == precision


@pytest.mark.parametrize("message", OUT_OF_MEMORY)
def test_every_form_of_running_out_of_memory_splits_the_batch(message, monkeypatch):
    whole = Step.__call__

    def call(step, images, labels):
        if step.splits == 1:
            raise RuntimeError(message)
        whole(step, images, labels)

    monkeypatch.setattr(Step, "__call__", call)
    assert nago.fit(DIGITS_ARCH, epochs=1, train_size=20, device="cpu").metrics["batch_splits"] == 2


def test_an_error_that_no_smaller_batch_cures_keeps_its_own_words(monkeypatch):
    def call(step, images, labels):
        raise RuntimeError("GET was unable to find an engine to execute this computation")

    monkeypatch.setattr(Step, "__call__", call)
    with pytest.raises(nago.TrainingError, match=r"Out of memory.*unable to find an engine"):
        nago.fit(DIGITS_ARCH, epochs=1, train_size=20, device="cpu")


@pytest.mark.parametrize(("version", "has_ended", "is_freed"), [("2.9.1", 0, 1), ("2.13.0", 1, 0), ("2.14.0", 0, 0)])
def test_the_pool_of_a_failed_capture_is_freed_exactly_once(version, has_ended, is_freed, monkeypatch):
    cuda, native = mock.MagicMock(), mock.MagicMock()
    cuda.graph.return_value.__exit__.return_value = cuda.stream.return_value.__exit__.return_value = False
    cuda.CUDAGraph.return_value.pool.side_effect = None if has_ended else RuntimeError("no successful capture")
    monkeypatch.setattr(capture, "torch", mock.Mock(cuda=cuda, _C=native, __version__=TorchVersion(version)))
    with pytest.raises(RuntimeError, match="capturing"):
        capture.capture_cuda(mock.Mock(side_effect=[None, None, RuntimeError("not permitted when capturing")]))
    freed = [mock.call(cuda.current_device(), cuda.graph_pool_handle())]
    assert native._cuda_releasePool.call_args_list == freed * is_freed
    assert cuda.graph.call_args.args[1] is cuda.graph_pool_handle()


@pytest.mark.parametrize(
    ("message", "fault"),
    [
        (OLD_DRIVER, "lost"),
        ("cuDNN error: CUDNN_STATUS_EXECUTION_FAILED", "lost"),
        ("cuDNN error: CUDNN_STATUS_BAD_PARAM", None),
        *((message, None) for message in OUT_OF_MEMORY),
    ],
)
def test_faults_of_the_machine_are_not_held_against_a_config(message, fault):
    with pytest.raises(RuntimeError) as caught:
        raise RuntimeError(message)
    assert failure(caught.value).fault == fault


def test_the_inline_engine_stops_at_a_fault_of_the_gpu_and_the_trial_resumes():
    seeds = []

    def task(config, budget, seed):
        seeds.append(seed)
        if len(seeds) == 2:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        return 0.5

    settings = {"space": "hnag-small", "dataset": "digits", "task": task, "trials": 3, "output": "s"}
    with pytest.raises(nago.SearchError, match=r"illegal memory access.*--engine local"):
        nago.search(**settings)
    assert len(seeds) == 2
    assert [trial.state for trial in nago.search(**settings).trials] == ["done"] * 3
    assert seeds[1] == seeds[2]


def test_on_an_old_pytorch_our_padded_pools_are_replaced_and_compute_the_same(monkeypatch):
    arch, found = replace(TINY, ops="pool3x3").sample(image_size=8), []
    for is_old in False, True:
        monkeypatch.setattr("nago.architecture.modules.POOL_IGNORES_PADDING", is_old)
        torch.manual_seed(0)
        model = nago.create_model(arch)
        padded = {type(pool) for pool in model.modules() if isinstance(pool, nn.AvgPool2d) and pool.padding}
        assert padded == {ChannelsFirstAvgPool2d if is_old else nn.AvgPool2d}
        images = torch.randn(2, 3, 8, 8)
        found.append([model(images), torch.fx.symbolic_trace(model.eval())(images)])
    torch.testing.assert_close(*found, rtol=0, atol=0)


class Functional(nn.Module):
    def forward(self, x):
        return F.avg_pool2d(x, 3, stride=1, padding=(0, 1))


@pytest.mark.parametrize(
    ("pool", "where", "is_old", "layout"),
    [
        (nn.AvgPool2d(3, 1, 1), "cuda", True, torch.contiguous_format),
        (Functional(), "cuda", True, torch.contiguous_format),
        (nn.AvgPool2d(2), "cuda", True, torch.channels_last),
        (nn.AvgPool2d(3, 1, 1), "cpu", True, torch.channels_last),
        (nn.AvgPool2d(3, 1, 1), "cuda", False, torch.channels_last),
    ],
)
def test_another_module_runs_channels_first_where_its_pool_would_go_wrong(pool, where, is_old, layout, monkeypatch):
    monkeypatch.setattr(modules, "POOL_IGNORES_PADDING", is_old)
    model = nn.Sequential(nn.Conv2d(3, 4, 1), pool)
    assert modules.memory_format(model, (3, 8, 8), True, torch.device(where)) == layout
