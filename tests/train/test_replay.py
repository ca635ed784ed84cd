"""The check of a captured step. Stand-ins for the capture have the faults that a CUDA graph can have."""

import logging

import pytest
import torch
from helpers import VARIED

import nago
from nago.generators.generator import BENCHMARK_GENERATORS
from nago.train import backends
from nago.train.step import Step

SMALL = VARIED.sample(image_size=8)


def make_step(arch=SMALL, dtype=torch.float32, **settings):
    torch.manual_seed(0)
    recipe = nago.Recipe.suited({"recipe": "paper", "drop_path": 0.2} | settings, "crop", 8, 100)
    model = nago.create_model(arch, drop_path=recipe.drop_path)
    return Step(model, recipe, torch.device("cpu"), dtype)


def is_accepted(step, capture, images=6):
    before = step.state()
    try:
        backends.captured(step, torch.randn(images, 3, 8, 8), torch.arange(images), capture)
    except backends.Unsound as reason:
        logging.getLogger(__name__).warning("%s.", reason)
        return False
    finally:
        torch.testing.assert_close(step.state(), before, rtol=0, atol=0)
    return True


def refusing(run):
    raise RuntimeError("operation not permitted when stream is capturing")


def with_the_rate_baked_in(step):
    return lambda run: lambda: (step.set_rate(0.0), run())


@pytest.mark.parametrize(
    ("capture", "warning"), [(lambda run: run, None), (lambda run: lambda: None, "did not match"), (refusing, "failed")]
)
def test_a_captured_step_is_used_only_if_it_matches_the_eager_one(capture, warning, caplog):
    assert is_accepted(make_step(), capture) == (not warning)
    assert warning in caplog.text if warning else not caplog.text


def test_a_baked_in_rate_is_refused_in_a_large_network_whose_statistics_move_far_more(caplog):
    step = make_step(BENCHMARK_GENERATORS["paper"].sample(0, image_size=8), recipe="paper")
    assert not is_accepted(step, with_the_rate_baked_in(step), images=2)
    assert "in its weights." in caplog.text


def test_float16_is_checked_on_a_step_that_is_not_skipped(caplog):
    step = make_step(dtype=torch.float16, recipe="paper")
    step.restore(step.state() | {"scaler": {"scale": torch.tensor(2.0**30), "good_steps": torch.tensor(0)}})
    assert is_accepted(step, lambda run: run)
    assert not is_accepted(step, with_the_rate_baked_in(step))
    assert "in its weights." in caplog.text


def test_a_step_that_moves_no_weight_proves_nothing(caplog):
    step = make_step(recipe="paper")
    step.set_rate = lambda rate: None
    assert not is_accepted(step, lambda run: run)
    assert "cannot be checked" in caplog.text


@pytest.mark.parametrize(("noise", "accepted"), [(0.1, True), (3.0, False)])
def test_the_limit_grows_with_the_noise_of_eager_steps_but_never_lets_still_weights_pass(noise, accepted):
    step, rng = make_step(recipe="paper", grad_clip=0), torch.Generator().manual_seed(0)
    for weight in step.model.parameters():
        weight.register_hook(lambda grad: grad * (1 + noise * torch.randn(grad.shape, generator=rng)))
    assert is_accepted(step, lambda run: run) == accepted
    assert not is_accepted(step, with_the_rate_baked_in(step))


def test_warming_up_runs_a_step_and_leaves_no_trace():
    step, calls = make_step(), []
    step.model.register_forward_hook(lambda *_: calls.append(1))
    step.set_rate(0.1)
    before = step.state()
    backends.warmed(step, torch.randn(6, 3, 8, 8), torch.arange(6))
    assert calls == [1]
    assert not step.totals.any()
    torch.testing.assert_close(step.state(), before, rtol=0, atol=0)
