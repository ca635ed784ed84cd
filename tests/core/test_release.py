"""A generator and a seed give the network and the initial weights of release 0.1.0, which made the numbers below."""

import hashlib
import json

import pytest
import torch
from helpers import ROOT, TINY, VARIED

import nago

EVERYTHING = nago.Generator(
    "ws:n=5,k=4,p=0.5",
    "er:n=2,p=0.5",
    "ba:n=4,m=2",
    max_params=80_000,
    ops="pool5x5,conv1x3,conv5x5,pool3x3,conv1x1,conv3x1,conv3x3",
    separable=0.5,
    mid_merge="attention,sum",
    bottom_merge="concat,sum",
    downsample="conv",
)
CASES = [(TINY, 0, 8), (VARIED, 1, 32), (EVERYTHING, 2, 32), (EVERYTHING, 3, 64)]
RELEASED = [
    ("227ab3166c561f9b", -8.22865),
    ("fb66c253631698df", 28.54965),
    ("58bf60c326c7fed5", -25.85667),
    ("13a8d4dfad91313b", -10.01536),
]


def as_version_1(record):
    """Less the keys that it lacked, which must have the values that it meant."""
    assert [record.pop(key) for key in ("stem", "stem_halvings", "head", "activation")] == ["paper", 0, "wide", "relu"]
    assert {node.pop("residual") for node in record["nodes"]} == {False}
    return record | {"version": 1}


def fingerprint(generator, seed, size):
    """A hash of the network and its costs, and a sum over its weights, whose last bits depend on the CPU."""
    arch = generator.sample(seed, size)
    torch.manual_seed(seed)
    state = nago.create_model(arch, aux=True).state_dict()
    record = json.dumps([as_version_1(arch.to_dict()), vars(nago.count_costs(arch)), list(state)])
    weights = torch.cat([x.flatten().double() for x in state.values()])
    return hashlib.sha256(record.encode()).hexdigest()[:16], float(weights @ torch.arange(len(weights)).double().cos())


@pytest.mark.parametrize("plugins", [[], ["squeeze.py", "ladder.py", "fading.py"]])
def test_a_seed_gives_the_released_network_and_weights_whatever_is_registered(plugins):
    for name in plugins:
        nago.load_plugin(ROOT / "examples" / name)
    for case, (digest, weights) in zip(CASES, RELEASED, strict=True):
        assert fingerprint(*case) == (digest, pytest.approx(weights, abs=1e-3))
