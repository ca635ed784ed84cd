"""Models whose convolutions oneDNN gets wrong in bfloat16."""

import numpy as np
import pytest
import torch
from torch import nn

import nago
from nago.train.device import safe_dtype


def trained(convolution, length):
    signals = np.random.default_rng(0).normal(size=(60, 4, length)).astype(np.float32)
    data = nago.Dataset.from_arrays(signals, np.arange(60) % 2, layout="NCL")
    model = nn.Sequential(convolution, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(4, 2))
    return nago.fit(model, data, epochs=1, precision="bfloat16", device="cpu")


@pytest.mark.parametrize(
    ("convolution", "length", "precision"),
    [
        (nn.Conv1d(4, 4, 15, padding=7, groups=4), 46, "float32"),
        (nn.Conv1d(4, 4, 13, padding=6, groups=4), 46, "bfloat16"),
        (nn.Conv1d(4, 4, 15, padding=7), 46, "bfloat16"),
        (nn.Conv1d(4, 4, 3, stride=16, padding=1), 12, "float32"),
        (nn.Conv1d(4, 4, 3, stride=12, padding=1), 12, "bfloat16"),
    ],
)
def test_only_a_model_with_a_faulty_convolution_trains_in_float32(convolution, length, precision):
    with convolution.register_forward_hook(lambda layer, given, result: seen.add(result.dtype)):
        seen = set()
        assert trained(convolution, length).metrics["precision"] == precision
    assert (torch.bfloat16 in seen) == (precision == "bfloat16")


def test_a_separable_generator_with_long_filters_trains_and_is_scored_on_signals():
    signals = np.random.default_rng(0).normal(size=(60, 1, 100)).astype(np.float32)
    data = nago.Dataset.from_arrays(signals, np.arange(60) % 2, layout="NCL")
    arch = nago.PlusGenerator(max_params=10_000, separable=1, kernel_size=21).sample(0, (1, 100), 1, 2)
    assert nago.fit(arch, data, epochs=1, precision="bfloat16", device="cpu").metrics["precision"] == "float32"


def test_looking_for_faults_changes_no_mode_and_no_statistic():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.BatchNorm2d(4).eval())
    assert safe_dtype(torch.bfloat16, model, (3, 8, 8), torch.device("cpu")) is torch.bfloat16
    assert [layer.training for layer in model] == [True, True, False]
    assert model[1].num_batches_tracked == 0
