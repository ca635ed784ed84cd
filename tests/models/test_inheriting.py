import numpy as np
import pytest
import torch
from helpers import TINY
from hypothesis import given, settings
from hypothesis import strategies as st

import nago
from nago.generators.edits import KINDS, RESHAPING
from nago.models.inheriting import inherit_weights


def plus(seed, **shape):
    space = nago.SearchSpace.named("hnag-plus", max_params=100_000, **shape)
    return space.generator(space.sample(np.random.default_rng(seed))).sample(seed, **shape)


MIXED = nago.Generator(
    *(nago.WS(3, 2, 0.5), None, nago.WS(4, 4, 0.5)),
    max_params=10_000,
    ops="conv3x3=3,conv1x1=1,conv3x1=1,pool3x3=1",
    separable=0.3,
    bottom_merge="sum,concat,attention",
)
NETWORKS = {
    "paper": lambda seed: MIXED.sample(seed, image_size=8),
    "signal": lambda seed: MIXED.sample(seed, image_size=(32,)),
    "plus": lambda seed: plus(1, image_size=16),
}


def used(arch):
    """A model whose norms, biases and gates have left their initial values, and inputs for it."""
    torch.manual_seed(0)
    model = nago.create_model(arch, tuned=False)
    inputs = torch.randn(8, *arch.input_shape)
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.1 * torch.randn_like(weight) * (weight.ndim == 1)
        for _ in range(5):
            model(inputs)
    return model.eval(), inputs


def heir(arch, parent):
    model = nago.create_model(arch, tuned=False)
    inherit_weights(model, parent)
    return model.eval()


@pytest.mark.parametrize("kind", NETWORKS)
def test_the_same_network_and_a_wider_one_compute_what_their_parent_does(kind):
    arch = NETWORKS[kind](1)
    attending = [node.id for node in arch.nodes if node.merge == "attention" and len(node.inputs) > 1]
    arch = nago.apply_edits(arch, [f"merge {id} concat" for id in attending], 1e7)  # Attention mixes channels.
    parent, inputs = used(arch)
    wider = nago.apply_edits(arch, [f"width {stage} {2 * width}" for stage, width in enumerate(arch.widths)], 1e7)
    assert wider.params > 2 * arch.params
    for child in arch, wider:
        torch.testing.assert_close(heir(child, parent)(inputs), parent(inputs), atol=1e-4, rtol=1e-4)


def test_a_larger_kernel_computes_what_its_parent_does():
    parent, inputs = used(arch := TINY.sample(0, image_size=8))
    child = nago.apply_edits(arch, [f"op {node.id} conv5x5" for node in arch.operations], 1e7)
    torch.testing.assert_close(heir(child, parent)(inputs), parent(inputs), atol=1e-5, rtol=1e-4)


@pytest.mark.slow
@settings(max_examples=30)
@given(st.sampled_from(list(NETWORKS)), st.integers(0, 99), st.randoms(use_true_random=False))
def test_after_any_edits_a_network_has_its_parents_stem_and_can_learn(kind, seed, chance):
    arch = child = NETWORKS[kind](seed)
    for edit_kind in chance.choices(KINDS + RESHAPING, k=4):
        if options := nago.list_edits(child, edit_kind):
            child = nago.apply_edits(child, chance.choice(options))
    parent = nago.create_model(arch, tuned=False)
    model = heir(child, parent).train()
    torch.testing.assert_close(next(model.stem.parameters())[0], next(parent.stem.parameters())[0])
    model(torch.randn(2, *arch.input_shape)).square().sum().backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters() if weight.requires_grad)
