"""Padded widths and several streams, with PyTorch's operators in place of Triton's kernels."""

import copy
from dataclasses import replace

import pytest
import torch
from helpers import VARIED, create_baseline
from stand_ins import PaddedInPytorch, Stream, Streams
from torch import nn

import nago
from nago.models.blocks import executing
from nago.models.padded import LANES, Lanes, PaddedSteps

EVERY_OPERATION = "conv3x3,dilated3x3,max3x3,double3x3,inverted3x3,excited3x3,depthwise3x3"
PLUS = nago.PlusGenerator("ws:n=5,k=2,p=0.5", 1e5, ops=EVERY_OPERATION, residual=True, head="wide")
MODELS = {
    "varied": lambda seed: nago.create_model(VARIED.sample(seed, 9, 1), aux=True, drop_path=0.3),
    "strided": lambda seed: nago.create_model(replace(VARIED, downsample="conv").sample(seed, 6, 5), low_memory=True),
    "plus": lambda seed: nago.create_model(PLUS.sample(seed, 17), drop_path=0.3),
    "speedrun": lambda seed: create_baseline("speedrun", (3, 12, 12), 10),
    "resnet20": lambda seed: create_baseline("resnet20", (1, 8, 8), 10),
}


def results(model, executor):
    torch.manual_seed(0)
    with executing(executor):
        output = model(torch.randn(4, *model.input_shape, dtype=torch.float64))
    torch.cat(output if isinstance(output, tuple) else [output]).square().mean().backward()
    return output, [weight.grad for weight in model.parameters()], list(model.buffers())


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", MODELS)
def test_padding_changes_no_result(name, seed):
    torch.manual_seed(seed)
    model = MODELS[name](seed).double()
    plain = copy.deepcopy(model)
    plain.tuned = False
    for one in model, plain:
        for dropout in filter(lambda layer: isinstance(layer, nn.Dropout), one.modules()):
            dropout.p = 0
    torch.testing.assert_close(results(model, PaddedSteps(model, PaddedInPytorch())), results(plain, None))


def followed(name, seed):
    model = MODELS[name](seed)
    steps, streams = PaddedSteps(model, PaddedInPytorch()), Streams()
    steps.streams = [Stream() for _ in range(LANES - 1)]
    with streams.as_cuda(), executing(steps):
        model(torch.randn(2, *model.input_shape))
    return streams, steps.streams


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", ["varied", "plus"])
def test_each_read_across_streams_has_its_wait_and_all_streams_are_joined(name, seed):
    streams, sides = followed(name, seed)
    assert streams.crossings > 10
    assert streams.faults == []
    assert all(streams.main.seen.get(side, 0) == side.seen[side] for side in sides)


@pytest.mark.parametrize(("step", "fault"), [("wait_for", "did not wait"), ("uses", "may lose its input")])
def test_that_check_notices_a_missing_wait(step, fault, monkeypatch):
    monkeypatch.setattr(Lanes, step, lambda *_: None)
    assert any(fault in found for found in followed("varied", 0)[0].faults)


def test_independent_nodes_take_lanes_of_their_own_and_a_chain_keeps_to_one():
    lanes = Lanes(4)

    def after(*marks):
        with lanes.after(marks):
            return lanes.mark()

    stem = lanes.mark()
    branches = [after(stem) for _ in range(4)]
    assert sorted((mark.lane, mark.depth) for mark in branches) == [(0, 1), (1, 1), (2, 1), (3, 1)]
    assert after(after(branches[2])).lane == branches[2].lane
