import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import nago
from nago.data import batches, splitting
from nago.data.formats import arrays

X = np.random.default_rng(0).integers(256, size=(10, 6, 6, 3), dtype=np.uint8)
Y = np.arange(10) % 2


def with_pixel(images, value):
    images[7, 1, 1, 1] = value
    return images


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"x_train": with_pixel(X / 255, np.nan)}, r"x_train\[7\] holds nan"),
        ({"x_train": with_pixel(X * 1.0, np.nan)}, r"x_train\[7\] holds nan"),
        ({"x_train": with_pixel(X * 1.0, -np.inf)}, r"x_train\[7\] holds -inf"),
        ({"x_train": X * 1j}, "real numbers"),
        ({"x_train": X[:, :3, :3]}, "nhwc or nchw.*--layout"),
        ({"x_train": X[:, :5, :, 0]}, "nhw or ncl or nlc.*--layout"),
        ({"x_train": X[..., None]}, "2 to 4 axes"),
        ({"y_train": Y[:9]}, r"y_train has the shape \(9,\)"),
        ({"y_train": np.ones((10, 2))}, "--target labels"),
        ({"y_train": Y / 2}, r"y_train\[1\] is '0.5'.*--target number"),
        ({"y_train": Y * 0}, "only the class '0'"),
        ({"x_test": X}, "y_test is missing"),
        ({"x_test": ~X, "y_test": Y + 1}, r"y_test\[1\]: no training row has the class '2'"),
        ({"x_test": X / 255, "y_test": Y}, r"x_test holds float64, but x_train uint8"),
        ({"x_val": X[:, :5, :5], "y_val": Y}, r"x_val has the shape \(10, 5, 5, 3\)"),
    ],
)
def test_a_bad_array_is_named(changes, cause):
    np.savez("data.npz", **{"x_train": X, "y_train": Y} | changes)
    with pytest.raises(nago.ConfigError, match=f"data.npz: .*{cause}"):
        nago.load_dataset("data.npz")


def test_a_test_split_that_is_the_training_split_is_refused():
    with pytest.raises(nago.ConfigError, match="Every training input is a copy"):
        nago.Dataset.from_arrays(X, Y, X, Y)


class Touches:
    def __reduce__(self):
        return Path.touch, (Path("touched"),)


def test_an_npz_that_is_pickled_damaged_misnamed_or_too_large_is_refused(monkeypatch):
    np.savez("pickled.npz", x_train=X, y_train=np.array([Touches()] * 10))
    np.savez("misnamed.npz", images=X, labels=Y)
    np.savez_compressed("large.npz", x_train=np.zeros((10**4, 6, 6)), y_train=Y)
    Path("damaged.npz").write_bytes(Path("misnamed.npz").read_bytes()[:500])
    monkeypatch.setattr(arrays, "MAX_UNPACKED", 10**6)
    causes = {"pickled": "Object arrays", "misnamed": "holds images, labels", "large": "unpacks", "damaged": "zip"}
    for name, cause in causes.items():
        with pytest.raises(nago.ConfigError, match=cause):
            nago.load_dataset(f"{name}.npz")
    assert not Path("touched").exists()


@given(st.sampled_from(["nhwc", "nchw"]), st.integers(1, 7), st.sampled_from(["u1", "f2", "f4", "f8"]))
def test_a_named_layout_keeps_every_pixel(layout, channels, kind):
    images = np.random.default_rng(0).integers(256, size=(4, 5, 5, channels), dtype=np.uint8)
    x = (images / 255 if kind[0] == "f" else images).astype(kind)
    x = x.transpose(0, 3, 1, 2) if layout == "nchw" else x
    data = nago.Dataset.from_arrays(x, Y[:4], np.flip(x, 2), Y[:4], layout=layout)
    np.testing.assert_array_equal(data.train.images, images)


def test_an_item_of_a_torch_dataset_that_does_not_fit_is_named():
    with pytest.raises(nago.ConfigError, match=r"train\[1\] has the shape \(5, 5, 3\)"):
        nago.Dataset.from_torch([(X[0], 0), (X[1, :5, :5], 1)])
    with pytest.raises(nago.ConfigError, match=r"test\[0\] must be a pair"):
        nago.Dataset.from_torch(torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y)), [{"image": X[0]}])


def served(data):
    return next(nago.Batches(data.train, data.image_size, *data.normalisation, torch.device("cpu")).in_order(99))[0]


@given(st.sampled_from(["nhwc", "nchw", "nhw", "ncl", "nlc", "nl"]), st.sampled_from(["u2", ">i2", "i8", "f2", "f8"]))
def test_any_layout_and_type_is_served_standardised(layout, kind):
    lengths = {"n": 10, "c": 7, "h": 5, "w": 9, "l": 11}
    x = np.random.default_rng(0).integers(-2000 * (kind[0] != "u"), 2000, [lengths[a] for a in layout]).astype(kind)
    order = "ncl" if "l" in layout else "nchw"
    expected = (np.einsum(f"{layout}->{order}", x) if "c" in layout else x[:, None]).astype(float)
    others = 0, *range(2, len(order))
    expected = (expected - expected.mean(others, keepdims=True)) / expected.std(others, keepdims=True)
    np.testing.assert_allclose(served(nago.Dataset.from_arrays(x, Y, x // 2, Y, layout=layout)), expected, atol=1e-6)


@pytest.mark.parametrize(("offset", "step"), [(1e12, 1), (0, 1e-12), (0.5, 1e-6)])
def test_the_finest_steps_of_floats_are_kept(offset, step):
    x = offset + step * np.arange(360.0).reshape(10, 6, 6)
    assert len(served(nago.Dataset.from_arrays(x, Y, x[..., ::-1], Y)).unique()) == 360


@pytest.mark.parametrize(
    ("shape", "taken"),
    [((50,), (1, 50)), ((3, 50), (3, 50)), ((50, 1), (1, 50)), ((9, 9), (1, 9, 9)), ((16, 48, 3), (3, 16, 48))],
)
def test_a_shape_without_doubt_needs_no_layout(shape, taken):
    assert nago.Dataset.from_arrays(np.random.default_rng(0).random((10, *shape)), np.eye(2)[Y]).shape == taken


@pytest.mark.parametrize("source", ["data.npz", "x_train.npy"])
@pytest.mark.parametrize("order", "CF")
def test_large_arrays_are_mapped_and_never_held_whole(source, order, monkeypatch):
    x = np.asarray(np.random.default_rng(0).random((4000, 2, 500), np.float32), order=order)
    y = np.arange(4000) % 2
    np.savez("data.npz", y_train=y, x_train=x)
    np.save("x_train.npy", x)
    np.save("y_train.npy", y)
    expected = served(nago.Dataset.from_arrays(x, y))
    for module, name in (arrays, "MAPPED_FROM"), (splitting, "_CHUNK_VALUES"), (batches, "RESIDENT_BYTES"):
        monkeypatch.setattr(module, name, 10**5)
    torch.testing.assert_close(served(nago.load_dataset(source)), expected, rtol=0, atol=0)
    monkeypatch.setattr(nago.data.split, "_STATISTICS_PIXELS", 10**4)
    tracemalloc.start()
    served(nago.load_dataset(source).for_search(None, None, 0))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 4


def test_a_lone_or_pickled_npy_is_refused():
    np.save("images.npy", X)
    with pytest.raises(nago.ConfigError, match=r"Name it x_train\.npy"):
        nago.load_dataset("images.npy")
    np.save("X.npy", X)
    np.save("y.npy", np.array([Touches()] * 10))
    with pytest.raises(nago.ConfigError, match=r"y\.npy cannot be read"):
        nago.load_dataset("X.npy")
    assert not Path("touched").exists()


def test_groups_in_a_file_stay_whole_also_when_it_is_resized():
    np.savez("data.npz", x_train=X, y_train=Y, groups=list("aabbccddee"))
    data = nago.load_dataset("data.npz", image_size="4x2").for_search(None, 3, 0)
    assert data.shape == (3, 4, 2)
    assert len(data.test) % 2 == 0
    assert not set(data.train.groups[data.train.rows]) & set(data.test.groups[data.test.rows])


@pytest.mark.parametrize(
    ("y", "target", "cause"),
    [
        (np.where(Y, np.nan, 1), "number", r"y_train\[1\] is nan"),
        (np.where(Y, "1 kg", "2"), "number", r"y_train\[1\] is '1 kg'"),
        (np.ones((9, 2)), "number", "one row for each of 10"),
        (np.eye(2)[Y] * 2, "labels", r"y_train\[0\] is '2'"),
    ],
)
def test_a_bad_target_is_named(y, target, cause):
    with pytest.raises(nago.ConfigError, match=cause):
        nago.Dataset.from_arrays(X, y, target=target)


def test_whole_measurements_are_not_taken_for_classes():
    with pytest.raises(nago.ConfigError, match="hardly classes"):
        nago.Dataset.from_arrays(np.zeros((100, 8)), np.arange(100) % 70)
