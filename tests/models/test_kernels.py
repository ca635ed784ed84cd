import shutil
from unittest import mock

import pytest
import torch
from helpers import DIGITS_ARCH
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

import nago
from nago.core import files
from nago.models.kernels import native
from nago.models.kernels.native import empty_map, recycling
from nago.models.kernels.pytorch import Kernels

SHAPES = st.tuples(st.integers(2, 9), st.integers(1, 70), st.integers(1, 18), st.integers(1, 18))
ACTIVATIONS = st.sampled_from([None, "relu", "silu"])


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
@given(
    images=st.sampled_from([8, 24]),
    channels=st.tuples(*[st.sampled_from(sorted(native._NARROW))] * 2),
    sides=st.tuples(st.integers(1, 21), st.integers(1, 21)),
    threads=st.integers(1, 2),
)
@settings(max_examples=12)
def test_narrow_convolutions_equal_pytorchs(images, channels, sides, threads):
    torch.manual_seed(0)
    kernels = native.load()
    x, weight, grad = maps(images, channels[0], *sides), maps(*channels[::-1], 3, 3), maps(images, channels[1], *sides)
    exact = [value.double().requires_grad_() for value in (x, weight)]
    y = F.conv2d(*exact, padding=1)
    expected = [y.detach(), *torch.autograd.grad(y, exact, grad.double())]
    torch.set_num_threads(threads)
    with mock.patch.object(
        kernels._library, "nago_convolve", None if kernels._has_narrow else kernels._library.nago_convolve
    ):
        found = [kernels.convolve(x, weight), *kernels.convolve_backward(grad, x, weight)]
    torch.set_num_threads(1)
    assert_near(found, expected, 1e-5)


@pytest.mark.compiler
@given(shape=SHAPES, terms=st.integers(1, 4), per_image=st.booleans(), activation=ACTIVATIONS, half=st.booleans())
def test_compiled_steps_equal_those_written_in_pytorch(shape, terms, per_image, activation, half):
    torch.manual_seed(0)
    relu, silu = activation == "relu", activation == "silu"
    grad, *xs = (maps(*shape).to(torch.bfloat16 if half else torch.float32) for _ in range(terms + 1))
    weights = torch.rand(terms, shape[0] if per_image else 1).requires_grad_()
    gamma, beta, gate = torch.rand(shape[1]), torch.rand(shape[1]), xs[0].relu() if relu else None

    @torch.no_grad()
    def results(kernels):
        running = torch.zeros(shape[1]), torch.ones(shape[1])
        affines = [kernels.normalize(x, gamma, beta, running, 0.1, 1e-2) for x in xs]
        grads, d_weights = kernels.mix_backward(grad, gate, xs, affines, weights, silu)
        mixed = kernels.mix(xs, affines, weights, relu, silu)
        return [*affines, *running, mixed, *grads, d_weights, *kernels.normalize_backward(grad, xs[0], affines[0])]

    assert_near(results(native.load()), results(Kernels()), 1e-2 if half else 1e-4)


@pytest.mark.compiler
def test_native_silu_equals_pytorchs_from_end_to_end():
    x = torch.cat([torch.linspace(-100, 100, 4001), torch.tensor([1e30, -1e9, torch.nan])]).view(1, 1, 1, -1)
    found = native.load().mix([x], [torch.eye(4, 1)], None, False, True)
    torch.testing.assert_close(found, F.silu(x), rtol=2e-6, atol=1e-9, equal_nan=True)


@pytest.mark.compiler
@given(shape=SHAPES, blurred=st.booleans(), threads=st.integers(1, 3), half=st.booleans())
def test_native_pools_equal_pytorchs_also_in_ties(shape, blurred, threads, half):
    torch.manual_seed(0)
    x = maps(*shape[:2], shape[2] + 1, shape[3] + 1).mul(2).round().requires_grad_()
    y = F.avg_pool2d(F.max_pool2d(x, 2, 1), 2, ceil_mode=True) if blurred else F.max_pool2d(x, 2)
    grad = maps(*y.shape).mul(4).round()
    expected = y.detach(), *torch.autograd.grad(y, x, grad)
    x, grad = (value.detach().to(torch.bfloat16 if half else torch.float32) for value in (x, grad))
    torch.set_num_threads(threads)
    found = native.load().pool(x, blurred), native.load().pool_backward(grad, x, blurred)
    torch.set_num_threads(1)
    assert all(torch.equal(ours.float(), theirs) for ours, theirs in zip(found, expected, strict=True))


class Subclass(torch.Tensor):
    pass


UNREADABLE = {
    "float64": lambda x: x.double(),
    "strided": lambda x: torch.stack([x, x], -1)[..., 0],
    "subclass": lambda x: x.as_subclass(Subclass),
    "meta": lambda x: x.to("meta"),
    "smaller": lambda x: x[:, :-1].clone() if x.ndim > 1 else x[:-1],
    "sparse": lambda x: x.to_sparse(),
}
STEPS = {
    "normalize": (lambda k, z, a, b, c, d: k.normalize(z, a, b, (c, d), 0.1, 1e-5), "x c c c c"),
    "normalize_backward": (lambda k, *tensors: k.normalize_backward(*tensors), "x x affine"),
    "mix": (lambda k, x, y, a, b, w: k.mix([x, y], [a, b], w, True), "x x affine affine weights"),
    "mix_backward": (
        lambda k, g, r, x, y, a, b, w: k.mix_backward(g, r, [x, y], [a, b], w),
        "x x x x affine affine weights",
    ),
    "pool_backward": (lambda k, grad, x: k.pool_backward(grad, x, False), "pooled x"),
    "convolve": (lambda k, *tensors: k.convolve(*tensors), "x filter"),
    "convolve_backward": (lambda k, *tensors: k.convolve_backward(*tensors), "x x filter"),
}


def arguments(names):
    torch.manual_seed(0)
    shapes = {"x": (3, 5, 6, 6), "filter": (5, 5, 3, 3), "c": (5,), "affine": (4, 5), "weights": (2, 3)}
    shapes["pooled"] = 3, 5, 3, 3
    return [(maps if len(shapes[name]) == 4 else torch.rand)(*shapes[name]) for name in names.split()]


@pytest.mark.compiler
@pytest.mark.parametrize("change", UNREADABLE)
@pytest.mark.parametrize("step", STEPS)
def test_any_argument_that_native_code_cannot_read_takes_the_pytorch_form(step, change):
    call, names = STEPS[step]
    with mock.patch.object(Kernels, step, return_value="pytorch"):
        assert call(native.load(), *arguments(names)) != "pytorch"
        for index in range(len(names.split())):
            tensors = arguments(names)
            tensors[index] = UNREADABLE[change](tensors[index])
            assert call(native.load(), *tensors) == "pytorch"


@pytest.mark.compiler
@pytest.mark.parametrize("step", ["convolve", "convolve_backward", "pool_backward"])
def test_the_pytorch_form_of_a_step_equals_the_native_one(step):
    call, names = STEPS[step]
    assert_near(call(Kernels(), *arguments(names)), call(native.load(), *arguments(names)), 1e-5)


@pytest.fixture
def builds(monkeypatch, tmp_path):
    """An empty cache, and the list of builds, each of which copies the session's kernels."""
    original = native.load()._library._name
    calls = []

    def build(command, folder):
        calls.append(folder)
        return shutil.copy(original, folder)

    monkeypatch.setattr(native, "_build", build)
    monkeypatch.setenv("NAGO_CACHE", str(tmp_path / "cache"))
    return calls


def assert_kernels_load_and_work():
    call, names = STEPS["mix"]
    assert_near(call(native.load.__wrapped__(), *arguments(names)), call(Kernels(), *arguments(names)), 1e-5)


@pytest.mark.compiler
@pytest.mark.parametrize("share", [0, 0.5])
def test_damaged_kernels_are_built_again(builds, share):
    library = native._recipe()[2]
    with files.storing_with_checksum(library) as partial:
        shutil.copy(native.load()._library._name, partial)
    content = library.read_bytes()
    library.write_bytes(content[: int(share * len(content))])
    assert_kernels_load_and_work()
    assert_kernels_load_and_work()
    assert len(builds) == 1
    assert library.read_bytes() == content


@pytest.mark.compiler
@pytest.mark.parametrize("filled", [False, True])
def test_a_read_only_cache_serves_what_it_has(builds, filled):
    if filled:
        native.load.__wrapped__()
    with mock.patch("filelock.FileLock.acquire", side_effect=PermissionError(13, "Denied")):  # Root ignores modes.
        assert_kernels_load_and_work()
    assert native._recipe()[2].exists() == filled
    assert len(builds) == 1


def test_training_goes_on_without_a_compiler(monkeypatch, caplog):
    monkeypatch.setenv("CXX", "no-such-compiler")
    native.load.cache_clear()
    try:
        result = nago.fit(DIGITS_ARCH, epochs=1, compile=True, device="cpu")
    finally:
        native.load.cache_clear()
    assert result.metrics["compiled"] is False
    assert caplog.text.count("without compiled kernels") == 1


def test_a_map_s_memory_is_used_again_only_when_nothing_refers_to_it():
    with recycling():
        first = empty_map((4, 24, 16, 16), torch.float32).fill_(1)
        address, view = first.data_ptr(), first[1:]
        assert first.is_contiguous(memory_format=torch.channels_last)
        del first
        other = empty_map((4, 24, 16, 16), torch.float32).fill_(2)
        assert view.eq(1).all()
        del view
        assert empty_map((4, 48, 16, 16), torch.bfloat16).data_ptr() == address
    assert other.eq(2).all()
