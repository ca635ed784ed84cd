import copy
import math

import numpy as np
import pytest
import torch
from helpers import VARIED, assert_same_weights
from torch import nn

import nago
from nago.papers.cell_networks import network_101, network_201

PROXIES = [nago.zen_score, nago.naswot, nago.synflow]


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(6, 40, bias=False), nn.Linear(40, 3, bias=False)

    def forward(self, x):
        return self.second(self.first(x).relu_())


def test_synflow_of_a_chain_is_its_depth_times_the_sum_over_its_paths():
    model = Functional()
    paths = (model.second.weight.abs() @ model.first.weight.abs()).sum().item()
    assert nago.synflow(model, [6]) == pytest.approx(2 * paths)


def test_naswot_is_the_log_determinant_of_one_minus_hamming_distances():
    model, x = Functional(), torch.randn(5, 6, generator=torch.Generator().manual_seed(0))
    codes = (model.first(x) > 0).numpy()
    assert nago.naswot(model, x) == pytest.approx(np.linalg.slogdet((codes[:, None] == codes).sum(2))[1])


@pytest.mark.parametrize("norm", [False, True])
def test_zen_score_of_a_linear_map_follows_its_formula_with_or_without_batch_norm(norm):
    """Each of the 64 x 8 x 8 outputs moves by a normal whose deviation is 0.01 times the root of the 50 inputs."""
    layers = nn.Conv2d(50, 64, 1), *[nn.BatchNorm2d(64)] * norm, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 2)
    expected = math.log(64 * 8 * 8 * 0.01 * math.sqrt(50 * 2 / math.pi))
    assert nago.zen_score(nn.Sequential(*layers), (50, 8, 8), repeats=4) == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize("proxy", PROXIES)
def test_a_proxy_repeats_and_changes_nothing(proxy):
    arch = VARIED.sample(0, image_size=8)
    model, plain = nago.create_model(arch, aux=True, drop_path=0.3), nago.create_model(arch, tuned=False, aux=True)
    plain.load_state_dict(model.state_dict())
    before, state = copy.deepcopy(model), torch.get_rng_state()
    with torch.no_grad():
        score = proxy(model, (3, 8, 8))
    assert math.isfinite(score) and score == proxy(model, (3, 8, 8)) == pytest.approx(proxy(plain, (3, 8, 8)), rel=1e-3)
    assert model.training and torch.equal(state, torch.get_rng_state())
    assert_same_weights(model, before)


@pytest.mark.parametrize("proxy", PROXIES)
def test_a_proxy_prefers_a_cell_of_convolutions_to_one_that_passes_nothing(proxy):
    full, empty = (network_201([op] * 6, width=4, repeats=1) for op in ("nor_conv_3x3", "none"))
    assert proxy(full, (3, 8, 8)) > proxy(empty, (3, 8, 8))


def count(model):
    return sum(weight.numel() for weight in model.parameters())


def test_the_benchmarks_networks_have_their_published_sizes():
    ops = ["nor_conv_3x3", "nor_conv_1x1", "skip_connect", "none", "avg_pool_3x3", "nor_conv_3x3"]
    assert count(network_201(ops)) == 73_306 + 28_000 + 2 * 243_040
    assert count(network_101([], [(0, 1)])) == 882_570
    assert count(network_101(["conv3x3"], [(0, 1), (1, 2)])) == 10_177_674
