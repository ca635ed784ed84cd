import pytest
import torch
from helpers import DIGITS_ARCH
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

import nago
from nago.models import native
from nago.models.kernels import Kernels

SHAPES = st.tuples(st.integers(2, 9), st.integers(1, 70), st.integers(1, 18), st.integers(1, 18))


def maps(*shape):
    return torch.randn(shape).to(memory_format=torch.channels_last)


def assert_near(found, expected, share):
    for a, b in zip(found, expected, strict=True):
        assert (a.double() - b.double()).norm() <= share * (b.double().norm() + 1)


@pytest.fixture(scope="module", params=[8, 16])
def kernels(request):
    """Built for the vectors of AVX2 and for those of AVX-512, whatever this CPU has."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CXX", f"c++ -DNAGO_LANES={request.param}")
        yield native.load.__wrapped__()
    torch.set_num_threads(1)


@pytest.mark.compiler
@given(shape=SHAPES, outputs=st.integers(1, 70), threads=st.integers(1, 3), half=st.booleans())
def test_winograd_convolutions_equal_pytorchs(kernels, shape, outputs, threads, half):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    x, weight, grad = maps(*shape), maps(outputs, shape[1], 3, 3), maps(shape[0], outputs, *shape[2:])
    x, grad = (value.bfloat16() if half else value for value in (x, grad))
    exact = [value.double().requires_grad_() for value in (x, weight)]
    y = F.conv2d(*exact, padding=1)
    expected = [y.detach(), *torch.autograd.grad(y, exact, grad.double())]
    torch.set_num_threads(threads)
    found = [kernels.convolve(x, weight), *kernels.convolve_backward(grad, x, weight)]
    torch.set_num_threads(1)
    assert_near(found[:2], expected[:2], 2**-8 if half else 1e-5)  # A map is rounded once, when it is stored.
    assert_near(found[2:], expected[2:], 1e-5)


@pytest.mark.compiler
@given(shape=SHAPES, terms=st.integers(1, 4), per_image=st.booleans(), relu=st.booleans(), half=st.booleans())
def test_compiled_steps_equal_those_written_in_pytorch(shape, terms, per_image, relu, half):
    torch.manual_seed(0)
    grad, *xs = (maps(*shape).to(torch.bfloat16 if half else torch.float32) for _ in range(terms + 1))
    weights = torch.rand(terms, shape[0] if per_image else 1).requires_grad_()
    gamma, beta, gate = torch.rand(shape[1]), torch.rand(shape[1]), xs[0].relu() if relu else None

    @torch.no_grad()
    def results(kernels):
        running = torch.zeros(shape[1]), torch.ones(shape[1])
        affines = [kernels.normalize(x, gamma, beta, running, 0.1, 1e-2) for x in xs]
        grads, d_weights = kernels.mix_backward(grad, gate, xs, affines, weights)
        mixed = kernels.mix(xs, affines, weights, relu)
        return [*affines, *running, mixed, *grads, d_weights, *kernels.normalize_backward(grad, xs[0], affines[0])]

    assert_near(results(native.load()), results(Kernels()), 1e-2 if half else 1e-4)


def test_training_goes_on_without_a_compiler(monkeypatch, caplog):
    monkeypatch.setenv("CXX", "no-such-compiler")
    native.load.cache_clear()
    try:
        result = nago.fit(DIGITS_ARCH, epochs=1, compile=True, device="cpu")
    finally:
        native.load.cache_clear()
    assert result.metrics["compiled"] is False
    assert caplog.text.count("without compiled kernels") == 1
