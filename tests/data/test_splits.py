"""Our splits keep copies together and rare classes in training, and lost pixels are never lost in silence."""

import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from helpers import VERSION_1, VERSION_2
from hypothesis import given
from hypothesis import strategies as st
from miniatures import noise, tree
from PIL import Image

import nago
from nago.data.formats import images as formats_images


@pytest.fixture(autouse=True)
def _only_warnings(caplog):
    caplog.set_level("WARNING", "nago")


def arrays(labels, shades):
    images = np.array(shades, np.uint16).view(np.uint8).reshape(-1, 1, 1, 2)
    return nago.Dataset(nago.Split(images, np.array(labels)), None, range(max(labels) + 1))


def contents(split):
    return {image.tobytes() for image in split.images[split.rows]}


@given(
    classes=st.lists(st.lists(st.integers(1, 3), min_size=3, max_size=15), min_size=2, max_size=5),
    rare=st.integers(0, 3),
    seed=st.integers(0, 99),
)
def test_a_search_split_has_its_sizes_no_copy_on_both_sides_and_every_class_in_training(classes, rare, seed):
    groups = [(label, size) for label, sizes in enumerate(classes) for size in [*sizes, 1, 1, 1]]
    groups += [(len(classes) + index, 1) for index in range(rare)]
    labels, sizes = np.array(groups).T
    data = arrays(np.repeat(labels, sizes), np.repeat(np.arange(len(groups)), sizes))
    val_size = len(data.train) // 4
    search = data.for_search(len(data.class_names), val_size, seed)
    assert len(search.test) == val_size
    assert sorted(search.train.labels[search.train.rows]) == list(range(len(data.class_names)))
    rest = data.for_search(None, val_size, seed)
    assert sorted([*rest.train.rows, *search.test.rows]) == list(range(len(data.train)))
    assert not contents(rest.train) & contents(search.test)


@pytest.mark.parametrize("seed", range(3))
def test_rare_classes_get_a_training_image_or_a_warning(seed, caplog):
    data = arrays(np.repeat(range(4), [200, 6, 2, 1]), range(209))
    for part in data.subset(40, seed), data.for_search(40, None, seed), data.for_search(40, 160, seed):
        assert np.bincount(part.train.labels[part.train.rows]).tolist() == [37, 1, 1, 1]
    assert not caplog.text
    data.subset(3, seed)
    assert "these classes have none: 3" in caplog.text


def test_the_held_out_fifth_keeps_copies_together_in_any_format():
    root = tree(Path("d"), {"a": 20, "b": 20})
    for path in sorted(root.glob("*/*"))[::2]:
        Image.open(path).save(path.with_suffix(".png"))
    described = nago.describe_dataset(root)
    data = nago.load_dataset(root)
    search = data.for_search(None, None, seed=0)
    assert (described, len(data.train) + len(data.test)) == (data.info, 60)
    assert not contents(data.train) & contents(data.test)
    assert not contents(search.train) & contents(search.test)
    found = nago.check_dataset(root)
    assert (found["copies"], found["copies_across_splits"]) == (20, 0)
    assert nago.check_dataset(root, splits_of=VERSION_1)["copies_across_splits"] > 0


def test_a_class_of_nothing_but_large_groups_is_still_tested_on():
    for index in range(30):
        noise(Path("d", "ab"[index // 15], f"{index}.bmp"), index // 5)
    data = nago.load_dataset("d")
    assert data.test.labels.tolist() == [0] * 5 + [1] * 5
    assert not contents(data.train) & contents(data.test)


def test_copies_that_fill_a_class_stay_in_training():
    search = arrays([0] * 10 + [1] * 10, [0] * 10 + list(range(1, 11))).for_search(None, None, seed=0)
    assert not contents(search.train) & contents(search.test)
    assert len(search.train) + len(search.test) == 20
    with pytest.raises(nago.ConfigError, match="copies of a few"):
        arrays([0] * 10 + [1] * 10, [0] * 10 + [1] * 10).for_search(None, None, seed=0)


def test_copies_across_a_users_splits_are_told_by_the_whole_image(cli):
    given = ("train/a/0.png", 0), ("train/a/1.png", 2), ("train/b/0.png", 1), ("test/a/0.bmp", 0), ("test/b/0.png", 1)
    for name, seed in given:
        noise(Path("d", name), seed, (24, 8))
    edited = Image.open("d/test/b/0.png")
    edited.putpixel((0, 0), (1, 2, 3))
    edited.save("d/test/b/0.png")
    data = nago.load_dataset("d")
    assert (data.train.names, len(data.test)) == (["a/1.png", "b/0.png"], 2)
    assert "Left out: 1 copies of test or validation inputs." in data.describe()
    shown = cli("data", "check", "d").stdout
    assert "Copies: 1, of which 1 repeat an image of another split. So 1 are left out" in shown
    assert "d/train/a/0.png, d/test/a/0.bmp" in shown


def deep_colour_png(path):
    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    head = chunk(b"IHDR", struct.pack(">IIBBBBB", 8, 8, 16, 2, 0, 0, 0))
    pixels = chunk(b"IDAT", zlib.compress((b"\0" + b"\x0f\xff" * 24) * 8))
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + head + pixels + chunk(b"IEND", b""))


def frames(format):
    pages = [Image.new("L", (8, 8), shade) for shade in (0, 200)]
    return lambda path: pages[0].save(path, format, save_all=True, append_images=pages[1:])


LOSSES = {  # How to write the file, the size to train at, and words of the refusal.
    "12 bits": (lambda path: Image.new("I;16", (8, 8), 4095).save(path), 8, "more than 8 bits"),
    "float": (lambda path: Image.new("F", (8, 8), 4.5).save(path, "TIFF"), 8, "more than 8 bits"),
    "deep colour": (deep_colour_png, 72, "more than 8 bits"),
    "animation": (frames("GIF"), 8, "several frames"),
    "pages": (frames("TIFF"), 8, "several frames"),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_a_file_that_decoding_would_lose_much_of_is_refused_by_name(loss, monkeypatch):
    write, size, words = LOSSES[loss]
    root = tree(Path("d"), {"train/a": 2, "train/b": 2, "test/a": 1})
    write(root / "train/a/odd.png")
    for limit in formats_images.CACHED_PIXELS, 0:
        monkeypatch.setattr(formats_images, "CACHED_PIXELS", limit)
        with pytest.raises(nago.ConfigError, match=f"a/odd.png: it has {words}"):
            nago.load_dataset(root, image_size=size)
    assert list(nago.check_dataset(root)["refused"]) == ["d/train/a/odd.png"]
    assert len(nago.load_dataset(root, image_size=size, splits_of=VERSION_2).train) == 5


def test_a_deep_file_that_fills_its_range_is_used():
    root = tree(Path("d"), {"train/a": 2, "train/b": 2, "test/a": 1})
    Image.fromarray(np.arange(64, dtype=np.uint16).reshape(8, 8) * 1000).save(root / "train/a/odd.png")
    assert len(nago.load_dataset(root).train) == 5
